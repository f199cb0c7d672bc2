"""What a run's length needs from the clock, the data and the run so far."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from shoestring.data.sampling.dataset import Dataset
from shoestring.errors import InputError
from shoestring.runs.checkpoints import Progress
from shoestring.runs.folder import RunFolder
from shoestring.settings.run_config import default
from shoestring.settings.units import parse_duration
from shoestring.training.estimate.phases import Phases
from shoestring.training.setup.inherit import refuse_change
from shoestring.training.setup.run_setup import RunSetup

log = logging.getLogger(__name__)
_MANY_EPOCHS = 10
_STEPPING_SHARE = 0.95  # of a timed run's loop; the rest is for evaluating and saving
_UNTIMED_S = 1.0  # for the forecast, and writing the model
EXITING_S = 1.0  # for starting Python before the clock started, and for exiting
MOST_STRETCH = 2  # of its first length, for a run that keeps time


def stepping_seconds(setup: RunSetup) -> float:
    """What is left of `--time` for steps. Preparing may take no more than half of it away."""
    asked_s = parse_duration(str(setup.settings.time))
    left_s = asked_s - _UNTIMED_S - EXITING_S - (time.monotonic() - setup.began)
    return max(asked_s / 2, _STEPPING_SHARE * left_s)


def with_length(
    setup: RunSetup, count_samples: Callable[[float], int], step_s: Callable[[RunSetup], float], start: int = 0
) -> RunSetup:
    """Time the steps for `--time`, and count as much of the data as the run will take.

    `count_samples(wanted)` returns the samples in an epoch; exactly, if there are at most `wanted`.
    """
    if setup.settings.time:
        first_s = step_s(setup)
        seconds = stepping_seconds(setup)
        if setup.config.reshaping.is_static:
            steps = max(1, int(seconds // first_s))
        else:
            steps = Phases(setup, setup.baseline_rss()).steps_in(seconds, start, first_s, step_s)
        setup = replace(setup, machine_info=replace(setup.machine_info, last_step_in_time=start + steps))
    while (samples := count_samples(setup.config.lr_schedule.steps * setup.config.batch)) != setup.data.samples:
        setup = replace(setup, data=replace(setup.data, samples=samples))
    if not setup.is_resumed:
        setup.config.reshaping.check_times(setup.config.lr_schedule.steps)
    return setup


def check_length(setup: RunSetup, folder: RunFolder, dataset: Dataset, start: Progress) -> None:
    """Also tokenizes as much as the run will need."""
    config = setup.config
    steps = config.lr_schedule.steps
    if folder.has_started and steps != (planned := default(folder.settings().steps, 0)):
        if steps < planned or (folder.record().state != "finished" and start.step < planned):
            raise refuse_change(folder, [f"--steps: the run has {planned}, and you asked for {steps}"])
        log.warning(
            "Extending the run from %d to %d steps. The schedule is stretched over them all, so the learning "
            "rate goes from %.2g to %.2g, and the result will differ from a run that was this long from the start.",
            planned,
            steps,
            config.changed(steps=planned).lr_schedule.lr_at(planned),
            config.lr_schedule.lr_at(planned + 1),
        )
    if not folder.has_started and steps <= start.step:
        raise InputError(
            f"a branch counts on from step {start.step}, and this one would end at step {steps}.\n"
            f"Give its last step: --steps {start.step + steps} trains {steps} more."
        )
    if default(config.stop_at, 0) > steps:
        raise InputError(f"--stop-at {config.stop_at} is past the last step, {steps}.\nLeave it out.")
    samples = start.samples + (steps - start.step + len(folder.record().skipped)) * config.batch
    epochs = (samples - config.batch) / dataset.prepare(MOST_STRETCH * samples if config.keeps_time else samples)
    if epochs > _MANY_EPOCHS and not (
        folder.has_started or setup.settings.epochs or config.enough_loss or config.augment
    ):
        log.warning("The run passes over its data %.0f times, and may memorize it.", epochs)
