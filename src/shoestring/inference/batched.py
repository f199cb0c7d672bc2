"""Generating for many prompts at once. A finished sequence gives its slot to the next prompt.

Each pass takes one new token of every sequence that is writing, and fills up with the tokens of waiting prompts.
Answers to the same prompt are one sequence for as long as they draw the same tokens.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.engine.runner import ModelRunner
from shoestring.inference.decode_graph import DecodeGraph, can_replay
from shoestring.inference.sampling import Sampling, sampler
from shoestring.kernels.buffers import POOL
from shoestring.models.kv_cache import BatchCache
from shoestring.models.stage import Context
from shoestring.randomness import derive_seed

MOST_SLOTS = 64  # no head's chunk is smaller
_PASS_TOKENS = 512
_REPLAYED_TOKENS = (4, 16, 32, 48, MOST_SLOTS)  # a replayed pass is filled up to one of these
_WIDEST_REPLAYED = 1024  # in a wider model, the filling costs more than the Python

IsEnough = Callable[[int, list[int]], bool]  # given a prompt's key, and the tokens written for it so far


class Generated(NamedTuple):
    key: int  # of its prompt
    ids: list[int]
    stop: int | None  # the token with which it ended; None if it was cut off


@dataclass(eq=False)
class _Sequence:
    generators: dict[int, torch.Generator]  # of the answers that it stands for, by their keys
    slot: int
    ids: list[int]  # the prompt, and what has been written
    prompt: tuple[int, ...]
    known: int  # so many tokens are in the cache

    @property
    def prompt_length(self) -> int:
        return len(self.prompt)


def shared_length(prompts: Collection[list[int]]) -> int:
    """How many first tokens the prompts have in common. Each keeps at least one of its own."""
    most = min(map(len, prompts)) - 1
    first = min(prompts)
    last = max(prompts)
    return next((index for index in range(most) if first[index] != last[index]), most)


def is_worth_replaying(runner: ModelRunner) -> bool:
    """Only with packed weights does filling a pass up change no bit."""
    return can_replay(runner) and runner.model.is_packed and runner.model.width <= _WIDEST_REPLAYED


class BatchGenerator:
    def __init__(
        self, runner: ModelRunner, vocab: int, slots: int, prefix: list[int], *, replays: bool = False
    ) -> None:
        """Every prompt begins with `prefix`, and is shorter than `passes.seq`."""
        if not runner.model.has_kv_cache:
            slots = 1
        self._runner = runner
        runner.weight_cache.is_batch_invariant = True
        self._vocab = vocab
        self._slots = slots
        self._free: list[int] = []  # slots
        self._shared = len(prefix)
        self._replayer = DecodeGraph(runner) if replays else None
        self._pass_tokens = max(slots, min(_PASS_TOKENS, runner.plan.micro_batch * runner.seq))
        self._cache = BatchCache(slots, runner.seq, len(prefix), self._pass_tokens)
        for start in range(0, len(prefix), self._pass_tokens):
            ids = prefix[start : start + self._pass_tokens]
            self._body(ids, [0 for _ in ids], list(range(start, start + len(ids))))

    def _context(self, slots: list[int], positions: list[int]) -> Context:
        POOL.next_batch()
        self._cache.expect(torch.tensor(slots))
        return Context(self._runner.weight_cache, torch.tensor(positions), self._runner.seq, self._cache)

    def _body(self, ids: list[int], slots: list[int], positions: list[int]) -> tuple[Tensor, Context]:
        context = self._context(slots, positions)
        return self._runner.continued(torch.tensor(ids), context), context

    def _replay(self, sequences: list[_Sequence], size: int) -> Iterator[tuple[_Sequence, Tensor]]:
        """As `_advance`, for sequences with one new token each. The last is repeated to fill the pass."""
        assert self._replayer
        filled = sequences + [sequences[-1] for _ in range(size - len(sequences))]
        context = self._context([each.slot for each in filled], [each.known for each in filled])
        logits = self._replayer.logits(torch.tensor([each.ids[-1] for each in filled]), context)
        for sequence in sequences:
            sequence.known += 1
        return zip(sequences, logits[:, : self._vocab], strict=False)

    def _next_logits(self, active: list[_Sequence], *, more_wait: bool) -> Iterator[tuple[_Sequence, Tensor]]:
        if self._replayer and all(each.known >= each.prompt_length for each in active):
            size = next(size for size in _REPLAYED_TOKENS if size >= (self._slots if more_wait else len(active)))
            return self._replay(list(active), min(size, self._slots))
        return self._advance(active)

    def _advance(self, sequences: list[_Sequence]) -> Iterator[tuple[_Sequence, Tensor]]:
        """One pass. Yield the sequences that it has brought up to date, each with the logits of its next token."""
        ids: list[int] = []
        slots: list[int] = []
        positions: list[int] = []
        ready: list[tuple[_Sequence, int]] = []
        for sequence in sorted(sequences, key=lambda each: each.known < each.prompt_length):
            new = sequence.ids[sequence.known : sequence.known + self._pass_tokens - len(ids)]
            ids += new
            slots += [sequence.slot for _ in new]
            positions += range(sequence.known, sequence.known + len(new))
            sequence.known += len(new)
            if sequence.known == len(sequence.ids):
                ready.append((sequence, len(ids) - 1))
        x_TD, context = self._body(ids, slots, positions)
        if ready:
            head = range(self._runner.body.stop, self._runner.body.stop + 1)
            logits = self._runner.run_stages(head, x_TD[[row for _, row in ready]], context)[:, : self._vocab].cpu()
            yield from zip((sequence for sequence, _ in ready), logits, strict=True)

    def _branch(self, sequence: _Sequence, ids: list[int], generators: dict[int, torch.Generator]) -> _Sequence:
        """Another sequence, which has all but the last of its `ids` in common with this one."""
        branch = _Sequence(generators, self._free.pop(), ids, sequence.prompt, len(ids) - 1)
        self._cache.copy(sequence.slot, branch.slot, branch.known)
        return branch

    def _admit(self, active: list[_Sequence], ids: list[int], generators: dict[int, torch.Generator]) -> None:
        prompt = tuple(ids)
        twins = [each for each in active if each.prompt == prompt]
        if unanswered := [each for each in twins if len(each.ids) == each.prompt_length]:
            unanswered[0].generators |= generators
        elif twins:
            active.append(self._branch(twins[0], list(ids), generators))
        else:
            active.append(_Sequence(generators, self._free.pop(), list(ids), prompt, self._shared))

    def _extend(
        self, active: list[_Sequence], sequence: _Sequence, by_token: Mapping[int, dict[int, torch.Generator]]
    ) -> None:
        """By the token that each of its unfinished answers has drawn."""
        if not by_token:
            active.remove(sequence)
            self._free.append(sequence.slot)
            return
        first, *others = by_token
        active += [self._branch(sequence, [*sequence.ids, token], by_token[token]) for token in others]
        sequence.ids.append(first)
        sequence.generators = by_token[first]

    def generate(
        self,
        prompts: Mapping[int, list[int]],
        sampling: Sampling,
        stops: Collection[int],
        is_enough: IsEnough = lambda *_: False,
    ) -> Iterator[Generated]:
        """In the order in which they finish. What is sampled depends on the seed and a prompt's key alone."""
        waiting = deque(prompts.items())
        active: list[_Sequence] = []
        self._free = list(range(self._slots))
        while waiting or active:
            room = self._slots - sum(len(each.generators) for each in active)  # each answer may need its own slot
            if room >= min(len(waiting), self._slots // 4):  # several at once, so most passes only write
                for _ in range(min(room, len(waiting))):
                    key, ids = waiting.popleft()
                    seed = derive_seed(sampling.seed or 0, key) % 2**63
                    self._admit(active, ids, {key: torch.Generator().manual_seed(seed)})
            for sequence, logits_V in self._next_logits(active, more_wait=bool(waiting)):
                draw = sampler(logits_V, sampling)
                by_token = defaultdict[int, dict[int, torch.Generator]](dict)
                for key, generator in sequence.generators.items():
                    token = draw(generator)
                    written = sequence.ids[sequence.prompt_length :]
                    if token in stops:
                        yield Generated(key, written, token)
                        continue
                    written.append(token)
                    is_full = len(written) == sampling.max_tokens or len(sequence.ids) >= self._runner.seq
                    if is_full or is_enough(key, written):
                        yield Generated(key, written, None)
                    else:
                        by_token[token][key] = generator
                self._extend(active, sequence, by_token)
