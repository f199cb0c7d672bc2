"""The scheduler behind all text that a model writes: continuous batching over the slots of one KV cache.

Each pass takes one new token of every sequence that is writing, and fills up with the tokens of waiting prompts.
Answers to the same prompt are one sequence for as long as they draw the same tokens.
"""

import functools
import itertools
import operator
import secrets
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.engine.runner import ModelRunner
from shoestring.inference.decode_graph import DecodeGraph, can_replay, is_worth_replaying
from shoestring.inference.long_context import WindowCache
from shoestring.inference.sampling import Sampling, before_stop, sampler
from shoestring.kernels.buffers import POOL
from shoestring.models.kv_cache import KVCache
from shoestring.models.stage import Context
from shoestring.randomness import derive_seed

MOST_SLOTS = 64  # no head's chunk is smaller
_PASS_TOKENS = 512
_STREAMING_PASS_TOKENS = 128
_REPLAYED_TOKENS = (4, 16, 32, 48, MOST_SLOTS)  # a replayed pass is filled up to one of these


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    stop_ids: Collection[int]
    key: int | None = None  # requests with one seed and different keys draw different tokens
    cache_prompt: bool = False  # reuse the start that it shares with its slot's last sequence, as a chat's turns do


class Answer:
    """What has been written for a request. `ids` lacks the stop token, and `text` is set when it finishes."""

    def __init__(self, request: Request, index: int = 0) -> None:
        self.request = request
        self.index = index  # of the request, among those that were given
        self.ids: list[int] = []
        self.stop_id: int | None = None
        self.text = ""
        self.finish_reason: Literal["stop", "length", "abort"] | None = None
        seed = secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed
        self.rng = torch.Generator().manual_seed(seed if request.key is None else derive_seed(seed, request.key))


@dataclass(eq=False)
class _Sequence:
    answers: list[Answer]  # they have the same prompt, sampling and tokens
    slot: int
    ids: list[int]  # the prompt, and what has been written
    cached: int  # so many of them are in the cache

    @property
    def is_decoding(self) -> bool:
        return bool(self.answers[0].ids) and self.cached == len(self.ids) - 1


def _common_prefix(first: list[int], second: list[int]) -> list[int]:
    return first[: sum(itertools.takewhile(bool, map(operator.eq, first, second)))]


def shared_prefix(prompts: Iterable[list[int]]) -> list[int]:
    """The first tokens that all prompts have in common. Each keeps at least one of its own."""
    return functools.reduce(_common_prefix, (prompt[:-1] for prompt in prompts))


