"""Giving a text, or a pair of texts, a label, several labels or a number.

In a file of tokens, each text is an example whose taught words are its target. Shapes: B = texts, V = labels.
"""

from __future__ import annotations

import functools
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoestring.data.chat.examples import LAST, SUPERVISED, WORD, Examples, example_bounds
from shoestring.data.keyword_search import KeywordSearch
from shoestring.data.readers.layouts.inputs import Passage, TextInput
from shoestring.data.readers.layouts.labels import as_number, class_names, has_several_labels, label_key
from shoestring.data.readers.recognition import holds_labels, holds_written_labels
from shoestring.data.readers.records import MOST_LABELS, BadRecord, Conversation, Labelled
from shoestring.data.sampling.batches import IGNORED, Batch, Overlong, Sample
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import DatasetScan, Part, TextChunk
from shoestring.errors import InputError
from shoestring.runs.record import HeadKind
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import Settings
from shoestring.tasks.evaluation import Evaluation
from shoestring.tasks.heads.head_task import HeadTask, Judgement, Verdict, evaluation_with, framing_of, with_types
from shoestring.tasks.heads.targets import Targets, targets_of
from shoestring.tasks.task import Defaults, ModelInTraining, Task, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig
    from shoestring.models.stage import Model
    from shoestring.objectives.objective import Objective

