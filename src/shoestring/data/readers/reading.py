"""Reading one file as a stream: plain text in pieces, or records."""

import contextlib
import functools
import io
import itertools
import logging
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import IO, Any, Literal, TypeVar

from shoestring.data.chat.rendered import MARKER
from shoestring.data.chat.values import structure_in_cell
from shoestring.data.readers.encoding import UTF8, binary, declared_encoding, guess_encoding
from shoestring.data.readers.files import PACKINGS, TextFile, is_compressed, is_url, open_bytes
from shoestring.data.readers.formats import chat_exports, conll, documents
from shoestring.data.readers.formats.arrow import arrow_rows, parquet_rows
from shoestring.data.readers.formats.containers import Row, is_collection, unpacked
from shoestring.data.readers.formats.json_rows import json_rows
from shoestring.data.readers.formats.tables import csv_rows, xlsx_rows
from shoestring.data.readers.layouts.columns import Layout
from shoestring.data.readers.layouts.conversations import is_number
from shoestring.data.readers.layouts.entities import spacy_rows
from shoestring.data.readers.layouts.labels import are_lists
from shoestring.data.readers.options import BYTES_PER_TOKENIZED_CHARACTER, ReaderOptions
from shoestring.data.readers.records import (
    BAD,
    LEFT_OUT,
    MOST_LABELS,
    BadRecord,
    Conversation,
    LeftOut,
    NoLabel,
    NotData,
    PreferenceExample,
    ReadStats,
    Record,
    TaskRecord,
    UnclearColumn,
)
from shoestring.errors import InputError
from shoestring.extras import MissingLibrary, need
from shoestring.settings.units import columns_flag

T = TypeVar("T")
log = logging.getLogger(__name__)

PIECE = 16 * 1024  # characters
_VOTERS = 100  # of the first records, which decide what the data holds
_OPENING = re.compile(r"\s*(```\w*\s*)?(\[\s*)?\{")
_LIBRARIES = {".parquet": "pyarrow.parquet", ".arrow": "pyarrow", ".feather": "pyarrow", ".xlsx": "openpyxl"}
_LIBRARIES |= {f".{name}": library for name, library in documents.LIBRARIES.items()}
Kind = Literal["text", "json", "csv", "xlsx", "parquet", "arrow", "conll"]
_BY_MAGIC: dict[bytes, Kind] = {b"PAR1\x15": "parquet", b"PK\x03\x04": "xlsx"}
_ARROW_MAGIC = {".arrow": (b"\xff\xff\xff\xff", b"ARROW1"), ".feather": (b"ARROW1",)}

# Pieces end where a tokenizer would split anyway: best before a space between words, else at a line's start.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


@dataclass(frozen=True, slots=True)
class DataFile(TextFile):
    kind: Kind = "text"
    document: documents.Format | None = None  # that the text is taken from

    def open(self) -> contextlib.AbstractContextManager[IO[str]]:  # type: ignore[override]
        if self.document:
            return io.StringIO(documents.extract(self.path, self.document).text)
        return TextFile.open(self)

    def text(self) -> Iterator[str]:
        return self.chunks(PIECE)


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cut a text into pieces that tokenize as the whole would, wherever it has spaces or lines."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        start = 0
        while len(text) - start > PIECE:
            matches = (cut.match(text, start, start + PIECE) for cut in _CUTS)
            stop = next((match.end() for match in matches if match), start + PIECE)
            yield text[start:stop]
            start = stop
        rest = text[start:]
    if rest:
        yield rest


def _suffix(path: str) -> str:
    name = PurePath((path.partition("?")[0] if is_url(path) else path).lower())
    return (name.with_suffix("") if name.suffix in PACKINGS else name).suffix


def load_libraries(paths: Sequence[str]) -> None:
    """So that they count when the process is weighed."""
    for suffix, path in {_suffix(path): path for path in paths}.items():
        if suffix in _LIBRARIES:
            with contextlib.suppress(InputError):  # said when the file is read
                need(_LIBRARIES[suffix], path)


