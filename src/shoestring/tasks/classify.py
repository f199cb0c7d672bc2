"""Giving a text a label. In a file of tokens, each text is an example whose one taught word is its label."""

from __future__ import annotations

import difflib
import functools
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoestring.data.chat.examples import LAST, SUPERVISED, WORD, Examples, example_bounds
from shoestring.data.readers.layouts.labels import class_names, label_key
from shoestring.data.readers.records import MOST_LABELS, BadRecord, Labelled
from shoestring.data.sampling.batches import IGNORED, Batch, Overlong, Sample
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import DatasetScan, Part, TextChunk
from shoestring.data.tokenizers.encoder_tokens import frame_of
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.settings.run_config import RunConfig
from shoestring.tasks.evaluation import Evaluation, Prediction
from shoestring.tasks.task import Task, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig

log = logging.getLogger(__name__)


class ClassifierInput:
    """An encoder is read at its first token, and a decoder at its last."""

    def __init__(self, tokenization: Tokenization) -> None:
        tokenizer, _, seq, model, _ = tokenization
        add_special_tokens = model.is_encoder
        self._ends = [[index] for index in frame_of(tokenizer)] if add_special_tokens else [tokenizer.start, []]
        self._read_at = 0 if add_special_tokens else -1
        self._blank = [] if add_special_tokens else [tokenizer.end_id]
        self.extra = sum(map(len, self._ends))
        self.max_text_tokens = max(1, seq - self.extra)

    def sample(self, ids: Sequence[int], label: int) -> Sample:
        ids_S = np.array([*self._ends[0], *(ids[: self.max_text_tokens] or self._blank), *self._ends[1]], np.int64)
        targets_S = np.full_like(ids_S, IGNORED)
        targets_S[self._read_at] = label
        return Sample(ids_S, targets_S)


class LabelPreprocessor:
    def __init__(self, tokenization: Tokenization) -> None:
        self._tokenizer = tokenization.tokenizer
        self._classifier_input = ClassifierInput(tokenization)
        self._skip_bad = bool(tokenization.settings.skip_bad)
        self._skips = tokenization.settings.overlong == "skip"
        names = tokenization.model.labels
        self._numbers = {name: number for number, name in enumerate(names)}
        self._by_key = {label_key(name): number for name, number in reversed(self._numbers.items())}
        self.dtype: np.dtype[np.unsignedinteger] = WORD
        self.cache_key: tuple[object, ...] = (self._tokenizer.fingerprint, "labels", list(names), self._skip_bad)

    def _number_of(self, record: Labelled) -> int | None:
        numbers = (
            self._numbers.get(name, self._by_key.get(label_key(name))) for name in record.accepted or [record.label]
        )
        return next((number for number in numbers if number is not None), None)

    def encode(self, pieces: Sequence[TextChunk]) -> Iterable[list[int]]:
        for piece, ids in zip(pieces, self._tokenizer.encode_all([piece.text for piece in pieces]), strict=True):
            record = piece.conversation
            assert record
            if not isinstance(record, Labelled):
                raise InputError(f"{record.place} is a conversation, and has no label.\nGive texts with labels.")
            if (number := self._number_of(record)) is not None:
                yield [*ids, number | SUPERVISED | LAST]
                continue
            nearest = difflib.get_close_matches(record.label, self._numbers, n=1, cutoff=0)[0]
            bad = BadRecord(f"the model has no label {record.label!r}", f"Correct it; the nearest is {nearest!r}.")
            if not self._skip_bad:
                raise bad.at(record.place)
            log.warning("Skipped %s: %s.", record.place, bad.cause)
            yield []

    def open(self, path: Path) -> LabelledTexts:
        return LabelledTexts(path, self._classifier_input, skips=self._skips)


class LabelledTexts(Examples):
    def __init__(self, path: Path, classifier_input: ClassifierInput, *, skips: bool) -> None:
        self.path = path
        self._classifier_input = classifier_input
        starts, labels, _ = example_bounds(path)
        wanted = np.maximum(labels - starts, 1) + classifier_input.extra
        is_overlong = labels - starts > classifier_input.max_text_tokens
        self.usable = ~(is_overlong & skips)
        lengths = np.minimum(wanted, classifier_input.max_text_tokens + classifier_input.extra)[self.usable]
        self.samples = len(lengths)
        self.tokens = int(lengths.sum())
        self.longest = int(lengths.max(initial=0))
        self.overlong = Overlong(
            int(is_overlong[self.usable].sum()), len(wanted) - len(lengths), int(wanted.max(initial=0))
        )

    def sample(self, index: int, key: int = 0) -> Sample:
        start, _, stop = map(int, _bounds(self)[:, index])
        *ids, label = np.fromfile(self.path, WORD, stop - start, offset=start * WORD.itemsize).tolist()
        return self._classifier_input.sample(ids, label & (LAST - 1))


_bounds = functools.lru_cache(maxsize=16)(
    lambda file: example_bounds(file.path)[:, file.usable]
)  # of the shards in use


def _require_labels(has_plain_text: object) -> None:
    if has_plain_text:
        raise InputError(
            "a classifier needs a label for every text, and the data has text without.\n"
            "Give tables or JSONL with the columns text and label, or name them: --columns text=A,label=B."
        )


class Classification(Task):
    head = "sequence_classification"
    records = "labelled"
    min_eval_examples = 500  # an accuracy means little on fewer

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        if model.fully_ternary or model.hadamard:
            raise InputError(
                "a classifier cannot be fully ternary or have the Hadamard transform.\nUse plain --ternary."
            )

    def labels(self, scan: DatasetScan | None, known: tuple[str, ...]) -> tuple[str, ...]:
        """A classifier that is fine-tuned keeps its labels, unless the data has none of them. New ones come last."""
        if scan is None:
            return known or ("", "")
        _require_labels(not scan.stats.labels or scan.size(Part()))
        found = set(class_names(scan.stats, known).values())
        kept = known if found & set(known) else ()
        new = tuple(sorted(found - set(known), key=lambda label: (len(label) * label.isdecimal(), label)))
        if len(scan.stats.labels) > MOST_LABELS or len(kept + new) < 2:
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

    def evaluate(
        self, runner: ModelRunner, batches: Iterable[Batch], tokenizer: Tokenizer, step: int | None = None
    ) -> Evaluation:
        nats = 0.0
        right = 0
        texts = 0
        for batch in batches:
            log_probs = runner.logits(batch).double().log_softmax(1).numpy()
            nats -= float(log_probs[np.arange(len(batch)), batch.targets].sum())
            right += int((log_probs.argmax(1) == batch.targets).sum())
            texts += len(batch)
        return Evaluation(nats / texts, math.exp(min(nats / texts, 700)), None, texts, right / texts)

    def input_length(self, tokenization: Tokenization, text: str) -> int:
        return max(1, len(tokenization.tokenizer.encode(text))) + ClassifierInput(tokenization).extra

    def predict(self, runner: ModelRunner, tokenization: Tokenization, texts: list[str]) -> list[Prediction]:
        classifier_input = ClassifierInput(tokenization)
        labels = tokenization.model.labels
        batch = Batch(classifier_input.sample(ids, 0) for ids in tokenization.tokenizer.encode_all(texts))
        chances, numbers = runner.logits(batch).softmax(1).max(1)
        return list(map(Prediction, texts, (labels[number] for number in numbers.tolist()), chances.tolist()))

    def next_command(self, run: str, *, chats: bool) -> str:
        return f"predict {run} FILE"
