"""What a mirror holds: snapshots, each a checkpoint with the run's small files as they were then.

Every upload goes to a folder of its own, and counts only once its index is there. So none can harm another.
"""

import contextlib
import json
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.mirror.remotes import Remote
from shoestring.runs import formats
from shoestring.runs.checkpoints import MANIFEST, Checkpoints
from shoestring.runs.stored import Damaged
from shoestring.system.files import PARTIAL, publish, sync
from shoestring.system.uncached import checksum

_INDEX = "snapshot.json"
_OURS = re.compile(r"(snapshots/step-(\d+)-[0-9a-f]{8})/([^/]+)")
_KEEP = 2
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mirrored:
    """The local side."""

    folder: Path
    small_files: tuple[str, ...]  # the last is the record, whose "id" names the run

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder / "checkpoints")


@dataclass(frozen=True, order=True)
class MirrorSnapshot:
    step: int
    folder: str
    names: tuple[str, ...]

    @property
    def is_whole(self) -> bool:
        return f"{self.folder}/{_INDEX}" in self.names


class Snapshots:
    def __init__(self, remote: Remote, local: Mirrored) -> None:
        self._remote = remote
        self._local = local

    def listed(self) -> list[MirrorSnapshot]:
        """Newest first."""
        found = defaultdict(list)
        for match in filter(None, map(_OURS.fullmatch, self._remote.names("snapshots"))):
            found[int(match[2]), match[1]].append(match[0])
        return sorted((MirrorSnapshot(*key, tuple(names)) for key, names in found.items()), reverse=True)

    def index(self, snapshot: MirrorSnapshot) -> dict[str, Any]:
        try:
            index = json.loads(self._remote.read(f"{snapshot.folder}/{_INDEX}") or b"")
            formats.require_known(index["format"], formats.MIRROR, Path(snapshot.folder))
            names = [name for kind in ("checkpoint", "small", "base") for name in index[kind]]
            if (
                any(Path(name).name != name or name in ("", "..") for name in names)
                or not {"id", "best"} <= index.keys()
            ):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{_INDEX} is altered") from None
        return dict(index)

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        folder = self._local.folder / f"mirror{PARTIAL}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def send(self, step: int, owner: str, facts: dict[str, Any], still_ours: Callable[[], None]) -> int:
        """`facts` are the run's id, its best step, and the checksums of its files in base/. Return the bytes sent."""
        folder = f"snapshots/step-{step:06}-{owner}"
        with self._staging() as staging, self._local.checkpoints.reading(step) as checkpoint:
            present = [name for name in self._local.small_files if (self._local.folder / name).exists()]
            small = {name: checksum(shutil.copyfile(self._local.folder / name, staging / name)) for name in present}
            own = {**checkpoint.checksums, MANIFEST: checksum(checkpoint.path / MANIFEST)}
            files = {f"{folder}/{name}": (checkpoint.path if name in own else staging) / name for name in own | small}
            known = self._remote.names("shoestring-base") if facts["base"] else []
            for name, digest in facts["base"].items():  # large, and the same in every snapshot
                if f"shoestring-base/{digest}.done" not in known:
                    self._remote.upload({f"shoestring-base/{digest}": self._local.folder / "base" / name})
                    self._remote.write(f"shoestring-base/{digest}.done", name.encode())
            self._remote.upload(files)
            size = sum(path.stat().st_size for path in files.values())
        still_ours()
        index = {"format": formats.MIRROR, **facts, "checkpoint": own, "small": small}
        self._remote.write(f"{folder}/{_INDEX}", json.dumps(index, indent=1).encode())
        return size

    def prune(self, step: int, best: int | None, owner: str) -> None:
        """Keep the two newest up to `step`, and the best. Any later ones are damaged or out of date."""
        listed = sorted(self.listed(), key=lambda s: (s.step, s.folder.endswith(owner)))
        by_step = {s.step: s for s in listed if s.is_whole and s.step <= step}
        kept = [by_step[number] for number in (*sorted(by_step)[-_KEEP:], best) if number in by_step]
        # An index goes first, so that a cut-off removal leaves no snapshot that looks whole.
        names = [name for snapshot in listed if snapshot not in kept for name in snapshot.names]
        if names:
            self._remote.remove(sorted(names, key=lambda name: not name.endswith(_INDEX)))

    def _download(self, name: str, path: Path, expected: str) -> None:
        try:
            self._remote.download(name, path)
        except FileNotFoundError:
            raise Damaged(f"{path.name} is missing") from None
        if checksum(path) != expected:
            raise Damaged(f"{path.name} does not match its checksum")

    def fetch(self, snapshot: MirrorSnapshot, *, small_files: bool) -> dict[str, Any]:
        """Return its index. Nothing local changes until all of it has arrived sound."""
        index = self.index(snapshot)
        root = self._local.folder
        with self._staging() as staging:
            (staging / "checkpoint").mkdir()
            for name, digest in index["checkpoint"].items():
                self._download(f"{snapshot.folder}/{name}", staging / "checkpoint" / name, digest)
                sync(staging / "checkpoint" / name)
            small = [name for name in self._local.small_files if small_files and name in index["small"]]
            for name in small:
                self._download(f"{snapshot.folder}/{name}", staging / name, index["small"][name])
            for name, digest in index["base"].items():
                if not (root / "base" / name).exists() or checksum(root / "base" / name) != digest:
                    self._download(f"shoestring-base/{digest}", staging / "part", digest)
                    os.makedirs(root / "base", exist_ok=True)
                    publish(staging / "part", root / "base" / name)
            for name in small[:-1]:
                publish(staging / name, root / name)
            checkpoints = self._local.checkpoints
            checkpoints.folder.mkdir(exist_ok=True)
            if snapshot.step in checkpoints.steps():
                checkpoints.remove(snapshot.step)
            publish(staging / "checkpoint", checkpoints.path(snapshot.step))
            for name in small[-1:]:
                publish(staging / name, root / name)
        return index

    def catch_up(self, run_id: str | None, local_step: int, where: str) -> set[int]:
        """Fetch the newest sound snapshot, if it is past `local_step`. Return the steps that need no upload."""
        whole = [snapshot for snapshot in self.listed() if snapshot.is_whole]
        damaged = set[int]()
        for snapshot in whole:
            try:
                if run_id and self.index(snapshot)["id"] != run_id:
                    raise InputError(
                        f"{where} holds another run.\nChoose another --mirror, or a new --out to continue that run."
                    )
                if snapshot.step > local_step:
                    best = self.fetch(snapshot, small_files=True)["best"]
                    log.info("Fetched step %d from %s.", snapshot.step, where)
                    self._fetch_best(whole, best)
                return {snapshot.step for snapshot in whole} - damaged
            except Damaged as cause:
                log.warning("In the mirror, step %d is damaged: %s.", snapshot.step, cause)
                damaged.add(snapshot.step)
        if whole and not local_step:
            raise InputError(
                f"every checkpoint in {where} is damaged.\nRestore one, or choose another --mirror to start anew."
            )
        return set()

    def _fetch_best(self, whole: list[MirrorSnapshot], step: int | None) -> None:
        snapshot = next((each for each in whole if each.step == step), None)
        if snapshot and step not in self._local.checkpoints.steps():
            try:
                self.fetch(snapshot, small_files=False)
            except Damaged as cause:
                log.warning("In the mirror, the best checkpoint is damaged: %s.", cause)
