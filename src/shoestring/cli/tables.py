"""Writing rows as CSV, JSONL or a workbook. Users' text never becomes a formula."""

import contextlib
import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from shoestring.display.console import printable, say
from shoestring.errors import InputError
from shoestring.extras import need
from shoestring.settings.units import counted
from shoestring.system.files import PARTIAL, publish, sync

Kind = Literal["csv", "jsonl", "xlsx"]
Row = Mapping[str, Any]
_LONGEST_CELL = 32_767  # characters, in Excel
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def output_kind(out: str | None, *, jsonl: bool) -> Kind:
    """Also refuses an `out` that cannot be written, before any work is done."""
    if out is None:
        return "jsonl" if jsonl else "csv"
    path = Path(out).expanduser()
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".tsv", ".json") or (jsonl and suffix == ".xlsx"):
        raise InputError(f"predict cannot write {out} in that format.\nEnd its name in .csv, .jsonl or .xlsx.")
    if os.path.lexists(path):
        raise InputError(f"{out} already exists. It was left as it is.\nRemove it, or choose another --out.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _partial(path).touch()
        _partial(path).unlink()
    except OSError as error:
        raise InputError(f"cannot write to {path.parent}: {error.strerror}.\nChoose another --out.") from None
    if suffix == ".xlsx":
        need("openpyxl", f"writing {out}")
        return "xlsx"
    return "jsonl" if jsonl or suffix == ".jsonl" else "csv"


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def _is_formula(cell: str) -> bool:
    """Whether a spreadsheet might run it. A plain number is safe, whatever its sign."""
    is_number = cell[1:].replace(".", "", 1).isdecimal() and cell[0] in "+-"
    return not is_number and (
        cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20"))
    )


def _cell(value: object) -> str | float:
    if isinstance(value, str) or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _cells(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[list[str | float]]:
    yield list(columns)
    yield from ([_cell(row.get(name)) for name in columns] for row in rows)


def _write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Row]) -> None:
    # Quoted throughout, so that a spreadsheet that splits at semicolons finds no cell inside a text.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    is_terminal = file.isatty()
    guarded = 0
    for cells in _cells(columns, rows):
        for index, cell in enumerate(cells):
            if isinstance(cell, str):
                guarded += _is_formula(cell)
                cell = f"'{cell}" if _is_formula(cell) else cell
                cells[index] = printable(cell) if is_terminal else cell
        writer.writerow(cells)
    if guarded:
        say(f"Put an apostrophe before {counted(guarded, 'cell')} that a spreadsheet would run. --jsonl adds none.")


def _write_xlsx(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    openpyxl = need("openpyxl", "writing a workbook")
    table = list(_cells(columns, rows))
    for number, cells in enumerate(table, 1):
        if any(isinstance(cell, str) and len(cell) > _LONGEST_CELL for cell in cells):
            raise InputError(
                f"row {number} has a cell of over {_LONGEST_CELL:,} characters, which no workbook holds.\n"
                "Write .csv or .jsonl."
            )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def as_text(text: str) -> Any:
        """Control characters take the format's own escape."""
        cell = openpyxl.cell.WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text))
        cell.data_type = "s"
        return cell

    for cells in table:
        sheet.append([as_text(cell) if isinstance(cell, str) else cell for cell in cells])
    book.save(path)


def _write_text(file: IO[str], kind: Kind, columns: Sequence[str], rows: Iterable[Row]) -> None:
    if kind == "csv":
        _write_csv(file, columns, rows)
    else:
        file.writelines(printable(json.dumps(row, ensure_ascii=False, default=str)) + "\n" for row in rows)


def write_rows(out: str | None, kind: Kind, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """A file appears whole or not at all. Without `out`, they are printed."""
    if out is None:
        with contextlib.suppress(AttributeError):
            sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        _write_text(sys.stdout, kind, columns, rows)
        return
    path = Path(out).expanduser()
    partial = _partial(path)
    try:
        if kind == "xlsx":
            _write_xlsx(partial, columns, rows)
        else:
            encoding = "utf-8-sig" if kind == "csv" else "utf-8"  # Excel knows UTF-8 only by that mark
            with partial.open("w", encoding=encoding, newline="") as file:
                _write_text(file, kind, columns, rows)
        sync(partial)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    say(f"Wrote {out}.")