def layout_of(row: object, reading: ReaderOptions) -> Layout | None:
    if not isinstance(row, dict):
        return None
    # Where records of several layouts were merged, each has the keys of the others, set to null.
    filled = tuple(key for key, value in row.items() if value is not None)
    if "label" in dict(reading.columns):  # a null there is a missing label
        return reading.recognise(tuple(row))
    return reading.recognise(filled) or reading.recognise(tuple(row))


def _json_rows(file: DataFile, reading: ReaderOptions, stats: ReadStats) -> Iterator[Row]:
    def is_record(row: object) -> bool:
        return _has_layout(row, reading) or is_collection(row) or chat_exports.is_export(row)

    if reading.kind == "tagged":  # a list of words beside a list of tags is no table by columns
        yield from spacy_rows(json_rows(file, reading, stats, is_record))
        return
    for place, row in json_rows(file, reading, stats, is_record):
        if app := None if reading.columns else chat_exports.unsupported_app(row):
            fix = 'Write each conversation as a line {"messages": [{"role": "user", "content": ...}, ...]}.'
            raise NotData(file.path, f"an export of {app}, which is not supported", fix)
        remark = functools.partial(stats.remark, example=f"{file.path}, {place}")
        yield from unpacked(place, chat_exports.as_conversation(row, remark), is_record)


def _has_layout(row: object, reading: ReaderOptions) -> bool:
    try:
        return layout_of(row, reading) is not None
    except BadRecord:
        return True


def _opens_with_records(file: DataFile, reading: ReaderOptions) -> bool:
    if not _OPENING.match(next(file.text(), "")):
        return False
    found: list[bool] = []
    try:
        found.extend(
            _has_layout(row, reading) for _, row in itertools.islice(_json_rows(file, reading, ReadStats()), _VOTERS)
        )
    except NotData:
        raise
    except InputError:
        pass  # prose or code that happens to open with a brace, or damage that the whole reading names
    return any(found) and 2 * sum(found) >= len(found)


def identify(path: str, reading: ReaderOptions, *, named: bool, encoding: str | None = None) -> DataFile:
    """Decided by the content, with the extension only to say what a file that fails was meant to be."""
    with open_bytes(path) as opened:
        head = opened.read(8192)
        suffix = _suffix(path)
    document = documents.format_of(suffix, head)
    if document and not (document == "html" and reading.keeps_markup):
        reading.require_memory(documents.memory_bytes(path, document), path)
        return DataFile(path, "", "text", document)
    kind = next((kind for magic, kind in _BY_MAGIC.items() if head.startswith(magic)), None)
    if head.startswith(_ARROW_MAGIC.get(suffix, ())):
        kind = "arrow"
    if kind == "xlsx" and not named and suffix != ".xlsx":
        raise binary(path)
    if kind:
        if is_compressed(path):
            raise NotData(path, "a table that was compressed again", "Decompress it.")
        return DataFile(path, "", kind)
    file = DataFile(path, encoding or declared_encoding(path, head))
    if suffix in (".jsonl", ".ndjson") or (suffix == ".json" and named) or _opens_with_records(file, reading):
        return replace(file, kind="json")
    if suffix == ".json":
        raise NotData(path, "JSON without records that can be understood", "Name the file to see why.")
    if reading.kind == "tagged" and (suffix in conll.SUFFIXES or conll.is_conll(file)):
        return replace(file, kind="conll")
    if suffix in (".csv", ".tsv"):
        return replace(file, kind="csv")
    return replace(file, kind="csv") if named and reading.columns and _has_columns(file, reading) else file


def read_through(file: DataFile) -> DataFile:
    """For `decoded`: only the whole file shows whether it is UTF-8."""
    if file.encoding or file.document:
        deque(file.text(), maxlen=0)
    return file


