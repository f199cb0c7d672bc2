"""The text that a browser shows for a page. No script is run, and no other file is fetched."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shoestring.data.readers.formats.typography import as_typed, list_number, styled

_UNSEEN = ("script", "style", "template", "noscript", "svg", "head", "title", "rp", "datalist", "annotation")
_PARAGRAPHS = ("p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "ul", "ol", "dl", "figure")
_BLOCKS = ("div", "br", "li", "dt", "dd", "section", "article", "header", "footer", "nav", "caption", "hr")
_LINES = (
    *_BLOCKS,
    "main",
    "aside",
    "address",
    "details",
    "summary",
    "figcaption",
    "form",
    "fieldset",
    "legend",
    "option",
)
_STYLES = {"sup": "superscript", "sub": "subscript", "del": "strike", "s": "strike", "strike": "strike"}
_NUMBERINGS = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A"}
_NUMBERINGS |= {"lower-roman": "i", "upper-roman": "I", "decimal": "1", "none": ""}
_MOST_COLUMNS = 1000
# Until the end, these stand for where things end, and for a space that stays.
_LINE, _PARAGRAPH, _SPACE, _CELL, _ROW, _TABLE = "\0\1\2\3\4\5"
_MARKS = dict.fromkeys(_LINES, _LINE) | dict.fromkeys(_PARAGRAPHS, _PARAGRAPH) | {"tr": _ROW, "table": _TABLE}
_GAPS = ((_TABLE, "\n\n"), (_ROW, "\n"), (_PARAGRAPH, "\n\n"), (_LINE, "\n"), (" ", " "))


def _declarations(css: str) -> dict[str, str]:
    return dict(re.findall(r"([\w-]+)\s*:\s*([\w-]+)", css.lower()))


def _style_sheet(page: Any) -> dict[int, dict[str, str]]:
    """By each tag's id(). Later rules win, and those for print or for some screens are not applied."""
    css = "".join(tag.get_text() for tag in page("style") if tag.get("media", "all") in ("all", "screen"))
    css = re.sub(r"/\*.*?\*/", "", css, flags=re.DOTALL)
    css = re.sub(r"@[^{};]*+(;|\{(?:[^{}]++|\{[^{}]*+\})*+\})", "", css)
    styles: dict[int, dict[str, str]] = {}
    for rule in css.split("}"):
        selector, _, body = rule.partition("{")
        if re.search(r"display|visibility|list-style|vertical-align", body):
            with contextlib.suppress(Exception):  # a browser, too, passes over a selector that it cannot read
                for tag in page.select(selector):
                    styles.setdefault(id(tag), {}).update(_declarations(body))
    return styles


def _is_hidden(tag: Any, style: dict[str, str]) -> bool:
    if tag.name in ("html", "body"):  # hidden only until a script has run
        return False
    is_closed = tag.has_attr("hidden") or (tag.name == "dialog" and not tag.has_attr("open"))
    return is_closed or style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")


def _integer(tag: Any, name: str, default: int) -> int:
    return int(number[0]) if (number := re.match(r"\s*-?[0-9]{1,9}", tag.get(name, ""))) else default


class _List:
    def __init__(self, tag: Any, style: dict[str, str]) -> None:
        named = style.get("list-style-type") or style.get("list-style", "")
        self._kind = _NUMBERINGS.get(named, tag.get("type", "1") if tag.name == "ol" else "")
        self._step = -1 if tag.has_attr("reversed") else 1
        count = sum(item.find_parent(("ol", "ul")) is tag for item in tag("li")) if self._step < 0 else 1
        self._next = _integer(tag, "start", count)

    def marker(self, item: Any) -> str:
        number = _integer(item, "value", self._next)
        self._next = number + self._step
        return f"{list_number(number, self._kind)}.{_SPACE}" if self._kind else ""


@dataclass
class _Table:
    """A merged cell is shown once, and the cells after it stay in their columns."""

    row: int = 0
    column: int = 0  # of the last cell
    free: int = 0  # the first column after it
    taken: dict[int, int] = field(default_factory=dict)  # for a column, the row at which it is free again

    def start_row(self) -> None:
        self.row += 1
        self.column = self.free = 0

    def gap_before(self, cell: Any) -> str:
        while self.taken.get(self.free, 0) > self.row:
            self.free += 1
        gap = _CELL * (self.free - self.column)
        self.column = self.free
        self.free += min(max(1, _integer(cell, "colspan", 1)), _MOST_COLUMNS)
        self.taken |= dict.fromkeys(range(self.column, self.free), self.row + _integer(cell, "rowspan", 1))
        return gap


@dataclass
class _OpenTag:
    children: Iterator[Any]
    list: _List | None
    table: _Table
    start: int = 0  # of its parts
    mark: str = ""
    style: str | None = None


def _entered(tag: Any, style: dict[str, str], parent: _OpenTag, parts: list[str]) -> _OpenTag:
    parts.append(mark := _MARKS.get(tag.name, ""))
    if tag.name == "li" and parent.list:
        parts.append(parent.list.marker(tag))
    elif tag.name == "tr":
        parent.table.start_row()
    elif tag.name in ("td", "th"):
        parts.append(parent.table.gap_before(tag))
    return _OpenTag(
        iter(tag.children),
        _List(tag, style) if tag.name in ("ol", "ul") else parent.list,
        _Table() if tag.name == "table" else parent.table,
        len(parts),
        mark,
        {"super": "superscript", "sub": "subscript"}.get(style.get("vertical-align", ""), _STYLES.get(tag.name)),
    )


def _laid_out(text: str) -> str:
    text = re.sub(rf"(?<=\.{_SPACE})[{_LINE}{_PARAGRAPH} ]+", "", text)  # a list's number, before its paragraph
    text = _CELL.join(cell.strip(f"{_LINE}{_PARAGRAPH} ") for cell in text.split(_CELL))
    text = _ROW.join(row.rstrip(_CELL) for row in text.split(_ROW))
    text = re.sub(
        f"[{_LINE}{_PARAGRAPH}{_ROW}{_TABLE} ]+",
        lambda marks: next(gap for mark, gap in _GAPS if mark in marks[0]),
        text,
    )
    return text.strip().replace(_SPACE, " ").replace(_CELL, "\t")


def read(library: Any, content: bytes, _path: str) -> tuple[str, str, list[str]]:
    page = library.BeautifulSoup(content, "html.parser", from_encoding="utf-8")  # or else what it declares
    styles = _style_sheet(page)
    parts: list[str] = []
    remark = ""
    open_tags = [_OpenTag(iter(page.children), None, _Table())]
    while open_tags:
        node = next(open_tags[-1].children, None)
        if node is None:
            closed = open_tags.pop()
            if closed.style:
                parts[closed.start :] = [styled("".join(parts[closed.start :]), closed.style)]
            parts.append(closed.mark)
        elif type(node) is library.NavigableString:
            parts.append(re.sub(r"[ \t\r\n\0-\5]+", " ", node))
        elif node.name and node.name not in _UNSEEN:
            style = styles.get(id(node), {}) | _declarations(node.get("style", ""))
            if _is_hidden(node, style):
                remark = "its hidden text is left out" if node.get_text().strip() else remark
            elif node.name == "pre":
                lines = node.get_text().replace("\r\n", "\n").strip("\n")
                parts.append(_PARAGRAPH + lines.replace(" ", _SPACE) + _PARAGRAPH)
            else:
                open_tags.append(_entered(node, style, open_tags[-1], parts))
    headings = [as_typed(tag.get_text()) for tag in page(re.compile(r"h[1-6]$"))]
    return as_typed(_laid_out("".join(parts))), remark, headings