class Generator:
    """Every prompt must begin with `prefix`, which is held once, and have at most `seq` tokens.

    By default, an answer does not depend on the rest of the batch, and it ends at `seq` tokens. A `streaming`
    generator has one slot, uses the kernels that are fastest for it, and writes on past `seq` tokens: through
    the `window`, or else by dropping the older half of its context.
    """

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: Tokenizer,
        seq: int,
        *,
        slots: int = 1,
        prefix: Sequence[int] = (),
        replays: bool = False,
        streaming: bool = False,
        window: WindowCache | None = None,
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._seq = seq
        self._slots = slots if runner.model.has_kv_cache else 1
        self._streaming = streaming
        self._graph = DecodeGraph(runner) if replays else None
        self._pass_tokens = max(self._slots, min(_PASS_TOKENS, runner.plan.micro_batch * runner.seq))
        if streaming:
            self._pass_tokens = window.window.chunk if window else _STREAMING_PASS_TOKENS
        self._cache = window or KVCache(self._slots, seq, len(prefix), self._pass_tokens, is_alone=streaming)
        self._shared = len(prefix)
        self._waiting = deque[Answer]()
        self._active: list[_Sequence] = []
        self._free = [_Sequence([], slot, [], 0) for slot in range(self._slots)]  # the last sequence of each slot
        for start in range(0, len(prefix), self._pass_tokens):
            positions = range(len(prefix))[start : start + self._pass_tokens]
            self._forward([(prefix[position], 0, position) for position in positions], [])

    def generate(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """Yield the answers in the order in which they finish. Requests are taken only as slots come free."""
        remaining = map(Answer, requests, itertools.count())
        while True:
            self._waiting += itertools.islice(remaining, self._slots + 1 - len(self._waiting))
            if not (self._waiting or self._active):
                return
            yield from self._step()

    def stream(self, request: Request) -> Iterator[int]:
        """Yield each token as it is drawn. If other streams hold the slots, their tokens are written first."""
        self._waiting.append(answer := Answer(request))
        try:
            for count in itertools.count():
                while count == len(answer.ids) and not answer.finish_reason:
                    self._step()
                if count == len(answer.ids):
                    return
                yield answer.ids[count]
        finally:
            answer.finish_reason = answer.finish_reason or "abort"

    def _step(self) -> list[Answer]:
        """Run one pass, and return the answers that it has finished."""
        for sequence in [each for each in self._active if all(answer.finish_reason for answer in each.answers)]:
            self._active.remove(sequence)
            self._free.append(sequence)
        room = self._slots - sum(len(each.answers) for each in self._active)  # each answer may need its own slot
        if room >= min(len(self._waiting), self._slots // 4):  # several at once, so that most passes only decode
            for _ in range(min(room, len(self._waiting))):
                self._admit(self._waiting.popleft())
        ready = self._next_logits() if self._active else []
        return [answer for sequence, logits_V in ready for answer in self._draw(sequence, logits_V)]

    def _admit(self, answer: Answer) -> None:
        request = answer.request
        twins = [each for each in self._active if each.answers[0].request.prompt == request.prompt]
        for twin in twins:
            if not twin.answers[0].ids and twin.answers[0].request.sampling == request.sampling:
                twin.answers.append(answer)
                return
        if prefilled := [twin for twin in twins if twin.answers[0].ids]:
            self._branch(prefilled[0], list(request.prompt), [answer])
            return
        last = self._free.pop()
        reused = _common_prefix(last.ids[: last.cached], request.prompt[:-1]) if request.cache_prompt else []
        self._active.append(_Sequence([answer], last.slot, list(request.prompt), max(self._shared, len(reused))))

    def _branch(self, sequence: _Sequence, ids: list[int], answers: list[Answer]) -> None:
        """Start another sequence, which has all but the last of its `ids` in common with this one."""
        assert isinstance(self._cache, KVCache)
        self._active.append(branch := _Sequence(answers, self._free.pop().slot, ids, len(ids) - 1))
        self._cache.copy(sequence.slot, branch.slot, branch.cached)

    def _next_logits(self) -> list[tuple[_Sequence, Tensor]]:
        """The sequences that this pass brings up to date, each with the logits of its next token."""
        tokens: list[tuple[int, int, int]] = []
        ready: dict[_Sequence, int] = {}  # the row of its last token
        unfinished: dict[_Sequence, int] = {}
        for sequence in sorted(self._active, key=lambda each: not each.is_decoding):
            stop = min(len(sequence.ids), sequence.cached + self._pass_tokens - len(tokens))
            tokens += [(sequence.ids[position], sequence.slot, position) for position in range(sequence.cached, stop)]
            if stop == len(sequence.ids):
                ready[sequence] = len(tokens) - 1
            else:
                unfinished[sequence] = stop
        replays = self._graph is not None and can_replay(self._runner) and all(s.is_decoding for s in self._active)
        if replays:  # the last token is repeated to fill the pass
            size = next(size for size in _REPLAYED_TOKENS if size >= (self._slots if self._waiting else len(tokens)))
            tokens += [tokens[-1]] * (min(size, self._slots) - len(tokens))
        logits = self._forward(tokens, list(ready.values()), replays=replays)
        for sequence, stop in unfinished.items():  # only now, in case the pass is interrupted
            sequence.cached = stop
        return list(zip(ready, logits, strict=False))

    def _forward(self, tokens: list[tuple[int, int, int]], rows: list[int], *, replays: bool = False) -> list[Tensor]:
        """Put each (id, slot, position) into the cache, and return the logits of those rows."""
        runner = self._runner
        ids, slots, positions = zip(*tokens, strict=True)
        POOL.next_batch()
        if isinstance(self._cache, KVCache):
            self._cache.expect(slots)
        context = Context(runner.weight_cache, torch.tensor(positions), self._seq, self._cache)
        runner.weight_cache.is_batch_invariant = not self._streaming
        try:
            if self._graph and replays:
                logits = self._graph.logits(torch.tensor(ids), context)
            else:
                x_TD = runner.continued(torch.tensor(ids), context)
                if not rows:
                    return []
                logits = runner.run_stages(range(runner.body.stop, runner.body.stop + 1), x_TD[rows], context)
        finally:
            runner.weight_cache.is_batch_invariant = False
        return list(logits[:, : self._tokenizer.size].cpu())  # the embedding may have rows that no token uses

    def _draw(self, sequence: _Sequence, logits_V: Tensor) -> list[Answer]:
        """Give each of the sequence's answers its next token, and return those that end with it."""
        draw = sampler(logits_V, sequence.answers[0].request.sampling, sequence.ids)
        cached = len(sequence.ids)
        is_full = cached >= self._seq
        by_token = defaultdict[int, list[Answer]](list)
        finished: list[Answer] = []
        for answer in sequence.answers:
            self._append(answer, token := draw(answer.rng), is_last=is_full and not self._streaming)
            (finished if answer.finish_reason else by_token[token]).append(answer)
        if by_token:
            first, *others = by_token
            for token in others:
                self._branch(sequence, [*sequence.ids, token], by_token[token])
            sequence.answers = by_token[first]
            sequence.ids.append(first)
        sequence.cached = cached
        if by_token and is_full and isinstance(self._cache, KVCache):  # the model never learned later positions
            sequence.ids = sequence.ids[-(self._seq + 1) // 2 :]
            sequence.cached = 0
        return finished

    def _append(self, answer: Answer, token: int, *, is_last: bool) -> None:
        sampling = answer.request.sampling
        if token in answer.request.stop_ids:
            answer.stop_id = token
            answer.finish_reason = "stop"
        else:
            answer.ids.append(token)
            # A token is at least a byte, so a stop string that has just ended lies within that many tokens.
            if any(stop in self._tokenizer.decode(answer.ids[-len(stop.encode()) - 1 :]) for stop in sampling.stop):
                answer.finish_reason = "stop"
            elif is_last or len(answer.ids) == sampling.max_tokens:
                answer.finish_reason = "length"
        if answer.finish_reason:
            answer.text = before_stop(self._tokenizer.decode(answer.ids), sampling.stop).removeprefix(" ")


def generate_in_training(
    runner: ModelRunner, tokenizer: Tokenizer, requests: Sequence[Request], slots: int
) -> list[Answer]:
    """The answers, in the requests' order, from a flushed engine whose plan leaves room for so many slots."""
    slots = min(MOST_SLOTS, len(requests), runner.seq, slots)
    replays = is_worth_replaying(runner)
    pool_bytes = POOL.limit
    POOL.set_limit(pool_bytes - (runner.model.replay_bytes(slots) if replays else 0))  # a graph has its own pool
    runner.weight_cache.keeps_derived = runner.model.is_packed  # adapters are prepared once, not for every token
    try:
        prefix = shared_prefix(request.prompt for request in requests)
        generator = Generator(runner, tokenizer, runner.seq, slots=slots, prefix=prefix, replays=replays)
        return sorted(generator.generate(requests), key=lambda answer: answer.index)
    finally:
        runner.weight_cache.keeps_derived = False
        runner.weight_cache.release()
        POOL.set_limit(pool_bytes)
