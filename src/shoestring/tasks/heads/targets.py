"""The three kinds of a classifier's target: one label, a set of labels, and a number. Shapes: V = labels."""

from __future__ import annotations

import difflib
import itertools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from shoestring.data.readers.layouts.labels import as_number, label_key, split_labels
from shoestring.data.readers.records import BadRecord, Conversation, Labelled
from shoestring.data.sampling.batches import Sample
from shoestring.tasks.heads.metrics import SetCounts, spearman

if TYPE_CHECKING:
    from shoestring.models.config import ModelConfig

T = TypeVar("T")
_NO_LABEL = "(none)"
_CLOSE = 0.1  # of the targets' range: a number that is off by less is no miss


class Targets(ABC, Generic[T]):
    """T is a target as users know it."""

    outputs: tuple[str, ...]  # the fields of a prediction

    def __init__(self, model: ModelConfig) -> None:
        self._labels = model.labels
        self._numbers = {name: number for number, name in enumerate(model.labels)}
        self._by_key = {label_key(name): name for name in reversed(model.labels)}
        self._scale = model.target_scale

    def _name(self, spellings: Iterable[str]) -> str:
        """The model's own for that label, if it has one."""
        spellings = list(spellings)
        names = (name if name in self._numbers else self._by_key.get(label_key(name)) for name in spellings)
        return next(filter(None, names), spellings[0])

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            nearest = difflib.get_close_matches(name, self._numbers, n=1, cutoff=0)[0]
            raise BadRecord(f"the model has no label {name!r}", f"Correct it; the nearest is {nearest!r}.")
        return self._numbers[name]

    def readable(self, records: Iterable[Conversation]) -> list[Labelled]:
        """Without those that --skip-bad has left out."""
        found = []
        for record in records:
            assert isinstance(record, Labelled)
            try:
                self.of_record(record)
            except BadRecord:
                continue
            found.append(record)
        return found

    @abstractmethod
    def of_record(self, record: Labelled) -> T: ...

    @abstractmethod
    def words(self, record: Labelled) -> list[int]:
        """For a file of tokens: at least one, each below 2**30."""

    @abstractmethod
    def of_words(self, words: list[int]) -> tuple[int, dict[str, Any]]:
        """The target of a sample's supervised token, and its extras."""

    @abstractmethod
    def of_sample(self, sample: Sample) -> T: ...

    @abstractmethod
    def of_logits(self, logits_V: np.ndarray) -> T: ...

    @abstractmethod
    def loss(self, logits_V: np.ndarray, sample: Sample) -> float: ...

    @abstractmethod
    def prediction(self, logits_V: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def scores(self, expected: Sequence[T], found: Sequence[T]) -> dict[str, float]: ...

    def shown(self, target: T) -> str:
        return str(target)

    def is_right(self, expected: T, found: T, everything: Sequence[T]) -> bool:
        return expected == found

    def confusions(self, expected: T, found: T) -> Iterable[tuple[str, str]]:
        return ()


def _accuracy(expected: Sequence[T], found: Sequence[T]) -> float:
    return statistics.fmean(wanted == given for wanted, given in zip(expected, found, strict=True))


class OneLabel(Targets[str]):
    outputs = ("label", "confidence")

    def of_record(self, record: Labelled) -> str:
        if record.several is not None and len(record.several) != 1:
            count = "several labels" if record.several else "no label"
            fix = "Give it one, or train with --problem-type multi-label."
            raise BadRecord(f"the text has {count}, and this classifier gives each text one", fix)
        return self._name(record.accepted or [record.label])

    def words(self, record: Labelled) -> list[int]:
        return [self._number(self.of_record(record))]

    def of_words(self, words: list[int]) -> tuple[int, dict[str, Any]]:
        return words[0], {}

    def of_sample(self, sample: Sample) -> str:
        return self._labels[int(sample.targets_S.max())]

    def of_logits(self, logits_V: np.ndarray) -> str:
        return self._labels[int(logits_V.argmax())]

    def loss(self, logits_V: np.ndarray, sample: Sample) -> float:
        return float(np.logaddexp.reduce(logits_V) - logits_V[sample.targets_S.max()])

    def prediction(self, logits_V: np.ndarray) -> dict[str, Any]:
        return {"label": self.of_logits(logits_V), "confidence": 1 / float(np.exp(logits_V - logits_V.max()).sum())}

    def scores(self, expected: Sequence[str], found: Sequence[str]) -> dict[str, float]:
        return {"accuracy": _accuracy(expected, found)}

    def confusions(self, expected: str, found: str) -> Iterable[tuple[str, str]]:
        return [] if expected == found else [(expected, found)]


class LabelSet(Targets[frozenset[str]]):
    """A label is given if its probability is above a half."""

    outputs = ("labels", "confidences")

    def of_record(self, record: Labelled) -> frozenset[str]:
        labels: Sequence[str] | None = record.several
        if labels is None:
            is_one = self._name([record.label]) in self._numbers
            labels = [record.label] if is_one else split_labels(record.label)
        return frozenset(self._name([label]) for label in labels)

    def words(self, record: Labelled) -> list[int]:
        return [*map(self._number, sorted(self.of_record(record))), 0]  # the last is there even for no labels

    def of_words(self, words: list[int]) -> tuple[int, dict[str, Any]]:
        values_V = np.zeros(len(self._labels))
        values_V[words[:-1]] = 1
        return 0, {"values": values_V}

    def of_sample(self, sample: Sample) -> frozenset[str]:
        return self.of_logits(sample.extras["values"])

    def of_logits(self, logits_V: np.ndarray) -> frozenset[str]:
        return frozenset(itertools.compress(self._labels, logits_V > 0))

    def loss(self, logits_V: np.ndarray, sample: Sample) -> float:
        return float((np.logaddexp(0, logits_V) - logits_V * sample.extras["values"]).mean())

    def prediction(self, logits_V: np.ndarray) -> dict[str, Any]:
        numbers = np.argsort(-logits_V, kind="stable")[: (logits_V > 0).sum()]
        chances = 1 / (1 + np.exp(-logits_V[numbers]))
        return {"labels": [self._labels[number] for number in numbers], "confidences": chances.round(6).tolist()}

    def scores(self, expected: Sequence[frozenset[str]], found: Sequence[frozenset[str]]) -> dict[str, float]:
        counts = SetCounts()
        for wanted, given in zip(expected, found, strict=True):
            counts.add(wanted, given)
        return counts.scores() | {"accuracy": _accuracy(expected, found)}

    def shown(self, target: frozenset[str]) -> str:
        return ", ".join(sorted(target)) or _NO_LABEL

    def confusions(self, expected: frozenset[str], found: frozenset[str]) -> Iterable[tuple[str, str]]:
        return itertools.zip_longest(sorted(expected - found), sorted(found - expected), fillvalue=_NO_LABEL)


class Number(Targets[float]):
    outputs = ("score",)

    def of_record(self, record: Labelled) -> float:
        if (number := as_number(record.label)) is None:
            fix = "Write it like 1234.5, or train with --problem-type single-label."
            raise BadRecord(f"the label {record.label!r:.40} is not a number", fix)
        return number

    def words(self, record: Labelled) -> list[int]:
        return list(np.array([self.of_record(record)], "<f8").view("<u2").tolist())

    def of_words(self, words: list[int]) -> tuple[int, dict[str, Any]]:
        number_1 = np.array(words, "<u2").view("<f8")
        return 0, {"values": (number_1 - self._scale.mean) / self._scale.std}

    def of_sample(self, sample: Sample) -> float:
        return self.of_logits(sample.extras["values"])

    def of_logits(self, logits_V: np.ndarray) -> float:
        return float(logits_V[0] * self._scale.std + self._scale.mean)

    def loss(self, logits_V: np.ndarray, sample: Sample) -> float:
        return float((logits_V[0] - sample.extras["values"][0]) ** 2)

    def prediction(self, logits_V: np.ndarray) -> dict[str, Any]:
        return {"score": float(f"{self.of_logits(logits_V):.8g}")}

    def scores(self, expected: Sequence[float], found: Sequence[float]) -> dict[str, float]:
        return {"spearman": spearman(expected, found), "mae": float(np.abs(np.subtract(expected, found)).mean())}

    def shown(self, target: float) -> str:
        return f"{target:.6g}"

    def is_right(self, expected: float, found: float, everything: Sequence[float]) -> bool:
        return abs(expected - found) <= _CLOSE * (max(everything) - min(everything))


def targets_of(model: ModelConfig) -> Targets[Any]:
    if model.head == "regression":
        return Number(model)
    return LabelSet(model) if model.head == "multi_label_classification" else OneLabel(model)
