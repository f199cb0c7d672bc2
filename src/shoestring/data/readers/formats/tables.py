"""Tables as rows by column name: CSV and its kin, and Excel workbooks."""

import contextlib
import csv
import itertools
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from shoestring.data.readers.files import LONGEST_RECORD, TextFile, open_bytes
from shoestring.data.readers.formats.cells import displayed
from shoestring.data.readers.formats.containers import Row
from shoestring.data.readers.formats.sheets import Banner, Hidden, SheetView, raised_strings
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import LEFT_OUT, BadRecord, NotData, ReadStats
from shoestring.errors import InputError
from shoestring.extras import need

Cells = Sequence[str | BadRecord]
Line = tuple[str, Cells | BadRecord]  # with its place

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30  # the most that may stand above the header
_MOST_SHARED_TEXT = 64 * 2**20  # bytes; a workbook's strings cannot be streamed


def _names(cells: Cells | BadRecord) -> tuple[str, ...]:
    names = (
        [] if isinstance(cells, BadRecord) else [c.strip(" \t\xa0\ufeff") if isinstance(c, str) else "" for c in cells]
    )
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def find_header(path: str, head: list[Line], reading: ReaderOptions) -> int | None:
    """Which of the first lines is the header. A title that happens to be "Text" loses to a wider one below."""
    found = []
    widest = 0
    for index, (place, cells) in enumerate(head):
        try:
            layout = reading.recognise(_names(cells))
            width = sum(map(bool, _names(cells)))
            # One known word, or two letters, may well be data, unless all above it is narrower, as a title is.
            is_clear = layout and len(layout.keys) > 1 and any(len(key) > 1 for key in layout.keys.values())
            if layout and (is_clear or widest < max(width, 2)):
                found.append((layout.is_given, width > 1, -index))
            widest = max(widest, width)
        except BadRecord as bad:
            if not found:
                raise NotData(path, f"a header ({place}) in which {bad.cause}", bad.fix, verb="has") from None
    return -max(found)[2] if found else None


def unknown_columns(path: str, candidates: Iterable[tuple[str, ...]], reading: ReaderOptions) -> NotData:
    names = [name for name in max(candidates, key=len, default=()) if name]
    if not names:
        return NotData(path, "empty", "Give a file with text in it.")
    fix = f"Its columns are: {', '.join(name[:40] for name in names)}. {reading.advice(names)}"
    return NotData(path, "no columns that look like a text, or a question and an answer", fix, verb="has")


def _is_heading(cells: Cells, header: tuple[str, ...]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) == 1 and isinstance(filled[0], Banner) and 1 < sum(map(bool, header)) <= filled[0].width


def _rows(path: str, lines: Iterator[Line], header_index: int, stats: ReadStats) -> Iterator[Row]:
    for place, cells in itertools.islice(lines, header_index):
        if _names(cells):
            stats.skip("above the header", f"{path}, {place}")
    header = _names(next(lines)[1])
    for place, cells in lines:
        if isinstance(cells, BadRecord):
            yield place, cells
        elif (names := _names(cells)) == header:
            stats.skip("the header again", f"{path}, {place}")
        elif names and isinstance(cells, Hidden):
            stats.skip(f"{LEFT_OUT}: rows that the sheet hides", f"{path}, {place}")
        elif _is_heading(cells, header):
            stats.skip("a heading across the table", f"{path}, {place}")
        elif names == ("```",):
            stats.skip("a code fence", f"{path}, {place}")
        elif len(names) > len(header):
            cause = f"the row has {len(names)} cells, and the header {len(header)}"
            yield place, BadRecord(cause, "Give each column a name, and quote any cell that holds the separator.")
        elif names or not all(isinstance(cell, str) for cell in cells):
            yield place, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))


