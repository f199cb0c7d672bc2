"""A document as passages of statements. A statement is a sentence, an item of a list or a row of a table.

Where a passage ends depends only on the text near it, so an edit leaves the other passages as they were.
"""

import itertools
import logging
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

import xxhash

from shoestring.data.facts.words import split_words
from shoestring.data.readers.formats import documents
from shoestring.data.readers.formats.documents import html
from shoestring.data.readers.reading import DataFile
from shoestring.extras import need
from shoestring.settings.units import counted

_PASSAGE = (150, 500, 1200)  # characters: the fewest; from where a long paragraph may be cut; the most
_LONG_SENTENCE = 240  # characters; a longer one is cut at its semicolons
_LONGEST_STATEMENT = 420
_LONGEST_PARAGRAPH = 20_000
_FEWEST_WORDS = 3  # of a statement; fewer join the one before
_HEADING_WORDS = 8
_FULL_LINE = 0.75  # of a PDF's usual line; a shorter one ends its paragraph
_STOPS = ".!?\u2026\u3002\uff01\uff1f\u0964\u061f"
_CLOSED = re.compile(rf"[{_STOPS}:][\"'\u201d\u2019\u00bb)\]]*$")
_SENTENCE_END = re.compile(rf"[{_STOPS}][\"'\u201d\u2019\u00bb)\]]*\s+|[\u3002\uff01\uff1f][\u300d\u201d]?")
_ABBREVIATION = re.compile(
    r"(^\d+|(^|[\s(.])([^\W\d]|Mr|Mrs|Ms|Dr|Prof|St|Sr|Sra|Jr|Mt|No|Nr|vs|ca|approx|Inc|Ltd|Co|Gen|Col|Rev|Fig))\.\s+$"
)
_ITEM = re.compile(r"\s*(?:[-*\u2022\u25cf\u25aa\u2013\uf0b7\x7f]|(?=\d{1,2}[.)]\s))\s*(?<![-*])")
_AMOUNT = re.compile(r"(?!(19|20)\d\d$)\W?[\d.,]+ ?\W?")  # no column is named so, though it may be named for a year
log = logging.getLogger(__name__)


class Passage(NamedTuple):
    title: str  # the document's, and the heading above the passage
    statements: tuple[str, ...]
    path: str

    @property
    def text(self) -> str:
        return " ".join(self.statements)

    @property
    def source(self) -> str:
        return f"{self.title}\n{self.text}"

    def place_of(self, statement: str) -> str:
        return f'{self.path}, at "{statement[:40]}"'


class _Paragraph(NamedTuple):
    text: str
    is_heading: bool = False
    is_row: bool = False


def _halved(text: str, longest: int, gaps: tuple[str, ...]) -> list[str]:
    """Cut near the middle, at the first kind of gap that the text has there, until no part is too long."""
    middle = len(text) // 2
    for gap in gaps if len(text) > longest else ():
        cuts = [found.end() for found in re.finditer(gap, text) if abs(found.end() - middle) < 0.35 * len(text)]
        if cuts:
            cut = min(cuts, key=lambda each: abs(each - middle))
            return _halved(text[:cut].rstrip(), longest, gaps) + _halved(text[cut:], longest, gaps)
    return [text]


def split_statements(text: str) -> list[str]:
    sentences = []
    start = 0
    for end in _SENTENCE_END.finditer(text):
        sentence = text[start : end.end()]
        goes_on = text[end.end() : end.end() + 1].islower() or _ABBREVIATION.search(sentence[-12:])
        if not goes_on and len(split_words(sentence)) >= _FEWEST_WORDS:
            sentences.append(sentence.strip())
            start = end.end()
    if rest := text[start:].strip():
        is_too_short = sentences and len(split_words(rest)) < _FEWEST_WORDS
        sentences.append(f"{sentences.pop()} {rest}" if is_too_short else rest)
    clauses = (clause for sentence in sentences for clause in _halved(sentence, _LONG_SENTENCE, ("; ",)))
    return [part for clause in clauses for part in _halved(clause, _LONGEST_STATEMENT, ("[,\uff0c] ?", " ", "."))]


def _looks_like_a_heading(line: str, following: str) -> bool:
    is_short = 0 < len(split_words(line)) <= _HEADING_WORDS and not _ITEM.match(line.lstrip("0123456789.) "))
    is_open = _CLOSED.search(line) or line.endswith((",", ";")) or ": " in line
    return is_short and not (is_open or line[0].islower() or following[:1].islower())


def _paragraphs(
    lines: Iterable[str], headings: frozenset[str], ends_paragraph: Callable[[str], bool]
) -> Iterator[_Paragraph]:
    """Join wrapped lines. A row of a table gets its columns' names. Without `headings`, they are told by their look."""
    text = ""
    header: list[str] = []
    for raw, following in itertools.pairwise(itertools.chain(lines, [""])):
        line = " ".join(raw.split())
        cells = [cell.strip() for cell in raw.rstrip().split("\t")]
        is_row = sum(map(bool, cells)) > 1 and bool(header or "\t" in following.strip())
        may_begin = not text or bool(_CLOSED.search(text))
        is_heading = line in headings if headings else may_begin and _looks_like_a_heading(line, following.lstrip())
        item = _ITEM.match(line)
        if text and (not line or is_row or is_heading or item or len(text) > _LONGEST_PARAGRAPH):
            yield _Paragraph(text)
            text = ""
        if is_row and not header and len(cells) > 2 and not any(map(_AMOUNT.fullmatch, cells)):
            header = cells
        elif is_row:
            header = header or [""]  # it has none. Two columns are most often names and their values.
            named = (f"{name}: {cell}" if name else cell for name, cell in itertools.zip_longest(header, cells) if cell)
            yield _Paragraph(("; " if len(cells) > 2 else ": ").join(named), is_row=True)
        elif line and is_heading:
            header = []
            yield _Paragraph(line, is_heading=True)
        else:
            header = []
            text = f"{text} {line[item.end() if item else 0 :]}".strip()
            if text and ends_paragraph(line):
                yield _Paragraph(text)
                text = ""
    if text:
        yield _Paragraph(text)


