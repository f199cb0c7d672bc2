"""Several processes on one run. The leader has the folder, the data and the loop, and tells the others what to do.

So the others need nothing but their memory and some scratch space, and any number of them can continue a checkpoint.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from shoestring.care.signals import StopRequest
from shoestring.data.batches import Batch, Sample
from shoestring.engine.exchange import TeamEngine
from shoestring.engine.governor import Governor
from shoestring.engine.plan import Plan
from shoestring.engine.sharing import Seat
from shoestring.engine.step import Outcome
from shoestring.engine.team import Team
from shoestring.errors import InputError, Interrupted, ShoestringError
from shoestring.kernels.buffers import host_empty
from shoestring.kernels.device import HERE, here
from shoestring.settings.randomness import derive_seed
from shoestring.settings.schema import Settings
from shoestring.store.store import Store
from shoestring.store.tensor_files import Source, Spec
from shoestring.training.blueprint import Blueprint
from shoestring.training.executing import executing
from shoestring.training.room import Room

_BLUEPRINT = TypeAdapter(Blueprint)
_INHERITED = ("memory", "device_memory", "threads", "compile")  # unless a process was given its own


def _order(team: Team, verb: str, batch: Batch | None = None, **details: Any) -> None:
    team.tell(json.dumps([verb, details, [len(sample.ids_S) for sample in batch or ()]]).encode())
    if batch:
        team.tell(np.concatenate([np.stack(sample) for sample in batch], axis=1).astype("<i4").tobytes())


def _next_order(team: Team) -> tuple[str, dict[str, Any]]:
    verb, details, lengths = json.loads(team.tell())
    if lengths:
        tokens = np.frombuffer(team.tell(), "<i4").reshape(2, -1).astype(np.int64)
        details["batch"] = Batch(Sample(*part) for part in np.split(tokens, np.cumsum(lengths)[:-1], axis=1))
    return verb, details


def _hear_complaints(team: Team, own: str = "") -> list[str]:
    return [text for place in range(1, team.size) if (text := team.tell(own.encode(), place).decode())]


@contextlib.contextmanager
def _in_step(team: Team, stop: StopRequest) -> Iterator[None]:
    """After any error but those that all have agreed on, the processes no longer expect the same collectives."""
    try:
        yield
    except BaseException as error:
        team.is_whole &= isinstance(error, Interrupted | torch.OutOfMemoryError) and not stop.forced
        raise


class Leader(TeamEngine):
    """To the loop it is an engine like any other."""

    def __init__(
        self, blueprint: Blueprint, settings: Settings, store: Store, plan: Plan, team: Team, stop: StopRequest
    ) -> None:
        shared = {name: getattr(settings, name) for name in _INHERITED}
        shared |= {"device": HERE.device.type, "micro_batch": plan.micro_batch}
        with _in_step(team, stop):
            _order(team, "start", blueprint=_BLUEPRINT.dump_python(blueprint, mode="json"), settings=shared)
            complaints = _hear_complaints(team)
        if complaints:
            raise InputError(complaints[0])
        super().__init__(blueprint.job, store, plan, team, stop.check)
        self._stop = stop

    def hand_out(self, state: Mapping[str, Source]) -> None:
        """Give the others all the weights, and their parts of the checkpoint's state."""
        with _in_step(self.team, self._stop):
            _order(self.team, "weights")
            self.spread(dict.fromkeys((weight.spec for weight in self.model.weights), 0))
            for spec, places in self._job.holders.items():
                for place in (place for place in places if place and spec.name in state):
                    _order(self.team, "take", name=spec.name, place=place)
                    for rows in spec.tiles:
                        state[spec.name].read(rows, tile := host_empty(len(rows), *spec.shape[1:], dtype=spec.dtype))
                        self.team.pass_on(tile, 0, place)

    def for_saving(self, spec: Spec, rows: range) -> Tensor:
        if not (place := self._job.holders.get(spec, (0,))[0]):
            return super().for_saving(spec, rows)
        with _in_step(self.team, self._stop):
            _order(self.team, "give", name=spec.name, place=place, rows=[rows.start, rows.stop])
            return self.team.pass_on(host_empty(len(rows), *spec.shape[1:], dtype=spec.dtype), place, 0)

    def gradients(self, batch: Batch, step: int | None = None) -> Outcome:
        with _in_step(self.team, self._stop):
            _order(self.team, "gradients", batch, step=step, loss_scale=self.loss_scale)
            return super().gradients(batch, step)

    def update(self, outcome: Outcome, *, count: int, lr: float, decay: float, clip: float) -> None:
        with _in_step(self.team, self._stop):
            _order(self.team, "update", outcome=outcome, count=count, lr=lr, decay=decay, clip=clip)
            super().update(outcome, count=count, lr=lr, decay=decay, clip=clip)

    def loss(self, batch: Batch, *, step: int | None = None) -> float:
        with _in_step(self.team, self._stop):
            _order(self.team, "loss", batch, step=step)
            return super().loss(batch, step=step)


