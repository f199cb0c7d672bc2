"""Reading the rows of a user's files twice over: as questions for a model, and as values to hand back unchanged."""

import contextlib
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

from shoestring.data.chat.values import is_blank
from shoestring.data.questions import Question, question_of, read_questions
from shoestring.data.readers.files import LONGEST_RECORD, TextFile, open_bytes
from shoestring.data.readers.formats.tables import Cells, Line, csv_table, xlsx_tables
from shoestring.data.readers.layouts.inputs import InputLayout, TextInput
from shoestring.data.readers.options import ReaderOptions, RecordKind
from shoestring.data.readers.reading import DataFile, decoded, layout_of, read_through, rows_of
from shoestring.data.readers.records import BadRecord, NotData, ReadStats
from shoestring.data.readers.sources import find_sources
from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.settings.units import columns_flag

Column = tuple[str, int]  # its name, and how many columns before it have that name
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # as a workbook stores a control character
log = logging.getLogger(__name__)


class Cell(NamedTuple):
    """A workbook's number, date or error."""

    value: Any
    number_format: str = "General"
    shown: str | None = None
    is_error: bool = False


class InputRow(NamedTuple):
    place: str
    values: dict[Column, Any]
    question: Question | TextInput | BadRecord | None  # None if it asks nothing


def text_row(text: str, column: str, place: str) -> InputRow:
    question = Question({column: text}, [{"role": "user", "content": text}], None, None, place)
    return InputRow(place, {(column, 0): text}, question)


def input_row(texts: str | Sequence[str], place: str) -> InputRow:
    """A text, or a pair of texts, for a model that writes none."""
    if isinstance(texts, str):
        return InputRow(place, {("text", 0): texts}, TextInput(texts))
    return InputRow(place, {("text", 0): texts[0], ("text_pair", 0): texts[1]}, TextInput(texts[0], texts[1]))


@dataclass(frozen=True)
class QuestionOptions(ReaderOptions):
    """`predict` needs no answers, so its advice names one column."""

    def advice(self, keys: Sequence[str]) -> str:
        names = [key for key in keys if key]
        if not names:
            return super().advice(keys)
        name = next((key for key in names if not re.search(r"(?i)(\b|_)(id|no|nr)$", key)), names[-1])
        return f"Name the column that the model should read, as in {columns_flag(f'text={name}')}."


class _Untranslated(TextFile):
    """A line break in a quoted cell stays as it is."""

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self.encoding, newline="") as text:
            yield text


def _columns(header: Iterable[object]) -> Iterator[Column]:
    """Endless, as a sheet may have values to the right of its header."""
    seen = Counter[str]()
    for cell in itertools.chain(header, itertools.repeat("")):
        name = cell if isinstance(cell, str) else ""
        yield name, seen[name]
        seen[name] += 1


def _sheet_value(cell: Any, shown: object) -> object:
    if cell.data_type == "e":
        return Cell(cell.value, is_error=True)
    if isinstance(cell.value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), cell.value)
    if cell.value is None or isinstance(cell.value, bool):
        return cell.value
    return Cell(cell.value, cell.number_format, shown if isinstance(shown, str) else None)


def _sheet_values(cells: Sequence[Any], shown: Cells | BadRecord) -> list[object]:
    assert not isinstance(shown, BadRecord)
    values = [_sheet_value(cell, text) for cell, text in zip(cells, shown, strict=False)]
    while values and values[-1] is None:
        values.pop()
    return values


def _report(stats: ReadStats) -> None:
    for reason, count in stats.skipped.items():
        log.warning("Skipped %d (%s), such as %s", count, reason, stats.examples[reason])
    for remark, count in stats.remarks.items():
        log.warning("In %d, such as %s: %s.", count, stats.examples[remark], remark)


def questions_for(settings: Settings) -> list[Question]:
    """For scoring, which needs no other columns, and holds all the questions at once."""
    stats = ReadStats()
    questions = read_questions(find_sources(settings.data or (), split="test"), ReaderOptions.of(settings), stats)
    _report(stats)
    return questions


