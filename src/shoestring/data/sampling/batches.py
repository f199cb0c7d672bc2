"""Which samples make up each batch. Shapes: S = a sample's tokens, T = those of a micro-batch."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from shoestring.randomness import derive_seed

IGNORED = -1
DATA = "data"  # the source of the samples that come from the user's data
REPLAY = "replay"  # and of those that hold a model to its base
# Extras that more than one task has.
COMPANIONS = "companions"  # further samples of the same record, which follow it in a batch
RECORD = "record"  # in evaluation, that the sample was made from
SECOND_TEXT = "second_text"  # the position at which a pair's tokens of type 1 begin
ROW = "row"  # its index in the step's whole batch, for an objective that needs all of that


class Sample(NamedTuple):
    """Tokens that see each other: a window of text, or a conversation."""

    ids_S: np.ndarray
    targets_S: np.ndarray  # IGNORED where there is nothing to learn
    source: str = DATA  # each source has its own term of the loss
    extras: Mapping[str, Any] = {}  # what its objective needs beside the tokens, such as "rejected" or "advantage"

    def with_extras(self, **extras: object) -> "Sample":
        return self._replace(extras={**self.extras, **extras})

    @classmethod
    def of(cls, window: np.ndarray) -> "Sample":
        """A window has one token more than its inputs."""
        return cls(window[:-1].astype(np.int64), window[1:].astype(np.int64))


class PackedBatch(NamedTuple):
    """A micro-batch: samples end to end, with no padding.

    A sample that begins with the same tokens as the one before it may leave them out. Its positions then start at
    the number of tokens left out, and attention takes those tokens from the sample before.
    """

    ids_T: np.ndarray
    targets_T: np.ndarray
    positions_T: np.ndarray  # of each token in its sample
    samples: tuple[Sample, ...]
    shared: tuple[int, ...]  # for each sample, how many of its first tokens are left out

    @classmethod
    def of(cls, samples: Sequence[Sample], *, share_prefixes: bool = False) -> "PackedBatch":
        shared = _shared_lengths(samples) if share_prefixes else [0 for _ in samples]
        pairs = list(zip(samples, shared, strict=True))
        return cls(
            np.concatenate([sample.ids_S[start:] for sample, start in pairs]),
            np.concatenate([sample.targets_S[start:] for sample, start in pairs]),
            np.concatenate([np.arange(start, len(sample.ids_S), dtype=np.int64) for sample, start in pairs]),
            tuple(samples),
            tuple(shared),
        )

    def dropout_seeds(self, seed: int) -> np.ndarray:
        """One for each token, from its sample's tokens and its position: so the micro-batch changes none."""
        keys = [derive_seed(seed, xxhash.xxh3_64_intdigest(sample.ids_S.tobytes())) % 2**32 for sample in self.samples]
        keys_T = np.repeat(keys, [len(sample.ids_S) for sample in self.samples])
        seeds_T: np.ndarray = (keys_T + self.positions_T * 0x85EBCA6B).astype(np.int32)
        return seeds_T

    def token_types(self) -> np.ndarray | None:
        """None if all are 0."""
        if not any(SECOND_TEXT in sample.extras for sample in self.samples):
            return None
        lengths = [len(sample.ids_S) for sample in self.samples]
        starts = [sample.extras.get(SECOND_TEXT, len(sample.ids_S)) for sample in self.samples]
        types_T: np.ndarray = (self.positions_T >= np.repeat(starts, lengths)).astype(np.int64)
        return types_T

    def token_indices(self) -> Iterator[np.ndarray]:
        """For each sample, where all its tokens lie, the shared ones included."""
        indices_S = np.empty(0, np.int64)
        first = 0
        for sample, start in zip(self.samples, self.shared, strict=True):
            stop = first + len(sample.ids_S) - start
            indices_S = np.concatenate([indices_S[:start], np.arange(first, stop)])
            yield indices_S
            first = stop


def shared_length(before: Sample, sample: Sample) -> int:
    """How many first tokens `sample` can take from `before`. It keeps those with a target, and at least one."""
    most = min(len(before.ids_S), len(sample.ids_S) - 1)
    is_own = (before.ids_S[:most] != sample.ids_S[:most]) | (sample.targets_S[:most] != IGNORED)
    return int(is_own.argmax()) if is_own.any() else most


def _shared_lengths(samples: Sequence[Sample]) -> list[int]:
    return [0, *itertools.starmap(shared_length, itertools.pairwise(samples))]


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

    @property
    def common_prefix(self) -> int:
        """How many first tokens all the samples can share."""
        return min(_shared_lengths(self)[1:], default=0)

    def of_source(self, source: str) -> "Batch":
        return Batch(sample for sample in self if sample.source == source)

    def groups(self, size: int) -> list[tuple[Sample, ...]]:
        """The data's samples in consecutive groups of that size, and then each other sample by itself."""
        own = self.of_source(DATA)
        others = [(sample,) for sample in self if sample.source != DATA]
        return [*(own[start : start + size] for start in range(0, len(own), size)), *others]

    def packed(
        self, most_tokens: int, *, most_samples: int | None = None, group_size: int = 1, share_prefixes: bool = False
    ) -> Iterator[PackedBatch]:
        """The fewest micro-batches of at most that many tokens. Each of the `groups` stays in one of them.

        They are as even as can be, so that each reuses the memory of the one before.
        They keep the samples' order, unless prefixes are shared: sorting brings those that begin alike together.
        """
        groups = self.groups(group_size)
        if share_prefixes and any(sample.targets_S[0] == IGNORED for sample in self):  # targets are never shared
            groups.sort(key=lambda group: group[0].ids_S.tolist())
        alone = [_added_tokens((), group, share_prefixes) for group in groups]
        following = [_added_tokens(*pair, share_prefixes) for pair in itertools.pairwise([(), *groups])]

        def parts(limit: int) -> list[list[Sample]]:
            found: list[list[Sample]] = []
            tokens = 0
            for group, first, added in zip(groups, alone, following, strict=True):
                if not found or tokens + added > limit or len(found[-1]) + len(group) > (most_samples or len(self)):
                    found.append([*group])
                    tokens = first
                else:
                    found[-1] += group
                    tokens += added
            return found

        fewest = len(parts(most_tokens))
        least_limit = bisect.bisect_left(range(most_tokens), True, key=lambda limit: len(parts(limit)) <= fewest)
        return (PackedBatch.of(samples, share_prefixes=share_prefixes) for samples in parts(least_limit))


def _added_tokens(samples: Sequence[Sample], group: Sequence[Sample], share_prefixes: bool) -> int:
    """By how many tokens the group lengthens a micro-batch of these samples."""
    tokens = Batch(group).tokens
    if share_prefixes:
        tokens -= sum(_shared_lengths([*samples[-1:], *group]))
    return tokens


class Overlong(NamedTuple):
    """The records of a file that do not fit in `--seq`."""

    cut: int = 0
    lost: int = 0  # they are left out
    wanted: int = 0  # the tokens of the longest record

    @classmethod
    def of(cls, files: "Sequence[Samples]") -> "Overlong":
        each = [file.overlong for file in files]
        return cls(
            sum(own.cut for own in each), sum(own.lost for own in each), max((own.wanted for own in each), default=0)
        )


class Samples(Protocol):
    """A file of tokens."""

    samples: int
    tokens: int  # inputs, in all the samples
    longest: int
    overlong: Overlong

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
        left, right = divmod(index, 1 << half)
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
