"""One pass over all the data, to check it, fingerprint it and decide what is held out."""

import functools
import heapq
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from shoestring.data import OnProgress
from shoestring.data.readers.files import stamp
from shoestring.data.readers.formats import documents
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import DataFile, decoded, notice_markers, pieces, records
from shoestring.data.readers.records import BAD, LEFT_OUT, Conversation, NotData, ReadStats, Record
from shoestring.data.readers.sources import DataSource, text_size
from shoestring.errors import InputError
from shoestring.settings.units import counted, format_size

_MOST_HELD_OUT = 2_000_000  # characters
_FEW_EXAMPLES = 400  # of fewer, the usual share is under twenty: too few to score by
_LITTLE_TEXT = 32_000  # characters; a document of some pages is there to be learned whole
_SHORT = 8192  # characters; a shorter file is held out whole or not at all, like a record
_SEARCHED = 2**22  # characters of a text file, for a template's markers
log = logging.getLogger(__name__)


class TextChunk(NamedTuple):
    text: str
    held_out: bool
    starts: bool  # its document
    ends: bool
    conversation: Conversation | None = None  # if so, `text` is only its words


class Part(NamedTuple):
    """A share of the data that is tokenized and sampled by itself."""

    is_chat: bool = False
    source: int | None = None  # None for all of them


@dataclass(slots=True)
class _File:
    data: DataFile
    stamp: tuple[int, object]
    source: int
    characters: Counter[bool] = field(default_factory=Counter)  # by whether they are in conversations
    digest: bytes = b""
    lowest_keys: list[int] = field(default_factory=list)  # of the two first in line to be held out whole
    by_tail: bool = False

    def size(self, part: Part | None) -> int:
        if part is None:
            return self.characters.total()
        return self.characters[part.is_chat] if part.source in (None, self.source) else 0


def holdout_key(record: Record) -> int:
    """Equal texts have equal keys, so they fall on the same side of the split."""
    return xxhash.xxh3_64_intdigest((record.strip() if isinstance(record, str) else record.question).encode())


def _read(data: DataFile, reading: ReaderOptions, source: int) -> tuple[_File, ReadStats]:
    file = _File(data, stamp(data.path), source)
    stats = ReadStats()
    has_records = data.kind != "text"
    digest = xxhash.xxh3_128()
    is_blank = True
    for part in records(data, reading, stats) if has_records else data.text():
        if isinstance(part, Conversation):
            is_blank = False
            file.characters[True] = file.characters[True] + len(part.text)
            digest.update(part.as_json().encode() + b"\xfe")
        else:
            is_blank = is_blank and part.isspace()
            file.characters[False] = file.characters[False] + len(part)
            if not has_records and not stats.remarks and file.characters[False] < _SEARCHED:
                notice_markers(part, data.path, stats)
            digest.update(part.encode() + b"\xff" * has_records)
        if has_records or not file.lowest_keys:
            file.lowest_keys = heapq.nsmallest(2, {*file.lowest_keys, holdout_key(part)})
    if data.document:
        stats.documents[data.document] += 1
        if remark := documents.extract(data.path, data.document).remark:
            stats.remark(remark, data.path)
    if is_blank and BAD in stats.skipped:
        raise NotData(data.path, "no record that can be used", f"The first: {stats.examples[BAD]}.", verb="has")
    if is_blank and (reason := next((each for each in stats.skipped if each.startswith(LEFT_OUT)), None)):
        raise NotData(data.path, f"only records that are {reason}", "Add some that are.", verb="has")
    if is_blank:
        raise NotData(data.path, "empty", "Give a file with text in it.")
    file.digest = digest.digest()
    file.by_tail = not has_records and file.characters[False] >= _SHORT
    return file, stats


def _report(source: DataSource, files: list[_File], stats: ReadStats) -> None:
    for reason, paths in source.skipped.items():
        examples = ", ".join(paths[:3]) + (", ..." if len(paths) > 3 else "")
        log.info("Skipped %d in %s (%s): %s", len(paths), source.name, reason, examples)
    for reason, count in stats.skipped.items():
        level = logging.WARNING if reason.startswith((BAD, LEFT_OUT)) else logging.INFO
        first = "the first is " if count > 1 else ""
        log.log(level, "Skipped %d in %s (%s): %s%s", count, source.name, reason, first, stats.examples[reason])
    for remark, count in stats.remarks.items():
        others = f" and {count - 1:,} more" if count > 1 else ""
        log.warning("%s%s: %s.", stats.examples[remark], others, remark)
    if not files:
        raise InputError(
            f"{source.name} holds no text.\nGive text, PDF, DOCX, HTML, JSONL, CSV, xlsx or Parquet files."
        )
    size = format_size(sum(file.stamp[0] for file in files))
    kinds = "".join(f"; {counted(count, 'record')} ({layout})" for layout, count in stats.layouts.items())
    kinds += "".join(f"; the text of {counted(n, kind.upper() + ' file')}" for kind, n in stats.documents.items())
    log.info("Read %s: %s%s%s.", source.name, "" if source.is_file else counted(len(files), "file") + ", ", size, kinds)
    if stats.verdicts:
        log.info("It has %s and %d bad.", counted(stats.verdicts[True], "good answer"), stats.verdicts[False])


