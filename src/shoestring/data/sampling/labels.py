"""Labelled texts for a classifier. In a file of tokens, each is an example whose one taught word is its label."""

import difflib
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from shoestring.data.chat.examples import LAST, TAUGHT, WORD, example_bounds
from shoestring.data.readers.records import BadRecord, Labelled
from shoestring.data.sampling.batches import IGNORED, Sample, Samples, spread_indices
from shoestring.data.sampling.masking import frame_of
from shoestring.data.scan import TextChunk
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.settings.units import counted

log = logging.getLogger(__name__)


class Framing:
    """An encoder is read at its first token, and a decoder at its last."""

    def __init__(self, tokenizer: Tokenizer, seq: int, *, add_special_tokens: bool) -> None:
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
    def __init__(self, tokenizer: Tokenizer, names: Sequence[str], framing: Framing, *, skip_bad: bool) -> None:
        self._tokenizer = tokenizer
        self._framing = framing
        self._skip_bad = skip_bad
        self._numbers = {name: number for number, name in enumerate(names)}
        self.dtype: np.dtype[np.unsignedinteger] = WORD
        self.labels: tuple[object, ...] = (tokenizer.fingerprint, "labels", list(names), skip_bad)

    def encode(self, pieces: Sequence[TextChunk]) -> Iterable[list[int]]:
        for piece, ids in zip(pieces, self._tokenizer.encode_all([piece.text for piece in pieces]), strict=True):
            record = piece.conversation
            assert record
            if not isinstance(record, Labelled):
                raise InputError(f"{record.place} is a conversation, and has no label.\nGive texts with labels.")
            if record.label in self._numbers:
                yield [*ids, self._numbers[record.label] | TAUGHT | LAST]
                continue
            nearest = difflib.get_close_matches(record.label, self._numbers, n=1, cutoff=0)[0]
            bad = BadRecord(f"the model has no label {record.label!r}", f"Correct it; the nearest is {nearest!r}.")
            if not self._skip_bad:
                raise bad.at(record.place)
            log.warning("Skipped %s: %s.", record.place, bad.cause)
            yield []

    def open(self, path: Path) -> "LabelledTexts":
        return LabelledTexts(path, self._framing)


class LabelledTexts:
    """A text that is too long is cut at its end."""

    def __init__(self, path: Path, framing: Framing) -> None:
        self.path = path
        self._framing = framing
        starts, labels, _ = example_bounds(path)
        lengths = np.clip(labels - starts, 1, framing.max_text_tokens) + framing.extra
        self.samples = len(starts)
        self.tokens = int(lengths.sum())
        self.longest = int(lengths.max(initial=0))
        self.cut = int((labels - starts > framing.max_text_tokens).sum())

    def sample(self, index: int, key: int = 0) -> Sample:
        start, _, stop = map(int, _index(self)[:, index])
        *ids, label = np.fromfile(self.path, WORD, stop - start, offset=start * WORD.itemsize).tolist()
        return self._framing.sample(ids, label & (LAST - 1))

    def spread(self, share: float) -> Iterator[Sample]:
        return map(self.sample, spread_indices(self.samples, round(share * self.samples)))


@functools.lru_cache(maxsize=16)
def _index(file: LabelledTexts) -> np.ndarray:
    return example_bounds(file.path)


def report_label_cuts(files: Sequence[Samples], seq: int, purpose: str) -> None:
    if cut := sum(file.cut for file in files if isinstance(file, LabelledTexts)):
        log.warning("%s cut off at %d tokens; --seq sets that.", counted(cut, f"{purpose} text"), seq)
