"""All of a run's data: its text and its conversations, from one source or a weighted mix."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Protocol

from shoestring.data.facts.table import TableKind
from shoestring.data.sampling.batches import COMPANIONS, Batch, Sample, Samples, evaluation_batches, sample_at
from shoestring.data.sampling.corpus import Corpus

_PROBES = 5


def _size(corpus: Corpus) -> int:
    """From the first shard alone, so that it does not change as more are tokenized."""
    return corpus.shards[0].samples * corpus.shard_count


@dataclass(frozen=True)
class DataInfo:
    """What a run's defaults and its plan depend on. All but the first two are known once the data is read."""

    size: int = 0  # bytes
    tokenizer_size: int | None = None  # None while the tokenizer is still to be trained
    samples: int = 0  # in an epoch; an estimate until all are tokenized
    seq: int | None = None  # that its records need, if that is more than the usual
    longest: int = 0  # no sample has more tokens
    mean_length: float = 0.0
    mean_targets: float = 0.0  # supervised tokens in a sample
    shared_prefix: int = 0  # tokens with which the samples of a batch usually all begin
    labels: tuple[str, ...] = ()
    traits: Mapping[str, Any] = field(default_factory=dict)  # what a new run's task noticed, for its defaults
    has_conversations: bool = False
    prompt_overhead: int = 0  # tokens of a chat's prompt beside the user's own
    is_table: bool = False  # of facts
    facts: int = 0  # if it is a table that is taught in other words
    table_kind: TableKind = "plain"
    decline: str | None = None  # the usual sentence in that table's language
    hold_out: float | None = None
    validates_on_taught: bool = False  # its validation data is its training data


class Lessons(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


class Dataset:
    def __init__(self, corpora: Sequence[Corpus], mix: Sequence[Fraction] | None) -> None:
        """`mix` is each source's weight. Without it, and within a source, a part's weight is its size."""
        self.corpora = corpora
        self.epoch_size: int | None = None  # if it is taught as lessons
        self.lessons: Lessons = ()  # once they are written, they take the place of its own samples
        self._used = [corpus for corpus in corpora if _size(corpus)]
        self.validation: list[Samples] = [corpus.validation for corpus in corpora]
        weights = []
        for corpus in self._used:
            source = corpus.part.source
            within = sum(_size(other) for other in self._used if other.part.source == source)
            weights.append(Fraction(_size(corpus), within) * (1 if mix is None or source is None else mix[source]))
        self._shares = [weight / sum(weights) for weight in weights]

    @property
    def has_conversations(self) -> bool:
        return any(corpus.part.is_chat for corpus in self._used)

    @property
    def shards(self) -> list[Samples]:
        """Those that have been tokenized."""
        return [shard for corpus in self.corpora for shard in corpus.shards]

    def is_used(self, source: int | None) -> bool:
        return any(corpus.part.source == source for corpus in self._used)

    def prepare(self, samples: float) -> int:
        """Tokenize enough for that many samples. Return an epoch's: exactly, if there are at most that many."""
        if self.epoch_size:
            return self.epoch_size
        for corpus, share in zip(self._used, self._shares, strict=True):
            corpus.prepare(samples if share == 1 else samples * float(share) + len(self._used))
        return sum(corpus.samples for corpus in self._used)

    def mean_length(self, seq: int) -> float:
        lengths = (min(seq, corpus.shards[0].tokens / corpus.shards[0].samples) for corpus in self._used)
        return sum(float(share) * length for share, length in zip(self._shares, lengths, strict=True))

    def longest(self, seq: int) -> int:
        """No sample has more tokens. Like the shares, it does not depend on how much is tokenized."""
        if any(corpus.shard_count > 1 or not corpus.part.is_chat for corpus in self.corpora):
            return seq
        return max(file.longest for corpus in self.corpora for file in (corpus.validation, *corpus.shards))

    def shared_prefix(self, size: int) -> int:
        """With how many tokens the samples of a batch usually all begin."""
        if len(self._used) != 1 or not self.has_conversations:
            return 0
        first_shard = self._used[0].shards[:1]
        batches = (Batch(sample_at(first_shard, at * size + row, 0) for row in range(size)) for at in range(_PROBES))
        return statistics.median_low(batch.common_prefix for batch in batches)

    def _sample(self, position: int, seed: int) -> Sample:
        """Each part takes its share of the positions that those before it have left, evenly spaced."""
        if len(self.lessons):
            return self.lessons[position % len(self.lessons)]
        left = Fraction(1)
        for corpus, share in zip(self._used, self._shares, strict=True):
            taken = math.floor(position * share / left)
            if math.floor((position + 1) * share / left) > taken:
                return sample_at(corpus.shards, taken, seed)
            position = position - taken
            left = left - share
        raise AssertionError("the last part takes all that is left")

    def batch(self, position: int, size: int, seed: int) -> Batch:
        """Of that many records."""
        firsts = (self._sample(position + row, seed) for row in range(size))
        return Batch(sample for first in firsts for sample in (first, *first.extras.get(COMPANIONS, ())))

    def evaluation(self, size: int, limit: int | None) -> Iterator[Batch]:
        return evaluation_batches(self.validation, size, limit)
