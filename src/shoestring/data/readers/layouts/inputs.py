"""The rows that a model which writes no text is asked about. Their texts are taken exactly as they are."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shoestring.data.chat.values import as_text, is_blank
from shoestring.data.entities import Bounds
from shoestring.data.readers.layouts.columns import (
    FIRST_NAMES,
    SECOND_NAMES,
    Columns,
    Layout,
    choose_keys,
    first_matching,
    keys_by_name,
    matching,
    named_keys,
    pair_keys,
)
from shoestring.data.readers.layouts.entities import TEXT_NAMES, TOKEN_NAMES, joined, task_text
from shoestring.data.readers.layouts.queries import QUERY_NAMES, given_roles, passage_keys, texts_in
from shoestring.data.readers.records import BadRecord

Role = Literal["query", "passage"]


class TextInput(NamedTuple):
    text: str
    second: str | None = None  # of a pair
    words: tuple[Bounds, ...] = ()  # if it came as a list of them
    role: Role | None = None  # as its column's name says


class Passage(NamedTuple):
    """A text that is searched."""

    text: str
    place: str = ""
    label: str | None = None


@dataclass(frozen=True)
class InputLayout(Layout):
    def input(self, row: Mapping[str, Any]) -> TextInput | None:
        """None if the row has no text."""
        part, key = next(iter(self.keys.items()))
        if is_blank(row.get(key)):
            return None
        if part == "tokens":
            text, words = joined(row[key], key)
            return TextInput(text, words=words)
        second_key = self.keys.get("text_pair", "")
        second = row.get(second_key)
        if isinstance(second, list) and part == "query":  # only a reranker needs it, and that says so
            second = None
        role: Role | None = "query" if part == "query" else "passage" if part == "passage" else None
        return TextInput(task_text(row[key], key), as_text(second, second_key) if second_key else None, role=role)

    def passages(self, row: Mapping[str, Any], place: str) -> list[Passage]:
        key = self.keys["passage"]
        if is_blank(row.get(key)) and key == "source":
            key = "completion"
        label = as_text(row.get(self.keys["label"]), self.keys["label"]).strip() if "label" in self.keys else None
        if isinstance(row.get(key), BadRecord):
            raise row[key]
        return [Passage(text, place, label) for text in texts_in(row.get(key), key)]


def _layout(parts: Mapping[str, list[str]], keys: tuple[str, ...], given: Mapping[str, list[str]]) -> Layout | None:
    """The first of the parts that have a key is the text."""
    found = {part: matches for part, matches in parts.items() if matches}
    is_given = any(matches in given.values() for matches in found.values())
    return InputLayout(*choose_keys(found, keys), is_given) if found else None


@functools.lru_cache(maxsize=256)
def recognise_pair_input(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """For a classifier. None if the row has no pair."""
    given = named_keys(keys, columns)
    if given.get("text"):
        return _layout(given, keys, given) if given.get("text_pair") else None
    return _layout(pair_keys(keys), keys, {})


@functools.lru_cache(maxsize=256)
def recognise_text_input(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """For a tagger."""
    given = named_keys(keys, columns)
    text = given.get("text") or ([] if given.get("tokens") else first_matching(keys, TEXT_NAMES))
    tokens = given.get("tokens") or first_matching(keys, TOKEN_NAMES)
    return _layout({"text": text} if text else {"tokens": tokens}, keys, given)


@functools.lru_cache(maxsize=256)
def recognise_query_input(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """For an embedding model or a reranker."""
    given = given_roles(keys, columns)
    if given.get("text"):
        return _layout({"text": given["text"]}, keys, given)
    query = given.get("query") or first_matching(keys, QUERY_NAMES)
    text = first_matching(keys, ("text", "sentence", *FIRST_NAMES))
    passage = given.get("passage") or passage_keys(keys)
    if query:
        return _layout({"query": query, "text_pair": passage or matching(keys, ["text"])}, keys, given)
    if text and not given.get("passage"):
        return _layout({"text": text, "text_pair": first_matching(keys, SECOND_NAMES)}, keys, given)
    return _layout({"passage": passage}, keys, given)


@functools.lru_cache(maxsize=256)
def recognise_passage(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """For the rows that are searched. A text comes with its label, if it has one."""
    given = given_roles(keys, columns)
    if passage := given.get("passage") or ([] if given.get("text") else passage_keys(keys)):
        return _layout({"passage": passage}, keys, given)
    text = given.get("text") or first_matching(keys, ("text", "sentence", "content", "body"))
    label = given.get("label") or keys_by_name(keys)["label"][:1]
    return _layout({"passage": text, "label": label}, keys, given) if text else None
