"""The text of a PDF file, with its raised characters, and with the words that lines break joined again."""

import io
import logging
import math
import re
from typing import Any, NamedTuple

from shoestring.data.readers.formats.typography import as_typed, styled
from shoestring.data.readers.records import NotData
from shoestring.settings.units import counted

_BROKEN = re.compile(r"(?<![\w-])([\w-]*\w)([-\u2010]) *\n+ *(\w+)")
_BEFORE_A_HYPHEN = ("self", "well", "half", "non", "e")
_AFTER_A_HYPHEN = ("and", "or", "und", "oder")  # as in "pre- and post-war"


class _Run(NamedTuple):
    text: str
    size: float
    baseline: float


def _page_text(page: Any) -> str:
    runs: list[_Run] = []

    def note(text: str, cm: list[float], tm: list[float], _font: object, size: float) -> None:
        scale = math.hypot(tm[2] * cm[0] + tm[3] * cm[2], tm[2] * cm[1] + tm[3] * cm[3])
        runs.append(_Run(text, (size or 0) * scale, tm[4] * cm[1] + tm[5] * cm[3] + cm[5] + rise[0] * scale))
        rise[0] = rise[1]

    def note_rise(operator: bytes, operands: list[Any], *_: object) -> None:
        if operator == b"Ts" and operands:
            rise[1] = float(operands[0])
        elif operator in (b"Tj", b"TJ"):
            rise[0] = rise[1]

    rise = [0.0, 0.0]  # of the text that was last shown, and of the next
    text: str = page.extract_text(visitor_text=note, visitor_operand_before=note_rise)
    if "".join(run.text for run in runs) != text:  # pypdf reports the text of an embedded form twice
        return text
    shown: list[str] = []
    line: _Run | None = None  # the last run that stands on its line
    for run in runs:
        shift = 0.0
        if line and 0 < run.size < 0.85 * line.size and len(run.text.strip()) < 9:
            shift = (run.baseline - line.baseline) / line.size
        style = "superscript" if 0.15 < shift < 0.7 else "subscript" if -0.45 < shift < -0.08 else None
        if style and shown:
            shown[-1] = shown[-1].rstrip(" ")
        shown.append(styled(run.text.lstrip(" ") if style else run.text, style))
        if run.text.strip() and not style:
            line = run
    return "".join(shown)


def _without_hyphenation(text: str) -> str:
    """A hyphen at a line's end stays only if it seems to belong to the word, by the document's other words."""
    words = set(re.findall(r"[\w-]+", _BROKEN.sub(" ", text).casefold()))

    def joined(broken: re.Match[str]) -> str:
        start, hyphen, end = broken.groups()
        first, second = start.casefold(), end.casefold()
        if first + second in words and first.isalpha():
            return start + end
        if second in _AFTER_A_HYPHEN:
            return broken[0]
        is_compound = (
            f"{first}-{second}" in words
            or first in _BEFORE_A_HYPHEN
            or not (start + end).isalpha()
            or start[-1].isupper() != end[0].isupper()
            or (min(len(first), len(second)) > 3 and {first, second} <= words)
        )
        return start + hyphen + end if is_compound else start + end

    return _BROKEN.sub(joined, text)


def read(library: Any, content: bytes, path: str) -> tuple[str, str, list[str]]:
    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it reports every oddity that it has mended
    pages = [_page_text(page).strip() for page in library.PdfReader(io.BytesIO(content)).pages]
    if not any(pages):
        raise NotData(path, "a PDF without text, such as a scan", "Run it through OCR first.")
    empty = pages.count("")
    remark = f"nothing was read from {counted(empty, 'page')} without text, which may be scans" if empty else ""
    text = re.sub("\xad *\n+", "", "\n\n".join(filter(None, pages)))
    return _without_hyphenation(as_typed(text)), remark, []
