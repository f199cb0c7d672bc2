"""An exchange in every step: gradients travel while the next stage computes."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from shoestring.data.sampling.batches import Batch
from shoestring.distributed.compression import Works
from shoestring.distributed.engine import DistributedEngine, give_up, reason_for
from shoestring.distributed.process_group import ProcessGroup
from shoestring.engine.step import Outcome
from shoestring.errors import Interrupted, ShoestringError
from shoestring.kernels.buffers import empty
from shoestring.kernels.optimizer.fp8 import widened
from shoestring.kernels.optimizer.update import square_sum
from shoestring.nn.weights import Weight
from shoestring.planning.plan import Job, Plan
from shoestring.randomness import derive_seed
from shoestring.store.store import Store


class ExchangingEngine(DistributedEngine):
    def __init__(
        self, job: Job, store: Store, plan: Plan, process_group: ProcessGroup, check: Callable[[], None]
    ) -> None:
        super().__init__(job, store, plan, process_group, check)
        # A weight's gradient is whole once the backward pass has left its first stage.
        self._last_stage = {w: i for i, stage in reversed([*enumerate(self.stages)]) for w in stage.weights}
        self._queue: deque[Works] = deque()
        self._work: Any = None  # the collective that the first in the queue waits for
        self._squares = list[float]()
        self._is_agreed = False

    def _check_all(self) -> None:
        super()._check_all()
        self._advance(wait=False)

    def _advance(self, *, wait: bool) -> None:
        while self._queue and (wait or self._work is None or self._work.is_completed()):
            if self._work is not None:
                self._wait(self._work)
            try:
                self._work = None
                self._work = next(self._queue[0])
            except StopIteration:
                self._queue.popleft()
            except torch.OutOfMemoryError as error:
                if self._is_agreed:
                    raise
                raise ShoestringError("exchanging gradients ran out of memory.\nLower --device-memory.") from error

    def _agree(self, reason: int = 0) -> Works:
        """Before each stage's gradients, anyone may call the step off."""
        yield dist.all_reduce(reasons := torch.tensor([reason, -reason]), dist.ReduceOp.MAX, async_op=True)
        if reasons.any():
            self._is_agreed = True
            give_up([int(reasons[0]), -int(reasons[1])])

    def _gathered(self, outputs_ND: torch.Tensor) -> torch.Tensor:
        def summed() -> Works:
            yield from self._agree()
            yield dist.all_reduce(outputs_ND, async_op=True)

        self._queue.append(summed())
        self._advance(wait=True)
        return outputs_ND

    def _left(self, index: int) -> None:
        self._queue.append(self._reduce([w for w in self.job.param_updaters if self._last_stage[w] == index]))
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

    def _forward_and_backward(self, batch: Batch, counts: Mapping[str, int]) -> float:
        self._squares = []
        self._is_agreed = False
        try:
            loss = super()._forward_and_backward(batch, counts)
            self._advance(wait=True)
        except (Interrupted, torch.OutOfMemoryError) as error:
            if not self._is_agreed:  # finish the stage that has begun, and say so before the next
                begun = [self._queue[0]] if self._work is not None else []
                self._queue = deque([*begun, self._agree(reason_for(error))])
                self._advance(wait=True)
            raise
        finally:
            self._queue = deque()
            self._work = None
        return loss

    def _outcome(self, loss: float, norm: float) -> Outcome:
        return self._agreed_outcome(loss, math.fsum(self._squares))

    def update(self, outcome: Outcome, *, count: int, lr: float, decay: float, clip: float) -> None:
        super().update(outcome, count=count, lr=lr, decay=decay, clip=clip)
        self.flush()
        for weight in self.job.param_updaters:
            for spec in self._sharing.residuals(weight):
                for rows in spec.tiles:
                    self.store.write(spec, rows, self.store.read(self._sharing.pending(spec), rows))
                self.store.delete(self._sharing.pending(spec).name)
        self.spread({weight.spec: owner for weight, owner in self._sharing.owners.items()})
