"""Continuing a text, a token at a time. Shapes: V = vocabulary."""

import itertools
import logging
import operator
from collections.abc import Collection, Iterable, Iterator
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


class Continuation:
    """A sequence and its KV cache. Given ids that begin as the last ones did, it takes in only the rest."""

    def __init__(self, passes: Passes, vocab: int, seq: int | None = None, *, frugal: bool = False) -> None:
        """With everything in RAM, and unless `frugal`, packed weights are kept to serve every token."""
        self._passes, self._vocab, self._seq = passes, vocab, seq or passes.seq
        self._releases = frugal or bool(passes.plan.on_disk)
        self._bench, self._cache, self._known = Bench(passes.store, passes.check), KVCache(self._seq), list[int]()

    @torch.no_grad()
    def _next_logits(self, ids: list[int]) -> Tensor:
        passes, bench = self._passes, self._bench
        start = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, self._known, ids[:-1])))
        self._known = ids[:start]  # in case this is interrupted
        for first in range(start, len(ids), _PREFILL):
            x = torch.tensor(ids[first : first + _PREFILL])
            context = Context(bench, torch.arange(first, first + len(x)), self._seq, self._cache)
            for stage, held in zip(passes.model.stages, passes.plan.held, strict=True):
                bench.hold = held
                x = stage(x[-1:] if stage is passes.model.head else x, context)
                if self._releases:
                    bench.release()
        self._known = ids
        return x[0, : self._vocab].cpu()  # the embedding may have rows that no token uses

    def tokens(self, ids: list[int], sampling: Sampling, stops: Collection[int]) -> Iterator[int]:
        generator, seq = torch.Generator(), self._seq
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        if len(ids) > seq:
            log.warning("The prompt has %d tokens, and the model takes %d: it sees only the last.", len(ids), seq)
        ids = ids[-seq:]
        for _ in range(sampling.max_tokens):
            if len(ids) > seq:  # the model never learned later positions, so begin again from the recent half
                ids = ids[-(seq + 1) // 2 :]
            if (token := sample(self._next_logits(ids), sampling, generator)) in stops:
                return
            ids = [*ids, token]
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
