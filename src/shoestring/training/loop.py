"""The one training loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from shoestring.engine.step import Outcome
from shoestring.errors import DiskError, InputError, Interrupted, ShoestringError
from shoestring.monitoring.watchdog import Alarm, Watchdog
from shoestring.planning.devices import is_out_of_memory
from shoestring.planning.governor import Governor
from shoestring.runs.checkpoints import Progress
from shoestring.runs.metrics import Row
from shoestring.settings.schedule import Schedule
from shoestring.system import machine
from shoestring.system.signals import StopRequest
from shoestring.training.early_stopping import once_learned
from shoestring.training.feedback.policy import RunPolicy
from shoestring.training.monitor import RunMonitor
from shoestring.training.observer import Observer
from shoestring.training.pacing import Pacer
from shoestring.training.probes import probe
from shoestring.training.reshaper import change_due, reshaped
from shoestring.training.run import Run
from shoestring.training.saving import Saver
from shoestring.training.validation import validate

T = TypeVar("T")
_SPARE_DISK = 100_000_000  # bytes
_MOST_SKIPPED = 8  # of the last hundred batches
_ADVICE = {
    "disk": "Free some space, and run the same command again.",
    "mirror": "Stop one of the two runs, or give this one another --mirror.",
}


class RolledBack(Exception):
    """The run is to be opened again, at its last checkpoint."""


class Loop:
    def __init__(self, run: Run, observer: Observer, monitor: RunMonitor) -> None:
        self._observer = observer
        self._monitor = monitor
        self._progress = run.start
        self._schedule = run.forecast.schedule
        self._saver = Saver(run, monitor)
        self._pacer = Pacer(run)
        self._enter(run)
        self._origin = run.folder.record().origin.step
        self._skipped = run.folder.record().skipped  # where those batches start
        self._turns_s = deque([run.forecast.step_s], maxlen=20)
        self._evaluation_s = 0.0
        self._reviewed = 0

    def _enter(self, run: Run) -> None:
        """Begin a phase."""
        rows = (row for row in run.folder.metrics.rows() if "loss" in row and row["step"] > run.form.grew_at)
        self._run = run
        self._policy = RunPolicy(run)
        self._watchdog = Watchdog(row["loss"] for row in rows)
        self._governor = Governor(run.job, run.engine.plan, run.forecast.budget_bytes)
        self._saver.follow(run)

    @property
    def _last_step(self) -> int:
        return min(self._run.settings.stop_at or self._schedule.steps, self._schedule.steps)

    def run(self, stop: StopRequest) -> None:
        """Train to the last step, to `--stop-at` or to the deadline, and leave the state in run.json."""
        with stop.deferred():
            try:
                if self._progress.step == self._origin:
                    self._policy.compute_reference(self._observer.progress)
                self._maybe_eval_and_save()  # a stop may have come between a step and its evaluation
                while self._progress.step < self._last_step and not self._is_out_of_time():
                    self._reshape()
                    if self._step():
                        self._maybe_eval_and_save()
            except (Interrupted, InputError) as error:
                if not stop.forced:
                    self._saver.save(self._progress)
                    self._monitor.try_to_finish_uploads()
                if isinstance(error, InputError):
                    self._run.folder.note(state="stopped", reason=str(error).splitlines()[0])
                raise
            self._saver.save(self._progress)
            if self._progress.step == self._schedule.steps:
                self._saver.save_final_model(self._progress.step)
            else:
                settings = self._run.settings
                is_at_stop = self._progress.step >= self._last_step
                reason = f"--stop-at {settings.stop_at}" if is_at_stop else f"--deadline {settings.deadline}"
                self._run.folder.note(state="stopped", reason=reason)
        self._monitor.finish_uploads()

    def _reshape(self) -> None:
        step = self._progress.step
        if step > self._reviewed and (change := change_due(self._run, step)):
            self._saver.save(self._progress)
            self._enter(reshaped(self._run, change, self._progress, self._monitor.note))
        self._reviewed = step

    def _step(self) -> bool:
        """Whether it was taken."""
        run = self._run
        before = self._progress
        began = time.perf_counter()
        recipe = run.recipe
        step = before.step + 1
        waited = run.engine.store.disk.wait_s
        position = before.samples
        while position in self._skipped:
            position += recipe.batch
        records = run.data.dataset.batch(position, recipe.batch, recipe.seed)
        self._policy.step = step
        batch, measures = self._retrying_oom(lambda: run.engine.objective.prepare(records, self._policy))
        lr = self._schedule.lr_at(step) * self._schedule.rewarming(step, run.form.grew_at)
        outcome = self._retrying_oom(lambda: run.engine.gradients(batch, step)) if batch else Outcome(0.0, 0.0)
        # While rounding is blended in, the loss is meant to rise, and the steps to get faster.
        if step <= (self._schedule.ramp or 0) or not run.engine.objective.has_steady_loss:
            self._watchdog.expect_change()
        if alarm := self._watchdog.check_loss(*outcome):
            self._handle_alarm(alarm, step, position)
        if not outcome.is_finite:  # it is tried again, in case the fault was the machine's
            return False
        updates = before.updates + bool(batch)
        if batch:
            run.engine.update(outcome, count=updates, lr=lr, decay=self._schedule.decay_at(step), clip=recipe.clip)
        tokens = before.tokens + batch.tokens
        step_s = time.perf_counter() - began
        self._progress = Progress(
            step, tokens, position + recipe.batch, updates, run.engine.loss_scale, run.setup.recorded_shape
        )
        self._record(
            tokens=tokens,
            loss=outcome.loss,
            lr=lr,
            grad_norm=outcome.grad_norm,
            step_s=step_s,
            disk_wait_s=run.engine.store.disk.wait_s - waited,
            peak_bytes=machine.peak_bytes(),
            **run.engine.measures,
            **measures,
        )
        self._turns_s.append(step_s)
        for alarm in self._other_alarms(step_s, batch.tokens or 1):
            self._handle_alarm(alarm, step)
        return True

    def _retrying_oom(self, work: Callable[[], T]) -> T:
        """Work that changes nothing if it fails, tried in ever leaner plans."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._run.engine.follow(self._governor.smaller())  # only now has the traceback let go of its tensors
            self._watchdog.expect_change(loss=False)

    def _other_alarms(self, step_s: float, tokens: int) -> Iterator[Alarm]:
        speed = self._watchdog.check_speed(step_s, tokens)
        mirror = self._monitor.mirror
        disk = self._watchdog.check_disk(self._run.folder.path, 2 * self._saver.needed_bytes + _SPARE_DISK)
        return filter(None, (speed, disk, mirror.check() if mirror else None))

    def _handle_alarm(self, alarm: Alarm, step: int, position: int | None = None) -> None:
        """`position` is that of the batch, if it may be to blame."""
        self._monitor.raise_alarm(step, alarm)
        if position is not None and self._run.settings.rollback and self._can_skip(position):
            raise RolledBack
        if not alarm.lasts or position is None:
            self._saver.rescue(self._progress)
        if alarm.lasts:
            self._monitor.try_to_finish_uploads()
            advice = _ADVICE.get(alarm.kind, f"{self._lower_rate()}; or resume with --rollback.")
            error = DiskError if alarm.kind == "disk" else ShoestringError
            raise error(f"at step {step}, {alarm.message}.\n{advice}")

    def _lower_rate(self) -> str:
        return f"Train with a --lr below {self._schedule.lr:g}, anew or --from a checkpoint"

    def _can_skip(self, position: int) -> bool:
        """The batch before may have done the harm, so it goes too, unless the last checkpoint has its update."""
        batch = self._run.recipe.batch
        if sum(start > position - 100 * batch for start in self._skipped) >= _MOST_SKIPPED:
            return False
        earlier = [self._progress.samples - batch] if self._progress.step > self._saver.step else []
        self._run.folder.note(skipped=sorted({*self._skipped, *earlier, position}))
        message = f"going back to step {self._saver.step}, and skipping {1 + len(earlier)} of the batches"
        self._monitor.note(self._progress.step + 1, "rollback", message)
        return True

    def _is_out_of_time(self) -> bool:
        work_s = max(self._turns_s) + self._evaluation_s + self._saver.seconds
        return self._monitor.is_out_of_time(self._run.settings.deadline, work_s, self._saver.checkpoint_bytes)

    def _review_length(self) -> None:
        step = self._progress.step
        learned = once_learned(self._schedule, self._run.setup, self._run.folder, step)
        self._change_length(learned, "learned", "it nearly knows its examples")
        on_time = self._pacer.on_time(self._schedule, step, self._evaluation_s + 2 * self._saver.seconds)
        self._change_length(on_time, "paced", "it keeps to its --time")

    def _change_length(self, schedule: Schedule, event: str, cause: str) -> None:
        before = self._schedule
        if schedule == before:
            return
        self._run.folder.change_length(schedule.steps)
        self._schedule = schedule
        if schedule.steps != before.steps:
            self._monitor.note(self._progress.step, event, f"{cause}, so it ends at step {schedule.steps}")
            self._observer.length_changed(schedule.steps)

    def _maybe_eval_and_save(self) -> None:
        self._review_length()
        if self._evaluation_is_due():
            self._evaluate()
        if self._saver.is_due(self._progress.step):
            self._saver.save(self._progress)
        if self._progress != self._run.start and (plan := self._governor.review()):
            self._run.engine.flush()
            self._run.engine.follow(plan)
            self._watchdog.expect_change(loss=False)

    def _record(self, **fields: float) -> None:
        row: Row = {"step": self._progress.step, **fields}
        self._run.folder.metrics.append(row)
        self._observer.recorded(row)
        self._monitor.tracker.record(row)

    def _evaluation_is_due(self) -> bool:
        step = self._progress.step
        every = self._run.settings.eval_every
        due = bool(every and step > self._origin and (step % every == 0 or step == self._schedule.steps))
        is_baseline = bool(every) and step == 0 and self._run.recipe.is_tuning
        return (due or is_baseline) and step not in self._saver.val_losses

    def _evaluate(self) -> None:
        run = self._run
        step = self._progress.step
        began = time.monotonic()
        self._policy.step = step
        scores = self._retrying_oom(lambda: validate(run, self._policy, step))
        if not math.isfinite(loss := scores["val_loss"]):
            self._monitor.raise_alarm(step, Alarm("non-finite", f"the validation loss is {loss}"))
            raise ShoestringError(
                f"the validation loss after step {step} is {loss}, so that step was not saved.\n{self._lower_rate()}."
            )
        self._saver.val_losses[step] = loss
        self._record(**scores)
        prompts = run.settings.probe or ()
        chats = run.data.dataset.has_conversations
        for prompt, text in zip(
            prompts, probe(run.engine, run.config, run.data.tokenizer, prompts, chats=chats), strict=True
        ):
            self._monitor.note(step, "probe", f"{prompt!r} -> {text!r}", prompt=prompt, text=text)
        self._evaluation_s = time.monotonic() - began
