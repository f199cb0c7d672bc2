"""Temporary folders that do not outlive a kill for long: whoever next makes one beside them removes them."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = ".shoestring-tmp-"
_LOCK = "lock"
_FILES = "files"  # made only once the lock is held, so a folder that has it and is not locked has lost its process


def _remove_abandoned(parent: Path, owner: int) -> None:
    for folder in (files.parent for files in parent.glob(f"{_PREFIX}*/{_FILES}")):
        with contextlib.suppress(OSError):  # a Timeout among them, if it is in use
            if folder.lstat().st_uid == owner and not folder.is_symlink():
                with FileLock(folder / _LOCK, timeout=0):
                    pass
                shutil.rmtree(folder)


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder that only this user can enter, in `parent` or in the system's temporary folder."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        _remove_abandoned(folder.parent, folder.stat().st_uid)
        with FileLock(folder / _LOCK, thread_local=False):
            (folder / _FILES).mkdir()
            yield folder / _FILES
    finally:
        shutil.rmtree(folder, ignore_errors=True)
