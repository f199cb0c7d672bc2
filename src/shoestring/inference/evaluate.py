"""Loss, perplexity, and bits per byte or accuracy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn import functional

from shoestring.data.sampling.batches import Batch
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.engine.passes import Passes


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats per token
    perplexity: float
    bpb: float | None  # bits per byte of UTF-8 text, which compares across tokenizers; None for a classifier
    tokens: int  # that were predicted; for a classifier, texts
    accuracy: float | None = None  # of a classifier, or on multiple choice
    accuracy_normalized: float | None = None  # on multiple choice, by each choice's log-probability per character


class Scorer(Protocol):
    def loss(self, batch: Batch, *, step: int | None = None) -> float: ...


def accuracy(passes: Passes, batches: Iterable[Batch]) -> Evaluation:
    nats = 0.0
    right = 0
    texts = 0
    for batch in batches:
        logits = passes.logits(batch)
        labels = torch.from_numpy(batch.targets)
        nats += float(functional.cross_entropy(logits.double(), labels, reduction="sum"))
        right = right + int((logits.argmax(1) == labels).sum())
        texts = texts + len(labels)
    return Evaluation(nats / texts, math.exp(min(nats / texts, 700)), None, texts, right / texts)


def evaluate(passes: Scorer, batches: Iterable[Batch], tokenizer: Tokenizer, step: int | None = None) -> Evaluation:
    nats = 0.0
    tokens = 0
    size = 0
    for batch in batches:
        nats += passes.loss(batch, step=step)
        tokens += len(batch.targets)
        size += int(tokenizer.byte_counts[batch.targets].sum())
    loss = nats / tokens
    return Evaluation(loss, math.exp(min(loss, 700)), nats / math.log(2) / max(size, 1), tokens)
