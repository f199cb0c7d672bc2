"""The step on several processes, each with its share of the batch. Subclasses say what they exchange, and when.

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
from shoestring.distributed.process_group import ProcessGroup, ProcessGroupError
from shoestring.engine.step import Engine, Outcome
from shoestring.errors import Interrupted
from shoestring.planning.plan import Job, Plan
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec

_OUT_OF_MEMORY = -1  # beside the numbers of signals, as a reason to give up a step
_IN_FLIGHT = 3  # tiles of weights


def reason_for(error: BaseException) -> int:
    return error.exit_code - 128 if isinstance(error, Interrupted) else _OUT_OF_MEMORY


def give_up(reasons: list[float]) -> None:
    if max(reasons) > 0:
        raise Interrupted(signal.Signals(int(max(reasons))))
    if min(reasons) < 0:
        raise torch.OutOfMemoryError("a process ran out of memory")


class DistributedEngine(Engine):
    def __init__(
        self, job: Job, store: Store, plan: Plan, process_group: ProcessGroup, check: Callable[[], None]
    ) -> None:
        super().__init__(job, store, plan, self._check_all)
        self.process_group = process_group
        self._sharing = job.sharing
        self._own_check = check

    def _check_all(self) -> None:
        self._own_check()
        if not self.process_group.is_whole:
            raise ProcessGroupError
        give_up([self.process_group.signal])

    def _wait(self, work: Any) -> None:
        with self.stopwatch.timing("network"):
            self.process_group.wait(work)

    def _own_share(self, batch: Batch) -> Batch:
        groups = batch.groups(self.objective.group_size)[self.process_group.rank :: self.process_group.size]
        return Batch(sample for group in groups for sample in group)

    def _summed(self, work: Callable[[], float]) -> float:
        """Work that needs no other process. If any gives it up, all do."""
        reasons = [0.0] * self.process_group.size
        try:
            own = work()
        except (Interrupted, torch.OutOfMemoryError) as error:
            own = 0.0
            reasons[self.process_group.rank] = reason_for(error)
        total, *reasons = self.process_group.sum(own, *reasons)
        give_up(reasons)
        return total

    def _agreed_outcome(self, loss: float, squares: float) -> Outcome:
        """From each process's part of the loss, and of the gradient's squared norm."""
        loss, squares, *measures = self.process_group.sum(loss, squares, *self.measures.values())
        self.measures = dict(zip(self.measures, measures, strict=True))
        return super()._outcome(loss, math.sqrt(squares))

    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        return self._summed(lambda: Engine.loss(self, batch, step=step))

    def spread(self, senders: dict[Spec, int]) -> None:
        """Give everyone each tensor, as its sender has it."""
        flying: deque[tuple[Any, Spec, range, torch.Tensor]] = deque()

        def land(keep: int) -> None:
            while len(flying) > keep:
                work, spec, rows, tile = flying.popleft()
                self._wait(work)
                if senders[spec] != self.process_group.rank:
                    self.store.write(spec, rows, tile)

        for spec, sender in senders.items():
            for rows in spec.tiles:
                land(_IN_FLIGHT - 1)
                tile = (self.store.read if sender == self.process_group.rank else self.store.blank)(spec, rows)
                flying.append((dist.broadcast(tile, sender, async_op=True), spec, rows, tile))
        land(0)
