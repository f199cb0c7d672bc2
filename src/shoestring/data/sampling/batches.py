"""Which samples make up each batch. Shapes: S = a sample's tokens, T = those of a micro-batch."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from shoestring.settings.randomness import derive_seed

IGNORED = -1


class Sample(NamedTuple):
    """Tokens that see each other: a window of text, or a conversation."""

    ids_S: np.ndarray
    targets_S: np.ndarray  # IGNORED where there is nothing to learn

    @classmethod
    def of(cls, window: np.ndarray) -> "Sample":
        """A window has one token more than its inputs."""
        return cls(window[:-1].astype(np.int64), window[1:].astype(np.int64))


class Packed(NamedTuple):
    """Samples end to end, with no padding."""

    ids_T: np.ndarray
    targets_T: np.ndarray
    positions_T: np.ndarray  # from 0 in each sample


class Batch(tuple[Sample, ...]):
    @property
    def tokens(self) -> int:
        return sum(len(sample.ids_S) for sample in self)

    @property
    def targets(self) -> np.ndarray:
        """Those that are supervised."""
        targets = np.concatenate([sample.targets_S for sample in self])
        supervised: np.ndarray = targets[targets != IGNORED]
        return supervised

    def packed(self, room: int) -> Iterator[Packed]:
        """Micro-batches of at most `room` tokens, in order."""
        groups, used = list[list[Sample]](), room
        for sample in self:
            if used + len(sample.ids_S) > room:
                groups, used = [*groups, []], 0
            groups[-1].append(sample)
            used += len(sample.ids_S)
        for group in groups:
            columns = zip(*((*sample, np.arange(len(sample.ids_S), dtype=np.int64)) for sample in group), strict=True)
            yield Packed(*map(np.concatenate, columns))


class Samples(Protocol):
    """A file of tokens."""

    samples: int
    tokens: int  # inputs, in all the samples
    longest: int

    def sample(self, index: int, key: int) -> Sample:
        """`key` differs from epoch to epoch."""

    def spread(self, share: float) -> Iterator[Sample]:
        """For evaluating: about that share of the tokens, from all over the file."""


def spread_indices(total: int, count: int) -> list[int]:
    count = min(total, max(1, count))
    return [index * total // count for index in range(count)]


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


def shuffled(index: int, size: int, seed: int, epoch: int, shard: int) -> tuple[int, int]:
    """Which sample of a shard comes at that index, and the key of that epoch's order."""
    key = derive_seed(seed, "order", epoch, shard)
    return permuted(index, size, key), key


def sample_at(shards: Sequence[Samples], position: int, seed: int) -> Sample:
    """Samples without replacement, shard after shard. The position is the sampler's whole state."""
    starts = [0, *itertools.accumulate(shard.samples for shard in shards)]
    epoch, index = divmod(position, starts[-1])
    number = bisect.bisect_right(starts, index) - 1
    return shards[number].sample(*shuffled(index - starts[number], shards[number].samples, seed, epoch, number))


def evaluation_batches(files: Sequence[Samples], size: int, limit: int | None) -> Iterator[Batch]:
    """Predict every token once, or about `limit` of them."""
    share = 1.0 if limit is None else limit / max(1, sum(file.tokens for file in files))
    samples = itertools.chain.from_iterable(file.spread(share) for file in files)
    while batch := Batch(itertools.islice(samples, size)):
        yield batch
