"""When a run saves, and which checkpoints it keeps."""

import errno
import shutil
import statistics
import time

from shoestring.export.hf.model import write_run_model
from shoestring.kernels.device import CPU, using
from shoestring.models.saved import of_run, warn_if_worse
from shoestring.planning.cost_model import Rates
from shoestring.runs.checkpoints import WEIGHTS, Progress
from shoestring.settings.units import format_size, parse_duration
from shoestring.store.checkpoint import save
from shoestring.training.estimate.forecast import unlinked_bytes
from shoestring.training.monitor import RunMonitor
from shoestring.training.run import Run

_MEMORIZED = 0.2  # nats a token
_RECENT_STEPS = 10


class Saver:
    def __init__(self, run: Run, monitor: RunMonitor) -> None:
        self._run = run
        self._monitor = monitor
        self._checkpoints = run.folder.checkpoints
        self.ranking = run.folder.metrics.val_ranking()  # of the evaluated steps; the lowest is the best
        self.step = run.start.step
        self._saved_at = time.monotonic()
        self.seconds = 3 * self.checkpoint_bytes / Rates.disk  # until a save has been timed
        self._needed: tuple[object, int] = None, 0
        self._announce()

    def follow(self, run: Run) -> None:
        self._run = run

    @property
    def checkpoint_bytes(self) -> int:
        return sum(spec.nbytes for spec in self._run.engine.job.checkpoint_specs)

    @property
    def needed_bytes(self) -> int:
        """What the next save must write."""
        run = self._run
        if self._needed[0] is not run.engine.plan:
            self._needed = run.engine.plan, unlinked_bytes(run.engine.job, run.engine.plan, run.folder, run.config)
        return self._needed[1]

    def is_due(self, step: int) -> bool:
        ranks = self.ranking
        every = self._run.config.save_every
        if step in ranks and all(ranks[step] <= rank for other, rank in ranks.items() if other):
            return True
        if isinstance(every, str):
            return time.monotonic() - self._saved_at >= parse_duration(every)
        return bool(every and step % every == 0)

    def _announce(self) -> None:
        self._monitor.saved(
            self.step, self._checkpoints.best(self.ranking), needs_base=self._run.setup.model_config.needs_base
        )

    def _write(self, progress: Progress) -> None:
        run = self._run
        began = time.monotonic()
        if progress.step == self.step:
            return
        run.engine.flush()
        if (needed := self.needed_bytes) > (free := shutil.disk_usage(run.folder.path).free):
            raise OSError(errno.ENOSPC, f"a checkpoint needs {format_size(needed)}, and {format_size(free)} is free")
        run.folder.metrics.sync()
        kinds = run.engine.job.checkpoint_kinds
        save(
            run.engine.store,
            run.engine.for_saving,
            kinds if progress.updates else {WEIGHTS: kinds[WEIGHTS]},  # the optimizer has no state before an update
            self._checkpoints,
            progress,
            run.engine_factory.carried,
        )
        self.step = progress.step
        self._saved_at = time.monotonic()
        self.seconds = time.monotonic() - began
        self._announce()

    def save(self, progress: Progress) -> None:
        self._write(progress)
        rescued = self._run.folder.record().emergency_step
        self._checkpoints.prune(self._run.forecast.keep, self._checkpoints.best(self.ranking), rescued)

    def rescue(self, progress: Progress) -> None:
        """Save the state before the trouble, if it is sound. It displaces nothing, and stays until the next alarm."""
        if progress.step == self.step or self._run.engine.has_finite_weights():
            self._write(progress)
        self._run.folder.note(emergency_step=self.step)

    def _is_best_greedy(self, step: int) -> bool:
        """Sampling would spoil answers that were memorized. And without settings, transformers is greedy."""
        run = self._run
        if not (
            run.setup.task.is_supervised
            and run.config.is_tuning
            and run.setup.model_config.generates
            and run.data.dataset.has_conversations
        ):
            return False
        losses = [row["loss"] for row in run.folder.metrics.rows() if "loss" in row and row["step"] <= step]
        is_memorized = bool(losses) and statistics.fmean(losses[-_RECENT_STEPS:]) < _MEMORIZED
        return is_memorized or bool(run.config.augment) or not run.data.tokenizer.sampling

    def save_final_model(self, step: int) -> None:
        """Write `model/`, and mark the run finished."""
        folder = self._run.folder
        if folder.default_checkpoint() == "best":
            best = self._checkpoints.best(self.ranking) or step
            step = best if self._checkpoints.is_sound(best, (WEIGHTS,)) else step
            if not self._run.setup.task.main_scores:  # those are compared when the run has ended
                warn_if_worse(folder.metrics.val_losses(), step)
        if self.step == self._run.start.step and folder.has_sound_model(step):
            folder.note(state="finished")
            return
        folder.note(model_step=None)
        self._run.engine.store.disk.delete_spare_files()  # the model may need the gradients' room
        if self._is_best_greedy(step):
            self._run.data.tokenizer.config["sampling"] = {"do_sample": False}
            folder.note(tokenizer_config=self._run.data.tokenizer.config)
        files = sorted(self._checkpoints.path(step).glob(f"{WEIGHTS}*.safetensors"))
        with using(CPU):
            checksums = write_run_model(folder.model, of_run(folder, step, files, self._run.data.tokenizer))
        folder.note_model(step, checksums)