def decoded(path: str, read: Callable[[DataFile], T], reading: ReaderOptions, *, named: bool) -> T:
    """What `read` makes of the whole file. One that is not UTF-8 is read again in its likely encoding."""
    try:
        try:
            return read(identify(path, reading, named=named))
        except UnicodeDecodeError as error:
            if not UTF8.startswith(error.encoding):
                raise
        encoding = guess_encoding(path)
        found = read(identify(path, reading, named=named, encoding=encoding))
    except MissingLibrary as error:
        fix = f"Install it: pip install {error.package}"
        raise NotData(path, f"the {error.package} package", fix, verb="needs") from None
    except UnicodeError:
        raise NotData(path, "not in any text encoding", "Save it again as UTF-8.") from None
    log.warning("%s is not UTF-8; reading it as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return found


def _has_columns(file: DataFile, reading: ReaderOptions) -> bool:
    """Excel saves "Unicode text" as a table named .txt."""
    with contextlib.suppress(InputError):
        rows = itertools.islice(csv_rows(file, reading, ReadStats()), _VOTERS)
        return any(layout and layout.is_given for layout in (layout_of(row, reading) for _, row in rows))
    return False


def rows_of(file: DataFile, reading: ReaderOptions, stats: ReadStats) -> Iterator[Row]:
    if file.kind == "json":
        return _json_rows(file, reading, stats)
    if file.kind == "csv":
        return csv_rows(file, reading, stats)
    if file.kind == "conll":
        return conll.conll_rows(file, reading)
    if file.kind == "xlsx":
        return xlsx_rows(file.path, reading, stats)
    return arrow_rows(file.path, reading) if file.kind == "arrow" else parquet_rows(file.path, reading)


def notice_markers(text: str, place: str, stats: ReadStats) -> None:
    if marker := MARKER.search(text):
        stats.remark(
            f"the text already has a chat template's markers, such as {marker[0]}. They are learned as plain "
            'characters, not as the model\'s own tokens. Give the turns instead: {"messages": [{"role": ..., '
            '"content": ...}]}, or name them with --columns',
            place,
        )


def _notice(record: Record, place: str, reading: ReaderOptions, stats: ReadStats) -> None:
    if isinstance(record, str):
        notice_markers(record, place, stats)
        return
    reading.require_memory(BYTES_PER_TOKENIZED_CHARACTER * len(record.as_json()), place)
    notice_markers(record.text, place, stats)
    stats.has_reasoning |= any("reasoning" in message for message in record.messages)
    for remark in record.remarks:
        stats.remark(remark, place)


def advice_for(row: object, reading: ReaderOptions) -> str:
    """For a record that is not understood. Only keys that hold words or turns are proposed."""
    values = row if isinstance(row, dict) else {}
    if reading.columns or reading.kind in ("queries", "passages", "tagged"):
        return reading.advice(list(values))
    for key, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
            return f"Name its turns with {columns_flag(f'messages={key}')}."
    texts = [key for key, value in values.items() if isinstance(value, str)]
    if not texts or any(isinstance(value, dict | list) for value in values.values()):
        layouts = '{"prompt": ..., "response": ...}, {"messages": [...]} or {"text": ...}'
        return f"Write each record as {layouts}, or name such keys with --columns."
    return reading.advice(texts if len(texts) > 1 else list(values))


def understand(row: object, reading: ReaderOptions) -> tuple[Layout, Record]:
    if isinstance(row, BadRecord):
        raise row
    if (layout := layout_of(row, reading)) is None:
        keys = list(row) if isinstance(row, dict) else []
        found = f"has only the keys {', '.join(keys[:30])}" if keys else "has no keys"
        raise BadRecord(f"the record {found}", advice_for(row, reading))
    assert isinstance(row, dict)
    record = layout.read(row)
    try:
        (record if isinstance(record, str) else record.as_json()).encode()
    except UnicodeEncodeError:
        cause = "the text holds half of a surrogate pair, such as a cut emoji"
        raise BadRecord(cause, "Remove that \\ud... escape.") from None
    return layout, record


def _is_header(row: Any, layout: Layout) -> bool:
    """The second row of a header, some of whose cells are merged with the first."""
    return len(layout.keys) > 1 and all(row.get(key) == key for key in layout.keys.values())


def _has_classes(file: DataFile, reading: ReaderOptions, key: str) -> bool:
    """Whether the column has more than good and bad."""
    values = (row.get(key) for _, row in rows_of(file, reading, ReadStats()) if isinstance(row, dict))
    numbers = (float(value) for value in values if is_number(value))  # type: ignore[arg-type]
    return any(number not in (-1, 0, 1) for number in numbers)


def _has_lists(file: DataFile, reading: ReaderOptions, key: str) -> bool:
    """Whether the column gives some text several labels."""
    labels = set[str]()
    for _, row in rows_of(file, reading, ReadStats()):
        value = structure_in_cell(row.get(key), key) if isinstance(row, dict) else None
        if isinstance(value, list) and len(value) > 1:
            return True
        if isinstance(value, str) and len(labels) <= MOST_LABELS:
            labels.add(value)
    return are_lists(labels)


def records(file: DataFile, reading: ReaderOptions, stats: ReadStats) -> Iterator[Record]:
    has_classes = functools.cache(lambda key: key.casefold().startswith("label") and _has_classes(file, reading, key))
    has_lists = functools.cache(lambda key: _has_lists(file, reading, key))

    def settled(row: Any, place: str) -> tuple[Layout, Record]:
        """An unclear column is not used if `--columns` passes it over, or if it turns out to hold classes."""
        try:
            return understand(row, reading)
        except NoLabel as empty:
            is_sound = reading.kind == "labelled" and (row[empty.key] in ([], "[]") or has_lists(empty.key))
            if not (is_sound and (layout := layout_of(row, reading))):
                raise
            return layout, empty.record
        except UnclearColumn as unclear:
            names = [name.casefold() for _, name in reading.columns]
            if unclear.key.casefold() in names or not (names or has_classes(unclear.key)):
                raise unclear.at(place) from None
            stats.remark(f'"{unclear.key}" is not used: every row is learned alike', place)
            return settled(row | {unclear.key: ""}, place)

    for place, row in rows_of(file, reading, stats):
        place = f"{file.path}, {place}"
        try:
            layout, record = settled(row, place)
        except LeftOut as left_out:
            stats.skip(f"{LEFT_OUT}: {left_out}", place)
            continue
        except BadRecord as bad:
            if not reading.skip_bad:
                raise bad.at(place) from None
            stats.skip(BAD, f"{place}: {bad.cause}")
            continue
        if file.kind == "xlsx" and _is_header(row, layout):
            stats.skip("the header again", place)
            continue
        stats.used_columns |= layout.is_given
        _notice(record, place, reading, stats)
        if isinstance(record, Conversation):
            record = replace(record, place=place)
        elif not record.strip():
            stats.skip("without text", place)
            continue
        if isinstance(record, TaskRecord):
            record.count_in(stats)
        elif isinstance(record, PreferenceExample) and reading.kind == "rated":
            stats.verdicts.update((True, False) if record.rejected else (record.is_good,))
        has_room = len(stats.layouts) < 8 or layout.description in stats.layouts
        stats.layouts[layout.description if has_room else "others"] += 1
        yield record


def most_rows(paths: Sequence[str], reading: ReaderOptions, test: Callable[[object], bool]) -> bool:
    """Whether at least half of the first rows pass. One for which `test` raises has no say."""

    def first_rows(path: str, encoding: str | None = None) -> Iterator[object]:
        file = identify(path, reading, named=len(paths) == 1, encoding=encoding)
        rows = () if file.kind == "text" else rows_of(file, reading, ReadStats())
        return (row for _, row in itertools.islice(rows, _VOTERS))

    def vote(rows: Iterator[object]) -> None:
        for row in rows:
            with contextlib.suppress(BadRecord, LeftOut):
                votes.append(test(row))

    votes: list[bool] = []
    for path in paths[:20]:
        with contextlib.suppress(InputError, UnicodeError):  # the whole reading that follows says what is wrong
            try:
                vote(first_rows(path))
            except UnicodeDecodeError:
                vote(first_rows(path, guess_encoding(path)))
        if len(votes) >= _VOTERS:
            break
    return any(votes) and 2 * sum(votes) >= len(votes)


def opens_with_a_conversation(path: str, reading: ReaderOptions) -> bool:
    return most_rows([path], reading, lambda row: isinstance(understand(row, reading)[1], Conversation))
