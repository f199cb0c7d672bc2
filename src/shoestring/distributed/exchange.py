"""The step on several processes: each takes its share of the batch, and gradients travel while the next stage computes.

Every process calls the same methods in the same order, and so starts the same collectives.
"""

import math
import signal
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shoestring.data.sampling.batches import Batch
from shoestring.distributed.compression import Works
from shoestring.distributed.process_group import ProcessGroup, ProcessGroupError
from shoestring.engine.step import Engine, Outcome
from shoestring.errors import Interrupted, ShoestringError
from shoestring.kernels.buffers import empty, widened
from shoestring.kernels.update import square_sum
from shoestring.nn.weights import Weight
from shoestring.planning.plan import Job, Plan
from shoestring.settings.randomness import derive_seed
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec

_OUT_OF_MEMORY = -1  # beside the numbers of signals, as a reason to give up a step
_IN_FLIGHT = 3  # tiles of weights


def _reason(error: BaseException) -> int:
    return error.exit_code - 128 if isinstance(error, Interrupted) else _OUT_OF_MEMORY


def _give_up(reasons: list[float]) -> None:
    if max(reasons) > 0:
        raise Interrupted(signal.Signals(int(max(reasons))))
    if min(reasons) < 0:
        raise torch.OutOfMemoryError("a process ran out of memory")


class DistributedEngine(Engine):
    def __init__(
        self, job: Job, store: Store, plan: Plan, process_group: ProcessGroup, check: Callable[[], None]
    ) -> None:
        super().__init__(job, store, plan, self._check_and_advance)
        self.process_group = process_group
        self._sharing = job.sharing
        self._own_check = check
        # A weight's gradient is whole once the backward pass has left its first stage.
        self._last_stage = {w: i for i, stage in reversed([*enumerate(self.stages)]) for w in stage.weights}
        self._queue: deque[Works] = deque()
        self._work: Any = None  # the collective that the first in the queue waits for
        self._squares = list[float]()
        self._is_agreed = False

    def _check_and_advance(self) -> None:
        self._own_check()
        if not self.process_group.is_whole:
            raise ProcessGroupError
        _give_up([self.process_group.signal])
        self._advance(wait=False)

    def _advance(self, *, wait: bool) -> None:
        while self._queue and (wait or self._work is None or self._work.is_completed()):
            if self._work is not None:
                with self.stopwatch.timing("network"):
                    self.process_group.wait(self._work)
            try:
                self._work = None
                self._work = next(self._queue[0])
            except StopIteration:
                self._queue.popleft()
            except torch.OutOfMemoryError as error:
                if self._is_agreed:
                    raise
                raise ShoestringError("exchanging gradients ran out of memory.\nLower --device-memory.") from error

    def _own_share(self, batch: Batch) -> Batch:
        size = self.objective.group_size
        starts = range(0, len(batch), size)[self.process_group.rank :: self.process_group.size]
        return Batch(sample for start in starts for sample in batch[start : start + size])

    def _agree(self, reason: int = 0) -> Works:
        """Before each stage's gradients, anyone may call the step off."""
        yield dist.all_reduce(reasons := torch.tensor([reason, -reason]), dist.ReduceOp.MAX, async_op=True)
        if reasons.any():
            self._is_agreed = True
            _give_up([int(reasons[0]), -int(reasons[1])])

    def _left(self, index: int) -> None:
        self._queue.append(self._reduce([w for w in self.job.procedures if self._last_stage[w] == index]))
        self._advance(wait=False)

    def _reduce(self, weights: list[Weight]) -> Works:
        yield from self._agree()
        for weight in weights:
            owner = self._sharing.owners.get(weight)
            for rows in weight.spec.tiles:
                values = widened(tile := self.store.read(weight.gradient, rows))
                if self._sharing.compresses(weight):
                    yield from self._compressed(weight, rows, values)
                elif owner is None:
                    yield dist.all_reduce(values, async_op=True)
                else:
                    yield dist.reduce(values, owner, async_op=True)
                if self._sharing.updates(weight):
                    values = values if values is tile else values.copy_(tile.copy_(values))
                    self._squares.append(square_sum(values) * ((owner or 0) == self.process_group.rank))
                    self.store.write(weight.gradient, rows, tile)
                del values, tile
            if not self._sharing.updates(weight):
                self.store.delete(weight.gradient.name)

    def _compressed(self, weight: Weight, rows: range, values: torch.Tensor) -> Works:
        specs = self._sharing.residuals(weight)
        store = self.store
        compressor = self._sharing.compressor
        state = [empty(len(rows), spec.shape[1]) for spec in specs]
        for spec, tensor in zip(specs, state, strict=True):
            tensor.copy_(store.read(spec, rows)) if spec in store else tensor.zero_()
        assert compressor is not None
        seed = derive_seed(self.job.seed, "compression", self.weight_cache.step, weight.spec.name, rows.start)
        yield from compressor.sum(values.div_(self.loss_scale), state, seed)
        values.mul_(self.loss_scale)
        for spec, tensor in zip(specs, state, strict=True):
            store.write(self._sharing.pending(spec), rows, tensor)

    def _passes(self, batch: Batch, terms: int) -> float:
        self._squares = []
        self._is_agreed = False
        try:
            loss = super()._passes(batch, terms)
            self._advance(wait=True)
        except (Interrupted, torch.OutOfMemoryError) as error:
            if not self._is_agreed:  # finish the stage that has begun, and say so before the next
                begun = [self._queue[0]] if self._work is not None else []
                self._queue = deque([*begun, self._agree(_reason(error))])
                self._advance(wait=True)
            raise
        finally:
            self._queue = deque()
            self._work = None
        return loss

    def _outcome(self, loss: float, norm: float) -> Outcome:
        loss, squares, *measures = self.process_group.sum(loss, math.fsum(self._squares), *self.measures.values())
        self.measures = dict(zip(self.measures, measures, strict=True))
        return super()._outcome(loss, math.sqrt(squares))

    def update(self, outcome: Outcome, *, count: int, lr: float, decay: float, clip: float) -> None:
        super().update(outcome, count=count, lr=lr, decay=decay, clip=clip)
        self.flush()
        for weight in self.job.procedures:
            for spec in self._sharing.residuals(weight):
                for rows in spec.tiles:
                    self.store.write(spec, rows, self.store.read(self._sharing.pending(spec), rows))
                self.store.delete(self._sharing.pending(spec).name)
        self.spread({weight.spec: owner for weight, owner in self._sharing.owners.items()})

    def spread(self, senders: dict[Spec, int]) -> None:
        """Give everyone each tensor, as its sender has it."""
        flying: deque[tuple[Any, Spec, range, torch.Tensor]] = deque()

        def land(keep: int) -> None:
            while len(flying) > keep:
                work, spec, rows, tile = flying.popleft()
                with self.stopwatch.timing("network"):
                    self.process_group.wait(work)
                if senders[spec] != self.process_group.rank:
                    self.store.write(spec, rows, tile)

        for spec, sender in senders.items():
            for rows in spec.tiles:
                land(_IN_FLIGHT - 1)
                tile = (self.store.read if sender == self.process_group.rank else self.store.blank)(spec, rows)
                flying.append((dist.broadcast(tile, sender, async_op=True), spec, rows, tile))
        land(0)

    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        reasons = [0.0] * self.process_group.size
        try:
            own = super().loss(batch, step=step)
        except (Interrupted, torch.OutOfMemoryError) as error:
            own = 0.0
            reasons[self.process_group.rank] = _reason(error)
        total, *reasons = self.process_group.sum(own, *reasons)
        _give_up(reasons)
        return total