class RowReader:
    """A line of a text file is a row with the one column `text_column`. `kind` is that of the model's own data.

    Without `settings.columns`, the `trained_columns` are looked for.
    """

    def __init__(self, settings: Settings, trained_columns: str | None, text_column: str, kind: RecordKind) -> None:
        reading = QuestionOptions.of(settings.changed(columns=settings.columns or trained_columns), kind)
        columns = tuple(pair for pair in reading.columns if pair[0] != "label")
        self._reading = replace(reading, columns=columns, needs_answers=False)
        self._settings = settings
        self._text_column = text_column
        self._only_texts = kind != "examples"
        self._stats = ReadStats()

    def __iter__(self) -> Iterator[InputRow]:
        has_rows = False
        for source in find_sources(self._settings.data or (), split="test"):
            for path in source.paths:
                try:
                    for row in self._in_file(decoded(path, read_through, self._reading, named=source.is_file)):
                        has_rows = True
                        yield row
                except NotData as error:
                    if source.is_file:
                        raise
                    self._stats.skip(error.reason, path)
        _report(self._stats)
        if not has_rows:
            raise InputError("the data has no rows.\nName a table or JSONL file, or a text with one question a line.")
        if self._settings.columns and not self._stats.used_columns:
            raise InputError(
                f"--columns has no effect: no file has {self._reading.columns[0][1]}.\nCorrect it, or leave it out."
            )

    def _in_file(self, file: DataFile) -> Iterator[InputRow]:
        if file.kind == "text":
            with file.open() as text:
                for number, line in enumerate(iter(lambda: text.readline(LONGEST_RECORD + 1), ""), 1):
                    if len(line) > LONGEST_RECORD:
                        raise InputError(
                            f"{file.path}, line {number} has over {LONGEST_RECORD:,} characters.\nSplit it."
                        )
                    if line.strip():
                        yield self._line(line.rstrip("\n"), f"{file.path}, line {number}")
        elif file.kind == "csv":
            lines, header_index = csv_table(_Untranslated(file.path, file.encoding), self._reading, self._stats)
            yield from self._table(file, ((line, None) for line in lines), header_index)
        elif file.kind == "xlsx":
            for sheet, lines, header_index in xlsx_tables(file.path, self._reading, self._stats):
                yield from self._table(file, zip(lines, sheet.iter_rows(), strict=False), header_index)
        else:
            for place, record in rows_of(file, self._reading, self._stats):
                named = record if isinstance(record, dict) else {} if isinstance(record, BadRecord) else {"": record}
                yield self._row(f"{file.path}, {place}", {(key, 0): value for key, value in named.items()}, record)

    def _line(self, line: str, place: str) -> InputRow:
        text = line if self._reading.kind == "tagged" else line.strip()  # its offsets are of the line as it is
        row = input_row(text, place) if self._only_texts else text_row(text, self._text_column, place)
        return row._replace(values={(self._text_column, 0): line})

    def _table(self, file: DataFile, lines: Iterator[tuple[Line, Any]], header_index: int) -> Iterator[InputRow]:
        """Each line comes with its workbook's own cells, if it has any."""
        for (place, cells), _ in itertools.islice(lines, header_index):
            if isinstance(cells, BadRecord) or any(cells):
                self._stats.skip("above the header", f"{file.path}, {place}")
        (_, header), sheet_cells = next(lines)
        assert not isinstance(header, BadRecord)
        width = len(header if sheet_cells is None else _sheet_values(sheet_cells, header))
        columns = list(itertools.islice(_columns(header), width))
        names = [name.strip(" \t\xa0\ufeff") for name, _ in columns]
        is_tidied = self._reading.kind != "tagged"
        gap = 0  # empty lines, which are rows only if another follows
        for (place, cells), sheet_cells in lines:
            place = f"{file.path}, {place}"
            if isinstance(cells, BadRecord):
                yield InputRow(place, dict.fromkeys(columns), cells)
                continue
            values: Sequence[object] = cells if sheet_cells is None else _sheet_values(sheet_cells, cells)
            if not values:
                gap += sheet_cells is not None or width == 1  # in a wider CSV file, an empty row has separators
                continue
            yield from itertools.repeat(InputRow(place, dict.fromkeys(columns), None), gap)
            gap = 0
            record: object = {
                name: re.sub(r"\r\n?", "\n", cell) if isinstance(cell, str) and is_tidied else cell
                for name, cell in zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
            }
            if cells == header:
                record = None
            elif sheet_cells is None and any(cells[width:]):
                cause = f"the row has {len(cells)} cells, and the header {width}"
                record = BadRecord(cause, "Give each column a name, and quote any cell that holds the separator.")
            own = columns if len(values) <= width else itertools.islice(_columns(header), len(values))
            yield self._row(place, dict(itertools.zip_longest(own, values)), record)

    def _row(self, place: str, values: dict[Column, Any], record: object) -> InputRow:
        try:
            return InputRow(place, values, None if record is None else self._question(place, record))
        except BadRecord as bad:
            return InputRow(place, values, bad)

    def _question(self, place: str, record: object) -> Question | TextInput | None:
        if isinstance(record, dict) and (layout := layout_of(record, self._reading)):
            self._stats.used_columns |= layout.is_given
            if isinstance(layout, InputLayout):
                return layout.input(record)
            keys = layout.keys
            if self._only_texts and "text" not in keys:
                name = keys.get("prompt", "NAME")
                raise InputError(f"{place} is a conversation.\nName the text to label: {columns_flag(f'text={name}')}.")
            if all(
                is_blank(record.get(keys[part])) for part in keys.keys() & {"text", "prompt", "messages", "context"}
            ):
                return None
        question = question_of(record, self._reading, place)
        return TextInput(question.messages[-1]["content"]) if self._only_texts else question
