"""Texts with entities: words with their tags, or spans of characters as Label Studio, doccano and spaCy write them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoestring.data.chat.values import (
    ClassLabel,
    as_list,
    as_structure,
    as_text,
    first_of,
    is_blank,
    structure_in_cell,
)
from shoestring.data.entities import TAG, Bounds, Span, is_inside_a_word, spans_of_tags
from shoestring.data.readers.formats.containers import Row
from shoestring.data.readers.layouts.columns import Columns, Layout, choose_keys, first_matching, named_keys
from shoestring.data.readers.records import BadRecord, LeftOut, Record, Tagged

TEXT_NAMES = ("text", "sentence", "content", "document", "data")
TOKEN_NAMES = ("tokens", "words")
_TAG_NAMES = ("ner tags", "tags", "ner", "labels", "ner labels", "label")
_SPAN_NAMES = ("entities", "ents", "spans", "annotations", "label", "labels", "ner")
_SPAN_FORM = 'Write each as [start, end, "LABEL"] or {"start": ..., "end": ..., "label": ...}.'

Stated = tuple[Span, str | None]  # with the text that the file says it covers


def unknown_tag(tag: str) -> BadRecord:
    fix = "A tag is O, or B-, I-, E- or S- and then a label, such as B-person."
    if tag.isdecimal():
        fix += " Numbers are read only from Parquet or Arrow files that have their names."
    return BadRecord(f"{tag!r} is not a tag", fix)


def listed(value: object, key: str) -> list[Any]:
    """A table's cell holds a list, or words with spaces between them."""
    value = structure_in_cell(value, key)
    return value if isinstance(value, list) else as_text(value, key).split()


def joined(tokens: object, key: str) -> tuple[str, tuple[Bounds, ...]]:
    """The words as one text, and where each is in it."""
    words = [as_text(word, key) for word in listed(tokens, key)]
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), tuple((start, start + len(word)) for start, word in zip(starts, words, strict=False))


def task_text(value: object, key: str) -> str:
    """Label Studio keeps the text in an object, under the name that the project gave it."""
    if not isinstance(value, dict):
        return as_text(value, key)
    names = first_matching(tuple(value), TEXT_NAMES) or [name for name in value if isinstance(value[name], str)]
    if len(names) != 1:
        raise BadRecord(f'"{key}" has no "text"', "Give the annotated text that name.")
    return as_text(value[names[0]], names[0])


def _of_label_studio(annotations: list[Any], remarks: list[str]) -> list[Any]:
    done = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
    if not done:
        raise LeftOut("tasks that nobody has annotated")
    if done[1:]:
        remarks.append("the task has several annotations, of which the ground truth or else the last is used")
    chosen = next((each for each in done if each.get("ground_truth")), done[-1])
    results = [each for each in as_list(chosen.get("result") or []) if isinstance(each, dict)]
    if any(each.get("type", "labels") != "labels" for each in results):
        remarks.append("the task has annotations that are no entities, and they are not used")
    return [each.get("value") for each in results if each.get("type", "labels") == "labels"]


def _stated(item: object) -> Stated:
    covered = None
    if isinstance(item, dict):
        start, end = (first_of(item, name, f"{name}_offset", f"{name}_char") for name in ("start", "end"))
        labels = as_list(first_of(item, "label", "labels", "type", "entity_group", "entity", "tag"))
        covered = item.get("text")
    elif isinstance(item, list) and len(item) >= 3:
        start, end = item[:2]
        labels = item[2:3]
    else:
        raise BadRecord(f"{item!r:.60} is not a span", _SPAN_FORM)
    if not all(isinstance(each, int | float) and not isinstance(each, bool) and each % 1 == 0 for each in (start, end)):
        raise BadRecord(f"the span {item!r:.60} has no whole numbers for its start and end", _SPAN_FORM)
    if len(labels) != 1 or not (label := as_text(labels[0], "label").strip()):
        raise BadRecord(f"the span {int(start)} to {int(end)} needs one label", _SPAN_FORM)
    return Span(int(start), int(end), label), covered if isinstance(covered, str) else None


def _covers(text: str, span: Span, covered: str) -> bool:
    """Label Studio writes a line break as a backslash and an n."""
    own = text[span.start : span.end]
    return covered.split() in (own.split(), own.replace("\n", "\\n").split())


def _fits(text: str, stated: Sequence[Stated]) -> bool:
    def is_whole(span: Span) -> bool:
        own = text[span.start : span.end]
        return own == own.strip() and not any(is_inside_a_word(text, at) for at in span[:2])

    return all(
        span.end <= len(text) and (is_whole(span) if covered is None else _covers(text, span, covered))
        for span, covered in stated
    )


def _in_characters(text: str, stated: list[Stated], remarks: list[str]) -> list[Stated]:
    """A tool that runs in a browser may count an emoji as two characters."""
    if text.isascii() or max(text) <= "\uffff" or _fits(text, stated):
        return stated
    units = itertools.accumulate((1 + (character > "\uffff") for character in text), initial=0)
    index_at = {unit: index for index, unit in enumerate(units)}
    if not all(at in index_at for span, _ in stated for at in span[:2]):
        return stated
    moved = [(Span(index_at[span.start], index_at[span.end], span.label), covered) for span, covered in stated]
    if not _fits(text, moved):
        return stated
    remarks.append("the spans fit the text only if an emoji counts as two characters, so they are read that way")
    return moved


