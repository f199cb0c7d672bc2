"""The one training loop."""

import errno
import math
import shutil
import time
from dataclasses import replace

from shoestring.data.hub import CONFIG
from shoestring.engine import machine
from shoestring.engine.governor import Governor
from shoestring.errors import Interrupted, ShoestringError
from shoestring.export.hf import write_run_model
from shoestring.inference.evaluate import evaluate
from shoestring.models.saved import of_run, warn_if_worse
from shoestring.runs.checkpoints import WEIGHTS
from shoestring.runs.metrics import Row
from shoestring.settings.units import format_size, parse_duration
from shoestring.store.checkpoint import save
from shoestring.training.forecast import unlinked_bytes
from shoestring.training.observer import Observer
from shoestring.training.run import Run
from shoestring.training.signals import StopRequest


class Loop:
    def __init__(self, run: Run, observer: Observer) -> None:
        self._run, self._observer, self._progress = run, observer, run.start
        self._schedule = run.forecast.schedule
        self._governor = Governor(run.draft.job, run.forecast.plan, run.forecast.budget_bytes)
        self._val_losses = run.folder.metrics.val_losses()
        self._origin = run.folder.record()["origin"].get("step", 0)
        self._saved_step, self._saved_at = run.start.step, time.monotonic()

    def run(self, stop: StopRequest) -> None:
        """Train to the last step or to `--stop-at`, and leave the state in run.json."""
        last = self._run.settings.stop_at or self._schedule.steps
        with stop.deferred():
            try:
                self._look_after()  # a stop may have come between a step and its evaluation
                while self._progress.step < last:
                    self._step()
                    self._look_after()
            except Interrupted:
                if not stop.forced:
                    self._save()
                raise
            self._save()
            if self._progress.step == self._schedule.steps:
                self._finish()
            else:
                self._run.folder.note(state="stopped", reason=f"--stop-at {last}")

    def _step(self) -> None:
        run, before, began = self._run, self._progress, time.perf_counter()
        recipe, step, waited = run.draft.recipe, before.step + 1, run.engine.store.disk.wait_s
        batch, lr = run.data.dataset.batch(before.samples, recipe.batch, recipe.seed), self._schedule.lr_at(step)
        outcome = run.engine.step(
            batch, count=before.updates + 1, lr=lr, decay=self._schedule.decay_at(step), clip=recipe.clip, step=step
        )
        if not outcome.is_finite:
            raise ShoestringError(
                f"step {step} gave a loss of {outcome.loss:.3g} and a gradient norm of {outcome.grad_norm:.3g}, "
                f"and was not applied.\nTrain with a --lr below {self._schedule.lr:g}, anew or --from a checkpoint."
            )
        tokens = before.tokens + batch.tokens
        self._progress = replace(
            before,
            step=step,
            tokens=tokens,
            samples=before.samples + recipe.batch,
            updates=before.updates + 1,
        )
        self._record(
            tokens=tokens,
            loss=outcome.loss,
            lr=lr,
            grad_norm=outcome.grad_norm,
            step_s=time.perf_counter() - began,
            disk_wait_s=run.engine.store.disk.wait_s - waited,
            peak_bytes=machine.peak_bytes(),
        )

    def _look_after(self) -> None:
        if self._evaluation_is_due():
            self._evaluate()
        if self._save_is_due():
            self._save()
        if self._progress != self._run.start and (plan := self._governor.review()):
            self._run.engine.flush()
            self._run.engine.follow(plan)

    def _record(self, **fields: float) -> None:
        row: Row = {"step": self._progress.step, **fields}
        self._run.folder.metrics.append(row)
        self._observer.recorded(row)

    def _evaluation_is_due(self) -> bool:
        step, every = self._progress.step, self._run.settings.eval_every
        due = bool(every and step > self._origin and (step % every == 0 or step == self._schedule.steps))
        is_baseline = bool(every) and step == 0 and self._run.draft.recipe.is_tuning
        return (due or is_baseline) and step not in self._val_losses

    def _evaluate(self) -> None:
        run, recipe = self._run, self._run.draft.recipe
        batches = run.data.dataset.evaluation(recipe.batch, run.settings.eval_tokens)
        result = evaluate(run.engine, batches, run.data.tokenizer, step=None if self._progress.step else 0)
        if not math.isfinite(result.loss):
            raise ShoestringError(
                f"the validation loss after step {self._progress.step} is {result.loss}, so that step was not saved.\n"
                f"Train with a --lr below {self._schedule.lr:g}, anew or --from a checkpoint."
            )
        self._val_losses[self._progress.step] = result.loss
        self._record(val_loss=result.loss, val_bpb=result.bpb)

    def _save_is_due(self) -> bool:
        step, every = self._progress.step, self._run.settings.save_every
        if step in self._val_losses and all(self._val_losses[step] <= v for s, v in self._val_losses.items() if s):
            return True
        if isinstance(every, str):
            return time.monotonic() - self._saved_at >= parse_duration(every)
        return bool(every and step % every == 0)

    def _save(self) -> None:
        run, job, checkpoints = self._run, self._run.draft.job, self._run.folder.checkpoints
        if self._progress.step != self._saved_step:
            run.engine.flush()
            needed = unlinked_bytes(job, run.engine.plan, run.folder, run.settings)
            if needed > (free := shutil.disk_usage(run.folder.path).free):
                raise OSError(
                    errno.ENOSPC, f"a checkpoint needs {format_size(needed)}, and {format_size(free)} is free"
                )
            run.folder.metrics.sync()
            save(run.engine.store, job.checkpoint_kinds, checkpoints, self._progress)
            self._saved_step, self._saved_at = self._progress.step, time.monotonic()
        checkpoints.prune(run.forecast.keep, checkpoints.best(self._val_losses))

    def _finish(self) -> None:
        folder, step = self._run.folder, self._progress.step
        is_current = step == self._run.start.step and (folder.model / CONFIG).exists()
        if folder.default_checkpoint() == "best":
            step = folder.checkpoints.best(self._val_losses) or step
            warn_if_worse(self._val_losses, step)
        if not is_current or folder.record().get("model_step") != step:
            folder.note(model_step=None)
            files = sorted(folder.checkpoints.path(step).glob(f"{WEIGHTS}*.safetensors"))
            write_run_model(folder.model, of_run(folder, step, files, self._run.data.tokenizer))
        folder.note(state="finished", model_step=step)
