"""How a command reads its data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shoestring.data.readers.layouts import inputs
from shoestring.data.readers.layouts.columns import (
    FIND_LABEL,
    Columns,
    Layout,
    advice,
    keys_by_name,
    recognise,
    recognise_labelled,
)
from shoestring.data.readers.layouts.conversations import is_about_quality
from shoestring.data.readers.layouts.entities import recognise_tagged
from shoestring.data.readers.layouts.preferences import PromptLayout, recognise_pair, recognise_rated
from shoestring.data.readers.layouts.queries import recognise_query
from shoestring.data.readers.records import PairNotWanted
from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.settings.units import format_size, parse_columns

# What the records are read as: texts and conversations, labelled texts, preference pairs, answers that are rated
# good or bad, prompts that wait for an answer, queries for search, the passages that are searched, or tagged texts.
RecordKind = Literal["examples", "labelled", "pairs", "rated", "prompts", "queries", "passages", "tagged"]
ROLES: dict[RecordKind, tuple[str, ...]] = {  # the columns that each needs
    "examples": ("prompt", "response"),
    "labelled": ("text", "label"),
    "pairs": ("prompt", "chosen", "rejected"),
    "rated": ("prompt", "response", "label"),
    "prompts": ("prompt",),
    "queries": ("query", "passage"),
    "passages": ("passage",),
    "tagged": ("text", "entities"),
}

# Bytes of memory that a record takes at its worst, measured with some room to spare.
BYTES_PER_CHARACTER = 14  # while it is parsed: a few copies, of up to four bytes a character
BYTES_PER_VALUE = 220  # on top, for each number, string or container in it
BYTES_PER_TOKENIZED_CHARACTER = 200  # a conversation is tokenized whole


@dataclass(frozen=True)
class ReaderOptions:
    columns: Columns = ()
    skip_bad: bool = False
    kind: RecordKind = "examples"
    memory_limit: int | None = None  # bytes of the budget that one record may take
    needs_answers: bool = True  # without, questions alone will do, and every column is read
    keeps_markup: bool = False  # HTML is learned as code, not as the text that it shows

    @classmethod
    def of(cls, settings: Settings, kind: RecordKind = "examples") -> "ReaderOptions":
        columns = parse_columns(settings.columns) if settings.columns else ()
        if kind == "labelled" and "label" not in dict(columns):
            columns += (FIND_LABEL,)
        is_code = settings.tokenizer == "code"
        return cls(columns, bool(settings.skip_bad), kind, needs_answers=kind != "prompts", keeps_markup=is_code)

    def recognise(self, keys: tuple[str, ...]) -> Layout | None:
        if self.kind == "pairs":
            return recognise_pair(keys, self.columns)
        if self.kind == "rated":
            return recognise_rated(keys, self.columns)
        if self.kind == "passages":
            return inputs.recognise_passage(keys, self.columns)
        if self.kind == "queries":
            return (recognise_query if self.needs_answers else inputs.recognise_query_input)(keys, self.columns)
        if self.kind == "tagged":
            return (recognise_tagged if self.needs_answers else inputs.recognise_text_input)(keys, self.columns)
        if self.needs_answers:
            return (recognise_labelled if self.kind == "labelled" else recognise)(keys, self.columns)
        if self.kind == "labelled" and (pair := inputs.recognise_pair_input(keys, self.columns)):
            return pair
        layout = self._recognise_question(keys)
        if layout and self.kind == "prompts":
            return PromptLayout(layout.keys, layout.description, layout.is_given, (), self.answer_key)
        return layout

    def _recognise_question(self, keys: tuple[str, ...]) -> Layout | None:
        """Its answer may be missing. That of a preference pair is the chosen one."""
        named = {part: name for part, name in self.columns if not is_about_quality(part)}
        if "chosen" in dict(self.columns) and named.keys() & {"prompt", "messages"}:
            named["response"] = self.answer_key
        columns = tuple(named.items())
        try:
            layout = recognise(keys, columns)
        except PairNotWanted:
            found = {part: matches[0] for part, matches in keys_by_name(keys).items() if matches} | named
            if "prompt" not in found:
                raise
            parts = {part: found[part] for part in ("prompt", "context", "system", "history") if part in found}
            layout = recognise(keys, (*parts.items(), ("response", found["chosen"])))
            return layout and replace(layout, is_given=bool(named))
        if layout or self.answer_key in keys:
            return layout
        return recognise((*keys, self.answer_key), columns)

    def advice(self, keys: Sequence[str]) -> str:
        """How to have unrecognised columns read."""
        if self.kind == "passages":
            return "Name the column to search with --passage-column."
        needs = {
            "pairs": "A pair needs prompt, chosen and rejected. ",
            "rated": "A rated answer needs a label. ",
            "queries": "A query needs its passage, or a text its label. ",
            "tagged": "A text needs its entities, or tokens their tags. ",
        }
        return needs.get(self.kind, "") + advice(keys, self.columns, ROLES[self.kind])

    @property
    def answer_key(self) -> str:
        columns = dict(self.columns)
        return columns.get("response") or columns.get("chosen", "response")

    def require_memory(self, needed: int, place: str) -> None:
        """It is no bad record to be skipped, as a budget must not change what is learned."""
        if self.memory_limit is not None and needed > self.memory_limit:
            raise InputError(
                f"{place}: the record needs about {format_size(needed)} of memory, and the budget has "
                f"{format_size(self.memory_limit)} for it.\n"
                "Shorten it, remove keys that are not needed, or raise --memory."
            )

    def require_memory_to_parse(self, text: str, start: int, values_stop: int, place: str, separators: str) -> None:
        """For the text from `start` on. Up to `values_stop`, it has a value for each of those characters."""
        characters = len(text) - start
        if self.memory_limit is not None and characters * (BYTES_PER_CHARACTER + BYTES_PER_VALUE) > self.memory_limit:
            values = sum(text.count(separator, start, values_stop) for separator in separators)
            self.require_memory(BYTES_PER_CHARACTER * characters + BYTES_PER_VALUE * values, place)