_HEADS: dict[str, HeadKind] = {  # by --problem-type
    "single-label": "sequence_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}
_BETWEEN = LAST - 1  # in a file of tokens, it parts the two texts of a pair
_MOST_FRACTIONAL_CLASSES = 5  # such as 1.1, 1.2 and 2.1; more such labels are measurements
_FEWEST_WHOLE_NUMBERS = 20  # that are measurements, if few texts share one
_FORMATTED = re.compile(r"[-($€£]*\s?\d+([,.\s]\d{3})*([,.]\d+)?\s?[-)%€]?")  # such as 1,5 or $1,200
log = logging.getLogger(__name__)


class ClassifierInput:
    """An encoder is read at its first token, and a decoder at its last."""

    def __init__(self, tokenization: Tokenization) -> None:
        self._tokenizer = tokenization.tokenizer
        self._model = tokenization.model
        self.framing = framing_of(tokenization)

    def sample(self, ids: Sequence[int], second: Sequence[int] | None, label: int = 0) -> Sample:
        framed, second_text = (self.framing.single(ids), None) if second is None else self.framing.pair(ids, second)
        targets_S = np.full(len(framed), IGNORED)
        targets_S[0 if self._model.is_encoder else -1] = label
        return with_types(Sample(np.array(framed, np.int64), targets_S), second_text, self._model)

    def encode(self, item: TextInput) -> tuple[list[int], list[int] | None]:
        return self._tokenizer.encode(item.text), None if item.second is None else self._tokenizer.encode(item.second)

    def logits(self, runner: ModelRunner, items: Iterable[TextInput]) -> np.ndarray:
        passes = runner.outputs_in_passes(self.sample(*self.encode(item)) for item in items)
        return np.concatenate([logits.double().numpy() for logits in passes])


class LabelPreprocessor:
    def __init__(self, tokenization: Tokenization) -> None:
        self._tokenizer = tokenization.tokenizer
        self._classifier_input = ClassifierInput(tokenization)
        self._targets = targets_of(tokenization.model)
        self._skip_bad = bool(tokenization.settings.skip_bad)
        self._skips = tokenization.settings.overlong == "skip"
        model = tokenization.model
        kind = "labels" if model.head == "sequence_classification" else model.head
        self.dtype: np.dtype[np.unsignedinteger] = WORD
        self.cache_key: tuple[object, ...] = (self._tokenizer.fingerprint, kind, list(model.labels), self._skip_bad)

    def _second(self, record: Labelled) -> list[int]:
        """There is a word between the two for each special token that a pair has more, so that lengths hold."""
        if record.text_pair is None:
            return []
        framing = self._classifier_input.framing
        return [_BETWEEN] * max(1, framing.pair_extra - framing.extra) + self._tokenizer.encode(record.text_pair)

    def encode(self, pieces: Sequence[TextChunk]) -> Iterable[list[int]]:
        for piece, ids in zip(pieces, self._tokenizer.encode_all([piece.text for piece in pieces]), strict=True):
            record = piece.conversation
            assert record
            if not isinstance(record, Labelled):
                raise InputError(f"{record.place} is a conversation, and has no label.\nGive texts with labels.")
            try:
                words = [*ids, *self._second(record), *(word | SUPERVISED for word in self._targets.words(record))]
                words[-1] |= LAST
            except BadRecord as bad:
                if not self._skip_bad:
                    raise bad.at(record.place) from None
                log.warning("Skipped %s: %s.", record.place, bad.cause)
                words = []
            yield words

    def open(self, path: Path) -> LabelledTexts:
        return LabelledTexts(path, self._classifier_input, self._targets, skips=self._skips)


class LabelledTexts(Examples):
    def __init__(self, path: Path, classifier_input: ClassifierInput, targets: Targets[Any], *, skips: bool) -> None:
        self.path = path
        self._classifier_input = classifier_input
        self._targets = targets
        framing = classifier_input.framing
        starts, labels, _ = example_bounds(path)
        wanted = np.maximum(labels - starts, 1) + framing.extra
        is_overlong = labels - starts > framing.max_text_tokens
        self.usable = ~(is_overlong & skips)
        lengths = np.minimum(wanted, framing.max_text_tokens + framing.extra)[self.usable]
        self.samples = len(lengths)
        self.tokens = int(lengths.sum())
        self.longest = int(lengths.max(initial=0))
        self.overlong = Overlong(
            int(is_overlong[self.usable].sum()), len(wanted) - len(lengths), int(wanted.max(initial=0))
        )

    def sample(self, index: int, key: int = 0) -> Sample:
        start, target, stop = map(int, _bounds(self)[:, index])
        words = (np.fromfile(self.path, WORD, stop - start, offset=start * WORD.itemsize) & (LAST - 1)).tolist()
        ids = words[: target - start]
        second = None
        if _BETWEEN in ids:
            between = ids.index(_BETWEEN)
            second = ids[between + ids.count(_BETWEEN) :]
            ids = ids[:between]
        label, extras = self._targets.of_words(words[target - start :])
        return self._classifier_input.sample(ids, second, label).with_extras(**extras)


_bounds = functools.lru_cache(maxsize=16)(
    lambda file: example_bounds(file.path)[:, file.usable]
)  # of the shards in use


def _require_labels(has_plain_text: object) -> None:
    if has_plain_text:
        raise InputError(
            "a classifier needs a label for every text, and the data has text without.\n"
            "Give tables or JSONL with the columns text and label, or name them: --columns text=A,label=B."
        )


def _numbers(labels: Counter[str]) -> Counter[float]:
    found = Counter[float]()
    for label, count in labels.items():
        if (number := as_number(label)) is not None:
            found[number] += count
    return found


def _are_measurements(labels: Counter[str]) -> bool:
    """Class numbers, and ratings from 1 to 5, are not. The labels that are no plain numbers are then bad records."""
    numbers = _numbers(labels)
    formatted = {
        label: count for label, count in labels.items() if _FORMATTED.fullmatch(label) and as_number(label) is None
    }
    if numbers.total() + sum(formatted.values()) < 0.9 * labels.total():
        return False
    if formatted or any(number % 1 for number in numbers):
        return len(numbers) + len(formatted) > _MOST_FRACTIONAL_CLASSES
    return len(numbers) >= max(_FEWEST_WHOLE_NUMBERS, numbers.total() / 2)


def _problem_type(scan: DatasetScan, base: ModelConfig) -> str:
    """A model that is a classifier already keeps its kind, if the labels allow."""
    stats = scan.stats
    known = set(map(label_key, base.labels))
    if has_several_labels(stats, base.labels):
        log.info("Some texts have several labels, so each label is learned as a yes or no of its own.")
        return "multi-label"
    if base.head in _HEADS.values() and base.head != "regression" and known & set(map(label_key, stats.labels)):
        return next(name for name, head in _HEADS.items() if head == base.head)
    if _are_measurements(stats.labels) or (base.head == "regression" and _numbers(stats.labels)):
        log.info(
            "The labels are numbers, so the model learns to give one. If they are classes: --problem-type single-label"
        )
        return "regression"
    return "single-label"


def _target_scale(labels: Counter[str], model: ModelConfig) -> dict[str, float]:
    """A decoder's head has no bias that could take the mean."""
    if len(numbers := _numbers(labels)) < 2:
        example = next(iter(labels), "")
        raise InputError(
            f"a regression needs two or more plain numbers, and the labels are such as {example!r:.40}.\n"
            "Write them like 1234.5, or train with --problem-type single-label."
        )
    values = np.array(list(numbers))
    counts = list(numbers.values())
    mean = float(np.average(values, weights=counts)) if model.is_encoder else 0.0
    std = math.sqrt(np.average((values - mean) ** 2, weights=counts))
    return {"target_mean": mean, "target_std": float(f"{std:.4g}")}


class Classification(HeadTask):
    head = "sequence_classification"
    other_heads = ("multi_label_classification", "regression")
    records = "labelled"
    model_description = "is a classifier"
    data_description = "labelled texts"
    takes_over_from = ("masked_lm", "token_classification", "embedding")
    settings = (*Task.settings, "problem_type", "target_mean", "target_std")
    main_scores = ("spearman", "f1", "accuracy")
    needs_an_encoder = False
    takes_pairs = True

    def recognises(self, settings: Settings, head: HeadKind | None) -> bool:
        """An embedding model learns to search labelled texts, unless `synth` has labelled them for a student."""
        return holds_written_labels(settings) if head == "embedding" else holds_labels(settings)

    def head_for(self, settings: Settings) -> HeadKind:
        return _HEADS[settings.problem_type or "single-label"]

    def traits(self, scan: DatasetScan, settings: Settings, model: ModelConfig) -> Mapping[str, Any]:
        """A branch keeps the head that it has, and so does a regression that is fine-tuned."""
        if settings.format:
            return {}
        problem_type = settings.problem_type or _problem_type(scan, model)
        if problem_type != "regression" and (settings.target_mean or settings.target_std):
            raise InputError("--target-mean and --target-std are for a regression.\nAdd --problem-type regression.")
        is_new = problem_type == "regression" and model.head != "regression"
        return {"problem_type": problem_type} | (_target_scale(scan.stats.labels, model) if is_new else {})

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        return Defaults(data.traits)

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        super().check(config, model, base)
        if config.target_mean and not model.is_encoder:
            raise InputError("a decoder's head has no bias for --target-mean.\nLeave it out.")
        if (config.target_mean or config.target_std) and base and base.head == "regression":
            raise InputError(f"{config.model} has its own scale.\nLeave out --target-mean and --target-std.")

    def labels(self, scan: DatasetScan | None, known: tuple[str, ...], head: HeadKind) -> tuple[str, ...]:
        """A classifier that is fine-tuned keeps its labels, unless the data has none of them. New ones come last."""
        if scan is None:
            return known or ("", "")
        _require_labels(not scan.stats.labels or scan.size(Part()))
        if head == "regression":
            return known if len(known) == 1 else ("value",)
        found = set(class_names(scan.stats, known, splits=head == "multi_label_classification").values())
        kept = known if found & set(known) else ()
        new = tuple(sorted(found - set(known), key=lambda label: (len(label) * label.isdecimal(), label)))
        fewest = 1 if head == "multi_label_classification" else 2
        if len(scan.stats.labels) > MOST_LABELS or len(kept + new) < fewest:
            count = f"only the label {new[0]!r}" if len(kept + new) < 2 else f"over {MOST_LABELS:,} labels"
            raise InputError(
                f"the data has {count}.\nCheck which column has them, and name it: --columns text=A,label=B."
            )
        listed = ", ".join(new[:8]) + (", ..." if new[8:] else ".")
        if not kept:
            log.info("The data has %d labels: %s", len(new), listed)
        elif new:
            log.info("The model keeps its %d labels, and gains %d: %s", len(kept), len(new), listed)
        return kept + new

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        _require_labels(not part.is_chat)
        return LabelPreprocessor(tokenization)

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.pointwise import BinaryCrossEntropy, SquaredError

        if config.problem_type == "multi-label":
            return BinaryCrossEntropy()
        if config.problem_type == "regression":
            return SquaredError()
        return super().objective(config, model, teacher, processes)

    def validate(self, batches: Iterable[Batch], model: ModelInTraining) -> dict[str, float]:
        """A run of an earlier release has no problem type, and goes on choosing its best checkpoint by the loss."""
        row = super().validate(batches, model)
        return {name: value for name, value in row.items() if name != "val_score" or model.config.problem_type}

    def score(
        self,
        runner: ModelRunner,
        batches: Iterable[Batch],
        tokenization: Tokenization,
        passages: Sequence[Passage] = (),
    ) -> Evaluation:
        targets = targets_of(tokenization.model)
        expected = []
        found = []
        nats = 0.0
        for batch in batches:
            for sample, logits_V in zip(batch, runner.logits(batch).double().numpy(), strict=True):
                expected.append(targets.of_sample(sample))
                found.append(targets.of_logits(logits_V))
                nats += targets.loss(logits_V, sample)
        return evaluation_with(targets.scores(expected, found), nats / len(found), len(found))

    def judge(
        self,
        runner: ModelRunner | None,
        tokenization: Tokenization,
        records: Sequence[Conversation],
        taught: Sequence[Conversation],
    ) -> Judgement:
        """The keyword search answers with the label of the nearest taught text."""
        targets = targets_of(tokenization.model)
        asked = targets.readable(records)
        if runner:
            items = (TextInput(record.text, record.text_pair) for record in asked)
            classifier_input = ClassifierInput(tokenization._replace(seq=min(tokenization.seq, runner.seq)))
            found = list(map(targets.of_logits, classifier_input.logits(runner, items)))
        else:
            known = targets.readable(taught)
            search = KeywordSearch(map(_both_texts, known))
            found = [targets.of_record(known[search.scores(_both_texts(record)).argmax()]) for record in asked]
        expected = list(map(targets.of_record, asked))
        verdicts = []
        confusions = Counter[tuple[str, str]]()
        for record, wanted, given in zip(asked, expected, found, strict=True):
            is_right = targets.is_right(wanted, given, expected)
            verdicts.append(Verdict(_both_texts(record), targets.shown(wanted), targets.shown(given), is_right))
            confusions.update(targets.confusions(wanted, given))
        return Judgement(targets.scores(expected, found), verdicts, confusions)

    def outputs(self, model: ModelConfig) -> tuple[str, ...]:
        return targets_of(model).outputs

    def input_length(self, tokenization: Tokenization, item: TextInput) -> int:
        classifier_input = ClassifierInput(tokenization)
        ids, second = classifier_input.encode(item)
        if second is None:
            return max(1, len(ids)) + classifier_input.framing.extra
        return max(1, len(ids) + len(second)) + classifier_input.framing.pair_extra

    def predict(
        self, runner: ModelRunner, tokenization: Tokenization, items: Sequence[TextInput]
    ) -> list[dict[str, Any]]:
        return list(map(targets_of(tokenization.model).prediction, ClassifierInput(tokenization).logits(runner, items)))


def _both_texts(record: Labelled) -> str:
    return record.text if record.text_pair is None else f"{record.text}\n{record.text_pair}"
