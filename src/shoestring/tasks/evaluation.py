"""What scoring and labelling return, and the loss of a model that predicts tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from shoestring.data.sampling.batches import Batch
from shoestring.data.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats per token
    perplexity: float
    bpb: float | None  # bits per byte of UTF-8 text, which compares across tokenizers; None if the model writes no text
    tokens: int  # that were predicted; for such a model, texts or queries
    accuracy: float | None = None  # of a classifier, or on multiple choice or pairs
    accuracy_normalized: float | None = None  # of the last two, by an answer's log-probability over its length
    overlong: int = 0  # records that were cut or skipped, as they did not fit
    scores: dict[str, float] = field(default_factory=dict)  # of a model that writes no text, such as "f1" or "mrr"


@dataclass(frozen=True)
class Entity:
    start: int  # characters, as in a slice of the text
    end: int
    text: str
    label: str
    confidence: float  # the mean probability of its words' tags


@dataclass(frozen=True)
class Match:
    """A passage that a search has found."""

    text: str
    score: float  # an embedding model's cosine, or a reranker's score
    place: str  # its file and line
    label: str | None = None  # if it is a labelled text


@dataclass(frozen=True)
class Prediction:
    """What a model that writes no text makes of one row. A field that its task does not give is None."""

    text: str
    label: str | None  # None for a row that has no text or was skipped
    confidence: float | None  # the model's probability of that label
    row: dict[str, Any] = field(default_factory=dict)  # all its columns
    note: str | None = None  # what was cut, or why it was skipped
    labels: list[str] | None = None  # where a text may have several; the likeliest first
    confidences: list[float] | None = None  # of those
    score: float | None = None  # a reranker's, or the number that a regression gives
    entities: list[Entity] | None = None
    embedding: list[float] | None = None
    passages: list[Match] | None = None  # the best first


def evaluation_of(nats: float, tokens: int, size: int, *accuracies: float) -> Evaluation:
    """`size` is the bytes of those tokens."""
    loss = nats / max(tokens, 1)
    accuracy, normalized = accuracies or (None, None)
    return Evaluation(loss, math.exp(min(loss, 700)), nats / math.log(2) / max(size, 1), tokens, accuracy, normalized)


class Scorer(Protocol):
    def loss(self, batch: Batch, *, step: int | None = None) -> float: ...


def evaluate_tokens(
    runner: Scorer, batches: Iterable[Batch], tokenizer: Tokenizer, step: int | None = None
) -> Evaluation:
    nats = 0.0
    tokens = 0
    size = 0
    for batch in batches:
        nats += runner.loss(batch, step=step)
        tokens += len(batch.targets)
        size += int(tokenizer.byte_counts[batch.targets].sum())
    return evaluation_of(nats, tokens, size)
