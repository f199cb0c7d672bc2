"""Which tokens make up each batch. Shapes: B = sequences, S = their length."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shoestring.data.token_files import TokenFile
from shoestring.settings.randomness import derive_seed

IGNORED = -1


class Batch(NamedTuple):
    ids_BS: np.ndarray
    targets_BS: np.ndarray  # IGNORED where there is nothing to learn
    positions_BS: np.ndarray  # from 0 in each stretch of tokens that see each other

    @property
    def supervised(self) -> int:
        return int((self.targets_BS != IGNORED).sum())


def batch_of(windows: Sequence[np.ndarray], seq: int) -> Batch:
    """Each window has one token more than its inputs. A short one is padded."""
    ids_BS, targets_BS = (
        np.zeros((len(windows), seq), np.int64),
        np.full((len(windows), seq), IGNORED, np.int64),
    )
    for row, window in enumerate(windows):
        ids_BS[row, : len(window) - 1], targets_BS[row, : len(window) - 1] = window[:-1], window[1:]
    return Batch(ids_BS, targets_BS, np.tile(np.arange(seq, dtype=np.int64), (len(windows), 1)))


def permuted(index: int, size: int, key: int) -> int:
    """A permutation of range(size) that needs no table: a Feistel network, repeated until it lands inside."""
    half = (max(size - 1, 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            left, right = right, left ^ (derive_seed(key, turn, right) & mask)
        index = left << half | right
        if index < size:
            return index


class Sampler:
    """Sequences without replacement, shard after shard. Its whole state is the position given to it."""

    def __init__(self, shards: Sequence[TokenFile], seq: int, seed: int) -> None:
        self._shards, self._seq, self._seed = shards, seq, seed
        self._starts = [0, *itertools.accumulate(shard.count // seq for shard in shards)]

    def _window(self, position: int) -> np.ndarray:
        epoch, index = divmod(position, self._starts[-1])
        number = bisect.bisect_right(self._starts, index) - 1
        shard, key = self._shards[number], derive_seed(self._seed, "order", epoch, number)
        window = permuted(index - self._starts[number], shard.count // self._seq, key)
        return shard.read(key % shard.count + window * self._seq, self._seq + 1)  # each epoch cuts elsewhere

    def batch(self, position: int, size: int) -> Batch:
        return batch_of([self._window(position + row) for row in range(size)], self._seq)


def evaluation_batches(tokens: TokenFile, seq: int, size: int, limit: int | None) -> Iterator[Batch]:
    """Predict every token once, or about `limit` of them in windows spread evenly over the file."""
    total = -(-tokens.count // seq)
    count = total if limit is None else min(total, max(1, limit // seq))
    for first in range(0, count, size):
        starts = [i * total // count * seq for i in range(first, min(count, first + size))]
        yield batch_of([tokens.read(start - 1, min(seq, tokens.count - start) + 1) for start in starts], seq)
