"""Opening a data file, wherever it lies and however it is compressed."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, cast

from shoestring.data.readers import programs
from shoestring.errors import InputError
from shoestring.extras import need

LONGEST_RECORD = 8 * 2**20  # characters
PACKINGS = (".gz", ".zst", ".zstd")
_GZIP, _ZSTD = b"\x1f\x8b", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame
_REMOTE_BLOCK = 2**21


def is_url(path: str) -> bool:
    return "://" in path


@contextlib.contextmanager
def naming_failures(path: str) -> Iterator[None]:
    try:
        yield
    except (InputError, UnicodeError):
        raise
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or cut short ({error}).\nCopy or compress it again.") from None
    except Exception as error:
        if is_url(path):  # each file system has errors of its own
            raise InputError(
                f"cannot read {path}: {type(error).__name__}: {error}\nCheck the address, the network and your access."
            ) from None
        if isinstance(error, OSError):
            cause = error.strerror or error
            raise InputError(f"cannot read {path}: {cause}.\nAllow reading it, or leave it out.") from None
        raise


def file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    if url.startswith(programs.SCHEME):
        return programs.Programs(), url
    import fsspec

    found: tuple[Any, str] = fsspec.core.url_to_fs(url)
    return found


def stamp(path: str) -> tuple[int, object]:
    """A file's size, and something that changes when it is edited."""
    with naming_failures(path):
        if is_url(path):
            system, inner = file_system(path)
            info = system.info(inner)
            return info["size"] or 0, info.get("ETag")
        status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class _Unzstd(io.RawIOBase):
    """zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, source: IO[bytes], path: str) -> None:
        self._library = need("zstandard", f"reading {path}")
        self._source = source
        self._frame = cast(Any, None)
        self._unread = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            data, self._unread = self._unread or self._source.read(1024), b""  # little, as it may grow 30,000-fold
            if not data:
                if self._frame:
                    raise EOFError("it ends inside a frame")
                return 0
            self._frame = self._frame or self._library.ZstdDecompressor().decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(data))
            except self._library.ZstdError as error:
                raise EOFError(error) from None
            if self._frame.eof:
                self._frame, self._unread = None, self._frame.unused_data
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count


def _open_raw(path: str) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    system, inner = file_system(path)
    return cast(IO[bytes], system.open(inner, "rb", block_size=_REMOTE_BLOCK))


def _magic(path: str) -> bytes:
    with naming_failures(path), _open_raw(path) as file:  # opened apart, because not every server lets a reader seek
        return file.read(4)


def is_compressed(path: str) -> bool:
    return _magic(path).startswith((_GZIP, *_ZSTD))


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """The content, decompressed. The first bytes say how, not the name."""
    magic = _magic(path)
    with naming_failures(path), _open_raw(path) as raw:
        if magic.startswith(_GZIP):
            yield cast(IO[bytes], gzip.GzipFile(fileobj=raw))
        else:
            yield io.BufferedReader(_Unzstd(raw, path)) if magic in _ZSTD else raw


@dataclass(frozen=True, slots=True)
class TextFile:
    path: str
    encoding: str

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        """The text, with every kind of line ending read as a newline."""
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self.encoding) as text:
            yield text

    def chunks(self, size: int) -> Iterator[str]:
        with self.open() as file:
            while chunk := file.read(size):
                yield chunk
