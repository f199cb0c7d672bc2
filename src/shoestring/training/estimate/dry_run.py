"""`plan`: a forecast without a run."""

import logging
import math
import tempfile
import uuid
from pathlib import Path

from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import opens_with_a_conversation
from shoestring.monitoring.trackers import Tracker
from shoestring.planning.execution import executing
from shoestring.planning.plan import Job
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.system.files import existing_parent
from shoestring.training.early_stopping import with_defaults_for_few
from shoestring.training.estimate.forecast import Forecast, make_forecast, measure_step
from shoestring.training.observer import Observer
from shoestring.training.setup.length import resolve_steps, schedule_of, with_length
from shoestring.training.setup.prepare import prepare_data, report_training_cuts
from shoestring.training.setup.run_setup import RunSetup, make_setup

log = logging.getLogger(__name__)


def _with_data(setup: RunSetup, started: RunFolder | None) -> tuple[RunSetup, int]:
    """Return the samples in an epoch too. Plain text is not read, but estimated from its size."""
    settings = setup.settings
    seq = setup.recipe.seq
    reading = ReaderOptions.of(setup.settings, labelled=setup.recipe.objective == "classify")
    if not any(
        opens_with_a_conversation(path, reading) for source in setup.sources or () for path in source.paths[:20]
    ):
        return setup, math.ceil(setup.data_bytes / (seq * (1 if settings.tokenizer == "bytes" else 3.5)))
    with tempfile.TemporaryDirectory(prefix="shoestring-") as cache:
        data = prepare_data(setup, started, Path(cache), Observer())
        report_training_cuts(data.dataset, seq)
        return with_defaults_for_few(setup.for_data(data.dataset, data.labels), data), data.dataset.prepare(0)


def _fits_in_ram(setup: RunSetup, job: Job, baseline_rss: int) -> bool:
    found = setup.memory.fastest(job, baseline_rss, setup.settings.micro_batch)
    return bool(found and not found.plan(baseline_rss).on_disk)


def plan_training(given: Settings) -> Forecast:
    folder = RunFolder(Path(given.out or "run").expanduser())
    started = folder if given.out and folder.has_started else None
    with executing(given, started):
        Tracker(given.track)  # its library counts towards the floor
        setup = make_setup(given, started)
        baseline_rss, preparing = setup.baseline_and_peak_rss()
        setup.refuse_early(baseline_rss, preparing)
        setup, epoch = _with_data(setup, started)
        setup = setup.for_all_phases(baseline_rss)
        probe = existing_parent(folder.scratch(setup.settings).parent) / f".shoestring-{uuid.uuid4().hex}"
        steps = resolve_steps(setup, lambda _: epoch, lambda phase: measure_step(phase, baseline_rss, probe, 0.3))
        taken = min(steps, max(started.checkpoints.steps() if started else [], default=0))
        schedule = schedule_of(setup, steps, started)
        setup = with_length(setup, schedule, started)
        forecast = make_forecast(setup, schedule, baseline_rss, folder, taken, probe=probe, patience=0.7)
        if forecast.plan.on_disk and (
            choices := setup.choices_where(lambda job: _fits_in_ram(setup, job, baseline_rss))
        ):
            log.info("It would need no disk with %s, which changes what is learned.", choices)
        if setup.recipe.reshaping.factors and not setup.recipe.is_tuning:
            log.info("Factors save memory, not time: in our runs a dense model of as many parameters learned faster.")
        return forecast
