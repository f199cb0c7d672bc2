"""Several processes on one run. The leader has the folder, the data and the loop, and tells the others what to do.

So the others need nothing but their memory and some scratch space, and any number of them can continue a checkpoint.
"""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch, Sample
from shoestring.distributed.engine import DistributedEngine
from shoestring.distributed.exchange import ExchangingEngine
from shoestring.distributed.local_steps import LocalStepsEngine
from shoestring.distributed.process_group import ProcessGroup
from shoestring.engine.step import Outcome
from shoestring.errors import InputError, Interrupted, ShoestringError
from shoestring.kernels.buffers import host_empty
from shoestring.kernels.device import HERE, here
from shoestring.planning.execution import executing
from shoestring.planning.governor import Governor
from shoestring.planning.memory_budget import MemoryBudget
from shoestring.planning.plan import Job, Plan
from shoestring.planning.sharing import World
from shoestring.randomness import derive_seed
from shoestring.settings.schema import Settings
from shoestring.store.store import Store
from shoestring.store.tensor_files import Source, Spec
from shoestring.system.signals import StopRequest

BuildJob = Callable[[dict[str, Any], World], Job]  # from the leader's description of it
_INHERITED = ("memory", "device_memory", "threads", "compile")  # unless a process was given its own


def _numbers_of(sample: Sample) -> dict[str, Any]:
    """The extras that a loss reads. The others served to prepare the batch."""
    return {name: value for name, value in sample.extras.items() if isinstance(value, int | float | np.ndarray)}


def _order(process_group: ProcessGroup, verb: str, batch: Batch | None = None, **details: Any) -> None:
    samples = [(len(sample.ids_S), sample.source, _numbers_of(sample)) for sample in batch or ()]
    process_group.tell(json.dumps([verb, details, samples], default=np.ndarray.tolist).encode())
    if batch:
        process_group.tell(np.concatenate([np.stack(sample[:2]) for sample in batch], axis=1).astype("<i4").tobytes())


def _next_order(process_group: ProcessGroup) -> tuple[str, dict[str, Any]]:
    verb, details, samples = json.loads(process_group.tell())
    if samples:
        lengths, sources, extras = zip(*samples, strict=True)
        tokens = np.frombuffer(process_group.tell(), "<i4").reshape(2, -1).astype(np.int64)
        parts = zip(np.split(tokens, np.cumsum(lengths)[:-1], axis=1), sources, extras, strict=True)
        details["batch"] = Batch(
            Sample(part[0], part[1], source, {name: np.array(value)[()] for name, value in own.items()})
            for part, source, own in parts
        )
    return verb, details


def _hear_complaints(process_group: ProcessGroup, own: str = "") -> list[str]:
    return [text for rank in range(1, process_group.size) if (text := process_group.tell(own.encode(), rank).decode())]


@contextlib.contextmanager
def _in_step(process_group: ProcessGroup, stop: StopRequest) -> Iterator[None]:
    """After any error but those that all have agreed on, the processes no longer expect the same collectives."""
    try:
        yield
    except BaseException as error:
        process_group.is_whole &= isinstance(error, Interrupted | torch.OutOfMemoryError) and not stop.forced
        raise


class Coordinator(DistributedEngine):
    """To the loop it is an engine like any other."""

    def __init__(
        self,
        job: Job,
        description: dict[str, Any],
        settings: Settings,
        store: Store,
        plan: Plan,
        process_group: ProcessGroup,
        stop: StopRequest,
    ) -> None:
        shared = {name: getattr(settings, name) for name in _INHERITED}
        shared |= {"device": HERE.device.type, "micro_batch": plan.micro_batch}
        with _in_step(process_group, stop):
            _order(process_group, "start", job=description, settings=shared)
            complaints = _hear_complaints(process_group)
        if complaints:
            raise InputError(complaints[0])
        super().__init__(job, store, plan, process_group, stop.check)
        self._stop = stop

    def hand_out(self, state: Mapping[str, Source]) -> None:
        """Give the others all the weights, and their parts of the checkpoint's state."""
        with _in_step(self.process_group, self._stop):
            _order(self.process_group, "weights")
            self.spread(dict.fromkeys((weight.spec for weight in self.job.weights), 0))
            for spec, places in self.job.holders.items():
                for rank in (rank for rank in places if rank and spec.name in state):
                    _order(self.process_group, "take", name=spec.name, rank=rank)
                    for rows in spec.tiles:
                        state[spec.name].read(rows, tile := host_empty(len(rows), *spec.shape[1:], dtype=spec.dtype))
                        self.process_group.pass_on(tile, 0, rank)

    def for_saving(self, spec: Spec, rows: range) -> Tensor:
        if not (rank := self.job.holders.get(spec, (0,))[0]):
            return super().for_saving(spec, rows)
        with _in_step(self.process_group, self._stop):
            _order(self.process_group, "give", name=spec.name, rank=rank, rows=[rows.start, rows.stop])
            return self.process_group.pass_on(host_empty(len(rows), *spec.shape[1:], dtype=spec.dtype), rank, 0)

    def gradients(self, batch: Batch, step: int | None = None) -> Outcome:
        with _in_step(self.process_group, self._stop):
            _order(self.process_group, "gradients", batch, step=step, loss_scale=self.loss_scale)
            return super().gradients(batch, step)

    def update(self, outcome: Outcome, *, count: int, lr: float, decay: float, clip: float) -> None:
        with _in_step(self.process_group, self._stop):
            _order(self.process_group, "update", outcome=outcome, count=count, lr=lr, decay=decay, clip=clip)
            super().update(outcome, count=count, lr=lr, decay=decay, clip=clip)

    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        with _in_step(self.process_group, self._stop):
            _order(self.process_group, "loss", batch, step=step)
            return super().loss(batch, step=step)


