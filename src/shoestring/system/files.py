"""Writing files so that a kill or a power cut leaves the old version or the new, never a part."""

import contextlib
import errno
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shoestring.errors import InputError

PARTIAL = ".partial"  # ends the name of whatever is still being written
_RENAME_WAITS_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8) if sys.platform == "win32" else ()
_LONGEST_PLAIN_FOLDER = 120  # characters; our names inside it may take the rest of Windows' 260


def without_length_limit(folder: Path) -> Path:
    """A deep folder in the form in which Windows takes paths of any length, whatever its registry says."""
    if sys.platform != "win32":
        return folder
    full = os.path.abspath(folder)
    if len(full) <= _LONGEST_PLAIN_FOLDER or full.startswith("\\\\?\\"):
        return folder
    is_on_network = full.startswith("\\\\")
    return Path("\\\\?\\UNC" + full[1:] if is_on_network else "\\\\?\\" + full)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
            import fcntl

            with contextlib.suppress(OSError):  # not every file system has it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Windows refuses for as long as a virus scanner or OneDrive has a file open, so there it is tried again."""
    for wait_s in _RENAME_WAITS_S:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(wait_s)
    return os.replace(source, target)


def publish(partial: Path, path: Path) -> None:
    sync(partial)
    rename(partial, path)
    sync(path.parent)


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.write_bytes(content)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a file; None if the file is missing or holds anything else."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def has_mark(path: Path, mark: str) -> bool:
    """Whether it is a file that has this text near its start."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(4096)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)
    sync(target)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Refuse an output that cannot be written, or that another command is writing."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another command is writing {path}.\nWait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"cannot write to {path.parent}: {error.strerror}.\nChoose another --out.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # on Windows, releasing it removes it
            os.unlink(lock.lock_file)
        lock.release()


def is_forbidden(error: OSError) -> bool:
    return error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)


def remedy(error: OSError) -> str:
    """What to do about a failed read or write, as a clause that begins a sentence."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space"
    if is_forbidden(error):
        return "Give yourself access to it"
    return "It was deleted or moved meanwhile: leave it in place" if error.errno == errno.ENOENT else "Check the disk"


def existing_parent(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())
