"""The rows of a file as questions for a model to answer. A row may have its answer too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shoestring.data.readers.layouts.conversations import Row
from shoestring.data.readers.layouts.preferences import read_prompt
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import DataFile, advice_for, decoded, layout_of, most_rows, rows_of
from shoestring.data.readers.records import BadRecord, Message, NotData, ReadStats
from shoestring.data.readers.sources import DataSource
from shoestring.errors import InputError


@dataclass(frozen=True)
class Question:
    row: dict[str, Any]
    messages: list[Message]
    tools: list[Any] | None
    expected: str | None
    place: str
    accepted: tuple[str, ...] = ()  # every right answer, if there are several


@dataclass(frozen=True)
class MultipleChoice:
    prompt: str
    choices: list[str]
    answer: int
    place: str


def question_of(row: object, reading: ReaderOptions, place: str) -> Question:
    if isinstance(row, BadRecord):
        raise row
    layout = layout_of(row, reading)
    if layout is None or not isinstance(row, dict):
        raise BadRecord("the record has no question", advice_for(row, reading))
    prompt = read_prompt(layout, row, reading.answer_key)
    return Question(row, prompt.messages, prompt.tools, prompt.expected, place, prompt.accepted)


def as_multiple_choice(question: Question, reading: ReaderOptions) -> MultipleChoice | None:
    layout = layout_of(question.row, reading)
    found = Row(layout.keys, question.row).multiple_choice() if layout and question.expected else None
    if found is None:
        return None
    context, text, choices, answer = found
    asked = text.strip().removeprefix("Question:").removesuffix("Answer:").strip()
    choices = [choice.strip() for choice in choices]  # as a table's cells are
    return MultipleChoice(f"{context}\nQuestion: {asked}\nAnswer:".lstrip(), choices, answer, question.place)


def opens_with_multiple_choice(sources: Sequence[DataSource], reading: ReaderOptions) -> bool:
    def has_choices(row: object) -> bool:
        return as_multiple_choice(question_of(row, reading, ""), reading) is not None

    return most_rows([path for source in sources for path in source.paths], reading, has_choices)


def _in_file(file: DataFile, reading: ReaderOptions, stats: ReadStats) -> Iterator[Question]:
    if file.kind == "text":
        with file.open() as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip():
                    yield Question(
                        {"prompt": text}, [{"role": "user", "content": text}], None, None, f"{file.path}, line {number}"
                    )
        return
    for place, row in rows_of(file, reading, stats):
        place = f"{file.path}, {place}"
        try:
            yield question_of(row, reading, place)
        except BadRecord as bad:
            if not reading.skip_bad:
                raise bad.at(place) from None
            stats.skip("cannot be used", f"{place}: {bad.cause}")


def read_questions(sources: Sequence[DataSource], reading: ReaderOptions, stats: ReadStats) -> list[Question]:
    """Each line of a text file is a question."""
    reading = replace(reading, needs_answers=False)
    questions: list[Question] = []
    for source in sources:
        for path in source.paths:
            try:
                questions += decoded(
                    path, lambda file: list(_in_file(file, reading, stats)), reading, named=source.is_file
                )
            except NotData as error:
                if source.is_file:
                    raise
                stats.skip(error.reason, path)
    if not questions:
        raise InputError(
            "there is nothing to answer.\nName a table or JSONL file with questions, or a text with one a line."
        )
    return questions
