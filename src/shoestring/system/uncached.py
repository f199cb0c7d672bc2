"""Reading and writing large files past the page cache, which counts against a container's limit.

Aligned transfers on Linux are direct, and cost the cores no copy. All others are ordinary ones whose
pages are then dropped, where the system offers a way.
"""

import contextlib
import errno
import io
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from shoestring.system.files import sync

ALIGNMENT = 4096
CHUNK = 4 * 2**20
_DIRECT = getattr(os, "O_DIRECT", 0)
_LARGE = 256 * 1024  # bytes; for less, bypassing the cache costs more than it saves


def _move(operation: Callable[[memoryview], int | None], view: memoryview, path: Path) -> None:
    while view:
        count = operation(view)
        if not count:
            raise OSError(errno.EIO, "the file ends early", str(path))
        view = view[count:]


def _open(path: Path, mode: str, extra_flags: int) -> io.FileIO:
    return io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | extra_flags))


def _transfer(path: Path, offset: int, view: memoryview, *, write: bool) -> None:
    _transfer_with(lambda flags: _open(path, "r+" if write else "r", flags), path, offset, view, write=write)


def _transfer_with(
    opened: Callable[[int], contextlib.AbstractContextManager[io.FileIO]],
    path: Path,
    offset: int,
    view: memoryview,
    *,
    write: bool,
) -> None:
    """`opened` gives the file with these extra flags."""
    large = len(view) >= _LARGE
    if large and offset % ALIGNMENT == 0 and _DIRECT:
        whole = len(view) - len(view) % ALIGNMENT
        try:
            with opened(_DIRECT) as file:
                file.seek(offset)
                _move(file.write if write else file.readinto, view[:whole], path)
            offset = offset + whole
            view = view[whole:]
            large = False
        except OSError as error:
            if error.errno != errno.EINVAL:  # the buffer or the file system does not allow it
                raise
    with opened(0) as file:
        file.seek(offset)
        for start in range(0, len(view), CHUNK):
            part = view[start : start + CHUNK]
            _move(file.write if write else file.readinto, part, path)
            if large and hasattr(os, "posix_fadvise"):
                if write:
                    os.fdatasync(file.fileno())  # only clean pages can be dropped
                os.posix_fadvise(file.fileno(), offset + start, len(part), os.POSIX_FADV_DONTNEED)


def read_into(path: Path, offset: int, view: memoryview) -> None:
    _transfer(path, offset, view, write=False)


def write_at(path: Path, offset: int, view: memoryview) -> None:
    _transfer(path, offset, view, write=True)


class OpenFile:
    """A file that stays readable when its name is deleted, for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._plain = self._direct = _open(path, "r", 0)
        with contextlib.suppress(OSError):  # the file system has no direct I/O
            self._direct = _open(path, "r", _DIRECT)
        weakref.finalize(self, self._plain.close)
        weakref.finalize(self, self._direct.close)

    def _opened(self, flags: int) -> contextlib.AbstractContextManager[io.FileIO]:
        return contextlib.nullcontext(self._direct if flags else self._plain)

    def read_into(self, offset: int, view: memoryview) -> None:
        with self._lock:
            _transfer_with(self._opened, self._path, offset, view, write=False)


def _chunks(path: Path) -> Iterator[tuple[int, memoryview]]:
    """Each one's offset and bytes, in a buffer that the next one overwrites."""
    size = path.stat().st_size
    buffer = memoryview(mmap.mmap(-1, CHUNK))
    for offset in range(0, size, CHUNK):
        read_into(path, offset, part := buffer[: size - offset])
        yield offset, part


def checksum(path: Path) -> str:
    """XXH3 (64 bits) of a file."""
    digest = xxhash.xxh3_64()
    for _, part in _chunks(path):
        digest.update(part)
    return digest.hexdigest()


def copy_file(source: Path, target: Path) -> str:
    """Make a new file that is no more public than the source, and return its checksum."""
    target.touch(source.stat().st_mode & 0o777 | 0o600, exist_ok=False)
    digest = xxhash.xxh3_64()
    for offset, part in _chunks(source):
        digest.update(part)
        write_at(target, offset, part)
    sync(target)
    return digest.hexdigest()
