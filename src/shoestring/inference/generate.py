"""Continuing a text, a token at a time. Shapes: V = vocabulary."""

import logging
from collections.abc import Iterable, Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from shoestring.data.tokenizer import Tokenizer
from shoestring.engine.step import Passes
from shoestring.models.kv_cache import KVCache
from shoestring.models.stage import Context
from shoestring.nn.weights import Bench
from shoestring.settings.schema import Amount, Checked, Natural, Positive, Rate

_PREFILL = 128  # tokens of the prompt taken at once
log = logging.getLogger(__name__)


class Sampling(Checked):
    max_tokens: Positive = 200
    temperature: Amount = 0.8
    top_k: Natural = 0
    top_p: Annotated[Rate, Field(le=1)] = 0.95
    seed: Natural | None = None


def sample(logits_V: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits_V.argmax())
    values, ids = logits_V.topk(min(sampling.top_k or len(logits_V), len(logits_V)))
    chances = ((values - values[0]).double() / sampling.temperature).softmax(0)
    chances[chances.cumsum(0) - chances >= sampling.top_p] = 0
    return int(ids[torch.multinomial(chances, 1, generator=generator)])


@torch.no_grad()
def _next_logits(passes: Passes, bench: Bench, cache: KVCache, ids: list[int], start: int) -> Tensor:
    """Take in ids[start:]."""
    for first in range(start, len(ids), _PREFILL):
        x = torch.tensor(ids[first : first + _PREFILL])
        context = Context(bench, torch.arange(first, first + len(x))[None], cache)
        for stage, held in zip(passes.model.stages, passes.plan.held, strict=True):
            bench.hold = held
            x = stage(x[-1:] if stage is passes.model.head else x, context)
            if passes.plan.on_disk:  # with everything in RAM, packed weights serve every token
                bench.release()
    return x[0]


def continue_ids(passes: Passes, tokenizer: Tokenizer, seq: int, ids: list[int], sampling: Sampling) -> Iterator[int]:
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    if len(ids) > seq:
        log.warning("The prompt has %d tokens, and the model was trained on %d: it sees only the last.", len(ids), seq)
    bench, cache, ids, known = Bench(passes.store), KVCache(seq), ids[-seq:], 0
    for _ in range(sampling.max_tokens):
        if len(ids) > seq:  # the model never learned later positions, so begin again from the recent half
            ids, known = ids[-(seq + 1) // 2 :], 0
        # The embedding may have rows that no token uses.
        token = sample(_next_logits(passes, bench, cache, ids, known)[: tokenizer.size], sampling, generator)
        if token == tokenizer.end_id:
            return
        ids, known = [*ids, token], len(ids)
        yield token


def as_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yield text as soon as it is whole: one character may take several tokens."""
    before, waiting, text = prompt[-8:], [], ""
    for token in tokens:
        waiting.append(token)
        text = tokenizer.decode(before + waiting)[len(tokenizer.decode(before)) :]
        if text and not text.endswith("\ufffd"):
            yield text
            before, waiting, text = waiting, [], ""
    if text:
        yield text
