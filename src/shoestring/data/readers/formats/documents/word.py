"""The text that Word shows for a document, with its tracked changes accepted. The tags are those of ECMA-376."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from shoestring.data.readers.formats.typography import as_typed, list_number, styled

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_UNSEEN = ("del", "moveFrom", "Fallback", "pPr", "rPr", "sdtPr", "rt")
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NUMBERINGS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_LEVELS = 9
Piece = tuple[str, str | None]  # some text, and its style


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _value(element: Any, path: str) -> str | None:
    """A tag that has no value is a switch that is on."""
    found = None if element is None else element.find("/".join(_W + step for step in path.split("/")))
    return None if found is None else str(found.get(_W + "val", "1"))


def _is_on(value: str | None) -> bool:
    return value not in (None, "0", "false", "off")


def _children(element: Any, *names: str) -> Iterator[Any]:
    """Also those inside content controls, tracked insertions and other wrappers."""
    for child in element:
        if _name(child) in names:
            yield child
        elif _name(child) not in _UNSEEN:
            yield from _children(child, *names)


def _by_id(part: Any, tag: str, attribute: str) -> dict[str | None, Any]:
    return {each.get(_W + attribute): each for each in (() if part is None else part.iterchildren(_W + tag))}


class _Numbering:
    def __init__(self, part: Any) -> None:
        self._lists = _by_id(part, "num", "numId")
        self._definitions = _by_id(part, "abstractNum", "abstractNumId")
        self._counts: dict[str | None, dict[int, int]] = {}  # lists with one definition count on from each other
        self._seen: set[tuple[str | None, int]] = set()

    def _override(self, list_id: str | None, depth: int) -> Any:
        return _by_id(self._lists[list_id], "lvlOverride", "ilvl").get(str(depth))

    def _level(self, list_id: str | None, depth: int) -> Any:
        definition = self._definitions.get(_value(self._lists[list_id], "abstractNumId"))
        if (link := _value(definition, "numStyleLink")) is not None:
            definition = next((each for each in self._definitions.values() if _value(each, "styleLink") == link), None)
        levels = _by_id(definition, "lvl", "ilvl") | _by_id(self._override(list_id, depth), "lvl", "ilvl")
        return levels.get(str(depth))

    def marker(self, list_id: str | None, depth: int) -> str:
        """Such as "2.1. ", and it counts on. A bullet has none."""
        if list_id not in self._lists or (level := self._level(list_id, depth)) is None:
            return ""
        counts = self._counts.setdefault(_value(self._lists[list_id], "abstractNumId"), {})
        restart = None if (list_id, depth) in self._seen else _value(self._override(list_id, depth), "startOverride")
        self._seen.add((list_id, depth))
        is_first = restart is not None or depth not in counts
        counts[depth] = int(restart or _value(level, "start") or 0) if is_first else counts[depth] + 1
        for deeper in range(depth + 1, _LEVELS):
            counts.pop(deeper, None)
        if _value(level, "numFmt") == "bullet":
            return ""

        def number(placeholder: re.Match[str]) -> str:
            outer = self._level(list_id, index := int(placeholder[1]) - 1)
            count = counts.setdefault(index, int(_value(outer, "start") or 0))
            kind = "decimal" if _is_on(_value(level, "isLgl")) else _value(outer, "numFmt") or ""
            return {"none": "", "decimalZero": f"{count:02}"}.get(kind, list_number(count, _NUMBERINGS.get(kind, "1")))

        marker = re.sub(r"%([1-9])", number, _value(level, "lvlText") or "")
        return marker and marker + " "


class _Document:
    def __init__(self, library: Any, content: bytes) -> None:
        document = library.Document(io.BytesIO(content))
        parts = {
            kind: library.oxml.parse_xml(link.target_part.blob)
            for link in document.part.rels.values()
            if (kind := link.reltype.rpartition("/")[2]) in ("styles", "numbering", "footnotes", "endnotes")
        }
        self.body = document.element.body
        self.cited: list[Any] = []  # notes, in the order of their numbers
        self.has_hidden_text = False
        self.headings: list[str] = []
        self._styles = _by_id(parts.get("styles"), "style", "styleId")
        self._numbering = _Numbering(parts.get("numbering"))
        self._notes = {
            f"{kind}Reference": _by_id(parts.get(kind + "s"), kind, "id") for kind in ("footnote", "endnote")
        }

    def _setting(self, element: Any, path: str, *style_ids: str | None) -> str | None:
        """The element's own, or that of the first of those styles or their bases that has one."""
        value = _value(element, path)
        for style_id in style_ids:
            for _ in range(_LEVELS):  # styles may be based on each other in a circle
                if value is not None or (style := self._styles.get(style_id)) is None:
                    break
                value = _value(style, path)
                style_id = _value(style, "basedOn")
        return value

    def _pieces(self, element: Any, paragraph_style: str | None, style: str | None = None) -> Iterator[Piece]:
        for child in element:
            name = _name(child)
            if name == "t":
                yield child.text or "", style
            elif name in _CHARACTERS:
                yield _CHARACTERS[name], None
            elif name in self._notes and (note := self._notes[name].get(child.get(_W + "id"))) is not None:
                if note not in self.cited:
                    self.cited.append(note)
                yield f"[{self.cited.index(note) + 1}]", None
            elif name == "txbxContent":
                yield "\n" + "\n".join(self.blocks(child)) + "\n", None
            elif name in ("sup", "sub"):  # of an equation
                yield from self._pieces(child, paragraph_style, "superscript" if name == "sup" else "subscript")
            elif name == "f":  # a fraction
                sides = (_joined(self._pieces(side, paragraph_style)) for side in _children(child, "num", "den"))
                yield "/".join(side if side.isalnum() else f"({side})" for side in sides), style
            elif child.tag == _W + "r":
                yield from self._run(child, paragraph_style)
            elif name not in _UNSEEN:
                yield from self._pieces(child, paragraph_style, style)

    def _run(self, run: Any, paragraph_style: str | None) -> Iterator[Piece]:
        styles = _value(run, "rPr/rStyle"), paragraph_style
        if _is_on(self._setting(run, "rPr/vanish", *styles)):
            self.has_hidden_text |= any(each.text for each in _children(run, "t"))
            return
        is_struck = any(_is_on(self._setting(run, path, *styles)) for path in ("rPr/strike", "rPr/dstrike"))
        style = "strike" if is_struck else self._setting(run, "rPr/vertAlign", *styles)
        yield from self._pieces(run, paragraph_style, style)

    def _paragraph(self, paragraph: Any) -> str:
        style = _value(paragraph, "pPr/pStyle")
        text = _joined(self._pieces(paragraph, style)).strip("\n")
        if not text and any(_is_on(_value(paragraph, f"pPr/rPr/{gone}")) for gone in ("del", "moveFrom", "vanish")):
            return ""
        depth = int(self._setting(paragraph, "pPr/numPr/ilvl", style) or 0)
        marker = self._numbering.marker(self._setting(paragraph, "pPr/numPr/numId", style), depth)
        if style == "Title" or int(self._setting(paragraph, "pPr/outlineLvl", style) or _LEVELS) < _LEVELS:
            self.headings.append(marker + text)
        return marker + text if text.strip() else ""

    def _row(self, row: Any) -> str:
        """A merged cell is shown once, and the cells after it stay in their columns."""
        line = "\t" * min(int(_value(row, "trPr/gridBefore") or 0), 63)
        for cell in _children(row, "tc"):
            line += " ".join(self.blocks(cell)) + "\t" * min(int(_value(cell, "tcPr/gridSpan") or 1), 63)
        return line.rstrip("\t")

    def blocks(self, container: Any) -> Iterator[str]:
        for block in _children(container, "p", "tbl"):
            is_table = _name(block) == "tbl"
            text = (
                "\n".join(filter(None, map(self._row, _children(block, "tr")))) if is_table else self._paragraph(block)
            )
            if text:
                yield text


def _joined(pieces: Iterator[Piece]) -> str:
    """Word splits runs at will, even inside an exponent."""
    groups = itertools.groupby(pieces, key=lambda piece: piece[1])
    return "".join(styled("".join(text for text, _ in group), style) for style, group in groups)


def read(library: Any, content: bytes, _path: str) -> tuple[str, str, list[str]]:
    document = _Document(library, content)
    blocks = list(document.blocks(document.body))
    blocks += (f"[{number}] {' '.join(document.blocks(note)).strip()}" for number, note in enumerate(document.cited, 1))
    remark = "its hidden text is left out" if document.has_hidden_text else ""
    return as_typed("\n\n".join(blocks)), remark, list(map(as_typed, document.headings))
