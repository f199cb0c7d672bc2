"""The scheduler behind all text that a model writes: continuous batching over a paged KV cache.

Each pass takes one new token of every sequence that is writing, and fills up with the tokens of waiting prompts.
A new sequence shares the pages of the one that has the most first tokens in common with it, so prompts form a tree.
Answers to the same prompt are one sequence for as long as they draw the same tokens.
Rows that a pass has to spare check tokens guessed from the text so far (prompt lookup decoding, Saxena 2023).
"""

import functools
import itertools
import operator
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.engine.runner import ModelRunner
from shoestring.inference.decode_graph import DecodeGraph, can_replay, is_worth_replaying
from shoestring.inference.long_context import WindowCache
from shoestring.inference.sampling import Sampling, before_stop, sampler
from shoestring.kernels.buffers import POOL
from shoestring.kernels.library import is_native
from shoestring.kernels.mixers.cached_attention import PAGE, pages_for
from shoestring.models.kv_cache import KVCache
from shoestring.models.stage import GUESSING_TOKENS, Context
from shoestring.randomness import derive_seed

MOST_SLOTS = 64  # no head's chunk is smaller
_PASS_TOKENS = 512
_STREAMING_PASS_TOKENS = 128
_REPLAYED_TOKENS = (GUESSING_TOKENS, 18, 36, 48, MOST_SLOTS)  # a replayed pass is filled up to one of these
_TILE_TOKENS = 6  # a packed product takes as long as for the next multiple of this
_WORTH_WAITING = 6  # shared tokens; to gain fewer, a new sequence does not sit out a pass
_MATCHED = (4, 3, 2)  # a guess is what followed so many last tokens before


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    stop_ids: Collection[int]
    key: int | None = None  # requests with one seed and different keys draw different tokens
    cache_prompt: bool = False  # a stream reuses the start that it shares with the last one, as a chat's turns do
    pick: Callable[[Sequence[int], Tensor], int] | None = None  # the next token, from those written and the logits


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
    answer: Answer
    slot: int
    pages: list[int]  # for all the tokens that it may come to have
    ids: list[int]  # the prompt, and what has been written
    cached: int  # so many of them are in the cache, once it has no source
    source: "_Sequence | None" = None  # it waits for this one to compute the tokens that they share
    twins: "list[_Sequence]" = field(default_factory=list)  # wait for as long as they draw what it draws

    @property
    def is_decoding(self) -> bool:
        return bool(self.answer.ids) and self.cached == len(self.ids) - 1

    @property
    def computed(self) -> int:
        return 0 if self.source else self.cached


class _Token(NamedTuple):
    id: int
    slot: int
    position: int


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _common_prefix(first: list[int], second: list[int]) -> list[int]:
    return first[: _common_length(first, second)]


def _guess(ids: list[int], most: int) -> list[int]:
    """The tokens that followed when the last few were last seen. The longer the match, the more of them."""
    text = "".join(map(chr, ids))  # to search at the speed of strings
    for matched in _MATCHED:
        if (found := text.rfind(text[-matched:], 0, -1)) >= 0:
            return ids[found + matched :][: min(most, 2 * matched - 1)]
    return []


def shared_prefix(prompts: Iterable[list[int]]) -> list[int]:
    """The first tokens that all prompts have in common. Each keeps at least one of its own."""
    return functools.reduce(_common_prefix, (prompt[:-1] for prompt in prompts))


