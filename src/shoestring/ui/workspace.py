"""The folder of runs. Beside them, `_data/` has what was uploaded, and `_page/` what may be deleted at any time."""

import contextlib
import itertools
import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder, is_run
from shoestring.ui.jobs import Job

UPLOAD_LIMIT = 500_000_000  # bytes in one request
_LONGEST_NAME = 50  # characters; a file system takes 255 bytes
_NOT_IN_NAMES = re.compile(r'[\s\x00-\x1f\x7f-\x9f<>:"/\\|?*\[\]@\u202a-\u202e\u2066-\u2069\ud800-\udfff]+')
_QUEUED = ("train", "synth")  # the kinds of job that take turns


class Upload(Protocol):
    filename: str | None
    stream: IO[bytes]


def safe_name(text: str) -> str:
    """A name for a file on any system, in the user's own script. It is neither hidden, nor a flag, nor a glob."""
    return _NOT_IN_NAMES.sub("-", text).lstrip("._~$-")[:_LONGEST_NAME].rstrip(".-")


def _unused(folder: Path, stem: str, suffix: str = "") -> Path:
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for each in stems if not os.path.lexists(path := folder / f"{each}{suffix}"))


def save_upload(upload: Upload, folder: Path) -> Path:
    stem, suffix = os.path.splitext(re.split(r"[/\\]", upload.filename or "")[-1])
    folder.mkdir(parents=True, exist_ok=True)
    path = _unused(folder, safe_name(stem) or "file", "." + safe_name(suffix)[:10] if safe_name(suffix) else "")
    with path.open("xb") as file:
        shutil.copyfileobj(upload.stream, file)
    return path


def subfolders(parent: Path) -> list[Path]:
    """The newest first. A link is left out, as it may lead out of the runs."""
    with contextlib.suppress(FileNotFoundError), os.scandir(parent) as entries:
        found = [entry for entry in entries if entry.is_dir(follow_symlinks=False) and entry.name.isprintable()]
        return [Path(entry.path) for entry in sorted(found, key=lambda entry: -entry.stat().st_mtime)]
    return []


@dataclass(frozen=True)
class Dataset:
    """Files that were uploaded together, and the questions and answers that a model wrote from them."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def folder(self) -> Path:
        return self.path / "files"

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*"))

    @property
    def source(self) -> Path:
        """The DATA of a command. A folder lets train.csv and validation.csv be told apart."""
        files = self.files
        return files[0] if len(files) == 1 else self.folder

    @property
    def pairs(self) -> Path:
        return self.path / "pairs.jsonl"


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.data = root / "_data"
        self.page = root / "_page"

    def job(self, kind: str, *names: str) -> Job:
        return Job(self.page.joinpath(kind, *names))

    def jobs(self, kind: str, *names: str) -> list[Job]:
        return [Job(folder) for folder in subfolders(self.page.joinpath(kind, *names))]

    def datasets(self) -> list[Dataset]:
        return [Dataset(folder) for folder in subfolders(self.data)]

    def new_dataset(self, name: str) -> Dataset:
        dataset = Dataset(_unused(self.data, safe_name(name) or "data"))
        dataset.folder.mkdir(parents=True)
        return dataset

    def add_dataset(self, uploads: Sequence[Upload]) -> Dataset:
        dataset = self.new_dataset(Path(uploads[0].filename or "").stem)
        try:
            for upload in uploads:
                save_upload(upload, dataset.folder)
        except OSError:
            shutil.rmtree(dataset.path)
            raise
        return dataset

    def run_names(self) -> list[str]:
        """Also of those that wait for their turn, or that failed before they had a folder."""
        started = [folder.name for folder in self._run_folders()]
        return [job.folder.name for job in self.jobs("train") if job.folder.name not in started] + started

    def _run_folders(self) -> Iterator[Path]:
        for folder in subfolders(self.root):
            with contextlib.suppress(PermissionError):  # another user's
                yield from [folder] if is_run(folder) else []

    def is_taken(self, name: str) -> bool:
        """The name of a run that failed before it began is free again."""
        return os.path.lexists(self.root / name) or self.job("train", name).is_live

    def free_name(self, name: str) -> str:
        stem = re.sub(r"-\d{1,3}$", "", name)[: _LONGEST_NAME - 4]
        names = itertools.chain([name[:_LONGEST_NAME]], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(each for each in names if not self.is_taken(each))

    def busy_with(self, before: float = math.inf) -> str | None:
        """The name of what has the machine, or is in line for it since before that time."""
        for folder in map(RunFolder, self._run_folders()):
            with contextlib.suppress(InputError):  # a run that cannot be read is not training
                if folder.record().state in ("preparing", "running") and folder.is_locked():
                    return folder.name
        jobs = (job for kind in _QUEUED for job in self.jobs(kind))
        return next((job.folder.name for job in jobs if job.request.get("time", before) < before and job.is_live), None)
