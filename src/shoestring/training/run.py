"""Opening a run: its data, its schedule, its plan and its starting state."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shoestring.distributed.process_group import ProcessGroup
from shoestring.engine.step import Engine
from shoestring.growth.snapshot import Snapshot
from shoestring.models.config import ModelConfig
from shoestring.planning.execution import executing
from shoestring.planning.plan import Job
from shoestring.runs import formats
from shoestring.runs.checkpoints import STATE, WEIGHTS, Checkpoint, Progress
from shoestring.runs.folder import RunFolder
from shoestring.runs.record import Origin
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.recipe import Recipe, optimizer_config_of
from shoestring.settings.schema import Settings
from shoestring.store.tensor_files import Source
from shoestring.system.signals import StopRequest
from shoestring.training.early_stopping import with_defaults_for_few
from shoestring.training.engine_factory import EngineFactory, checkpoint_sources
from shoestring.training.estimate.forecast import Forecast, make_forecast
from shoestring.training.estimate.trial import timed_step
from shoestring.training.factorizing import factorize
from shoestring.training.feedback.rewards import Rewards
from shoestring.training.observer import Observer
from shoestring.training.setup.base import base_sources, inherit_base, install_base, packed_base_sources
from shoestring.training.setup.inherit import split_origin, with_absolute_paths
from shoestring.training.setup.length import settle_schedule, with_length
from shoestring.training.setup.prepare import Prepared, prepare_data, report_training_cuts
from shoestring.training.setup.record import record_start, resolved_settings
from shoestring.training.setup.run_setup import RunSetup, make_setup
from shoestring.training.setup.teacher import teacher_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    setup: RunSetup
    settings: Settings  # with every default filled in
    forecast: Forecast
    data: Prepared
    engine: Engine
    start: Progress
    engine_factory: EngineFactory
    baseline_rss: int  # bytes; as the process was measured before the first step
    rewards: Rewards | None

    @property
    def recipe(self) -> Recipe:
        return self.setup.recipe

    @property
    def config(self) -> ModelConfig:
        return self.setup.config

    @property
    def job(self) -> Job:
        return self.setup.job

    @property
    def form(self) -> ModelShape:
        return self.setup.form


def _branch(setup: RunSetup, parent: RunFolder, data: Prepared, start: Progress) -> Progress:
    """Where a branch starts. It keeps the parent's optimizer state and place in the data, if they still apply."""
    before = parent.settings()
    if before.objective != (setup.settings.objective or before.objective):
        log.info("Starting from step %d of %s. With another objective, steps count from 0.", start.step, parent.path)
        return Progress(form=start.form)
    if (parent.record().data_fingerprint, before.seq, before.mix) != (
        data.fingerprint,
        setup.recipe.seq,
        setup.settings.mix,
    ):
        start = replace(start, samples=0)
    if optimizer_config_of(before, before.optimizer or "adamw", setup.recipe.shape) != setup.recipe.optimizer_config:
        log.info("The optimizer is another, so its state starts from zero.")
        start = replace(start, updates=0)
    if before.ternary != setup.recipe.ternary:
        log.warning("Switching --ternary on trained weights undoes much of what they have learned.")
    log.info("Branching from step %d of %s.", start.step, parent.path)
    return start


def _starting_point(setup: RunSetup, folder: RunFolder, data: Prepared) -> Checkpoint | None:
    """The checkpoint in this run's own folder from which it goes on. A branch first links its parent's there."""
    checkpoints = folder.checkpoints
    if setup.earlier and setup.settings.from_ and not folder.has_started:
        with setup.earlier.checkpoints.reading(split_origin(setup.settings.from_)[1]) as found:
            start = _branch(setup, setup.earlier, data, found.progress)
            if setup.base:
                inherit_base(setup.earlier, folder)
            folder.note(origin=Origin(str(setup.earlier.path), start.step, start.tokens, found.progress.step))
            return checkpoints.adopt(found, start, (WEIGHTS, STATE) if start.updates else (WEIGHTS,))
    if not checkpoints.steps():
        return None
    with checkpoints.reading() as found:
        return found


