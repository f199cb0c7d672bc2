"""Loss, perplexity, and bits per byte or accuracy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn import functional

from shoestring.data.sampling.batches import Batch
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.engine.runner import ModelRunner


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats per token
    perplexity: float
    bpb: float | None  # bits per byte of UTF-8 text, which compares across tokenizers; None for a classifier
    tokens: int  # that were predicted; for a classifier, texts
    accuracy: float | None = None  # of a classifier, or on multiple choice or pairs
    accuracy_normalized: float | None = None  # of the last two, by an answer's log-probability over its length


def evaluation_of(nats: float, tokens: int, size: int, *accuracies: float) -> Evaluation:
    """`size` is the bytes of those tokens."""
    loss = nats / max(tokens, 1)
    return Evaluation(loss, math.exp(min(loss, 700)), nats / math.log(2) / max(size, 1), tokens, *accuracies)


class Scorer(Protocol):
    def loss(self, batch: Batch, *, step: int | None = None) -> float: ...


def accuracy(runner: ModelRunner, batches: Iterable[Batch]) -> Evaluation:
    nats = 0.0
    right = 0
    texts = 0
    for batch in batches:
        logits = runner.logits(batch)
        labels = torch.from_numpy(batch.targets)
        nats += float(functional.cross_entropy(logits.double(), labels, reduction="sum"))
        right = right + int((logits.argmax(1) == labels).sum())
        texts = texts + len(labels)
    return Evaluation(nats / texts, math.exp(min(nats / texts, 700)), None, texts, right / texts)


def evaluate_pairs(runner: ModelRunner, batches: Iterable[Batch], tokenizer: Tokenizer) -> Evaluation:
    """How often the chosen answer is the likelier, as a whole and for each of its bytes. The loss is the chosen's."""
    nats = 0.0
    tokens = size = right = right_by_length = pairs = 0
    for batch in batches:
        samples = Batch(sample for pair in batch for sample in (pair, pair.other) if sample)
        log_probs_P2 = runner.sequence_log_probs(samples).view(-1, 2)
        sizes_P2 = torch.tensor([tokenizer.byte_counts[Batch([each]).targets].sum() for each in samples]).view(-1, 2)
        right += int((log_probs_P2.diff() < 0).sum())
        right_by_length += int(((log_probs_P2 / sizes_P2.clamp(min=1)).diff() < 0).sum())
        pairs += len(batch)
        nats -= float(log_probs_P2[:, 0].sum())
        tokens += len(batch.targets)
        size += int(sizes_P2[:, 0].sum())
    return evaluation_of(nats, tokens, size, right / pairs, right_by_length / pairs)


def evaluate(runner: Scorer, batches: Iterable[Batch], tokenizer: Tokenizer, step: int | None = None) -> Evaluation:
    nats = 0.0
    tokens = 0
    size = 0
    for batch in batches:
        nats += runner.loss(batch, step=step)
        tokens += len(batch.targets)
        size += int(tokenizer.byte_counts[batch.targets].sum())
    return evaluation_of(nats, tokens, size)
