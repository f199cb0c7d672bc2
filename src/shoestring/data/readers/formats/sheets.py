"""What a sheet shows beyond its cells' values: merged ranges, hidden rows and raised characters.

openpyxl has these only for a workbook that it holds whole in memory, so they are read from the XML.
"""

import functools
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, iterparse

from shoestring.data.readers.formats.typography import styled
from shoestring.data.readers.records import BadRecord

_OF_INTEREST = re.compile(rb"""mergeCell|vertAlign|\bhidden=["'][1t]""")


class Banner(str):
    """The text of a cell that is merged across several columns."""

    width = 1


class Hidden(list[str | BadRecord]):
    """The cells of a row that is hidden, or that a filter leaves out."""


class _Range(NamedTuple):
    column: int  # from 0
    width: int
    last_row: int


def _ends(archive: zipfile.ZipFile, name: str, *, always: bool = False) -> Iterator[tuple[str, Element]]:
    """Each element as it ends, with its tag. Nothing for a part that a quick search shows to be plain."""
    if name not in archive.namelist():
        return
    with archive.open(name) as file:
        chunks = iter(functools.partial(file.read, 2**16), b"")
        last = b""
        for chunk in () if always else chunks:
            if always := bool(_OF_INTEREST.search(last + chunk)):
                break
            last = chunk[-16:]
        if not always:
            return
        file.seek(0)
        for _, element in iterparse(file):
            yield (tag := element.tag.rpartition("}")[2]), element
            if tag in ("row", "si"):
                element.clear()


def _raised_text(string: Element) -> str | None:
    """None if none of its characters is raised or lowered."""
    runs = [(run.findtext("{*}t", ""), run.find("{*}rPr/{*}vertAlign")) for run in string.iterfind("{*}r")]
    if all(style is None for _, style in runs):
        return None
    return "".join(styled(text, None if style is None else style.get("val")) for text, style in runs)


def raised_strings(archive: zipfile.ZipFile) -> dict[str | None, str]:
    """Those of the workbook's shared strings that have such characters, by their index."""
    strings = (element for tag, element in _ends(archive, "xl/sharedStrings.xml") if tag == "si")
    return {str(index): text for index, string in enumerate(strings) if (text := _raised_text(string))}


def _position(reference: str) -> tuple[int, int]:
    """The row from 1 and the column from 0."""
    letters = reference.rstrip("0123456789")
    return int(reference[len(letters) :]), functools.reduce(lambda n, c: 26 * n + ord(c) - 64, letters, 0) - 1


class SheetView:
    def __init__(self, archive: zipfile.ZipFile, name: str, shared: dict[str | None, str]) -> None:
        self._hidden: set[int] = set()
        self._raised: defaultdict[int, dict[int, str]] = defaultdict(dict)
        self._ranges: defaultdict[int, list[_Range]] = defaultdict(list)  # by their first row
        self._open: list[tuple[_Range, str | BadRecord]] = []
        for tag, element in _ends(archive, name, always=bool(shared)):
            if tag == "row" and element.get("hidden") in ("1", "true"):
                self._hidden.add(int(element.get("r", 0)))
            elif tag == "c" and "r" in element.attrib:
                text = shared.get(element.findtext("{*}v")) if element.get("t") == "s" else None
                if text := text or next(map(_raised_text, element.iterfind("{*}is")), None):
                    row, column = _position(element.attrib["r"])
                    self._raised[row][column] = text
            elif tag == "mergeCell":
                corners = element.attrib["ref"].split(":")
                (top, left), (bottom, right) = _position(corners[0]), _position(corners[-1])
                self._ranges[top].append(_Range(left, right - left + 1, bottom))

    def shown(self, number: int, cells: list[str | BadRecord]) -> list[str | BadRecord]:
        """For each row in turn. A merged range has its value in the first column of each row that is not empty."""
        for column, text in self._raised.pop(number, {}).items():
            cells[column] = text
        self._open = [(merged, value) for merged, value in self._open if merged.last_row >= number]
        for merged, _ in self._open:
            cells += [""] * (merged.column + 1 - len(cells))
            cells[merged.column] = ""
        for merged, value in self._open if any(cells) else ():
            cells[merged.column] = value
        for merged in self._ranges.pop(number, ()):
            if merged.column < len(cells):
                if merged.width > 1 and isinstance(value := cells[merged.column], str):
                    cells[merged.column] = banner = Banner(value)
                    banner.width = merged.width
                self._open.append((merged, cells[merged.column]))
        return Hidden(cells) if number in self._hidden else cells
