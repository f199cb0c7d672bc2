"""`plan`: a forecast without a run."""

import contextlib
import logging
import math
import os
import time
from dataclasses import replace
from pathlib import Path

from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import opens_with_a_conversation
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.tokenizers.tokenizer import MOST_SAMPLED
from shoestring.monitoring.trackers import Tracker
from shoestring.planning.execution import executing
from shoestring.planning.plan import Job
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.system.files import existing_parent
from shoestring.system.temporary import temporary_folder
from shoestring.training.estimate.forecast import Forecast, make_forecast, measure_step
from shoestring.training.observer import Observer
from shoestring.training.setup.prepare import prepare_data
from shoestring.training.setup.run_setup import RunSetup, make_setup
from shoestring.training.setup.settle_length import with_length

_BYTES_A_TOKEN = 3.5
_CHECKING_S = 1.5  # for a run to time the machine and open its model
_TOKENIZED_A_SECOND = 1.5e6
log = logging.getLogger(__name__)


def _data_info(setup: RunSetup) -> DataInfo:
    """Plain text is not read, but estimated from its size."""
    seq = setup.config.seq
    reading = ReaderOptions.of(setup.settings, setup.task.records)
    paths = [path for source in setup.sources or () for path in source.paths[:20]]
    if not any(opens_with_a_conversation(path, reading) for path in paths):
        samples = math.ceil(setup.data.size / (seq * (1 if setup.config.tokenizer == "bytes" else _BYTES_A_TOKEN)))
        return replace(setup.data, samples=max(1, samples), longest=seq, mean_length=seq)
    with temporary_folder() as cache:
        data = prepare_data(setup, cache, Observer().progress)
        return data.info


def _tokenizing_s(forecast: Forecast, data: DataInfo) -> float:
    """For plain text: what the steps take of it, and what a tokenizer is trained on."""
    needed = _BYTES_A_TOKEN * forecast.step_tokens * forecast.schedule.steps + MOST_SAMPLED
    return 0.0 if data.has_conversations or forecast.first_step else min(data.size, needed) / _TOKENIZED_A_SECOND


def plan_training(given: Settings, began: float) -> Forecast:
    """`began` is a value of time.monotonic. What this process has done since then, `train` would do too."""
    folder = RunFolder(Path(given.out or "run").expanduser())
    started = folder if given.out and folder.has_started else None
    with executing(given, started), contextlib.ExitStack() as stack:
        Tracker(given.track)  # its library counts towards the baseline
        setup = make_setup(given, started)
        baseline_rss, preparing = setup.baseline_and_peak_rss()
        setup.refuse_early(baseline_rss, preparing)
        data = _data_info(setup)
        setup = replace(setup, data=data).for_all_phases(baseline_rss)
        starting_s = time.monotonic() - began + _CHECKING_S
        disk = existing_parent(folder.scratch(setup.settings).parent)
        probe = (
            stack.enter_context(temporary_folder(disk if disk.is_dir() and os.access(disk, os.W_OK) else None))
            / "probe"
        )
        setup = with_length(setup, lambda _: data.samples, lambda phase: measure_step(phase, baseline_rss, probe, 0.3))
        taken = min(setup.config.lr_schedule.steps, max(started.checkpoints.steps() if started else [], default=0))
        forecast = make_forecast(setup, baseline_rss, folder, taken, probe=probe, patience=0.7)

        def fits_in_ram(job: Job) -> bool:
            return bool((plan := setup.plan_for(job, baseline_rss)) and not plan.on_disk)

        if forecast.plan.on_disk and (choices := setup.choices_where(fits_in_ram)):
            log.info("It would need no disk with %s, which changes what is learned.", choices)
        if setup.config.reshaping.factors and not setup.config.is_tuning:
            log.info("Factors save memory, not time: in our runs a dense model of as many parameters learned faster.")
        if forecast.config.keeps_time:  # that counts from the command's start
            return forecast
        starting_s += _tokenizing_s(forecast, data)
        return replace(forecast, other_work=forecast.other_work._replace(starting=starting_s))
