"""The two rules that change a run's length as it goes. Both need a learning rate that stays level at first.

Until the rate begins to fall, a change of length changes no step that was taken, and the run ends as one of the new
length would have. So a run from scratch ends on its `--time`, and a fine-tune on a few examples once it knows them.
"""

import bisect
import math
import statistics
import time

from shoestring.settings.schedule import Schedule
from shoestring.settings.units import parse_duration
from shoestring.training.run import Run
from shoestring.training.setup.settle_length import EXITING_S, MOST_STRETCH

_FEWEST_TIMED_STEPS = 3
_CLOSE_ENOUGH = 0.01  # of the length


class Pacer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._most_steps = MOST_STRETCH * run.forecast.schedule.steps
        self._first_step_ended = 0.0

    def _of_length(self, steps: int) -> Schedule:
        return self._run.config.changed(steps=steps).lr_schedule

    def _steps_in_time(self, step: int, finishing_s: float) -> int:
        """At the pace since the first step, evaluations and saves included."""
        setup = self._run.setup
        now = time.monotonic()
        asked_s = parse_duration(str(setup.settings.time))
        end = max(setup.began + asked_s - finishing_s - EXITING_S, self._first_step_ended + asked_s / 2)
        step_s = (now - self._first_step_ended) / (step - 1)
        return min(self._most_steps, step + int((end - now) / step_s))

    def _fewest_steps(self, step: int) -> int:
        """Of any run that has had this one's rates so far."""
        lengths = range(max(step, self._run.forecast.schedule.warmup) + 1, self._most_steps + 1)
        return lengths.start + bisect.bisect(lengths, False, key=lambda n: self._of_length(n).is_open_at(step))

    def on_time(self, schedule: Schedule, step: int, finishing_s: float) -> Schedule:
        """The schedule that holds after that step. `finishing_s` is for what follows the last one."""
        if step == 1:
            self._first_step_ended = time.monotonic()
        if not self._run.config.keeps_time or step <= _FEWEST_TIMED_STEPS or not schedule.is_open_at(step):
            return schedule
        fewest = self._fewest_steps(step)
        wanted = self._of_length(max(fewest, self._steps_in_time(step, finishing_s)))
        can_wait = schedule.is_open_at(step + 1) and wanted.is_open_at(step + 1)  # then more will be known
        is_close = abs(wanted.steps - schedule.steps) <= _CLOSE_ENOUGH * schedule.steps
        return schedule if can_wait or is_close else wanted


def early_stopped(schedule: Schedule, run: Run, step: int) -> Schedule:
    """The schedule that holds after that step."""
    if schedule.enough_loss is None:
        return schedule
    epoch = math.ceil(run.setup.data.samples / run.config.batch)
    losses = [row["loss"] for row in run.folder.metrics.rows() if "loss" in row][-epoch:]
    if len(losses) < epoch or statistics.fmean(losses) >= schedule.enough_loss:
        return schedule
    return schedule.decaying_after(step)
