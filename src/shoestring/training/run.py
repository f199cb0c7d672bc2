"""Opening a run: its data, its schedule, its plan and its starting state."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shoestring.care.signals import StopRequest
from shoestring.engine.snapshot import Snapshot
from shoestring.engine.step import Engine
from shoestring.engine.team import Team
from shoestring.runs import formats
from shoestring.runs.checkpoints import STATE, WEIGHTS, Checkpoint, Progress
from shoestring.runs.folder import RunFolder
from shoestring.settings.recipe import updating_of
from shoestring.settings.schema import Settings
from shoestring.store.tensor_files import Source
from shoestring.training.base import base_sources, inherit_base, install_base
from shoestring.training.draft import Draft, make_draft
from shoestring.training.executing import executing
from shoestring.training.factorizing import factorize
from shoestring.training.forecast import Forecast, make_forecast
from shoestring.training.inherit import split_origin, with_absolute_paths
from shoestring.training.length import settle_schedule, with_length
from shoestring.training.mount import Mount, checkpoint_sources
from shoestring.training.observer import Observer
from shoestring.training.prepare import Prepared, prepare_data, report_training_cuts
from shoestring.training.record import record_start, resolved_settings
from shoestring.training.teacher import teacher_sources
from shoestring.training.trial import timed_step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    draft: Draft
    settings: Settings  # with every default filled in
    forecast: Forecast
    data: Prepared
    engine: Engine
    start: Progress
    mount: Mount
    floor: int  # bytes; as the process was measured before the first step


def _branch(draft: Draft, parent: RunFolder, data: Prepared, start: Progress) -> Progress:
    """Where a branch starts. It keeps the parent's optimizer state and place in the data, if they still apply."""
    before = parent.settings()
    if (parent.record()["data_fingerprint"], before.seq, before.mix) != (
        data.fingerprint,
        draft.recipe.seq,
        draft.settings.mix,
    ):
        start = replace(start, samples=0)
    if updating_of(before, before.optimizer or "adamw", draft.recipe.shape) != draft.recipe.updating:
        log.info("The optimizer is another, so its state starts from zero.")
        start = replace(start, updates=0)
    if before.ternary != draft.recipe.ternary:
        log.warning("Switching --ternary on trained weights undoes much of what they have learned.")
    log.info("Branching from step %d of %s.", start.step, parent.path)
    return start


def _starting_point(draft: Draft, folder: RunFolder, data: Prepared) -> Checkpoint | None:
    """The checkpoint in this run's own folder from which it goes on. A branch first links its parent's there."""
    checkpoints = folder.checkpoints
    if draft.earlier and draft.settings.from_ and not folder.has_started:
        with draft.earlier.checkpoints.reading(split_origin(draft.settings.from_)[1]) as found:
            start = _branch(draft, draft.earlier, data, found.progress)
            if draft.base:
                inherit_base(draft.earlier, folder)
            folder.note(origin={"run": str(draft.earlier.path), "step": start.step, "tokens": start.tokens})
            return checkpoints.adopt(found, start, (WEIGHTS, STATE) if start.updates else (WEIGHTS,))
    if not checkpoints.steps():
        return None
    with checkpoints.reading() as found:
        return found


def _snapshot(
    draft: Draft, folder: RunFolder, mount: Mount, base_files: list[Path], checkpoint: Checkpoint | None
) -> Snapshot:
    tensors: dict[str, Source] = {}
    if draft.base and base_files:
        tensors = base_sources(draft.base, base_files, draft.config, draft.recipe.weight_bits)[0]
    snapshot = mount.snapshot(tensors | (checkpoint_sources(checkpoint, draft.blueprint) if checkpoint else {}))
    if tensors and draft.form.factors:
        factorize(snapshot, draft, folder, 0, mount.stop.check)
    return snapshot


def _clear_leftovers(given: Settings, folder: RunFolder) -> None:
    if folder.has_started:
        shutil.rmtree(folder.scratch(folder.settings()), ignore_errors=True)
    else:
        shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)  # of a branch that was cut off as it began
        folder.note(origin={}, base=None, teacher=None, format=formats.RUN)
        folder.write_settings(with_absolute_paths(given))


@contextlib.contextmanager
def open_run(
    given: Settings, folder: RunFolder, observer: Observer, stop: StopRequest, team: Team | None
) -> Iterator[Run]:
    """The folder must be claimed. A run that has started is not changed until every check has passed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(executing(given, folder if folder.has_started else None, team))
        _clear_leftovers(given, folder)
        draft = make_draft(given, folder, team)
        scratch = folder.scratch(draft.settings)
        floor, preparing = draft.floors()
        draft.for_all_phases(floor, preparing=preparing)  # only to refuse early
        cache = Path(draft.settings.cache).expanduser() if draft.settings.cache else folder.cache
        data = prepare_data(draft, folder if folder.has_started else None, cache, observer)
        draft = draft.for_data(data.dataset, data.labels)
        observer.progress("Checking", 0, 0)
        checkpoint = _starting_point(draft, folder, data)
        start = checkpoint.progress if checkpoint else Progress()
        draft = draft.at(start.form).for_all_phases(draft.floor())
        schedule = settle_schedule(
            draft, folder, data.dataset, start, lambda phase: timed_step(phase, data.dataset, scratch, stop.check)
        )
        report_training_cuts(data.dataset, draft.recipe.seq)
        draft = with_length(draft, schedule, folder if folder.has_started else None)
        if draft.base and not draft.earlier:
            install_base(draft.base, folder, draft.config)
        teacher = teacher_sources(draft.teacher, folder, draft.recipe.weight_bits) if draft.teacher else {}
        base_files = folder.base_files() if draft.base and (draft.recipe.lora or not checkpoint) else []
        floor = draft.floor()
        forecast = make_forecast(draft, schedule, floor, folder, start.step, probe=scratch, patience=0.2)
        settings = resolved_settings(draft, folder, forecast)

        folder.checkpoints.clear_after(start.step)
        folder.metrics.drop_after(start.step)
        record_start(folder, settings, forecast, data, draft.settings.time)
        observer.started(forecast)

        mount = stack.enter_context(contextlib.closing(Mount(scratch, settings, team, stop, teacher)))
        snapshot = _snapshot(draft, folder, mount, base_files, checkpoint)
        engine = mount.engine(draft.blueprint, forecast.plan, snapshot, start.loss_scale)
        draft = draft.with_micro_batch(forecast.plan.micro_batch)
        yield Run(folder, draft, settings, forecast, data, engine, start, mount, floor)
