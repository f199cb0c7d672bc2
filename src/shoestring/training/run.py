"""Opening a run: its data, its schedule, its plan and its starting state."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shoestring.care.signals import StopRequest
from shoestring.engine.sharing import RESIDUAL_MARK
from shoestring.engine.step import Engine
from shoestring.engine.team import Team
from shoestring.models.build import build_model
from shoestring.models.loading import adopt_weights, tensors_in
from shoestring.runs import formats
from shoestring.runs.checkpoints import STATE, WEIGHTS, Checkpoint, Progress
from shoestring.runs.folder import RunFolder
from shoestring.settings.recipe import updating_of
from shoestring.settings.schema import Settings
from shoestring.store.store import Store
from shoestring.store.tensor_files import Stored
from shoestring.training.base import inherit_base, install_base
from shoestring.training.crew import Leader
from shoestring.training.draft import Draft, make_draft
from shoestring.training.executing import executing
from shoestring.training.forecast import Forecast, make_forecast
from shoestring.training.inherit import split_origin, with_absolute_paths
from shoestring.training.length import settle_schedule
from shoestring.training.observer import Observer
from shoestring.training.prepare import Prepared, prepare_data, report_training_cuts
from shoestring.training.record import record_start, resolved_settings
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


def _adopt(draft: Draft, store: Store, base_files: list[Path], checkpoint: Checkpoint | None) -> dict[str, Stored]:
    """Return all the checkpoint's state. The store gets this process's part."""
    model = draft.job.model
    if draft.base and base_files:
        own = build_model(draft.base.config, weight_bits=draft.recipe.weight_bits).weights
        adopt_weights(own, base_files, draft.base.config, store, draft.base.name)
    if checkpoint:
        adopt_weights(model.trained, checkpoint.files(WEIGHTS), draft.config, store, checkpoint.path)
    state, holders = tensors_in(checkpoint.files(STATE) if checkpoint else ()), draft.job.holders
    for stored in state.values():
        if 0 in holders.get(stored.spec, ()):
            store.adopt(stored.spec, stored.read)
    if any(RESIDUAL_MARK in name and stored.spec not in holders for name, stored in state.items()):
        log.warning("The number of processes has changed, so the residuals of gradient compression start from zero.")
    return state


def _remove_in_time(scratch: Path, stop: StopRequest) -> None:
    """Deleting gigabytes can take longer than SIGTERM allows. What is left goes at the next start."""
    with contextlib.suppress(OSError):
        for file in scratch.iterdir():
            if stop.seconds_left() < 2:
                return
            file.unlink()
        scratch.rmdir()


def _clear_leftovers(given: Settings, folder: RunFolder) -> None:
    if folder.has_started:
        shutil.rmtree(folder.scratch(folder.settings()), ignore_errors=True)
    else:
        shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)  # of a branch that was cut off as it began
        folder.note(origin={}, base=None, format=formats.RUN)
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
        draft.fit(floor, preparing=preparing)  # only to refuse early
        cache = Path(draft.settings.cache).expanduser() if draft.settings.cache else folder.cache
        data = prepare_data(draft, folder if folder.has_started else None, cache, observer)
        draft = draft.for_samples(data.dataset.longest(draft.recipe.seq), data.dataset.mean_length(draft.recipe.seq))
        observer.progress("Checking", 0, 0)
        checkpoint = _starting_point(draft, folder, data)
        start = checkpoint.progress if checkpoint else Progress()
        schedule = settle_schedule(
            draft, folder, data.dataset, start, lambda: timed_step(draft, data.dataset, scratch, stop.check)
        )
        report_training_cuts(data.dataset, draft.recipe.seq)
        draft = draft.with_ramp(schedule.ramp)
        if draft.base and not draft.earlier:
            install_base(draft.base, folder)
        base_files = folder.base_files() if draft.base and (draft.recipe.lora or not checkpoint) else []
        forecast = make_forecast(draft, schedule, draft.floor(), folder, start.step, probe=scratch, patience=0.2)
        settings = resolved_settings(draft, folder, forecast)

        folder.checkpoints.clear_after(start.step)
        folder.metrics.drop_after(start.step)
        record_start(folder, settings, forecast, data, draft.settings.time)
        observer.started(forecast)

        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(_remove_in_time, scratch, stop)
        store = stack.enter_context(contextlib.closing(Store(scratch)))
        state, plan = _adopt(draft, store, base_files, checkpoint), forecast.plan
        engine = (
            Leader(draft.blueprint, settings, store, plan, team, stop)
            if team
            else Engine(draft.job, store, plan, stop.check)
        )
        if not checkpoint:
            engine.initialise(draft.recipe.seed)
        if isinstance(engine, Leader):
            engine.hand_out(state)
        if draft.blueprint.precision == "fp16" and start.loss_scale > 1:
            engine.loss_scale = start.loss_scale
        yield Run(folder, draft, settings, forecast, data, engine, start)
