"""Where a mirror lies: at an fsspec address or a path, or in a repository on the Hugging Face Hub."""

import contextlib
import mmap
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from shoestring.data.hub import frugal_client
from shoestring.data.readers.files import file_system
from shoestring.errors import InputError
from shoestring.system.temporary import temporary_folder
from shoestring.system.uncached import read_into, write_at

_BLOCK = 8 * 2**20
_MOST_PARTS = 9000  # S3 allows 10,000


class Remote(Protocol):
    """Files by their names under the mirror's root. Any call may raise anything."""

    beat_s: float  # how often the claim is renewed

    def names(self, folder: str) -> list[str]: ...

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def upload(self, files: Mapping[str, Path]) -> None: ...

    def download(self, name: str, path: Path) -> None: ...

    def remove(self, names: Sequence[str]) -> None: ...


class FileSystemRemote:
    beat_s = 60.0

    def __init__(self, url: str) -> None:
        self._system, root = file_system(url)
        self._root = root.rstrip("/")

    def _target(self, name: str) -> str:
        path = f"{self._root}/{name}"
        if not getattr(self._system, "async_impl", False):  # an object store has no folders, and would make a bucket
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def names(self, folder: str) -> list[str]:
        self._system.invalidate_cache()
        return [path.removeprefix(f"{self._root}/") for path in self._system.find(f"{self._root}/{folder}")]

    def read(self, name: str) -> bytes | None:
        self._system.invalidate_cache()
        try:
            return bytes(self._system.cat_file(f"{self._root}/{name}"))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self._system.pipe_file(self._target(name), content)

    def upload(self, files: Mapping[str, Path]) -> None:
        buffer = memoryview(mmap.mmap(-1, _BLOCK // 2))
        for name, path in files.items():
            size = path.stat().st_size
            target = self._target(name)
            with self._system.open(target, "wb", block_size=max(_BLOCK, size // _MOST_PARTS)) as file:
                for offset in range(0, size, len(buffer)):
                    read_into(path, offset, part := buffer[: size - offset])
                    file.write(part)
            self._system.invalidate_cache()
            if self._system.size(target) != size:
                raise OSError(f"{name} arrived with another size")

    def download(self, name: str, path: Path) -> None:
        path.write_bytes(b"")
        with self._system.open(f"{self._root}/{name}", "rb", block_size=_BLOCK) as file:
            while part := file.read(_BLOCK):
                write_at(path, path.stat().st_size, memoryview(part))

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm_file(f"{self._root}/{name}")
        for folder in sorted({name.rpartition("/")[0] for name in names} - {""}, reverse=True):
            if not getattr(self._system, "async_impl", False):
                with contextlib.suppress(OSError):  # somebody else's file is in it
                    self._system.rmdir(f"{self._root}/{folder}")


class HubRemote:
    """Every change is a commit, and the Hub limits their rate, so the claim is renewed less often."""

    beat_s = 300.0
    _MARK = ".shoestring-created"

    def __init__(self, url: str) -> None:
        import huggingface_hub

        if not (match := re.fullmatch(r"hf://(datasets/)?([\w.-]+/[\w.-]+)/?(.*?)/?", url)):
            raise InputError(f"--mirror {url} names no repository.\nWrite hf://OWNER/NAME, or hf://OWNER/NAME/FOLDER.")
        self._hub = huggingface_hub
        self._api = huggingface_hub.HfApi()
        self._repo = match[2]
        self._type = "dataset" if match[1] else "model"
        self._prefix = f"{match[3]}/" if match[3] else ""
        if not self._api.repo_exists(self._repo, repo_type=self._type):
            self._api.create_repo(self._repo, repo_type=self._type, private=True, exist_ok=True)
            self.write(self._MARK, b"Shoestring made this repository, and squashes its history to free space.\n")

    def _commit(self, operations: Sequence[Any]) -> None:
        with frugal_client():
            self._api.create_commit(
                self._repo, operations, commit_message="Mirror a run", repo_type=self._type, num_threads=1
            )

    def names(self, folder: str) -> list[str]:
        names = self._api.list_repo_files(self._repo, repo_type=self._type)
        return [name.removeprefix(self._prefix) for name in names if name.startswith(f"{self._prefix}{folder}/")]

    def read(self, name: str) -> bytes | None:
        with temporary_folder() as folder:
            try:
                self.download(name, path := folder / "file")
            except FileNotFoundError:
                return None
            return path.read_bytes()

    def write(self, name: str, content: bytes) -> None:
        self._commit([self._hub.CommitOperationAdd(self._prefix + name, content)])

    def upload(self, files: Mapping[str, Path]) -> None:
        self._commit([self._hub.CommitOperationAdd(self._prefix + name, path) for name, path in files.items()])

    def download(self, name: str, path: Path) -> None:
        with temporary_folder(path.parent) as folder, frugal_client():
            try:
                found = self._api.hf_hub_download(
                    self._repo, self._prefix + name, repo_type=self._type, local_dir=folder
                )
            except self._hub.errors.LocalEntryNotFoundError as error:
                raise ConnectionError("the Hub cannot be reached") from error
            except self._hub.errors.EntryNotFoundError:
                raise FileNotFoundError(name) from None
            shutil.move(str(found), path)

    def remove(self, names: Sequence[str]) -> None:
        self._commit([self._hub.CommitOperationDelete(self._prefix + name) for name in names])
        if len(names) > 1 and self.read(self._MARK):  # deleted files take space for as long as a commit names them
            self._api.super_squash_history(self._repo, repo_type=self._type)


def open_remote(url: str) -> Remote:
    return HubRemote(url) if url.startswith("hf://") and not url.startswith("hf://buckets/") else FileSystemRemote(url)
