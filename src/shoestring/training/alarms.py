"""What the loop does about the watchdog's alarms: save what is sound, roll back, or stop."""

import math

from shoestring.engine.step import Outcome
from shoestring.errors import DiskError, ShoestringError
from shoestring.monitoring.watchdog import Alarm, Watchdog
from shoestring.runs.checkpoints import Progress
from shoestring.training.monitor import RunMonitor
from shoestring.training.run import Run
from shoestring.training.saving import Saver

_SPARE_DISK = 100_000_000  # bytes
_MOST_SKIPPED = 8  # of the last hundred batches
_ADVICE = {
    "disk": "Free some space, and run the same command again.",
    "mirror": "Stop one of the two runs, or give this one another --mirror.",
}


class RolledBack(Exception):
    """The run is to be opened again, at its last checkpoint."""


class Alarms:
    def __init__(self, run: Run, saver: Saver, monitor: RunMonitor) -> None:
        self._run = run
        self._saver = saver
        self._monitor = monitor
        self._lower_rate = f"Train with a --lr below {run.config.lr:g}, anew or --from a checkpoint"
        grew_at = run.setup.model_shape.grew_at
        self.watchdog = Watchdog(
            row["loss"] for row in run.folder.metrics.rows() if "loss" in row and row["step"] > grew_at
        )

    def check_loss(self, outcome: Outcome, before: Progress, position: int) -> None:
        """Before the update. `position` is the batch's place in the data."""
        step = before.step + 1
        # While rounding is blended in, the loss is meant to rise, and the steps to get faster.
        if step <= (self._run.config.ternary_ramp or 0) or not self._run.engine.objective.has_steady_loss:
            self.watchdog.expect_change()
        if alarm := self.watchdog.check_loss(*outcome):
            self._monitor.raise_alarm(step, alarm)
            if self._run.config.rollback and self._skip_batch(before, position):
                raise RolledBack
            if alarm.lasts:
                self._stop(alarm, step)
            self._saver.rescue(before)

    def check_machine(self, progress: Progress, step_s: float, tokens: int) -> None:
        """After the update."""
        mirror = self._monitor.mirror
        speed = self.watchdog.check_speed(step_s, tokens)
        disk = self.watchdog.check_disk(self._run.folder.path, 2 * self._saver.needed_bytes + _SPARE_DISK)
        for alarm in filter(None, (speed, disk, mirror.check() if mirror else None)):
            self._monitor.raise_alarm(progress.step, alarm)
            self._saver.rescue(progress)
            if alarm.lasts:
                self._stop(alarm, progress.step)

    def check_validation(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            self._monitor.raise_alarm(step, Alarm("non-finite", f"the validation loss is {loss}"))
            raise ShoestringError(
                f"the validation loss after step {step} is {loss}, so that step was not saved.\n{self._lower_rate}."
            )

    def _stop(self, alarm: Alarm, step: int) -> None:
        self._monitor.try_to_finish_uploads()
        advice = _ADVICE.get(alarm.kind, f"{self._lower_rate}; or resume with --rollback.")
        error = DiskError if alarm.kind == "disk" else ShoestringError
        raise error(f"at step {step}, {alarm.message}.\n{advice}")

    def _skip_batch(self, before: Progress, position: int) -> bool:
        """The batch before may have done the harm, so it goes too, unless the last checkpoint has its update."""
        batch = self._run.config.batch
        skipped = self._run.folder.record().skipped
        if sum(start > position - 100 * batch for start in skipped) >= _MOST_SKIPPED:
            return False
        earlier = [before.samples - batch] if before.step > self._saver.step else []
        self._run.folder.note(skipped=sorted({*skipped, *earlier, position}))
        message = f"going back to step {self._saver.step}, and skipping {1 + len(earlier)} of the batches"
        self._monitor.note(before.step + 1, "rollback", message)
        return True
