"""Conversations as a file of tokens. Each has 32 bits: its id, whether it is taught, and whether an example ends."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from shoestring.data.chat.template import Chat
from shoestring.data.readers.records import BadRecord, Conversation
from shoestring.data.sampling.batches import IGNORED, Overlong, Sample, spread_indices
from shoestring.data.scan import TextChunk
from shoestring.settings.schema import Settings

SUPERVISED = 1 << 31
LAST = 1 << 30
WORD = np.dtype("<u4")
_SCAN = 2**18  # tokens looked through at once
log = logging.getLogger(__name__)


class ChatPreprocessor:
    def __init__(self, chat: Chat, seq: int, settings: Settings) -> None:
        self._chat = chat
        self._seq = seq
        self._skip_bad = skip_bad = bool(settings.skip_bad)
        self._skips = settings.overlong == "skip"
        self.dtype: np.dtype[np.unsignedinteger] = WORD
        names = sorted((key, value) for key, value in chat.tokenizer.config.items() if key.endswith("_token"))
        self.cache_key: tuple[object, ...] = (
            chat.tokenizer.fingerprint,
            chat.source,
            chat.stop_ids,
            names,
            seq,
            skip_bad,
        )

    def words(self, conversation: Conversation) -> list[int]:
        words: list[int] = []
        for example in self._chat.examples(conversation, self._seq):
            words += (index | SUPERVISED * flag for index, flag in zip(*example, strict=True))
            words[-1] |= LAST
        return words

    def encode(self, pieces: Sequence[TextChunk]) -> Iterable[list[int]]:
        for piece in pieces:
            assert piece.conversation
            try:
                words = self.words(piece.conversation)
            except BadRecord as bad:
                if not self._skip_bad:
                    raise bad.at(piece.conversation.place) from None
                log.warning("Skipped %s: %s.", piece.conversation.place, bad.cause)
                words = []
            yield words

    def open(self, path: Path) -> "Examples":
        return Examples(path, self._seq, skips=self._skips)


def example_bounds(path: Path) -> np.ndarray:
    """For each example: where it starts, where its first taught token is, and where it stops."""
    stops = [np.zeros(1, np.int64)]
    answer_starts = [np.zeros(0, np.int64)]
    for at in range(0, path.stat().st_size // WORD.itemsize, _SCAN):
        words = np.fromfile(path, WORD, _SCAN, offset=at * WORD.itemsize)
        stops.append(at + 1 + np.flatnonzero(words & LAST))
        is_supervised = words >= SUPERVISED
        follows_on = np.concatenate([[False], is_supervised[:-1] & (words[:-1] & LAST == 0)])
        answer_starts.append(at + np.flatnonzero(is_supervised & ~follows_on))
    bounds = np.concatenate(stops)
    firsts = np.concatenate(answer_starts)
    return np.stack([bounds[:-1], firsts[np.searchsorted(firsts, bounds[:-1])], bounds[1:]])


def as_sample(words: np.ndarray) -> Sample:
    ids = words.astype(np.int64) & (LAST - 1)
    return Sample(ids[:-1], np.where(words[1:] >= SUPERVISED, ids[1:], IGNORED))


class Examples:
    """One that is too long is cut at its end. It is left out if it `skips`, or if nothing would be left to learn."""

    def __init__(self, path: Path, seq: int, *, skips: bool = False) -> None:
        self.path = path
        self._skips = skips
        self._seq = seq
        starts, firsts, stops = example_bounds(path)
        lengths = stops - starts - 1
        usable = self._usable(starts, firsts, stops)
        self.samples = int(usable.sum())
        self.tokens = int(np.minimum(lengths[usable], seq).sum())
        self.overlong = Overlong(int((lengths[usable] > seq).sum()), int((~usable).sum()), int(lengths.max(initial=0)))
        self.longest = min(seq, int(lengths[usable].max(initial=0)))

    def _usable(self, starts: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        usable: np.ndarray = (stops - 1 if self._skips else firsts) - starts <= self._seq
        return usable

    def sample(self, index: int, key: int = 0) -> Sample:
        start, count = map(int, _index(self)[:, index])
        return as_sample(np.fromfile(self.path, WORD, count, offset=start * WORD.itemsize))

    def spread(self, share: float) -> Iterator[Sample]:
        return map(self.sample, spread_indices(self.samples, round(share * self.samples)))

    def locate(self) -> np.ndarray:
        starts, firsts, stops = example_bounds(self.path)
        return np.stack([starts, np.minimum(stops - starts, self._seq + 1)])[:, self._usable(starts, firsts, stops)]


_index = functools.lru_cache(maxsize=16)(Examples.locate)  # of the shards in use, never of a whole corpus
