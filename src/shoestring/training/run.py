"""Opening a run: its data, its schedule, its plan and its starting state."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shoestring.data import OnProgress
from shoestring.data.sampling.batches import Batch
from shoestring.distributed.process_group import ProcessGroup
from shoestring.engine.step import Engine
from shoestring.growth.factorizing import factorize
from shoestring.kernels.device import CPU, using
from shoestring.planning.execution import executing
from shoestring.runs import formats
from shoestring.runs.cache import require_writable
from shoestring.runs.checkpoints import STATE, WEIGHTS, Checkpoint, Progress
from shoestring.runs.folder import RunFolder
from shoestring.runs.record import Origin
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import Settings
from shoestring.store.tensor_files import Source
from shoestring.synth.stored import GeneratedData
from shoestring.system.files import link_or_copy
from shoestring.system.signals import StopRequest
from shoestring.training.engine_factory import EngineFactory
from shoestring.training.estimate.forecast import Forecast, make_forecast
from shoestring.training.estimate.trial import timed_step
from shoestring.training.observer import Observer
from shoestring.training.setup.base import base_sources, inherit_base, install_base, packed_base_sources
from shoestring.training.setup.inherit import split_origin, starts_afresh, with_absolute_paths
from shoestring.training.setup.prepare import PreparedData, check_overlong, prepare_data
from shoestring.training.setup.record import record_start
from shoestring.training.setup.run_setup import RunSetup, make_setup
from shoestring.training.setup.settle_length import check_length, with_length
from shoestring.training.setup.teacher import teacher_sources
from shoestring.training.start_model import generated_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run that is ready for its next step."""

    folder: RunFolder
    setup: RunSetup
    forecast: Forecast
    data: PreparedData
    generated: GeneratedData
    engine: Engine
    start: Progress
    engine_factory: EngineFactory
    baseline_rss: int  # bytes; as the process was measured before the first step

    @property
    def config(self) -> RunConfig:
        return self.setup.config

    def with_replay(self, batch: Batch, step: int) -> Batch:
        """A batch that has nothing to learn from stays empty."""
        return (
            Batch([*batch, *self.generated.replayed(step, self.config.replayed, self.config.seed)]) if batch else batch
        )


def _branch(given: Settings, setup: RunSetup, parent: RunFolder, data: PreparedData, start: Progress) -> Progress:
    """Where a branch starts. It keeps the parent's optimizer state and place in the data, if they still apply."""
    before = parent.config()
    if before.objective != setup.config.objective or starts_afresh(given, parent):
        log.info("Starting from step %d of %s. The steps count from 0.", start.step, parent.path)
        return Progress(form=start.form)
    is_same_data = parent.record().data_fingerprint == data.fingerprint
    if not is_same_data or (before.seq, before.mix) != (setup.config.seq, setup.config.mix):
        start = replace(start, samples=0)
    if before.optimizer_config != setup.config.optimizer_config:
        log.info("The optimizer is another, so its state starts from zero.")
        start = replace(start, updates=0)
    if before.ternary != setup.config.ternary:
        log.warning("Switching --ternary on trained weights undoes much of what they have learned.")
    log.info("Branching from step %d of %s.", start.step, parent.path)
    return start


def _starting_point(given: Settings, setup: RunSetup, folder: RunFolder, data: PreparedData) -> Checkpoint | None:
    """The checkpoint in this run's own folder from which it goes on. A branch first links its parent's there."""
    checkpoints = folder.checkpoints
    if setup.earlier and setup.settings.from_ and not folder.has_started:
        with setup.earlier.checkpoints.reading(split_origin(setup.settings.from_)[1]) as found:
            start = _branch(given, setup, setup.earlier, data, found.progress)
            if setup.base:
                inherit_base(setup.earlier, folder)
                folder.origin.mkdir(exist_ok=True)
                for file in found.files(WEIGHTS):
                    link_or_copy(file, folder.origin / file.name)
            folder.note(
                origin=Origin(str(setup.earlier.path), start.step, start.tokens, found.progress.step, start.form)
            )
            return checkpoints.adopt(found, start, (WEIGHTS, STATE) if start.updates else (WEIGHTS,))
    if not checkpoints.steps():
        return None
    with checkpoints.reading() as found:
        return found


