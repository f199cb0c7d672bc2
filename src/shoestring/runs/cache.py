"""The cache that runs share: where it is, and the packed bases in it. `models/packed_base.py` makes those."""

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from shoestring.errors import InputError
from shoestring.system.files import read_json
from shoestring.system.temporary import temporary_folder

PREFIX = "base-"  # of an entry's folder, before 16 hexadecimal digits
INDEX_FILE = "index.json"
LOCK_FILE = ".lock"


@dataclass(frozen=True)
class Entry:
    path: Path
    model: str | None  # None if an earlier release made it, or if it is unfinished
    size_bytes: int
    last_used: float  # a POSIX time


def shared_cache(setting: str | None) -> Path:
    """The folder that `--cache` names, or else the user's."""
    return Path(setting).expanduser() if setting else platformdirs.user_cache_path("shoestring")


def require_writable(cache: Path) -> None:
    """This also removes what killed commands left there."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with temporary_folder(cache):
            pass
    except OSError as error:
        raise InputError(f"cannot write to {cache}: {error.strerror}.\nChoose another --cache.") from None


def entries(cache: Path) -> list[Entry]:
    """This user's packed bases, the last used first."""
    found = []
    for path in cache.glob(PREFIX + 16 * "[0-9a-f]"):
        with contextlib.suppress(OSError):  # another user's, or removed meanwhile
            size = sum(file.stat().st_size for file in path.iterdir())
            model = (read_json(path / INDEX_FILE) or {}).get("model")
            found.append(Entry(path, model, size, path.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def remove(entry: Entry) -> bool:
    """Return False if it is being packed. A run that streams from it keeps its file open, and goes on."""
    try:
        with FileLock(entry.path / LOCK_FILE, timeout=0):
            pass
        shutil.rmtree(entry.path)
    except (Timeout, PermissionError):  # Windows removes no file that is open
        return False
    return True