class DatasetScan:
    """Validation takes the tail of every long file, and a share of the records and short files."""

    def __init__(self, sources: Sequence[DataSource], reading: ReaderOptions, progress: OnProgress) -> None:
        self._files: list[_File] = []
        self._chosen: set[int] = set()
        self._reading = reading
        self.stats = ReadStats()
        digest = xxhash.xxh3_128()
        done = 0
        total = sum(source.size() for source in sources)
        for number, source in enumerate(sources):
            files = list[_File]()
            stats = ReadStats()
            seen = set[bytes]()
            for path in source.paths:
                progress("Reading", done, total)
                done += text_size(path)
                try:
                    read = functools.partial(_read, reading=reading, source=number)
                    file, noticed = decoded(path, read, reading, named=source.is_file)
                except NotData as error:
                    if source.is_file:
                        raise
                    source.skipped[error.reason].append(path)
                    continue
                if file.digest in seen and file.data.kind == "text":
                    source.skipped["a copy of another file"].append(path)
                    continue
                seen.add(file.digest)
                files.append(file)
                stats.add(noticed)
            _report(source, files, stats)
            self.stats.add(stats)
            self._ensure_share(files)
            self._files += files
            digest.update(b"".join(file.digest for file in files) + b"\xff")
        self.fingerprint = digest.hexdigest()
        self.characters = self.size(None)
        self._share = 0.0

    def hold_out(self, share: float) -> None:
        self._share = min(share, _MOST_HELD_OUT / self.characters)

    @property
    def has_few_examples(self) -> bool:
        """Whether it is so little that a fine-tune learns it all."""
        return self.size(Part()) < _LITTLE_TEXT and self.stats.layouts.total() < _FEW_EXAMPLES

    def require_columns_used(self, *others: "DatasetScan") -> None:
        names = " and ".join(name for _, name in self._reading.columns if name)
        if names and not any(scan.stats.used_columns for scan in (self, *others)):
            raise InputError(f"--columns has no effect: no file has {names}.\nCorrect it, or leave it out.")

    def size(self, part: Part | None) -> int:
        """In characters."""
        return sum(file.size(part) for file in self._files)

    def _ensure_share(self, files: list[_File]) -> None:
        """See to it that even a source of very few documents has a part in validation."""
        if not any(file.by_tail for file in files):
            keys = {key for file in files for key in file.lowest_keys}
            if len(keys) > 1:
                self._chosen.add(min(keys))
            else:  # one document, or copies of it
                for file in files:
                    file.by_tail = True

    def _unchanged(self, part: Part | None) -> Iterator[_File]:
        for file in (file for file in self._files if file.size(part)):
            if stamp(file.data.path) != file.stamp:
                raise InputError(f"{file.data.path} changed while it was being read.\nRun the command again.")
            yield file

    def documents(self) -> Iterator[Record | Iterator[str]]:
        """Each record; for a text file, which may have any length, its chunks."""
        for file in self._unchanged(None):
            data = file.data
            yield from [data.text()] if data.kind == "text" else records(data, self._reading, ReadStats())

    def pieces(self, part: Part | None = None) -> Iterator[TextChunk]:
        for file in self._unchanged(part):
            data = file.data
            if file.by_tail and data.kind == "text":
                yield from self._split(data.text(), file.size(None), self._tail(file.size(None)))
                continue
            for record in data.text() if data.kind == "text" else records(data, self._reading, ReadStats()):
                key = holdout_key(record)
                held_out = self._share > 0 and (key < self._share * 2**64 or key in self._chosen)
                if part and part.is_chat == isinstance(record, str):
                    continue
                if isinstance(record, Conversation):
                    yield TextChunk(record.text, held_out and not file.by_tail, True, True, record)
                else:
                    tail = self._tail(len(record)) if file.by_tail else held_out * len(record)
                    yield from self._split([record], len(record), tail)

    def _tail(self, length: int) -> int:
        return max(1, int(self._share * length)) if self._share else 0

    @staticmethod
    def _split(chunks: Iterable[str], length: int, tail: int) -> Iterator[TextChunk]:
        """The pieces of one document, with about its last `tail` characters held out."""
        cut = length - tail
        start = 0
        for part in pieces(chunks):
            stop = start + len(part)
            if start < cut < stop and (space := part.rfind(" ", max(1, cut - start - 64), cut - start + 1)) > 0:
                cut = start + space  # not in the middle of a word
            if start < cut:
                yield TextChunk(part[: cut - start], False, start == 0, stop >= cut)
            if stop > cut:
                yield TextChunk(part[max(0, cut - start) :], True, start <= cut, stop == length)
            start = stop
