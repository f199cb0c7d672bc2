"""How many steps a run takes, and on what schedule."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from shoestring.data.sampling.dataset import Dataset
from shoestring.errors import InputError
from shoestring.runs.checkpoints import Progress
from shoestring.runs.folder import RunFolder
from shoestring.settings.recipe import default
from shoestring.settings.schedule import Schedule, resolve_schedule
from shoestring.settings.units import parse_duration
from shoestring.training.estimate.phases import Phases
from shoestring.training.setup.inherit import refuse_change
from shoestring.training.setup.run_setup import RunSetup

log = logging.getLogger(__name__)
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. 2022
_EPOCHS = 4  # up to here, repeated data is nearly as good as new (Muennighoff et al. 2023)
_FEWEST_STEPS = 100
# The usual epochs; and the steps that a run on little data is lengthened to, as far as the most epochs allow.
_TUNING = 3, 200, 10
_FEEDBACK = 1, 50, 3
_STEPPING_SHARE = 0.95  # of a timed run's loop; the rest is for evaluating and saving
_UNTIMED_S = 1.0  # for the forecast, and writing the model
EXITING_S = 1.0  # for starting Python before the clock started, and for exiting
MOST_STRETCH = 2  # of its first length, for a run that keeps time


def stepping_seconds(setup: RunSetup) -> float:
    """What is left of `--time` for steps. Preparing may take no more than half of it away."""
    asked_s = parse_duration(str(setup.settings.time))
    left_s = asked_s - _UNTIMED_S - EXITING_S - (time.monotonic() - setup.began)
    return max(asked_s / 2, _STEPPING_SHARE * left_s)


def _steps_in_time(setup: RunSetup, start: int, step_s: Callable[[RunSetup], float]) -> int:
    first_s = step_s(setup)
    seconds = stepping_seconds(setup)
    if setup.recipe.reshaping.is_static:
        return max(1, int(seconds // first_s))
    return Phases(setup, setup.baseline_rss()).steps_in(seconds, start, first_s, step_s)


def resolve_steps(
    setup: RunSetup, windows: Callable[[float], int], step_s: Callable[[RunSetup], float], start: int = 0
) -> int:
    """`windows(wanted)` counts the samples in an epoch; exactly, if there are at most `wanted`."""
    settings = setup.settings
    recipe = setup.recipe
    length = setup.job.seq * setup.job.fill
    if settings.steps:
        return settings.steps
    if settings.tokens:
        return math.ceil(settings.tokens / (recipe.sequences * length))
    if settings.epochs:
        return math.ceil(settings.epochs * windows(math.inf if settings.epochs >= 1 else 0) / recipe.batch)
    most = _steps_in_time(setup, start, step_s) if settings.time else math.inf
    if recipe.is_tuning or recipe.feedback:
        epoch = windows(most * recipe.batch) / recipe.batch
        usual, fewest_steps, most_epochs = _FEEDBACK if recipe.feedback else _TUNING
        enough = max(usual * epoch, min(fewest_steps, most_epochs * epoch))
        return math.ceil(min(most, enough))
    if settings.time:
        return int(most)
    wanted = _TOKENS_PER_PARAMETER * recipe.final_shape.params / length
    return max(_FEWEST_STEPS, math.ceil(min(wanted, _EPOCHS * windows(wanted)) / recipe.batch))


def schedule_of(setup: RunSetup, steps: int, started: RunFolder | None) -> Schedule:
    """A run that is extended takes all the steps that were asked for."""
    enough_loss = setup.enough_loss
    if started and started.settings().steps == steps:
        enough_loss = started.record().enough_loss
    return replace(resolve_schedule(setup.settings, setup.recipe, steps), enough_loss=enough_loss)


def with_length(setup: RunSetup, schedule: Schedule, started: RunFolder | None) -> RunSetup:
    """With what follows from the number of steps. Extending a run moves no growth and no review."""
    reshaping = setup.recipe.reshaping.over(
        (started.record().first_steps or schedule.steps) if started else schedule.steps
    )
    if not started:
        reshaping.check_times(schedule.steps)
    return setup.changed(
        recipe=replace(setup.recipe, reshaping=reshaping),
        ramp=default(schedule.ramp, setup.job_config.ramp),
        last_step=schedule.steps,
    )


def settle_schedule(
    setup: RunSetup, folder: RunFolder, dataset: Dataset, start: Progress, step_s: Callable[[RunSetup], float]
) -> Schedule:
    """Also tokenizes as much as the run will need."""
    recipe = setup.recipe
    windows = dataset.prepare
    steps = resolve_steps(setup, windows, step_s, start.step) + (start.step if setup.settings.time else 0)
    schedule = schedule_of(setup, steps, folder if folder.has_started else None)
    if folder.has_started and steps != (planned := default(folder.settings().steps, 0)):
        if steps < planned or (folder.record().state != "finished" and start.step < planned):
            raise refuse_change(folder, [f"--steps: the run has {planned}, and you asked for {steps}"])
        log.warning(
            "Extending the run from %d to %d steps. The schedule is stretched over them all, so the learning "
            "rate goes from %.2g to %.2g, and the result will differ from a run that was this long from the start.",
            planned,
            steps,
            resolve_schedule(setup.settings, recipe, planned).lr_at(planned),
            schedule.lr_at(planned + 1),
        )
    if not folder.has_started and steps <= start.step:
        raise InputError(
            f"a branch counts on from step {start.step}, and this one would end at step {steps}.\n"
            f"Give its last step: --steps {start.step + steps} trains {steps} more."
        )
    if default(setup.settings.stop_at, 0) > steps:
        raise InputError(f"--stop-at {setup.settings.stop_at} is past the last step, {steps}.\nLeave it out.")
    samples = start.samples + (steps - start.step + len(folder.record().skipped)) * recipe.batch
    if setup.keeps_time:
        windows(MOST_STRETCH * samples)
    if (
        (epochs := (samples - recipe.batch) / windows(samples)) > 10
        and not folder.has_started
        and not setup.settings.epochs
    ):
        log.warning("The run passes over its data %.0f times, and may learn it by heart.", epochs)
    return schedule