def _base_tensors(
    setup: RunSetup, folder: RunFolder, base_files: list[Path], observer: Observer, stop: StopRequest
) -> dict[str, Source]:
    if not (setup.base and base_files):
        return {}
    weight_bits = 32 if setup.config.is_packed else setup.recipe.weight_bits
    tensors = base_sources(setup.base, base_files, setup.config, weight_bits)[0]
    if setup.config.base_bits == 32:
        return tensors

    def progress(what: str, done: int, total: int) -> None:
        stop.check()
        observer.progress(what, done, total)

    return tensors | packed_base_sources(setup.job.model, tensors, setup.base, folder, setup.settings.cache, progress)


def _snapshot(
    setup: RunSetup,
    folder: RunFolder,
    engine_factory: EngineFactory,
    tensors: dict[str, Source],
    checkpoint: Checkpoint | None,
) -> Snapshot:
    """`tensors` are the base's."""
    snapshot = engine_factory.snapshot(
        tensors | (checkpoint_sources(checkpoint, setup.job_config) if checkpoint else {})
    )
    if tensors and setup.form.factors:
        factorize(snapshot, setup, folder, 0, engine_factory.stop.check)
    return snapshot


def _clear_leftovers(given: Settings, folder: RunFolder) -> None:
    if folder.has_started:
        shutil.rmtree(folder.scratch(folder.settings()), ignore_errors=True)
        folder.checkpoints.recover()
    else:
        shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)  # of a branch that was cut off as it began
        folder.note(origin={}, base=None, teacher=None, format=formats.RUN)
        folder.write_settings(with_absolute_paths(given))


@contextlib.contextmanager
def open_run(
    given: Settings,
    folder: RunFolder,
    observer: Observer,
    stop: StopRequest,
    process_group: ProcessGroup | None,
    began: float,
) -> Iterator[Run]:
    """The folder must be claimed. A run that has started is not changed until every check has passed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(executing(given, folder if folder.has_started else None, process_group))
        _clear_leftovers(given, folder)
        setup = replace(make_setup(given, folder, process_group), began=began)
        rewards = Rewards(setup.settings.reward) if setup.settings.reward else None
        scratch = folder.scratch(setup.settings)
        baseline_rss, preparing = setup.baseline_and_peak_rss()
        setup.refuse_early(baseline_rss, preparing)
        cache = Path(setup.settings.cache).expanduser() if setup.settings.cache else folder.cache
        data = prepare_data(setup, folder if folder.has_started else None, cache, observer)
        setup = with_defaults_for_few(setup.for_data(data.dataset, data.labels), data)
        observer.progress("Checking", 0, 0)
        checkpoint = _starting_point(setup, folder, data)
        start = checkpoint.progress if checkpoint else Progress()
        setup = setup.at(start.form).for_all_phases(setup.baseline_rss())
        schedule = settle_schedule(
            setup, folder, data.dataset, start, lambda phase: timed_step(phase, data.dataset, scratch, stop.check)
        )
        report_training_cuts(data.dataset, setup.recipe.seq)
        setup = with_length(setup, schedule, folder if folder.has_started else None)
        if setup.base and not setup.earlier:
            base_files = install_base(setup.base, folder, setup.config)
        else:
            base_files = folder.base_files() if setup.base and (setup.config.needs_base or not checkpoint) else []
        teacher = teacher_sources(setup.teacher, folder, setup.recipe.teacher_bits) if setup.teacher else {}
        base_tensors = _base_tensors(setup, folder, base_files, observer, stop)
        baseline_rss = setup.baseline_rss()
        forecast = make_forecast(setup, schedule, baseline_rss, folder, start.step, probe=scratch, patience=0.2)
        settings = resolved_settings(setup, folder, forecast, data)

        folder.checkpoints.clear_after(start.step)
        folder.metrics.drop_after(start.step)
        if start.step > folder.record().origin.step and not any(folder.metrics.rows()):
            log.warning("%s is missing or empty, so the curves begin anew at step %d.", folder.metrics.path, start.step)
        record_start(folder, settings, forecast, data, setup.settings.time)
        observer.started(forecast, validates_on_taught=data.validates_on_taught)

        engine_factory = stack.enter_context(
            contextlib.closing(EngineFactory(scratch, settings, process_group, stop, teacher))
        )
        snapshot = _snapshot(setup, folder, engine_factory, base_tensors, checkpoint)
        engine = engine_factory.engine(setup.job_config, forecast.plan, snapshot, start.loss_scale)
        setup = setup.with_micro_batch(forecast.plan.micro_batch)
        yield Run(folder, setup, settings, forecast, data, engine, start, engine_factory, baseline_rss, rewards)