class Generator:
    """Every prompt must have at most `seq` tokens.

    The cache has room for one sequence of that length, and for as many more as fit in `spare_bytes`. By default, that
    is one for each slot. Sequences that are shorter or share a beginning take less.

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
        spare_bytes: int | None = None,
        replays: bool = False,
        streaming: bool = False,
        window: WindowCache | None = None,
    ) -> None:
        model = runner.model
        self._runner = runner
        self._tokenizer = tokenizer
        self._seq = seq
        self._streaming = streaming
        self._window = window
        self._graph = DecodeGraph(runner) if replays else None
        self._rewinds = not model.state_bytes  # a recurrent state cannot go back to an earlier token
        # Only packed products give a token the same bits whatever else is in the pass.
        self._guesses = model.is_packed and model.has_kv_cache and self._rewinds and is_native() and not window
        slots = slots if model.has_kv_cache else 1
        if spare_bytes is None:
            spare_bytes = (slots - 1) * model.cache_bytes(seq)
        if model.state_bytes:
            slots = min(slots, 1 + spare_bytes // model.cache_bytes(seq))
        self._slots = slots
        page_bytes = PAGE * model.cache_bytes_per_token
        state_bytes = (slots - 1) * model.state_bytes
        more_pages = (slots - 1) * pages_for(seq)
        if page_bytes:
            more_pages = min(more_pages, (spare_bytes - state_bytes) // page_bytes)
        self.taken_bytes = state_bytes + more_pages * page_bytes  # of `spare_bytes`
        self._pass_tokens = max(slots, min(_PASS_TOKENS, runner.plan.micro_batch * runner.seq))
        if streaming:
            self._pass_tokens = window.window.chunk if window else _STREAMING_PASS_TOKENS
        self._cache = KVCache(slots, seq, pages_for(seq) + more_pages, self._pass_tokens, is_alone=streaming)
        self._waiting = deque[Answer]()
        self._active: list[_Sequence] = []  # in the order of their admission
        self._newest: _Sequence | None = None  # its pages outlast it, for the next request to share
        self._most_decoding = 0  # in any pass

    def generate(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """Yield the answers in the order in which they finish.

        A list is sorted by its prompts, so that each shared beginning is computed once. Other requests are taken in
        their own order, and only as slots come free.
        """
        numbered: Iterable[tuple[int, Request]] = enumerate(requests)
        if isinstance(requests, Sequence):
            numbered = sorted(numbered, key=lambda pair: pair[1].prompt)
        remaining = (Answer(request, index) for index, request in numbered)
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
        self._active = [each for each in self._active if not each.answer.finish_reason]
        # Several at once, so that most passes can be replayed, and so that a hybrid has someone to share a state with.
        batch = self._slots // 4 if self._graph or not self._rewinds else 1
        if self._slots - len(self._active) >= min(len(self._waiting), batch):
            while self._waiting and len(self._active) < self._slots and self._admit(self._waiting[0]):
                self._waiting.popleft()
        finished = []
        try:
            for sequence, guess, logits in self._next_logits() if self._active else []:
                for guessed, logits_V in zip([*guess, None], logits, strict=True):
                    finished += self._draw(sequence, logits_V)
                    if sequence.answer.finish_reason or sequence.ids[-1] != guessed:
                        break
        except BaseException:
            for sequence in () if self._rewinds else self._active:  # some layers' states have moved on
                sequence.cached = 0
            raise
        for sequence in self._active:
            self._start_if_ready(sequence)
        return finished

    def _best_source(self, request: Request) -> tuple[_Sequence | None, int]:
        """The sequence that spares the request the most tokens, and their number."""
        if self._streaming and not request.cache_prompt:
            return None, 0
        start = request.prompt[:-1]  # the last token must be computed, for its logits
        twins = {twin for each in self._active for twin in each.twins}
        offers: list[tuple[int, _Sequence | None, int]] = [(0, None, 0)]  # each begins with its worth
        for other in dict.fromkeys(filter(None, [*self._active, self._newest])):
            if other in twins:
                continue
            common = _common_length(other.ids, start)
            if self._rewinds or other.computed <= common:
                offers.append((ready := min(common, other.computed), other, ready))
            if not other.answer.finish_reason and common > other.computed and (self._rewinds or common >= other.cached):
                offers.append((common - _WORTH_WAITING, other, common))
        return max(offers, key=operator.itemgetter(0))[1:]

    def _twin_of(self, request: Request) -> _Sequence | None:
        for other in self._active:
            own = other.answer.request
            if not other.answer.ids and own.prompt == request.prompt and own.sampling == request.sampling:
                return other
        return None

    def _admit(self, answer: Answer) -> bool:
        """Start its sequence, if the cache has the pages."""
        request = answer.request
        twin = self._twin_of(request)
        source, common = (twin, len(request.prompt)) if twin else self._best_source(request)
        length = self._seq if self._streaming else min(self._seq, len(request.prompt) + request.sampling.max_tokens)
        pages = source.pages[: common // PAGE] if source else []
        free = sorted(set(range(self._cache.pages)).difference(pages, *(each.pages for each in self._active)))
        if len(pages) + len(free) < pages_for(length):
            return False
        pages += free[: pages_for(length) - len(pages)]
        slot = min(set(range(self._slots)).difference(each.slot for each in self._active))
        self._cache.assign(slot, pages)
        sequence = _Sequence(answer, slot, pages, list(request.prompt), common, source)
        self._active.append(sequence)
        self._newest = twin or sequence
        if twin:
            twin.twins.append(sequence)
        self._start_if_ready(sequence)
        return True

    def _start_if_ready(self, sequence: _Sequence) -> None:
        source = sequence.source
        if source and source.computed >= sequence.cached and sequence not in source.twins:
            self._branch(source, sequence)

    def _branch(self, source: _Sequence, sequence: _Sequence) -> None:
        """Copy what the sequence has in common with its source, but not in shared pages."""
        for theirs, own in zip(source.pages[: pages_for(sequence.cached)], sequence.pages, strict=False):
            self._cache.copy_page(theirs, own)
        self._cache.copy_states(source.slot, sequence.slot)
        sequence.source = None

    def _pass_size(self, decoding: int, *, replays: bool) -> int:
        """How many tokens a pass for so many sequences can take in about the same time."""
        self._most_decoding = max(self._most_decoding, decoding)
        if replays:  # while more are to come, it keeps to one graph
            least = self._most_decoding if self._waiting else decoding
            size = next(size for size in _REPLAYED_TOKENS if size >= least)
            size = min(size, max(self._slots, GUESSING_TOKENS if self._guesses else 1))
        else:
            size = GUESSING_TOKENS if decoding <= GUESSING_TOKENS else decoding + -decoding % _TILE_TOKENS
        return min(size, self._pass_tokens, MOST_SLOTS)

    def _guesses_for(self, sequences: list[_Sequence], room: int) -> dict[_Sequence, list[int]]:
        guesses = {}
        for sequence in sequences if self._guesses else ():
            tokens_left = sequence.answer.request.sampling.max_tokens - len(sequence.answer.ids) - 1
            if (most := min(room, tokens_left, self._seq - len(sequence.ids))) > 0:
                guesses[sequence] = _guess(sequence.ids, most)
                room -= len(guesses[sequence])
        return guesses

    def _next_stop(self, sequence: _Sequence) -> int:
        """A recurrent state is copied as it stands, so its sequence stops wherever another branches off."""
        branches = () if self._rewinds else (each.cached for each in self._active if each.source is sequence)
        return min([len(sequence.ids), *(at for at in branches if at > sequence.cached)])

    def _next_logits(self) -> list[tuple[_Sequence, list[int], list[Tensor]]]:
        """The sequences that this pass brings up to date, each with its guess, and the logits before and after each."""
        running = sorted((each for each in self._active if not each.source), key=lambda each: not each.is_decoding)
        only_decodes = running[-1].is_decoding
        replays = only_decodes and self._graph is not None and can_replay(self._runner)
        size = self._pass_size(len(running), replays=replays) if only_decodes else 0
        guesses = self._guesses_for(running, size - len(running))
        tokens: list[_Token] = []
        unfinished: dict[_Sequence, int] = {}
        ready: dict[_Sequence, range] = {}  # its rows that need logits
        for sequence in running:
            stop = min(self._next_stop(sequence), sequence.cached + self._pass_tokens - len(tokens))
            guess = guesses.get(sequence, [])
            new = sequence.ids[sequence.cached : stop] + guess
            tokens += [_Token(token, sequence.slot, position) for position, token in enumerate(new, sequence.cached)]
            if stop == len(sequence.ids):
                ready[sequence] = range(len(tokens) - len(guess) - 1, len(tokens))
            else:
                unfinished[sequence] = stop
        if replays and (len(tokens) > 1 or self._slots > 1):  # the last token is repeated to fill the pass
            tokens += [tokens[-1]] * (size - len(tokens))
        logits = iter(self._forward(tokens, [row for rows in ready.values() for row in rows], replays=replays))
        for sequence, stop in unfinished.items():  # only now, in case the pass is interrupted
            sequence.cached = stop
        return [(each, guesses.get(each, []), [next(logits) for _ in rows]) for each, rows in ready.items()]

    def _forward(self, tokens: list[_Token], rows: list[int], *, replays: bool) -> list[Tensor]:
        """Put the tokens into the cache, and return the logits of those rows."""
        runner = self._runner
        ids, slots, positions = zip(*tokens, strict=True)
        POOL.next_batch()
        self._cache.expect(slots)
        context = Context(runner.weight_cache, torch.tensor(positions), self._seq, self._window or self._cache)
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
        """Give the sequence and its twins their next tokens, and return the answers that end with them."""
        draw = sampler(logits_V, sequence.answer.request.sampling, sequence.ids)
        cached = len(sequence.ids)
        is_full = cached >= self._seq
        by_token = defaultdict[int, list[_Sequence]](list)
        finished: list[Answer] = []
        for each in [sequence, *sequence.twins]:
            pick = each.answer.request.pick
            token = pick(each.answer.ids, logits_V) if pick else draw(each.answer.rng)
            self._append(each.answer, token, is_last=is_full and not self._streaming)
            each.cached = cached
            each.twins = []
            if each.answer.finish_reason:
                finished.append(each.answer)
            else:
                each.ids.append(token)
                by_token[token].append(each)
        for first, *twins in by_token.values():
            if first is not sequence:
                self._branch(sequence, first)
            first.twins = twins
            for twin in twins:
                twin.source = first
        if by_token and is_full and not self._window:  # the model never learned later positions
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
        generator = Generator(runner, tokenizer, runner.seq, slots=slots, replays=replays)
        return sorted(generator.generate(requests), key=lambda answer: answer.index)
    finally:
        runner.weight_cache.keeps_derived = False
        runner.weight_cache.release()
        POOL.set_limit(pool_bytes)
