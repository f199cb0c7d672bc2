"""The engine and the store of a run's present phase. A change of the model's shape replaces them."""

import contextlib
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from shoestring.distributed.coordinator import Coordinator, coordinator_for
from shoestring.distributed.process_group import ProcessGroup
from shoestring.engine.step import Engine
from shoestring.growth.snapshot import Snapshot
from shoestring.kernels.buffers import POOL, tighten_allocator
from shoestring.models.loading import tensors_in, weight_sources
from shoestring.planning.plan import Plan
from shoestring.planning.sharing import RESIDUAL_MARK
from shoestring.runs.checkpoints import ASLEEP, STATE, WEIGHTS, Checkpoint
from shoestring.store.checkpoint import write_together
from shoestring.store.store import Store
from shoestring.store.tensor_files import Source
from shoestring.system.signals import StopRequest
from shoestring.training.job import JobSpec

log = logging.getLogger(__name__)


def _checkpoint_sources(checkpoint: Checkpoint, job_spec: JobSpec) -> dict[str, Source]:
    weights = weight_sources(job_spec.job.model.trained, checkpoint.files(WEIGHTS), job_spec.model, checkpoint.path)
    return weights | {name: Source(each.spec, each.read) for name, each in tensors_in(checkpoint.files(STATE)).items()}


class EngineFactory:
    def __init__(
        self, scratch: Path, process_group: ProcessGroup | None, stop: StopRequest, teacher: Mapping[str, Source]
    ) -> None:
        self._teacher = teacher
        self._scratch = scratch
        self._process_group = process_group
        self.stop = stop
        self._store: Store | None = None
        self.carried: dict[Path, str] = {}  # files that go into each checkpoint as they are, and their checksums

    def snapshot(self, job_spec: JobSpec, checkpoint: Checkpoint | None, base: Mapping[str, Source]) -> Snapshot:
        """Take down what there is, and begin from the checkpoint's tensors, over those of the base."""
        tensors = {**base, **(_checkpoint_sources(checkpoint, job_spec) if checkpoint else {})}
        self._close_store()
        shutil.rmtree(self._scratch, ignore_errors=True)
        POOL.set_limit(0)
        tighten_allocator()
        return Snapshot(tensors, self._scratch)

    def engine(self, job_spec: JobSpec, plan: Plan, snapshot: Snapshot, loss_scale: float) -> Engine:
        """Weights that the snapshot lacks are initialised."""
        job = job_spec.job
        tensors = snapshot.tensors
        self.carried = {}
        tighten_allocator()
        if snapshot.pruned_directions:
            self._scratch.mkdir(parents=True, exist_ok=True)
            specs = [source.spec for source in snapshot.pruned_directions]
            path = self._scratch / ASLEEP
            self.carried[path] = write_together(snapshot.stored, specs, path)
        self._store = (store := Store(self._scratch))
        weights = {weight.spec for weight in job.weights}
        for spec, read in (*tensors.values(), *self._teacher.values()):
            if spec in weights or 0 in job.holders.get(spec, ()):
                store.adopt(spec, read)
        if any(RESIDUAL_MARK in name and source.spec not in job.holders for name, source in tensors.items()):
            log.warning(
                "The number of processes has changed, so the residuals of compression start from zero"
                + (", and all go on from the leader's weights." if job.sync_every else ".")
            )
        engine = (
            coordinator_for(job)(
                job, job_spec.description(), job_spec.config, store, plan, self._process_group, self.stop
            )
            if self._process_group
            else Engine(job, store, plan, self.stop.check)
        )
        engine.initialise(job.seed)
        if isinstance(engine, Coordinator):
            engine.hand_out(tensors)
        if job_spec.precision == "fp16" and loss_scale > 1:
            engine.loss_scale = loss_scale
        return engine

    def _close_store(self) -> None:
        if self._store:
            self._store.close()
        self._store = None

    def close(self) -> None:
        """Deleting gigabytes can take longer than SIGTERM allows. What is left goes at the next start."""
        self._close_store()
        with contextlib.suppress(OSError):
            for file in self._scratch.iterdir():
                if self.stop.seconds_left() < 2:
                    return
                file.unlink()
            self._scratch.rmdir()
