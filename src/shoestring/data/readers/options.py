"""How a command reads its data."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoestring.data.readers import format_2, layouts
from shoestring.data.readers.feedback import PromptLayout, recognise_pair, recognise_rated
from shoestring.data.readers.layouts import FIND_LABEL, Columns, Layout
from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.settings.feedback import feedback_kind
from shoestring.settings.schema import FeedbackKind, Settings
from shoestring.settings.units import format_size, parse_columns

# Bytes of memory that a record takes at its worst, measured with some room to spare.
BYTES_PER_CHARACTER = 14  # while it is parsed: a few copies, of up to four bytes a character
BYTES_PER_VALUE = 220  # on top, for each number, string or container in it
BYTES_PER_TOKENIZED_CHARACTER = 200  # a conversation is tokenized whole


@dataclass(frozen=True)
class ReaderOptions:
    columns: Columns = ()
    skip_bad: bool = False
    run_format: int = formats.RUN  # a run reads as the release that began it did
    memory_limit: int | None = None  # bytes of the budget that one record may take
    needs_answers: bool = True  # without, questions alone will do, and every column is read
    feedback: FeedbackKind | None = None  # for which the records are read
    keeps_markup: bool = False  # HTML is learned as code, not as the text that it shows

    @classmethod
    def of(cls, settings: Settings, *, labelled: bool = False) -> "ReaderOptions":
        columns = parse_columns(settings.columns) if settings.columns else ()
        if labelled and "label" not in dict(columns):
            columns += (FIND_LABEL,)
        kind = feedback_kind(settings)
        is_code = settings.tokenizer == "code"
        return cls(columns, bool(settings.skip_bad), needs_answers=kind != "grpo", feedback=kind, keeps_markup=is_code)

    @property
    def text_only(self) -> bool:
        """Runs of format 1 read nothing but plain text and JSON with "text"."""
        return self.run_format == 1

    @property
    def is_current(self) -> bool:
        return self.run_format >= 3

    def recognise(self, keys: tuple[str, ...]) -> Layout | None:
        if self.feedback == "grpo":
            layout = self._recognise_plain(keys)
            return layout and PromptLayout(layout.keys, layout.description, layout.is_given, (), self.answer_key)
        if self.feedback:
            return (recognise_rated if self.feedback == "kto" else recognise_pair)(keys, self.columns)
        return self._recognise_plain(keys)

    def advice(self, keys: Sequence[str]) -> str:
        """How to have unrecognised columns read."""
        if self.feedback in (None, "grpo"):
            return layouts.advice(keys, self.columns)
        wanted = "prompt, completion and label" if self.feedback == "kto" else "prompt, chosen and rejected"
        return f"--objective {self.feedback} needs {wanted}."

    def _recognise_plain(self, keys: tuple[str, ...]) -> Layout | None:
        recognise = layouts.recognise if self.is_current else format_2.recognise
        if self.needs_answers or self.answer_key in keys:
            return recognise(keys, self.columns)
        return recognise(keys, self.columns) or recognise((*keys, self.answer_key), self.columns)

    @property
    def answer_key(self) -> str:
        return dict(self.columns).get("response", "response")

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