class _ExchangingCoordinator(Coordinator, ExchangingEngine):
    pass


class _LocalStepsCoordinator(Coordinator, LocalStepsEngine):
    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        """By the leader alone: between exchanges only it has the weights that a checkpoint would have."""
        size = self.process_group.size
        shares = [Batch(batch[rank::size]) for rank in range(size)]  # as large as its plan allows for
        return sum(self.whole_loss(share, step) for share in shares if share)


def coordinator_for(job: Job) -> type[Coordinator]:
    return _LocalStepsCoordinator if job.sync_every else _ExchangingCoordinator


def dismiss(process_group: ProcessGroup, result: Mapping[str, Any] | None, error: BaseException | None) -> None:
    if process_group.is_whole:
        _order(process_group, "end", result=result, code=getattr(error, "exit_code", 1))


def _scratch(given: Settings, process_group: ProcessGroup) -> Path:
    """Never in the run folder: on another machine there may be none, and on this one it is the leader's."""
    out = Path(given.out or "").expanduser().resolve()
    parent = Path(given.scratch).expanduser() if given.scratch else out.parent
    return parent / f".shoestring-{derive_seed(out):016x}-{process_group.local}"


def _serve(engine: DistributedEngine, governor: Governor, specs: Mapping[str, Spec]) -> tuple[str, dict[str, Any]]:
    """Until the order to start anew or to end, which it returns."""
    process_group = engine.process_group
    store = engine.store
    while (order := _next_order(process_group))[0] not in ("start", "end"):
        verb, details = order
        if verb == "weights":
            engine.spread(dict.fromkeys((weight.spec for weight in engine.job.weights), 0))
        elif verb == "take" and details["rank"] == process_group.rank:
            for rows in (spec := specs[details["name"]]).tiles:
                tile = process_group.pass_on(
                    host_empty(len(rows), *spec.shape[1:], dtype=spec.dtype), 0, process_group.rank
                )
                store.write(spec, rows, here(tile))
        elif verb == "give" and details["rank"] == process_group.rank:
            process_group.pass_on(
                engine.for_saving(specs[details["name"]], range(*details["rows"])), process_group.rank, 0
            )
        elif verb == "update":
            engine.update(Outcome(*details.pop("outcome")), **details)
            if plan := governor.review():
                engine.follow(plan)
        elif verb in ("gradients", "loss"):
            engine.loss_scale = details.pop("loss_scale", engine.loss_scale)
            try:
                with contextlib.suppress(Interrupted):  # the leader has heard, and will save
                    getattr(engine, verb)(**details)
            except torch.OutOfMemoryError:
                engine.follow(governor.smaller())
    return order


def _take_part(
    given: Settings, process_group: ProcessGroup, stop: StopRequest, build_job: BuildJob, details: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    job = build_job(details["job"], World(process_group.rank, process_group.size))
    leaders = Settings.parse(details["settings"])
    scratch = _scratch(given, process_group)
    settings = given.over(leaders).changed(device=leaders.device, micro_batch=leaders.micro_batch, device_memory=None)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(
                executing(settings.changed(compile=None) if leaders.device == "cpu" else settings, None, process_group)
            )
            memory = MemoryBudget.of(given.over(leaders), process_group.neighbours)
            baseline_rss = memory.baseline_rss(job.model.width)
            if (candidate := memory.fastest(job, baseline_rss, settings.micro_batch)) is None:
                raise memory.refusal(job, baseline_rss, settings.micro_batch, "lower --micro-batch")
            plan = candidate.plan(baseline_rss)
        except InputError as error:
            _hear_complaints(process_group, f"in process {process_group.rank}, {error}")
            return _next_order(process_group)
        _hear_complaints(process_group)
        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        store = stack.enter_context(contextlib.closing(Store(scratch)))
        engine = (LocalStepsEngine if job.sync_every else ExchangingEngine)(job, store, plan, process_group, stop.check)
        specs = {spec.name: job.originals.get(spec, spec) for spec in job.holders}
        return _serve(engine, Governor(job, plan, memory.budget.limit), specs)


def follow(given: Settings, process_group: ProcessGroup, stop: StopRequest, build_job: BuildJob) -> dict[str, Any]:
    """Work for the leader, and return its result."""
    with stop.deferred(), _in_step(process_group, stop):
        verb, details = _next_order(process_group)
        while verb == "start":
            verb, details = _take_part(given, process_group, stop, build_job, details)
    if details["result"] is None:
        error = ShoestringError("the run's leading process has stopped.\nIts output says why.")
        error.exit_code = details["code"]
        raise error
    return dict(details["result"])
