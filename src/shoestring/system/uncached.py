"""Reading and writing large files past the page cache, which counts against a container's limit.

Aligned transfers on Linux are direct, and cost the cores no copy. All others are ordinary ones whose
pages are then dropped, where the system offers a way.
"""

import errno
import io
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import xxhash

ALIGNMENT = 4096
CHUNK = 4 * 2**20
_LARGE = 256 * 1024  # bytes; for less, bypassing the cache costs more than it saves


def _move(operation: Callable[[memoryview], int | None], view: memoryview, path: Path) -> None:
    while view:
        count = operation(view)
        if not count:
            raise OSError(errno.EIO, "the file ends early", str(path))
        view = view[count:]


def _transfer(path: Path, offset: int, view: memoryview, *, write: bool) -> None:
    mode = "r+" if write else "r"
    large = len(view) >= _LARGE
    if large and offset % ALIGNMENT == 0 and hasattr(os, "O_DIRECT"):
        whole = len(view) - len(view) % ALIGNMENT
        try:
            with io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT)) as file:
                file.seek(offset)
                _move(file.write if write else file.readinto, view[:whole], path)
            offset = offset + whole
            view = view[whole:]
            large = False
        except OSError as error:
            if error.errno != errno.EINVAL:  # the buffer or the file system does not allow it
                raise
    with io.FileIO(path, mode) as file:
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


def checksum(path: Path) -> str:
    """XXH3 (64 bits) of a file."""
    size = path.stat().st_size
    digest = xxhash.xxh3_64()
    buffer = memoryview(mmap.mmap(-1, CHUNK))
    for offset in range(0, size, CHUNK):
        part = buffer[: size - offset]
        read_into(path, offset, part)
        digest.update(part)
    return digest.hexdigest()
