"""Checkpoint folders: their manifests, finding a sound one, and pruning."""

import contextlib
import json
import logging
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.runs.stored import Damaged
from shoestring.system.files import PARTIAL, link_or_copy, publish, read_json, rename, write_json
from shoestring.system.uncached import checksum

MANIFEST = "manifest.json"
WEIGHTS, STATE = "weights", "state"  # how the names of a checkpoint's files begin
ASLEEP = f"{STATE}-asleep.safetensors"  # directions that `--elastic` has taken out of the factors
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    step: int = 0
    tokens: int = 0
    samples: int = 0  # the sampler's position
    updates: int = 0  # taken by the optimizer's present state
    loss_scale: float = 1.0  # of the next step, in fp16
    form: dict[str, Any] | None = None  # of a model that has factors or may grow


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress
    checksums: Mapping[str, str]  # by file name

    def files(self, *kinds: str) -> list[Path]:
        return [self.path / name for name in self.checksums if name.startswith(kinds)]


def _digest(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _verified(path: Path, kinds: tuple[str, ...]) -> Checkpoint:
    manifest = read_json(path / MANIFEST)
    if manifest is None or manifest.pop("checksum", None) != _digest(manifest):
        raise Damaged(f"{MANIFEST} is missing or altered")
    formats.require_known(manifest["format"], formats.CHECKPOINT, path)
    checkpoint = Checkpoint(path, Progress(**manifest["progress"]), manifest["files"])
    for file in checkpoint.files(*kinds):
        if not file.is_file():
            raise Damaged(f"{file.name} is missing")
        if checksum(file) != checkpoint.checksums[file.name]:
            raise Damaged(f"{file.name} does not match its checksum")
    return checkpoint


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def form(self, step: int | None = None) -> dict[str, Any] | None:
        """That checkpoint's, or the newest one's, as far as its manifest can be read. No tensor is checked."""
        for each in [step] if step else reversed(self.steps()):
            with contextlib.suppress(Damaged):
                return _verified(self.path(each), ()).progress.form
        return None

    def progress(self) -> Progress | None:
        """Of the newest checkpoint whose manifest can be read. No tensor is checked."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                return _verified(self.path(step), ()).progress
        return None

    def is_sound(self, step: int, kinds: tuple[str, ...]) -> bool:
        try:
            _verified(self.path(step), kinds)
        except Damaged as cause:
            log.warning("%s is damaged: %s.", self.path(step), cause)
            return False
        return True

    def best(self, ranking: Mapping[int, float] | Mapping[int, tuple[float, float]]) -> int | None:
        """The step with the lowest value, among those that are kept."""
        return min((step for step in self.steps() if step in ranking), key=ranking.__getitem__, default=None)

    @contextlib.contextmanager
    def reading(self, step: int | None = None, kinds: tuple[str, ...] = (WEIGHTS, STATE)) -> Iterator[Checkpoint]:
        """Yield that step's checkpoint, or the newest sound one, verified and safe from pruning."""
        if step is not None and step not in self.steps():
            kept = ", ".join(map(str, self.steps())) or "none"
            raise InputError(f"{self.folder.parent} has no checkpoint of step {step}.\nIts steps are: {kept}.")
        tried: set[int] = set()
        while untried := set(self.steps() if step is None else [step]) - tried:  # training may add some meanwhile
            tried.add(newest := max(untried))
            with self._pinned(newest):
                try:
                    checkpoint = _verified(self.path(newest), kinds)
                except Damaged as cause:
                    log.warning("%s is damaged: %s.", self.path(newest), cause)
                    continue
                if len(tried) > 1:
                    log.warning("Falling back to the checkpoint of step %d.", newest)
                yield checkpoint
                return
        if not tried:
            raise InputError(f"{self.folder.parent} has no checkpoint yet.\nLet it train until it has saved one.")
        if step is not None:
            raise InputError(f"the checkpoint of step {step} is damaged.\nChoose another of: {self.steps()}.")
        raise InputError(
            f"every checkpoint in {self.folder} is damaged.\n"
            "Restore one from a copy, or move that folder away to train again from the start."
        )

    @contextlib.contextmanager
    def _pinned(self, step: int) -> Iterator[None]:
        path = self.folder / f".reading-{step}-{uuid.uuid4().hex}"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a read-only folder, which nobody is pruning
                lock = FileLock(path, thread_local=False)
                lock.acquire()
                stack.callback(path.unlink, missing_ok=True)
                stack.callback(lock.release)
            yield

    def _is_pinned(self, step: int) -> bool:
        for path in self.folder.glob(f".reading-{step}-*"):
            try:
                with FileLock(path, timeout=0):
                    pass
            except Timeout:
                return True
            path.unlink(missing_ok=True)  # its reader died
        return False

    @contextlib.contextmanager
    def writing(self, progress: Progress) -> Iterator[tuple[Path, dict[str, str]]]:
        """Yield a folder for synced files and a place for their checksums; then make them a checkpoint."""
        path = self.path(progress.step)
        partial = path.with_name(path.name + PARTIAL)
        partial.mkdir(parents=True)
        try:
            checksums: dict[str, str] = {}
            yield partial, checksums
            manifest = {"format": formats.CHECKPOINT, "progress": asdict(progress), "files": checksums}
            write_json(partial / MANIFEST, manifest | {"checksum": _digest(manifest)})
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        publish(partial, path)  # if this fails, the folder stays for `recover`

    def recover(self) -> None:
        """Give its name to a new checkpoint that was written to its end, and could not be renamed."""
        for manifest in sorted(self.folder.glob(f"step-*{PARTIAL}/{MANIFEST}")):
            step = int(manifest.parent.name.removeprefix("step-").removesuffix(PARTIAL))
            if step > max(self.steps(), default=0):  # an older one was being removed
                publish(manifest.parent, self.path(step))

    def adopt(self, other: Checkpoint, progress: Progress, kinds: tuple[str, ...]) -> Checkpoint:
        """Make files of another run's checkpoint the start of this run."""
        with self.writing(progress) as (folder, checksums):
            for file in other.files(*kinds):
                link_or_copy(file, folder / file.name)
                checksums[file.name] = other.checksums[file.name]
        return Checkpoint(self.path(progress.step), progress, checksums)

    def remove(self, step: int) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
        path = self.path(step)
        rename(path, partial := path.with_name(path.name + PARTIAL))
        shutil.rmtree(partial)

    def prune(self, keep: int, best: int | None, rescued: int | None = None) -> None:
        for step in self.steps()[:-keep]:
            if step not in (best, rescued) and not self._is_pinned(step):
                with contextlib.suppress(PermissionError):  # another program has it open; a later save tries again
                    self.remove(step)

    def clear_after(self, step: int) -> None:
        """Remove what a kill left half done, and set aside the damaged checkpoints past `step`."""
        for path in self.folder.glob("step-*" + PARTIAL):
            shutil.rmtree(path)
        for later in (later for later in self.steps() if later > step):
            aside = self.folder / f"damaged-{later:06}"
            shutil.rmtree(aside, ignore_errors=True)
            rename(self.path(later), aside)
            log.warning("The damaged checkpoint is now %s; delete it when you like.", aside)
