"""The one training loop."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from shoestring.engine.step import Outcome
from shoestring.errors import InputError, Interrupted
from shoestring.growth.reshaper import change_due, reshaped
from shoestring.planning.devices import is_out_of_memory
from shoestring.planning.governor import Governor
from shoestring.planning.plan import Plan
from shoestring.runs.checkpoints import Progress
from shoestring.runs.metrics import Row
from shoestring.settings.schedule import Schedule
from shoestring.system import machine
from shoestring.system.signals import StopRequest
from shoestring.training.alarms import Alarms
from shoestring.training.length import Pacer, early_stopped
from shoestring.training.monitor import RunMonitor
from shoestring.training.observer import Observer
from shoestring.training.policy import RunPolicy
from shoestring.training.run import Run
from shoestring.training.saving import Saver

T = TypeVar("T")


class Loop:
    def __init__(self, run: Run, observer: Observer, monitor: RunMonitor) -> None:
        self._observer = observer
        self._monitor = monitor
        self._progress = run.start
        self._schedule = run.config.lr_schedule
        self._saver = Saver(run, monitor)
        self._pacer = Pacer(run)
        self._origin = run.folder.record().origin.step
        self._skipped = run.folder.record().skipped  # where those batches start
        self._recent_steps_s = deque([run.forecast.step_s], maxlen=20)
        self._evaluation_s = 0.0
        self._reshaped_at = 0
        self._begin_phase(run)

    def run(self, stop: StopRequest) -> None:
        """Train to the last step, to `--stop-at` or to the deadline, and leave the state in run.json."""
        with stop.deferred():
            with self._saving_if_stopped(stop):
                if self._progress.step == self._origin:
                    self._policy.compute_reference(self._observer.progress)
                self._maybe_eval_and_save()  # a stop may have come between a step and its evaluation
                while self._progress.step < self._last_step and not self._is_out_of_time():
                    self._maybe_reshape()
                    if self._step():
                        self._maybe_eval_and_save()
            self._finish()
        self._monitor.finish_uploads()

    def _step(self) -> bool:
        """Return whether the step was taken."""
        run = self._run
        engine = run.engine
        before = self._progress
        step = self._policy.step = before.step + 1
        self._policy.updates = before.updates
        began = time.perf_counter()
        waited_s = engine.store.disk.wait_s
        position = before.samples
        while position in self._skipped:
            position += run.config.batch

        records = run.data.dataset.batch(position, run.config.batch, run.config.seed)
        batch, measures = self._retrying_oom(lambda: run.setup.task.prepare(records, self._policy))
        batch = run.with_replay(batch, step)
        outcome = self._retrying_oom(lambda: engine.gradients(batch, step)) if batch else Outcome(0.0, 0.0)
        self._alarms.check_loss(outcome, before, position)
        if not outcome.is_finite:  # it is tried again, in case the fault was the machine's
            return False
        lr = self._schedule.lr_at(step) * self._schedule.rewarming(step, run.setup.model_shape.grew_at)
        updates = before.updates + bool(batch)
        if batch:
            engine.update(outcome, count=updates, lr=lr, decay=self._schedule.decay_at(step), clip=run.config.clip)

        step_s = time.perf_counter() - began
        tokens = before.tokens + batch.tokens
        self._progress = Progress(
            step, tokens, position + run.config.batch, updates, engine.loss_scale, run.setup.recorded_shape
        )
        self._record(
            tokens=tokens,
            loss=outcome.loss,
            lr=lr,
            grad_norm=outcome.grad_norm,
            step_s=step_s,
            disk_wait_s=engine.store.disk.wait_s - waited_s,
            peak_bytes=machine.peak_bytes(),
            **engine.measures,
            **measures,
        )
        self._recent_steps_s.append(step_s)
        self._alarms.check_machine(self._progress, step_s, batch.tokens or 1)
        return True

    def _maybe_eval_and_save(self) -> None:
        step = self._progress.step
        self._change_length(early_stopped(self._schedule, self._run, step), "learned", "it nearly knows its examples")
        on_time = self._pacer.on_time(self._schedule, step, self._evaluation_s + 2 * self._saver.seconds)
        self._change_length(on_time, "paced", "it keeps to its --time")
        if self._evaluation_is_due():
            self._evaluate()
        if self._saver.is_due(step):
            self._saver.save(self._progress)
        if self._progress != self._run.start and (plan := self._governor.review()):
            self._run.engine.flush()
            self._follow(plan)

    def _evaluation_is_due(self) -> bool:
        step = self._progress.step
        every = self._run.config.eval_every
        due = bool(every and step > self._origin and (step % every == 0 or step == self._schedule.steps))
        is_baseline = bool(every) and step == 0 and self._run.config.is_tuning
        return (due or is_baseline) and step not in self._saver.ranking

    def _evaluate(self) -> None:
        step = self._policy.step = self._progress.step
        began = time.monotonic()
        scores = self._retrying_oom(self._policy.validate)
        self._alarms.check_validation(step, scores["val_loss"])
        self._record(**scores)
        self._saver.ranking = self._run.folder.metrics.val_ranking()
        for prompt in self._run.config.probe or ():
            text = self._policy.probe(prompt)
            self._monitor.note(step, "probe", f"{prompt!r} -> {text!r}", prompt=prompt, text=text)
        self._evaluation_s = time.monotonic() - began

    def _maybe_reshape(self) -> None:
        step = self._progress.step
        if step > self._reshaped_at and (change := change_due(self._run, step)):
            self._saver.save(self._progress)
            self._begin_phase(reshaped(self._run, change, self._progress, self._monitor.note))
        self._reshaped_at = step

    def _begin_phase(self, run: Run) -> None:
        """A phase lasts as long as the model's shape."""
        self._run = run
        self._policy = RunPolicy(run)
        self._alarms = Alarms(run, self._saver, self._monitor)
        self._governor = Governor(run.engine.job, run.engine.plan, run.forecast.budget_bytes)
        self._saver.follow(run)

    @contextlib.contextmanager
    def _saving_if_stopped(self, stop: StopRequest) -> Iterator[None]:
        try:
            yield
        except (Interrupted, InputError) as error:
            if not stop.forced:
                self._saver.save(self._progress)
                self._monitor.try_to_finish_uploads()
            if isinstance(error, InputError):
                self._run.folder.note(state="stopped", reason=str(error).splitlines()[0])
            raise

    def _finish(self) -> None:
        config = self._run.config
        self._saver.save(self._progress)
        if self._progress.step == self._schedule.steps:
            self._saver.save_final_model(self._progress.step)
        elif self._progress.step >= self._last_step:
            self._run.folder.note(state="stopped", reason=f"--stop-at {config.stop_at}")
        else:
            self._run.folder.note(state="stopped", reason=f"--deadline {config.deadline}")

    def _retrying_oom(self, work: Callable[[], T]) -> T:
        """Work that changes nothing if it fails, tried in ever leaner plans."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._follow(self._governor.smaller())  # only now has the traceback let go of its tensors

    def _follow(self, plan: Plan) -> None:
        self._run.engine.follow(plan)
        self._alarms.watchdog.expect_change(loss=False)

    @property
    def _last_step(self) -> int:
        return min(self._run.config.stop_at or self._schedule.steps, self._schedule.steps)

    def _is_out_of_time(self) -> bool:
        work_s = max(self._recent_steps_s) + self._evaluation_s + self._saver.seconds
        return self._monitor.is_out_of_time(self._run.config.deadline, work_s, self._saver.checkpoint_bytes)

    def _change_length(self, schedule: Schedule, event: str, cause: str) -> None:
        before = self._schedule
        if schedule == before:
            return
        self._run.folder.change_length(schedule.steps)
        self._schedule = schedule
        if schedule.steps != before.steps:
            self._monitor.note(self._progress.step, event, f"{cause}, so it ends at step {schedule.steps}")
            self._observer.length_changed(schedule.steps)

    def _record(self, **fields: float) -> None:
        row: Row = {"step": self._progress.step, **fields}
        self._run.folder.metrics.append(row)
        self._observer.recorded(row)
        self._monitor.tracker.record(row)
