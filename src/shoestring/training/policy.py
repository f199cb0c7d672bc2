"""The model in training, as its task uses it between steps. It works in the leading process alone."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.sampling.batches import Batch
from shoestring.engine.runner import ModelRunner
from shoestring.inference.generator import Generator, Request, generate_in_training
from shoestring.inference.sampling import Sampling, as_text
from shoestring.randomness import derive_seed
from shoestring.tasks.task import Tokenization
from shoestring.training.estimate.other_work import referenced_steps
from shoestring.training.reference import Reference
from shoestring.training.run import Run

_PROBING = Sampling(max_tokens=40, temperature=0)


class RunPolicy:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._engine = run.engine
        self._reference = Reference(run.folder, can_be_made_again=run.start.step == run.folder.record().origin.step)
        self.runner: ModelRunner = run.engine
        self.config = run.config
        self.tokenizer = run.data.tokenizer
        self.tokenization = Tokenization(self.tokenizer, run.config, run.config.seq, run.setup.model_config)
        self.updates = 0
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
        size = run.config.batch
        samples = referenced_steps(run.forecast.schedule.steps - run.start.step) * size
        epoch = dataset.prepare(run.start.samples + samples)
        if len(dataset.corpora) == 1 and epoch <= samples:
            positions = range(0, epoch, size)
        else:
            positions = range(run.start.samples, run.start.samples + samples, size)
        validation = list(dataset.evaluation(size, run.config.eval_tokens)) if run.config.eval_every else []
        training = (dataset.batch(position, size, run.config.seed) for position in positions)
        return itertools.chain(training, validation), len(positions) + len(validation)

    def compute_reference(self, progress: OnProgress) -> None:
        """Before the first step, while the model is the reference. After a kill, it goes on where it was."""
        objective = self._engine.objective
        if not objective.referenced(self._run.data.dataset.batch(0, 1, self._run.config.seed)):
            return
        batches, count = self._batches_to_come()
        for done, batch in enumerate(batches):
            progress("Scoring the data with the reference model", done, count)
            for samples in itertools.filterfalse(self._reference.has, objective.referenced(batch)):
                self._reference.add(samples, self.sequence_log_probs(samples).tolist())
        self._reference.finish()

    def sample(self, prompts: list[list[int]], max_tokens: int, temperature: float) -> list[tuple[list[int], str]]:
        seed = derive_seed(self.config.seed, "answers", self.step) % 2**63
        sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=1, seed=seed)
        stop_ids = Chat(self.tokenizer).stop_ids
        requests = [Request(prompt, sampling, stop_ids, key) for key, prompt in enumerate(prompts)]
        self._engine.flush()
        slots = self._engine.objective.answers_at_once * self._engine.plan.micro_batch
        answers = generate_in_training(self._engine, self.tokenizer, requests, slots)
        return [(each.ids + ([] if each.stop_id is None else [each.stop_id]), each.text) for each in answers]

    def taught_samples(self, count: int) -> Batch:
        shards = [corpus.shards[0] for corpus in self._run.data.dataset.corpora]
        share = min(1.0, count / sum(shard.samples for shard in shards))
        return Batch(sample for shard in shards for sample in shard.spread(share))

    def note(self, event: str, **fields: str) -> None:
        self._run.folder.events.note(self.step, event, **fields)

    def validate(self) -> dict[str, float]:
        self._engine.flush()
        batches = self._run.data.dataset.evaluation(self.config.batch, self.config.eval_tokens)
        return self._run.setup.task.validate(batches, self)

    def probe(self, prompt: str) -> str:
        """A greedy continuation. For a run on conversations, the prompt is a user's turn."""
        tokenizer = self.tokenizer
        ids = tokenizer.start + tokenizer.encode(prompt)
        if self._run.data.dataset.has_conversations:
            ids = Chat(tokenizer).prompt([{"role": "user", "content": prompt}])
        seq = min(self._run.setup.model_config.max_seq_len, len(ids) + _PROBING.max_tokens)
        self._engine.flush()
        generator = Generator(self._engine, tokenizer, seq, streaming=True)
        return "".join(as_text(tokenizer, ids, generator.stream(Request(ids[-seq:], _PROBING, tokenizer.stop_ids))))
