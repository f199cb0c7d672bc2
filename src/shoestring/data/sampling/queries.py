"""Queries in the token cache, and the passages that come with each in an epoch. Shapes: R = records."""

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import xxhash

from shoestring.data.keyword_search import KeywordSearch
from shoestring.data.readers.layouts.labels import label_key
from shoestring.data.readers.records import Query
from shoestring.data.sampling.batches import COMPANIONS, RECORD, Overlong, Sample, spread_indices
from shoestring.data.sampling.json_examples import BYTE, JsonExamples, as_line
from shoestring.data.scan import TextChunk
from shoestring.randomness import derive_seed

T = TypeVar("T")
MINING_BYTES = 20_000_000  # for the search that finds hard negatives
_MINED_FROM = 2048  # passages of a shard
_MINED_CHARACTERS = 600  # of each
_NEAREST = 10  # a hard negative is one of so many


class Text(NamedTuple):
    text: str
    key: int  # of the passage, or of a labelled text's label


class Draw(NamedTuple):
    """A record as one epoch has it."""

    record: Query
    positive: Text
    negatives: list[Text]
    relevant: np.ndarray  # the keys of all that is known to be right for its query
    score: float | None  # from 0 to 1


class QueryEncoder(Protocol):
    """What a task makes of queries."""

    seq: int
    cache_key: tuple[object, ...]

    def lengths(self, record: Query) -> tuple[int, int]:
        """The tokens that its query and its longest passage take."""

    def longest(self, query_lengths: np.ndarray, passage_lengths: np.ndarray) -> np.ndarray:
        """Of the samples that are made of those."""

    def mean_length(self, query_lengths: np.ndarray, passage_lengths: np.ndarray, negatives: int) -> np.ndarray: ...

    def samples(self, draw: Draw) -> list[Sample]: ...


def key_of(text: str) -> int:
    """It has 52 bits, which a float holds."""
    return xxhash.xxh3_64_intdigest(text.encode()) >> 12


def _first_passage(record: Query) -> Text:
    if record.label is not None:
        return Text(record.query, key_of(label_key(record.label)))
    return Text(record.positives[0], key_of(record.positives[0]))


class QueryPreprocessor:
    def __init__(self, encoder: QueryEncoder, negatives: int, *, skips: bool) -> None:
        self._encoder = encoder
        self._negatives = negatives
        self._skips = skips
        self.dtype: np.dtype[np.unsignedinteger] = BYTE
        self.cache_key = ("queries", *encoder.cache_key)

    def encode(self, pieces: Sequence[TextChunk]) -> Iterable[list[int]]:
        for piece in pieces:
            record = piece.conversation
            assert isinstance(record, Query)
            keys = key_of(record.question), _first_passage(record).key
            score = math.nan if record.score is None else record.score
            yield as_line([*self._encoder.lengths(record), *keys, score], record.fields())

    def open(self, path: Path) -> "Queries":
        return Queries(path, self._encoder, self._negatives, skips=self._skips)


class Queries:
    """Its `tokens` count one sample of mean length for each record."""

    def __init__(self, path: Path, encoder: QueryEncoder, negatives: int, *, skips: bool) -> None:
        self._examples = JsonExamples(path, 5)
        self._encoder = encoder
        self._negatives = negatives
        numbers = self._examples.numbers
        wanted = encoder.longest(numbers[:, 0], numbers[:, 1])
        is_overlong = wanted > encoder.seq
        self._usable_R = np.flatnonzero(~(is_overlong & skips))
        queries_R, passages_R, self._query_keys_R, self._keys_R, self._scores_R = numbers[self._usable_R].T
        self.samples = len(self._usable_R)
        self.tokens = math.ceil(encoder.mean_length(queries_R, passages_R, negatives).sum())
        self.longest = min(encoder.seq, int(encoder.longest(queries_R.max(initial=0), passages_R.max(initial=0))))
        cut = int(is_overlong[self._usable_R].sum())
        self.overlong = Overlong(cut, len(wanted) - self.samples, int(wanted.max(initial=0)))
        # Scores that are not all from 0 to 1 are brought into that range.
        self._lowest = float(self._scores_R.min(initial=0))
        self._highest = float(self._scores_R.max(initial=1))

    def record(self, index: int) -> Query:
        return Query.of(**self._examples[self._usable_R[index]])

    def pool(self) -> tuple[np.ndarray, KeywordSearch]:
        """The records whose passages may be hard negatives, and a search of those passages."""
        indices = np.arange(self.samples)
        if self.record(0).label is None:
            indices = np.sort(np.unique(self._keys_R, return_index=True)[1])
        indices = indices[spread_indices(len(indices), _MINED_FROM)]
        return indices, KeywordSearch(
            _first_passage(self.record(at)).text[:_MINED_CHARACTERS] for at in indices.tolist()
        )

    def _mined(self, record: Query, excluded: np.ndarray, count: int, chance: random.Random) -> list[Text]:
        indices, search = _pool(self)
        nearest = indices[np.argsort(-search.scores(record.query), kind="stable")]
        nearest = nearest[~np.isin(self._keys_R[nearest], excluded)]
        if record.label is None and len(nearest) > _NEAREST + count:  # the very nearest is often right too
            nearest = nearest[1:]
        choices = nearest[: max(_NEAREST, 2 * count)].tolist()
        return [_first_passage(self.record(at)) for at in _some(choices, count, chance)]

    def _draw(self, index: int, key: int, negatives: int) -> Draw:
        record = self.record(index)
        chance = random.Random(derive_seed(key, "passages", index))
        if record.score is not None:
            score = (record.score - self._lowest) / (self._highest - self._lowest)
            return Draw(record, _first_passage(record), [], np.empty(0, np.int64), score)
        if record.label is None:
            positives = [Text(text, key_of(text)) for text in record.positives]
            positive = _some(positives, 1, chance)[0]
        else:
            alike = np.flatnonzero(self._keys_R == self._keys_R[index])
            others = alike[alike != index] if len(alike) > 1 else alike
            positive = _first_passage(self.record(others[int(chance.random() * len(others))]))
            positives = [positive]
        of_other_rows = self._keys_R[self._query_keys_R == self._query_keys_R[index]].astype(np.int64)
        relevant = np.union1d(of_other_rows, [each.key for each in positives])
        wrong = [Text(text, key_of(text)) for text in _some(record.negatives, negatives, chance)]
        if len(wrong) < negatives:
            excluded = np.array([*relevant, *(each.key for each in wrong)])
            wrong += self._mined(record, excluded, negatives - len(wrong), chance)
        return Draw(record, positive, wrong, relevant, None)

    def sample(self, index: int, key: int) -> Sample:
        first, *others = self._encoder.samples(self._draw(index, key, self._negatives))
        return first.with_extras(**{COMPANIONS: others})

    def spread(self, share: float) -> Iterator[Sample]:
        for index in spread_indices(self.samples, round(share * self.samples)):
            draw = self._draw(index, 0, 0)
            yield self._encoder.samples(draw)[0].with_extras(**{RECORD: draw.record})


_pool = functools.lru_cache(maxsize=4)(Queries.pool)  # of the shards in use


def _some(items: Sequence[T], count: int, chance: random.Random) -> list[T]:
    """Of Python's methods, only `random` gives the same numbers in every version."""
    order = sorted(range(len(items)), key=lambda _: chance.random())
    return [items[index] for index in itertools.islice(order, count)]