def _as_whole_words(text: str, span: Span, covered: str | None, remarks: list[str]) -> Span:
    start, end, label = span
    name = f"the span {start} to {end} ({label})"
    counting = "Count characters from 0, and let the end be the first one after the entity."
    if not 0 <= start < end <= len(text):
        cause = "is empty" if 0 <= end <= start <= len(text) else f"is outside the text of {len(text):,} characters"
        raise BadRecord(f"{name} {cause}", counting)
    if covered is not None and not _covers(text, span, covered):
        raise BadRecord(f"{name} covers {text[start:end]!r:.60}, and not {covered!r:.60}", counting)
    if not (own := text[start:end]).strip():
        raise BadRecord(f"{name} covers only white space", counting)
    start += len(own) - len(own.lstrip())
    end -= len(own) - len(own.rstrip())
    if is_inside_a_word(text, start) or is_inside_a_word(text, end):
        remarks.append("a span begins or ends inside a word, and is widened to the whole word")
    while is_inside_a_word(text, start):
        start -= 1
    while is_inside_a_word(text, end):
        end += 1
    return Span(start, end, label)


@dataclass(frozen=True)
class SpanLayout(Layout):
    def items(self, row: Mapping[str, Any], remarks: list[str]) -> list[Any]:
        key = self.keys.get("entities", "")
        items = [] if is_blank(row.get(key)) else as_list(as_structure(row[key], key))
        is_a_task = isinstance(row.get(self.keys["text"]), dict)
        if is_a_task or any(isinstance(item, dict) and "result" in item for item in items):
            return _of_label_studio(items, remarks)
        return items

    def read(self, row: Mapping[str, Any]) -> Record:
        if row.get("answer") in ("reject", "ignore"):  # as in Prodigy
            raise LeftOut("texts whose annotation was not accepted")
        remarks: list[str] = []
        text = task_text(row.get(self.keys["text"]), self.keys["text"])
        stated = _in_characters(text, [_stated(item) for item in self.items(row, remarks)], remarks)
        spans = sorted({_as_whole_words(text, span, covered, remarks) for span, covered in stated})
        for first, second in itertools.pairwise(spans):
            if second.start < first.end:
                names = " and ".join(f"{text[each.start : each.end]!r:.40} ({each.label})" for each in (first, second))
                raise BadRecord(f"the spans {names} overlap", "A word can be in only one entity; keep one of them.")
        return Tagged.of(text, spans, remarks=remarks) if text.strip() else ""


@dataclass(frozen=True)
class TagLayout(Layout):
    def read(self, row: Mapping[str, Any]) -> Record:
        text, words = joined(row.get(self.keys["tokens"]), self.keys["tokens"])
        values = listed(row.get(key := self.keys["tags"]), key)
        tags = [(tag.name or str(int(tag))) if isinstance(tag, ClassLabel) else as_text(tag, key) for tag in values]
        if len(tags) != len(words):
            raise BadRecord(f"the record has {len(words)} words and {len(tags)} tags", "Give each word one tag.")
        for tag in tags:
            if not TAG.fullmatch(tag):
                raise unknown_tag(tag)
        spans = [Span(words[start][0], words[end - 1][1], label) for start, end, label in spans_of_tags(tags)]
        return Tagged.of(text, spans, words) if text.strip() else ""


@functools.lru_cache(maxsize=256)
def recognise_tagged(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    given = named_keys(keys, columns)
    is_given = bool(given) and all(given.values())
    given = given if is_given else {}
    tokens = given.get("tokens") or first_matching(keys, TOKEN_NAMES)
    tags = given.get("tags") or first_matching(keys, _TAG_NAMES)
    if tokens and tags and "text" not in given:
        return TagLayout(*choose_keys({"tokens": tokens, "tags": tags}, keys), is_given)
    text = given.get("text") or first_matching(keys, TEXT_NAMES)
    spans = given.get("entities") or given.get("label") or first_matching(keys, _SPAN_NAMES)
    if text and spans:
        return SpanLayout(*choose_keys({"text": text, "entities": spans}, keys), is_given)
    is_annotated = "annotation_id" in keys  # Label Studio's short form leaves out a list that is empty
    return SpanLayout(*choose_keys({"text": text}, keys), is_given) if text and is_annotated else None


def has_entities(layout: Layout | None, row: Any) -> bool:
    """Whether the row is shaped like one with entities, though they may be wrong."""
    if not isinstance(layout, SpanLayout):
        return isinstance(layout, TagLayout)
    return any(isinstance(item, dict | list) for item in layout.items(row, []))


def spacy_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """spaCy's examples are pairs: a text, and an object with its entities. Any other row stays as it is."""

    def is_pair(value: object) -> bool:
        return isinstance(value, list) and list(map(type, value)) == [str, dict]

    waiting: Row | None = None  # a pair on a line of its own comes as two rows
    for place, row in rows:
        if waiting and isinstance(row, dict):
            yield waiting[0], {"text": waiting[1]} | row
            waiting = None
            continue
        if waiting:
            yield waiting
        waiting = (place, row) if isinstance(row, str) else None
        pairs = row.get("annotations") if isinstance(row, dict) else None
        if isinstance(pairs, list) and any(map(is_pair, pairs)):
            for number, pair in enumerate(pairs, 1):
                if pair is not None:  # a text that was passed over
                    yield f"{place}, annotation {number}", {"text": pair[0]} | pair[1] if is_pair(pair) else pair
        elif isinstance(row, list) and is_pair(row):
            yield place, {"text": row[0]} | row[1]
        elif not waiting:
            yield place, row
    if waiting:
        yield waiting
