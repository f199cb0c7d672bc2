"""One pass over all the data, to check it, fingerprint it and decide what is held out."""

import heapq
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from shoestring.data import OnProgress
from shoestring.data.encoding import UTF8, NotData, declared_encoding, guess_encoding
from shoestring.data.readers import TextFile, holds_records, pieces, records
from shoestring.data.sources import Source
from shoestring.errors import InputError
from shoestring.settings.units import counted, format_size

_SHARE, _MOST_HELD_OUT = 0.05, 2_000_000  # of all characters
_SHORT = 8192  # characters; a shorter file is held out whole or not at all, like a record
log = logging.getLogger(__name__)


class Piece(NamedTuple):
    text: str
    held_out: bool
    starts: bool  # its document
    ends: bool


@dataclass(slots=True)
class _File:
    text: TextFile
    has_records: bool
    stamp: tuple[int, int]
    characters: int = 0
    blank: int = 0
    digest: bytes = b""
    lowest_keys: list[int] = field(default_factory=list)  # of the two first in line to be held out whole
    by_tail: bool = False


def _key(text: str) -> int:
    """Equal texts have equal keys, so they fall on the same side of the split."""
    return xxhash.xxh3_64_intdigest(text.strip().encode())


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _read(text: TextFile, *, named: bool) -> _File:
    file = _File(text, holds_records(text, named=named), _stamp(text.path))
    digest, is_blank = xxhash.xxh3_128(), True
    for part in records(text) if file.has_records else text.chunks():
        if not part.strip() and file.has_records:
            file.blank += 1
            continue
        is_blank = is_blank and part.isspace()
        file.characters += len(part)
        digest.update(part.encode() + (b"\xff" if file.has_records else b""))
        if file.has_records or file.characters < _SHORT:
            file.lowest_keys = heapq.nsmallest(2, {*file.lowest_keys, _key(part)})
    if is_blank:
        raise NotData(text.path, "empty", "Give a file with text in it.")
    file.digest, file.by_tail = digest.digest(), not file.lowest_keys
    return file


def _inspect(path: str, *, named: bool) -> _File:
    try:
        encoding = declared_encoding(path)
        try:
            return _read(TextFile(path, encoding), named=named)
        except UnicodeDecodeError:
            if encoding != UTF8:
                raise
        encoding = guess_encoding(path)
        file = _read(TextFile(path, encoding), named=named)
    except UnicodeError:
        raise NotData(path, "not in any text encoding", "Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.\nAllow reading it, or leave it out.") from None
    log.warning("%s is not UTF-8; reading it as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return file


def _report(source: Source, files: list[_File]) -> None:
    for reason, paths in source.skipped.items():
        examples = ", ".join(paths[:3]) + (", ..." if len(paths) > 3 else "")
        log.info("Skipped %d in %s (%s): %s", len(paths), source.name, reason, examples)
    if blank := sum(file.blank for file in files):
        log.info("Skipped %s without text in %s.", counted(blank, "record"), source.name)
    if not files:
        raise InputError(f"{source.name} holds no text.\nGive text files, JSONL files or a folder of them.")
    size = format_size(sum(file.stamp[0] for file in files))
    log.info("Read %s: %s%s.", source.name, "" if source.is_file else counted(len(files), "file") + ", ", size)


class Survey:
    """Validation takes the tail of every long file, and a share of the records and short files."""

    def __init__(self, sources: Sequence[Source], *, hold_out: bool, progress: OnProgress) -> None:
        self._files: list[_File] = []
        self._chosen: set[int] = set()
        digest, done, total = xxhash.xxh3_128(), 0, sum(source.size() for source in sources)
        for source in sources:
            files: list[_File] = []
            for path in source.paths:
                progress("Reading", done, total)
                done += os.path.getsize(path)
                try:
                    files.append(_inspect(path, named=source.is_file))
                except NotData as error:
                    if source.is_file:
                        raise
                    source.skipped[error.reason].append(path)
            _report(source, files)
            self._ensure_share(files)
            self._files += files
            digest.update(b"".join(file.digest for file in files) + b"\xff")
        self.fingerprint = digest.hexdigest()
        self.characters = sum(file.characters for file in self._files)
        self._share = min(_SHARE, _MOST_HELD_OUT / self.characters) if hold_out else 0.0

    def _ensure_share(self, files: list[_File]) -> None:
        """See to it that even a source of very few documents has a part in validation."""
        if not any(file.by_tail for file in files):
            keys = {key for file in files for key in file.lowest_keys}
            if len(keys) > 1:
                self._chosen.add(min(keys))
            else:  # one document, or copies of it
                for file in files:
                    file.by_tail = True

    def pieces(self) -> Iterator[Piece]:
        for file in self._files:
            if _stamp(file.text.path) != file.stamp:
                raise InputError(f"{file.text.path} changed while it was being read.\nRun the command again.")
            if file.by_tail and not file.has_records:
                yield from self._split(file.text.chunks(), file.characters, self._tail(file.characters))
                continue
            for text in filter(str.strip, records(file.text) if file.has_records else file.text.chunks()):
                key = _key(text)
                held_out = self._share > 0 and (key < self._share * 2**64 or key in self._chosen)
                yield from self._split(
                    [text], len(text), self._tail(len(text)) if file.by_tail else held_out * len(text)
                )

    def _tail(self, length: int) -> int:
        return max(1, int(self._share * length)) if self._share else 0

    @staticmethod
    def _split(chunks: Iterable[str], length: int, tail: int) -> Iterator[Piece]:
        """The pieces of one document, with about its last `tail` characters held out."""
        cut, start = length - tail, 0
        for part in pieces(chunks):
            stop = start + len(part)
            if start < cut < stop and (space := part.rfind(" ", max(1, cut - start - 64), cut - start + 1)) > 0:
                cut = start + space  # not in the middle of a word
            if start < cut:
                yield Piece(part[: cut - start], False, start == 0, stop >= cut)
            if stop > cut:
                yield Piece(part[max(0, cut - start) :], True, start <= cut, stop == length)
            start = stop