def _bounded_lines(file: IO[str], path: str, reading: ReaderOptions, delimiter: str) -> Iterator[str]:
    for number in itertools.count(1):
        if len(line := file.readline(LONGEST_RECORD + 1)) > LONGEST_RECORD:
            raise InputError(f"{path}, line {number}: it is longer than {LONGEST_RECORD:,} characters.\nSplit it.")
        if not line:
            return
        reading.require_memory_to_parse(line, 0, len(line), f"{path}, line {number}", delimiter)
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _csv_lines(
    file: TextFile, reading: ReaderOptions, delimiter: str, *, padded: bool, quoted: bool = True
) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    with file.open() as text:
        reader = csv.reader(
            _bounded_lines(text, file.path, reading, delimiter),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=padded,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        while True:
            first = reader.line_num + 1
            try:
                yield f"line {first}", next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                bad = BadRecord(f"a quote is not closed where it should be ({error})", 'Write a quote in a cell as "".')
                if reader.line_num > first:  # it has swallowed other rows, so skipping it would lose them
                    raise InputError(f"{file.path}, line {first}: {bad.cause}.\n{bad.fix}") from None
                yield f"line {first}", bad


def _holds_rows(cells: Cells, delimiter: str, width: int) -> bool:
    """Whether a row goes over several lines, each of which would be a whole row by itself."""
    lines = delimiter.join(map(str, cells)).split("\n")
    return len(lines) > 1 and width > 1 and all(line.count(delimiter) == width - 1 for line in lines)


def _has_bare_quotes(file: TextFile, reading: ReaderOptions, header_index: int, width: int) -> bool:
    """Many TSV files quote nothing. There a quote is text, and every line is a row."""

    def rows(*, quoted: bool) -> Iterator[Cells | BadRecord]:
        lines = _csv_lines(file, reading, "\t", padded=False, quoted=quoted)
        return (cells for _, cells in itertools.islice(lines, header_index, None))

    try:
        if next(rows(quoted=True)) != next(rows(quoted=False)):  # it quotes even its header
            return False
        if not any(isinstance(cells, BadRecord) or _holds_rows(cells, "\t", width) for cells in rows(quoted=True)):
            return False
    except InputError:
        pass  # a quote that is never closed
    return all(
        not isinstance(cells, BadRecord) and (len(cells) == width or not _names(cells)) for cells in rows(quoted=False)
    )


def _noticing_quotes(lines: Iterator[Line], delimiter: str, width: int, path: str, stats: ReadStats) -> Iterator[Line]:
    for place, cells in lines:
        if not isinstance(cells, BadRecord) and _holds_rows(cells, delimiter, width):
            remark = 'a quote joins lines that look like rows of their own. If they are, write each quote in them as ""'
            stats.remark(remark, f"{path}, {place}")
        yield place, cells


def csv_table(file: TextFile, reading: ReaderOptions, stats: ReadStats) -> tuple[Iterator[Line], int]:
    """Its lines and the header's index. The separator is the one that gives the widest header that is understood."""
    known = list[tuple[int, int, str, int]]()
    seen = list[tuple[str, ...]]()
    for delimiter in ("\t" if ".tsv" in file.path.lower() else "") + _DELIMITERS:
        head: list[Line] = []
        with contextlib.suppress(InputError):  # under the wrong separator, sound quotes look broken
            head.extend(itertools.islice(_csv_lines(file, reading, delimiter, padded=True), _TITLE_ROWS))
        if (index := find_header(file.path, head, reading)) is not None:
            known.append((len(_names(head[index][1])), -len(known), delimiter, index))
        seen += [names for _, cells in head if len(names := _names(cells)) > 1][:1] or [_names(c) for _, c in head[:1]]
    if not known:
        next(_csv_lines(file, reading, ",", padded=False), None)  # raises, if the first line is the trouble
        raise unknown_columns(file.path, seen, reading)
    width, _, delimiter, index = max(known)
    header = next(itertools.islice(_csv_lines(file, reading, delimiter, padded=False), index, None))[1]
    padded = isinstance(header, BadRecord) or any(str(name).startswith(" ") for name in header[1:])
    is_bare = delimiter == "\t" and _has_bare_quotes(file, reading, index, width)
    lines = _csv_lines(file, reading, delimiter, padded=padded, quoted=not is_bare)
    return _noticing_quotes(lines, delimiter, width, file.path, stats), index


def csv_rows(file: TextFile, reading: ReaderOptions, stats: ReadStats) -> Iterator[Row]:
    yield from _rows(file.path, *csv_table(file, reading, stats), stats)


@contextlib.contextmanager
def library_errors(path: str, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no text
            yield
    except InputError:
        raise
    except Exception as error:  # a damaged file may fail anywhere in the library
        raise InputError(f"{path} cannot be read as {kind} ({error}).\nSave it again, or as CSV.") from None


def _sheet_lines(path: str, sheet: Any, view: SheetView) -> Iterator[Line]:
    sheet.reset_dimensions()  # some programs write wrong ones
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with library_errors(path, "a workbook"):
            number, cells = next(rows, (0, ()))
            line = f"sheet {sheet.title}, row {number}", view.shown(number, [displayed(cell) for cell in cells])
        if not number:
            return
        yield line


def xlsx_rows(path: str, reading: ReaderOptions, stats: ReadStats) -> Iterator[Row]:
    for _, lines, index in xlsx_tables(path, reading, stats):
        yield from _rows(path, lines, index, stats)


def xlsx_tables(path: str, reading: ReaderOptions, stats: ReadStats) -> Iterator[tuple[Any, Iterator[Line], int]]:
    """Each visible sheet whose header is understood, with a line for each of its rows, and the header's index."""
    with open_bytes(path) as file:
        with library_errors(path, "a workbook"):
            archive = zipfile.ZipFile(file)
            sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
            if "xl/workbook.xml" not in sizes:
                raise NotData(path, "an archive, not text", "Unpack it, or save its text as .txt, .csv or .xlsx.")
            if sizes.get("xl/sharedStrings.xml", 0) > _MOST_SHARED_TEXT:
                raise InputError(f"{path} holds over 64 MiB of text, and a workbook is read whole.\nSave it as CSV.")
            book = need("openpyxl", f"reading {path}").load_workbook(file, read_only=True, data_only=True)
            shared = raised_strings(archive)
        seen = list[tuple[str, ...]]()
        any_read = False
        for sheet in book.worksheets:
            with library_errors(path, "a workbook"):
                view = SheetView(archive, sheet._worksheet_path, shared)
            head = list(itertools.islice(lines := _sheet_lines(path, sheet, view), _TITLE_ROWS))
            if sheet.sheet_state != "visible":
                stats.skip(f"the hidden sheet {sheet.title}", path)
            elif (index := find_header(path, head, reading)) is not None:
                any_read = True
                yield sheet, itertools.chain(head, lines), index
            elif filled := [_names(cells) for _, cells in head if _names(cells)]:
                seen += filled
                stats.skip(f"the sheet {sheet.title}, whose columns are not understood", path)
        if not any_read:
            raise unknown_columns(path, seen, reading)