def _pdf_lines(file: DataFile) -> tuple[list[str], int]:
    """Without the pages' numbers, headers and footers. Also return how many lines those were."""
    pages = [page.splitlines() for page in documents.extract(file.path, "pdf").text.strip().split("\n\n")]

    def pattern(line: str) -> str:
        return re.sub(r"\d+", "0", line.strip())

    def is_at_an_edge(index: int, page: list[str]) -> bool:
        return index < 2 or index >= len(page) - 2

    edges = (pattern(line) for page in pages for index, line in enumerate(page) if is_at_an_edge(index, page))
    repeated = {line for line, count in Counter(edges).items() if count >= max(2, len(pages) / 2)}
    kept = [
        line
        for page in pages
        for index, line in enumerate(page)
        if not (is_at_an_edge(index, page) and pattern(line) in repeated and not line.rstrip().endswith("."))
    ]
    return kept, sum(map(len, pages)) - len(kept)


def _paragraphs_of(file: DataFile) -> Iterator[_Paragraph]:
    if file.document == "pdf":
        lines, margins = _pdf_lines(file)
        if margins:
            log.info("%s: left out %s of page numbers, headers and footers.", file.path, counted(margins, "line"))
        full = _FULL_LINE * statistics.median_high(map(len, lines or [""]))
        yield from _paragraphs(lines, frozenset(), lambda line: len(line) < full and bool(_CLOSED.search(line)))
    elif file.document:
        text, _, headings = documents.extract(file.path, file.document)
        yield from _paragraphs(text.splitlines(), headings, lambda _: True)
    elif re.search(r"\.(md|markdown)(\.\w+)?$", file.path, re.IGNORECASE):
        from markdown_it import MarkdownIt

        markdown = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
        page = markdown.render("".join(file.text()))
        text, _, found = html.read(need("bs4", file.path), page.encode(), file.path)
        yield from _paragraphs(text.splitlines(), frozenset(found), lambda _: True)
    else:
        with file.open() as opened:
            wrapped = iter(lambda: opened.readline(_LONGEST_PARAGRAPH), "")
            yield from _paragraphs(wrapped, frozenset(), lambda _: False)


def _cut(statements: list[str]) -> Iterator[list[str]]:
    """A long paragraph is cut after statements that their hash chooses."""
    _, enough, most = _PASSAGE
    is_long = sum(map(len, statements)) > most
    part: list[str] = []
    for statement in statements:
        if part and sum(map(len, part)) + len(statement) > most:
            yield part
            part = []
        part.append(statement)
        if is_long and sum(map(len, part)) >= enough and xxhash.xxh3_64_intdigest(statement.encode()) % 3 == 0:
            yield part
            part = []
    if part:
        yield part


def _passages(paragraphs: Iterable[_Paragraph], name: str, path: str) -> Iterator[Passage]:
    """The first line is the document's title, if it is a heading. A short list stays with the words that open it."""
    title = heading = ""
    has_text = True  # under the last heading
    pending: list[str] = []
    is_in_list = False

    def flushed() -> Iterator[Passage]:
        full_title = ": ".join(filter(None, [title or name, heading]))
        for part in _cut(pending):
            yield Passage(full_title, tuple(part), path)
        pending.clear()

    for index, (raw, is_heading, is_row) in enumerate(paragraphs):
        text = unicodedata.normalize("NFC", raw)
        is_short = len(split_words(text)) <= 2 * _HEADING_WORDS and not is_row
        opens_list = bool(pending) and pending[-1].endswith(":")
        is_in_list = is_short and not is_heading and (opens_list or is_in_list)
        if is_in_list and len(pending[-1]) + len(text) < _LONGEST_STATEMENT:
            pending[-1] += (" " if _CLOSED.search(pending[-1]) else "; ") + text
            continue
        if is_heading and not has_text and len(split_words(heading)) >= _FEWEST_WORDS:  # it may have been a statement
            pending.append(heading)
            heading = ""
        if is_heading or (sum(map(len, pending)) >= _PASSAGE[0] and not opens_list):
            yield from flushed()
        has_text = not is_heading or index == 0
        if is_heading and index == 0:
            title = text
        elif is_heading:
            heading = text
        else:
            pending += _halved(text, _LONGEST_STATEMENT, ("; ", " ", ".")) if is_row else split_statements(text)
    if not has_text:
        pending.append(heading)
        heading = ""
    yield from flushed()


def passages_of(file: DataFile) -> Iterator[Passage]:
    name = re.sub(r"[_-]+", " ", PurePath(file.path).name.partition(".")[0])
    return _passages(_paragraphs_of(file), name, file.path)


def passages_of_text(text: str, path: str) -> Iterator[Passage]:
    """For a record of a table or of a JSONL file."""
    name = PurePath(path).name.partition(".")[0]
    return _passages(_paragraphs(text.splitlines(), frozenset(), lambda _: False), name, path)
