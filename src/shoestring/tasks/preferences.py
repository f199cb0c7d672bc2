"""Learning from preference pairs (DPO, ORPO), and from answers that are rated good or bad (KTO).

In a file of tokens, a pair is its chosen and its rejected answer. A rated answer is followed by 1 if it is good, or 0.
"""

from __future__ import annotations

import copy
import logging
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoestring.data.chat.examples import SUPERVISED, ChatPreprocessor, Examples, as_sample
from shoestring.data.chat.paired_examples import PairedExamples, as_example
from shoestring.data.chat.template import Chat
from shoestring.data.readers.recognition import is_preference_data
from shoestring.data.readers.records import Conversation, PreferenceExample
from shoestring.data.sampling.batches import Batch, Sample
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import DatasetScan, Part
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.runs.record import HeadKind
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import Settings
from shoestring.tasks.evaluation import Evaluation, evaluation_of
from shoestring.tasks.post_training import PostTraining
from shoestring.tasks.task import Defaults, ModelInTraining, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig
    from shoestring.models.stage import Model
    from shoestring.objectives.objective import Objective

log = logging.getLogger(__name__)


class Pairs(PairedExamples):
    def __init__(self, path: Path, seq: int, *, skips: bool) -> None:
        super().__init__(path, seq, skips=skips, are_both_sequences=True)

    def sample(self, index: int, key: int = 0) -> Sample:
        chosen, rejected = (as_sample(words[: self.seq + 1]) for words in self.examples(index))
        return chosen.with_extras(rejected=rejected)


class RatedAnswers(PairedExamples):
    def sample(self, index: int, key: int = 0) -> Sample:
        """Its prompt also comes with the answer of a far-away record, by which KTO measures the model's drift."""
        words, label = self.examples(index)
        far = self.examples((index + self.samples // 2) % self.samples)[0]
        mismatched = np.concatenate([words[words < SUPERVISED], far[far >= SUPERVISED]])[: self.longest + 1]
        weight = 1.0 if label[0] & 1 else -1.0
        return as_sample(words[: self.seq + 1]).with_extras(weight=weight, mismatched=as_sample(mismatched))


class PreferencePreprocessor(ChatPreprocessor):
    def __init__(self, chat: Chat, tokenization: Tokenization, *, as_pairs: bool) -> None:
        super().__init__(chat, tokenization.seq, tokenization.settings)
        self._as_pairs = as_pairs
        self.cache_key += ("pairs" if as_pairs else "kto",)

    def words(self, conversation: Conversation) -> list[int]:
        assert isinstance(conversation, PreferenceExample)
        first = super().words(conversation)
        if conversation.rejected is None:
            return first + as_example([conversation.is_good])
        second = super().words(replace(conversation, messages=conversation.rejected))
        return first + second if self._as_pairs else first + as_example([1]) + second + as_example([0])

    def open(self, path: Path) -> Examples:
        return (Pairs if self._as_pairs else RatedAnswers)(path, self._seq, skips=self._skips)


class _PreferenceTask(PostTraining):
    settings: tuple[str, ...] = (*PostTraining.settings, "beta")

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        return Defaults(lr_factor=1 / 8)

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        return PreferencePreprocessor(self.chat(part, tokenization), tokenization, as_pairs=self.records == "pairs")

    def validate(self, batches: Iterable[Batch], model: ModelInTraining) -> dict[str, float]:
        """The objective's own loss and accuracy."""
        from shoestring.objectives.sequences import SequenceObjective

        runner = model.runner
        objective = runner.objective
        assert isinstance(objective, SequenceObjective)
        loss = right = terms = 0.0
        for batch in batches:
            prepared = objective.prepare(batch, model).batch
            terms += objective.count_terms(prepared)
            for part in runner.at_head(prepared, None):
                loss += objective.loss(runner.model.head, part)
                right += part.measures["accuracy"]
        return {"val_loss": loss / terms, "val_accuracy": right / terms}


class KTOTask(_PreferenceTask):
    records = "rated"
    settings = (*_PreferenceTask.settings, "sft_weight")

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.preferences import KTO

        return KTO(config.beta or 0, config.sft_weight or 0)

    def labels(self, scan: DatasetScan | None, known: tuple[str, ...], head: HeadKind) -> tuple[str, ...]:
        if scan and len(scan.stats.verdicts) == 1:
            log.warning(
                "Every answer is %s, so there is no accuracy to report: a model that makes all answers %s would score "
                "100%%. KTO works best with both kinds.",
                *(("good", "likelier") if scan.stats.verdicts[True] else ("bad", "less likely")),
            )
        return ()

    def validate(self, batches: Iterable[Batch], model: ModelInTraining) -> dict[str, float]:
        """The accuracy is the mean of that on good and that on bad answers, so moving all one way scores a half."""
        from shoestring.objectives.sequences import SequenceObjective

        runner = model.runner
        objective = copy.copy(runner.objective)
        assert isinstance(objective, SequenceObjective)
        objective.measure_names = ("accuracy",)
        loss = 0.0
        right = {True: 0.0, False: 0.0}
        answers = Counter[bool]()
        for batch in batches:
            prepared = objective.prepare(batch, model).batch
            for is_good in right:
                samples = Batch(sample for sample in prepared if (sample.extras["weight"] > 0) == is_good)
                answers[is_good] += len(samples)
                for part in runner.at_head(samples, None) if samples else ():
                    loss += objective.loss(runner.model.head, part)
                    right[is_good] += part.measures["accuracy"]
        scores = {"val_loss": loss / answers.total()}
        if all(answers.values()):
            scores["val_accuracy"] = statistics.fmean(right[kind] / answers[kind] for kind in right)
        return scores


class ORPOTask(_PreferenceTask):
    records = "pairs"
    sequences_per_record = 2

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.preferences import ORPO

        return ORPO(config.beta or 0)


class DPOTask(_PreferenceTask):
    records = "pairs"
    sequences_per_record = 2
    data_description = "preference pairs"
    takes_over_from = ("causal_lm",)
    settings = (*_PreferenceTask.settings, "sft_weight")

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.preferences import DPO

        return DPO(config.beta or 0, config.sft_weight or 0)

    def recognises(self, settings: Settings, head: HeadKind | None) -> bool:
        return is_preference_data(settings)

    def evaluate(
        self, runner: ModelRunner, batches: Iterable[Batch], tokenizer: Tokenizer, step: int | None = None
    ) -> Evaluation:
        """How often the chosen answer is the likelier, in all and for each of its bytes. The loss is the chosen's."""
        from shoestring.objectives.preferences import unpaired

        nats = 0.0
        tokens = size = right = right_by_length = pairs = 0
        for batch in batches:
            samples = unpaired(batch)
            log_probs_P2 = runner.sequence_log_probs(samples).numpy().reshape(-1, 2)
            sizes_P2 = np.reshape([tokenizer.byte_counts[Batch([each]).targets].sum() for each in samples], (-1, 2))
            right += int((np.diff(log_probs_P2) < 0).sum())
            right_by_length += int((np.diff(log_probs_P2 / np.maximum(sizes_P2, 1)) < 0).sum())
            pairs += len(batch)
            nats -= float(log_probs_P2[:, 0].sum())
            tokens += len(batch.targets)
            size += int(sizes_P2[:, 0].sum())
        return evaluation_of(nats, tokens, size, right / pairs, right_by_length / pairs)
