"""Loss, perplexity and bits per byte."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from shoestring.data.batches import Batch
from shoestring.data.tokenizer import Tokenizer
from shoestring.engine.step import Passes


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats per token
    perplexity: float
    bpb: float  # bits per byte of UTF-8 text, which compares across tokenizers
    tokens: int


def evaluate(passes: Passes, batches: Iterable[Batch], tokenizer: Tokenizer, step: int | None = None) -> Evaluation:
    nats, tokens, size = 0.0, 0, 0
    for batch in batches:
        nats += passes.loss(batch, step=step)
        tokens += len(batch.targets)
        size += int(tokenizer.byte_counts[batch.targets].sum())
    loss = nats / tokens
    return Evaluation(loss, math.exp(min(loss, 700)), nats / math.log(2) / max(size, 1), tokens)