def dismiss(team: Team, result: Mapping[str, Any] | None, error: BaseException | None) -> None:
    if team.is_whole:
        _order(team, "end", result=result, code=getattr(error, "exit_code", 1))


def _scratch(given: Settings, team: Team) -> Path:
    """Never in the run folder: on another machine there may be none, and on this one it is the leader's."""
    out = Path(given.out or "").expanduser().resolve()
    parent = Path(given.scratch).expanduser() if given.scratch else out.parent
    return parent / f".shoestring-{derive_seed(out):016x}-{team.local}"


def _serve(engine: TeamEngine, governor: Governor, specs: Mapping[str, Spec]) -> tuple[str, dict[str, Any]]:
    """Until the order to start anew or to end, which it returns."""
    team, store = engine.team, engine.store
    while (order := _next_order(team))[0] not in ("start", "end"):
        verb, details = order
        if verb == "weights":
            engine.spread(dict.fromkeys((weight.spec for weight in engine.model.weights), 0))
        elif verb == "take" and details["place"] == team.place:
            for rows in (spec := specs[details["name"]]).tiles:
                tile = team.pass_on(host_empty(len(rows), *spec.shape[1:], dtype=spec.dtype), 0, team.place)
                store.write(spec, rows, here(tile))
        elif verb == "give" and details["place"] == team.place:
            team.pass_on(engine.for_saving(specs[details["name"]], range(*details["rows"])), team.place, 0)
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
                engine.follow(governor.leaner())
    return order


def _take_part(given: Settings, team: Team, stop: StopRequest, details: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    blueprint = replace(_BLUEPRINT.validate_python(details["blueprint"]), seat=Seat(team.place, team.size))
    leaders, scratch = Settings.parse(details["settings"]), _scratch(given, team)
    settings = given.over(leaders).changed(device=leaders.device, micro_batch=leaders.micro_batch, device_memory=None)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(
                executing(settings.changed(compile=None) if leaders.device == "cpu" else settings, None, team)
            )
            room = Room.of(given.over(leaders), team.neighbours)
            floor = room.floor(blueprint.config.shape.width)
            plan = room.fit(blueprint.job, floor, settings.micro_batch, "lower --micro-batch").plan(floor)
        except InputError as error:
            _hear_complaints(team, f"in process {team.place}, {error}")
            return _next_order(team)
        _hear_complaints(team)
        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        store = stack.enter_context(contextlib.closing(Store(scratch)))
        engine = TeamEngine(blueprint.job, store, plan, team, stop.check)
        specs = {spec.name: spec for spec in blueprint.job.holders}
        return _serve(engine, Governor(blueprint.job, plan, room.budget.limit), specs)


def follow(given: Settings, team: Team, stop: StopRequest) -> dict[str, Any]:
    """Work for the leader, and return its result."""
    with stop.deferred(), _in_step(team, stop):
        verb, details = _next_order(team)
        while verb == "start":
            verb, details = _take_part(given, team, stop, details)
    if details["result"] is None:
        error = ShoestringError("the run's leading process has stopped.\nIts output says why.")
        error.exit_code = details["code"]
        raise error
    return dict(details["result"])
