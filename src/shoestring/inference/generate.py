"""Continuing a text, a token at a time."""

import itertools
import logging
import operator
import sys
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.engine.runner import ModelRunner
from shoestring.inference.decode_graph import DecodeGraph
from shoestring.inference.long_context import WindowCache
from shoestring.inference.sampling import Sampling, sample
from shoestring.models.kv_cache import KVCache
from shoestring.models.stage import Context

_PREFILL = 128  # tokens of the prompt taken at once
_DECODED_BEFORE = 8  # tokens of the prompt; they decide whether the first new one has a space
log = logging.getLogger(__name__)


class Continuation:
    """A sequence and its KV cache. Given ids that begin as the last ones did, it takes in only the rest."""

    def __init__(
        self,
        runner: ModelRunner,
        vocab: int,
        seq: int | None = None,
        cache: WindowCache | None = None,
        *,
        replays: bool = False,
    ) -> None:
        """With a `cache` of that kind, the sequence may have any length."""
        self._runner = runner
        self._vocab = vocab
        self._seq = seq or runner.seq
        self._known = list[int]()
        self._cache = cache or KVCache(self._seq)
        self._limit = sys.maxsize if cache else self._seq
        self._chunk = cache.window.chunk if cache else _PREFILL
        self._replayer = DecodeGraph(runner) if replays else None

    def _context(self, first: int, count: int) -> Context:
        return Context(self._runner.weight_cache, torch.arange(first, first + count), self._seq, self._cache)

    def _body(self, ids_T: Tensor, first: int) -> tuple[Tensor, Context]:
        context = self._context(first, len(ids_T))
        return self._runner.continued(ids_T, context), context

    @torch.no_grad()
    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        """The summed loss, taking each sample in as if it were being generated."""
        self._known = []
        nats = 0.0
        for ids_S, targets_S in (map(torch.from_numpy, each[:2]) for each in batch):
            for first in range(0, len(ids_S), self._chunk):
                x, context = self._body(ids_S[first : first + self._chunk], first)
                nats += self._runner.model.head.loss(x, targets_S[first : first + self._chunk], context)
                context.weight_cache.release()
        return nats

    @torch.no_grad()
    def _next_logits(self, ids: list[int]) -> Tensor:
        start = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, self._known, ids[:-1])))
        self._known = ids[:start]  # in case this is interrupted
        if self._replayer and 0 < start == len(ids) - 1:
            logits = self._replayer.logits(torch.tensor(ids[-1:]), self._context(start, 1))
        else:
            for first in range(start, len(ids), self._chunk):
                x, _ = self._body(torch.tensor(ids[first : first + self._chunk]), first)
            head = self._runner.body.stop
            logits = self._runner.run_stages(range(head, head + 1), x[-1:], self._context(len(ids) - 1, 1))
        self._known = ids
        return logits[0, : self._vocab].cpu()  # the embedding may have rows that no token uses

    def tokens(self, ids: list[int], sampling: Sampling, stops: Collection[int]) -> Iterator[int]:
        generator = torch.Generator()
        seq = self._limit
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        if len(ids) > seq:
            log.warning(
                "The prompt has %d tokens, and the model takes %d: it sees only the last. --window goes further.",
                len(ids),
                seq,
            )
        ids = ids[-seq:]
        for _ in range(sampling.max_tokens):
            if len(ids) > seq:  # the model never learned later positions, so begin again from the recent half
                ids = ids[-(seq + 1) // 2 :]
            if (token := sample(self._next_logits(ids), sampling, generator, ids)) in stops:
                return
            ids = [*ids, token]
            yield token


def as_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yield text as soon as it is whole: one character may take several tokens."""
    decode = tokenizer.stream_decoder()
    for token in prompt[-_DECODED_BEFORE:]:
        decode(token)
    waiting = []
    for token in tokens:
        waiting.append(token)
        if text := decode(token):
            yield text
            waiting = []
    if text := tokenizer.decode(waiting):  # a character that was cut off
        yield text
