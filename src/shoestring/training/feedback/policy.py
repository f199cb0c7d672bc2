"""The model in training, as objectives use it between steps. It works in the leading process alone."""

import itertools
import json
import statistics
from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.inference.generator import MOST_SLOTS, Answer, Request, generate_in_training
from shoestring.inference.sampling import Sampling
from shoestring.objectives.grpo import SLOTS_A_SEQUENCE
from shoestring.objectives.objective import Answered
from shoestring.objectives.sequences import SequenceObjective
from shoestring.randomness import derive_seed
from shoestring.training.feedback.reference import Reference
from shoestring.training.run import Run

_KEPT_TIMES = 20  # in a run, a group's best and worst answers are noted in its events


class RunPolicy:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._engine = run.engine
        self._reference = Reference(run.folder.path)
        self.step = 0  # for which answers are sampled

    def sequence_log_probs(self, batch: Batch) -> Tensor:
        self._engine.flush()
        return self._engine.sequence_log_probs(batch)

    def reference_log_probs(self, batch: Batch) -> list[float]:
        return self._reference.of(batch)

    def _batches_to_come(self) -> tuple[Iterator[Batch], int]:
        """The first epoch's, and those of validation. Of much data, only twice as many as the run takes."""
        run = self._run
        dataset = run.data.dataset
        size = run.recipe.batch
        samples = 2 * (run.forecast.schedule.steps - run.start.step + 8) * size
        epoch = dataset.prepare(run.start.samples + samples)
        if len(dataset.corpora) == 1 and epoch <= samples:
            positions = range(0, epoch, size)
        else:
            positions = range(run.start.samples, run.start.samples + samples, size)
        validation = list(dataset.evaluation(size, run.settings.eval_tokens)) if run.settings.eval_every else []
        training = (dataset.batch(position, size, run.recipe.seed) for position in positions)
        return itertools.chain(training, validation), len(positions) + len(validation)

    def compute_reference(self, progress: OnProgress) -> None:
        """Before the first step, while the model is the reference. After a kill, it goes on where it was."""
        objective = self._engine.objective
        if not objective.referenced(self._run.data.dataset.batch(0, 1, self._run.recipe.seed)):
            return
        batches, count = self._batches_to_come()
        for done, batch in enumerate(batches):
            progress("Scoring the data with the reference model", done, count)
            for samples in itertools.filterfalse(self._reference.has, objective.referenced(batch)):
                self._reference.add(samples, self.sequence_log_probs(samples).tolist())
        self._reference.finish()

    def _generate(self, prompts: Iterable[list[int]], temperature: float) -> list[Answer]:
        run = self._run
        assert run.recipe.feedback
        assert run.recipe.feedback.max_tokens
        seed = derive_seed(run.recipe.seed, "answers", self.step) % 2**63
        sampling = Sampling(max_tokens=run.recipe.feedback.max_tokens, temperature=temperature, top_p=1, seed=seed)
        stop_ids = Chat(run.data.tokenizer).stop_ids
        requests = [Request(prompt, sampling, stop_ids, key) for key, prompt in enumerate(prompts)]
        self._engine.flush()
        slots = SLOTS_A_SEQUENCE * self._engine.plan.micro_batch
        return generate_in_training(self._engine, run.data.tokenizer, requests, slots)

    def answer(self, prompts: Batch, group: int, temperature: float = 1.0) -> list[list[Answered]]:
        run = self._run
        assert run.rewards
        each = (prompt.ids_S.tolist() for prompt in prompts for _ in range(group))
        generated = self._generate(each, temperature)
        groups = []
        for number, prompt in enumerate(prompts):
            own = generated[number * group : (number + 1) * group]
            texts = [answer.text for answer in own]
            ids = [answer.ids + ([] if answer.stop_id is None else [answer.stop_id]) for answer in own]
            record = json.loads(prompt.record)
            rewards = run.rewards.of(record, texts, ids, self.step)
            groups.append([Answered(_continued(prompt, a), b) for a, b in zip(ids, rewards, strict=True)])
            if temperature and number == 0 and (self.step - 1) % -(-run.forecast.schedule.steps // _KEPT_TIMES) == 0:
                for reward, text in dict.fromkeys(pick(zip(rewards, texts, strict=True)) for pick in (max, min)):
                    asked = record["messages"][-1]["content"]
                    run.folder.events.note(self.step, "sample", prompt=asked, text=text, reward=f"{reward:g}")
        return groups

    def _validate_answers(self, batches: Iterable[Batch]) -> dict[str, float]:
        prompts = itertools.chain.from_iterable(batches)
        rewards = []
        while some := Batch(itertools.islice(prompts, 4 * MOST_SLOTS)):
            rewards += [answer.reward for (answer,) in self.answer(some, 1, temperature=0)]
        return {"val_loss": -statistics.fmean(rewards), "val_reward": statistics.fmean(rewards)}

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The objective's loss and accuracy; with rewards, the mean reward of greedy answers."""
        if self._run.rewards:
            return self._validate_answers(batches)
        objective = self._engine.objective
        assert isinstance(objective, SequenceObjective)
        self._engine.flush()
        loss = right = terms = 0.0
        for batch in batches:
            prepared = objective.prepare(batch, self).batch
            terms += objective.loss_terms(prepared)
            for part in self._engine.at_head(prepared, None):
                loss += objective.loss(self._engine.model.head, part)
                right += part.measures["accuracy"]
        return {"val_loss": loss / terms, "val_accuracy": right / terms}


def _continued(prompt: Sample, ids: list[int]) -> Sample:
    sample = Sample.of(np.concatenate([prompt.ids_S, ids]))
    sample.targets_S[: len(prompt.ids_S) - 1] = IGNORED
    return sample
