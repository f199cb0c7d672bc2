"""Writing rows as CSV, JSONL or a workbook. Every value keeps all its digits, and no text becomes a formula."""

import contextlib
import csv
import datetime
import errno
import itertools
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, Protocol

from shoestring.data.chat.values import Number
from shoestring.errors import InputError
from shoestring.extras import need
from shoestring.inference.predict.rows import Cell, Column
from shoestring.settings.units import counted
from shoestring.system.files import PARTIAL, locked, publish, sync

Kind = Literal["csv", "jsonl", "xlsx"]
Values = Mapping[Column, Any]
_LONGEST_CELL = 32_767  # characters, in Excel
_MOST_ROWS = 2**20 - 1  # under a sheet's header
_EXCEL_DIGITS = 15
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_FORMULA = re.compile(r"[\t\r]|(?![+-][\d.,]+([eE][+-]?\d+)?%?\Z)\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # no number
log = logging.getLogger(__name__)


class Writable(Protocol):
    def write(self, text: str, /) -> object: ...


def kind_of(path: Path, *, jsonl: bool) -> Kind:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".tsv", ".json", ".xls", ".ods") or (jsonl and suffix == ".xlsx"):
        raise InputError(f"predict cannot write {path} in that format.\nEnd its name in .csv, .jsonl or .xlsx.")
    if suffix == ".xlsx":
        need("openpyxl", f"writing {path}")
        return "xlsx"
    return "jsonl" if jsonl or suffix == ".jsonl" else "csv"


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


@contextlib.contextmanager
def claiming(path: Path) -> Iterator[None]:
    """Before any work, refuse an output that exists, that cannot be written, or that another command is writing."""
    with locked(path):
        if os.path.lexists(path):
            raise InputError(f"{path} already exists. It was left as it is.\nRemove it, or choose another --out.")
        yield


def unused_name(name: str, taken: Collection[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in candidates if each not in taken)


def keys_of(columns: Collection[Column]) -> dict[Column, str]:
    """A JSON object cannot repeat a key, so a second column named x is x_2."""
    keys = {column: column[0] for column in columns if column[1] == 0}
    for column in columns:
        if column not in keys:
            keys[column] = unused_name(column[0], keys.values())
    return keys


def plain(value: Any) -> Any:
    """A workbook's cell as its value. A code such as 007 is its digits as they are shown."""
    if not isinstance(value, Cell):
        return value
    shown = value.shown or ""
    if re.fullmatch(r"0\d+", shown) and int(shown) == value.value:
        return shown
    has_no_time = isinstance(value.value, datetime.datetime) and value.value.time() == datetime.time()
    return value.value.date() if has_no_time and "h" not in value.number_format.lower() else value.value


def _as_json(value: object) -> str:
    """With each number's digits as they were read, which `json.dumps` would round."""
    if isinstance(value, dict):
        return "{" + ", ".join([f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, Number | Decimal):
        return value.written if isinstance(value, Number) else str(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _as_json(value) if isinstance(value, dict | list | tuple | int | float) else str(value)


def _write_csv(file: Writable, columns: Sequence[Column], rows: Iterable[Values]) -> None:
    # Quoted throughout, so that a spreadsheet that splits at semicolons finds no cell inside a text.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    guarded = 0

    def field(value: object) -> object:
        nonlocal guarded
        if type(value) in (int, float):
            return value
        if not _FORMULA.match(text := _as_text(value)):
            return text
        guarded += 1
        return f"'{text}"

    writer.writerow(field(name) for name, _ in columns)
    writer.writerows([field(plain(row.get(column))) for column in columns] for row in rows)
    if guarded:
        log.info(
            "Put an apostrophe before %s that a spreadsheet would run. JSONL and .xlsx need none.",
            counted(guarded, "cell"),
        )


def write_text(file: Writable, kind: Kind, columns: Sequence[Column], rows: Iterable[Values]) -> None:
    if kind == "csv":
        _write_csv(file, columns, rows)
        return
    keys = keys_of(columns)
    if renamed := [key for (name, _), key in keys.items() if key != name]:
        log.info("JSON cannot repeat a key, so columns whose name was taken are written as %s.", ", ".join(renamed))
    for row in rows:
        file.write(_as_json({keys[column]: plain(value) for column, value in row.items()}) + "\n")


def require_fit_for_a_sheet(place: str, index: int, values: Iterable[object]) -> None:
    if index >= _MOST_ROWS:
        raise InputError(f"the data has over {_MOST_ROWS:,} rows, which no sheet holds.\nWrite .csv or .jsonl.")
    if any(len(_as_text(value)) > _LONGEST_CELL for value in values if isinstance(value, str | list | dict)):
        raise InputError(
            f"{place} has a value of over {_LONGEST_CELL:,} characters, which no cell holds.\nWrite .csv or .jsonl."
        )


def _is_sheet_number(value: object) -> bool:
    """Excel would round a longer number, such as an id, so that becomes text."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return False
    exact = Decimal(_as_json(value))
    if not exact.is_finite():
        return False
    return abs(value) < 10**_EXCEL_DIGITS if isinstance(value, int) else exact == Decimal(repr(float(value)))


def _write_xlsx(path: Path, columns: Sequence[Column], rows: Iterable[Values]) -> None:
    openpyxl = need("openpyxl", "writing a workbook")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def typed(text: str, data_type: str) -> Any:
        cell = openpyxl.cell.WriteOnlyCell(sheet, "")
        cell._value = text  # as it is: `value` would guess its type, and keep 16 digits of a number
        cell.data_type = data_type
        return cell

    def cell_of(source: object) -> Any:
        value = source.value if isinstance(source, Cell) else source
        is_date = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
        if value is None or isinstance(value, bool) or (is_date and not getattr(value, "tzinfo", None)):
            cell = openpyxl.cell.WriteOnlyCell(sheet, value)
        elif isinstance(source, Cell):
            cell = typed(str(value), "e" if source.is_error else "n")
        elif _is_sheet_number(value):
            cell = typed(_as_json(value), "n")
        else:  # control characters take the format's own escape
            cell = typed(_NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _as_text(value)), "s")
        if isinstance(source, Cell):
            cell.number_format = source.number_format
        return cell

    try:
        sheet.append([cell_of(name) for name, _ in columns])
        for index, row in enumerate(rows):
            require_fit_for_a_sheet(f"row {index + 2}", index, row.values())
            sheet.append([cell_of(row.get(column)) for column in columns])
        book.save(path)
    except Exception as error:
        with contextlib.suppress(Exception):  # or its writer would complain when it is collected
            sheet.close()
        if code := getattr(errno, str(error).removeprefix("IO_"), None):  # as lxml reports a failed write
            raise OSError(code, os.strerror(code)) from None
        raise


def write_file(path: Path, kind: Kind, columns: Sequence[Column], rows: Iterable[Values]) -> None:
    """It appears whole or not at all, and never in the place of another file."""
    partial = beside(path, PARTIAL)
    try:
        if kind == "xlsx":
            _write_xlsx(partial, columns, rows)
        else:
            encoding = "utf-8-sig" if kind == "csv" else "utf-8"  # Excel knows UTF-8 only by that mark
            # Half a surrogate pair comes from an escape in JSON, and is written as that escape.
            with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                write_text(file, kind, columns, rows)
        sync(partial)
        path.touch(exist_ok=False)
        publish(partial, path)
    except FileExistsError:
        raise InputError(
            f"{path} has appeared since the command began. It was left as it is.\n"
            "Move it away and run the same command again: the answers are kept."
        ) from None
    finally:
        partial.unlink(missing_ok=True)
    log.info("Wrote %s.", path)