def _stoppable(observer: Observer, stop: StopRequest) -> OnProgress:
    def progress(what: str, done: int, total: int) -> None:
        stop.check()
        observer.progress(what, done, total)

    return progress


def _base_tensors(
    setup: RunSetup, folder: RunFolder, base_files: list[Path], observer: Observer, stop: StopRequest
) -> dict[str, Source]:
    if not (setup.base and base_files):
        return {}
    weight_bits = 32 if setup.model_config.is_packed else setup.config.weight_bits
    tensors = base_sources(setup.base, base_files, setup.model_config, weight_bits)[0]
    if setup.model_config.base_bits == 32:
        return tensors
    progress = _stoppable(observer, stop)
    model = setup.job.model
    with using(CPU):
        return tensors | packed_base_sources(model, tensors, setup.base, folder, setup.settings.cache, progress)


def _clear_leftovers(given: Settings, folder: RunFolder) -> None:
    if folder.has_started:
        shutil.rmtree(folder.scratch(folder.settings()), ignore_errors=True)
        folder.checkpoints.recover()
    else:
        shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)  # of a branch that was cut off as it began
        shutil.rmtree(folder.origin, ignore_errors=True)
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
        setup.task.load(setup.config)
        scratch = folder.scratch(setup.config)
        setup.refuse_early(*setup.baseline_and_peak_rss())

        cache = Path(setup.config.cache).expanduser() if setup.config.cache else folder.cache
        if setup.config.cache:
            require_writable(cache)
        data = prepare_data(setup, cache, observer.progress)
        observer.progress("Checking", 0, 0)
        setup = replace(setup, data=data.info)
        checkpoint = _starting_point(given, setup, folder, data)
        start = checkpoint.progress if checkpoint else Progress()
        setup = setup.at(start.form).for_all_phases(setup.baseline_rss())
        setup = with_length(
            setup, data.dataset.prepare, lambda phase: timed_step(phase, data.dataset, scratch, stop.check), start.step
        )
        check_length(setup, folder, data.dataset, start)
        overlong = check_overlong(data.dataset, setup)

        if setup.base and not setup.earlier:
            base_files = install_base(setup.base, folder, setup.model_config)
        else:
            base_files = folder.base_files() if setup.base and (setup.model_config.needs_base or not checkpoint) else []
        teacher = teacher_sources(setup.teacher, folder, setup.config.teacher_bits) if setup.teacher else {}
        base_tensors = _base_tensors(setup, folder, base_files, observer, stop)
        baseline_rss = setup.baseline_rss()
        forecast = make_forecast(setup, baseline_rss, folder, start.step, probe=scratch, patience=0.2)
        setup = setup.with_settings(micro_batch=forecast.plan.micro_batch)

        folder.checkpoints.clear_after(start.step)
        folder.metrics.drop_after(start.step)
        if start.step > folder.record().origin.step and not any(folder.metrics.rows()):
            log.warning("%s is missing or empty, so the curves begin anew at step %d.", folder.metrics.path, start.step)
        record_start(folder, setup, forecast, data)
        folder.note(cut=overlong.cut, left_out=overlong.lost)
        if remark := folder.record().overlong_remark:
            log.warning("%s.", remark)
        observer.started(forecast, validates_on_taught=data.info.validates_on_taught)

        generated = generated_data(setup, folder, data, _stoppable(observer, stop))
        data.dataset.lessons = generated.lessons
        engine_factory = stack.enter_context(contextlib.closing(EngineFactory(scratch, process_group, stop, teacher)))
        snapshot = engine_factory.snapshot(setup.job_spec, checkpoint, base_tensors)
        if base_tensors and setup.model_shape.factors:
            factorize(snapshot, setup, folder, 0, stop.check)
        engine = engine_factory.engine(setup.job_spec, forecast.plan, snapshot, start.loss_scale)
        yield Run(folder, setup, forecast, data, generated, engine, start, engine_factory, baseline_rss)
