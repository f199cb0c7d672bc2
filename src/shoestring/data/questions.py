"""The rows of a file as questions for a model to answer. A row may have its answer too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shoestring.data.readers.conversations import VERDICT, Row
from shoestring.data.readers.layouts import advice
from shoestring.data.readers.options import Reading
from shoestring.data.readers.reading import DataFile, decoded, identify, layout_of, rows_of
from shoestring.data.readers.records import BadRecord, Conversation, LeftOut, Message, NotData, Tally
from shoestring.data.readers.sources import Source
from shoestring.errors import InputError

_UNANSWERED = "\0"  # stands in for the answer while a row is read
_ABOUT_THE_ANSWER = ("mask", "last only", "chosen", "rejected")


@dataclass(frozen=True)
class Question:
    row: dict[str, Any]
    messages: list[Message]
    tools: list[Any] | None
    expected: str | None
    place: str


@dataclass(frozen=True)
class MultipleChoice:
    prompt: str
    choices: list[str]
    answer: int
    place: str


def _asking(text: str) -> list[Message]:
    if not text.strip():
        raise BadRecord("the text is empty", "Fill it in.")
    return [{"role": "user", "content": text}]


def _question(row: object, reading: Reading, place: str) -> Question:
    if isinstance(row, BadRecord):
        raise row
    layout = layout_of(row, reading)
    if layout is None or not isinstance(row, dict):
        raise BadRecord("the record has no question", advice(row if isinstance(row, dict) else (), reading.columns))
    if "text" in layout.keys:
        return Question(row, _asking(str(layout.read(row))), None, None, place)
    keys = {
        part: key for part, key in layout.keys.items() if part not in _ABOUT_THE_ANSWER and not part.startswith(VERDICT)
    }
    try:
        conversation = replace(layout, keys=keys).read(row)
    except (BadRecord, LeftOut):  # if more than the answer is amiss, the next reading says so
        conversation = None
    if not isinstance(conversation, Conversation) or conversation.messages[-1]["role"] != "assistant":
        key = keys.get("response", reading.answer_key)
        conversation = replace(layout, keys=keys | {"response": key}).read(row | {key: _UNANSWERED})
    assert isinstance(conversation, Conversation)
    *messages, answer = conversation.messages
    return Question(
        row, messages, conversation.tools, None if answer["content"] == _UNANSWERED else answer["content"], place
    )


def as_multiple_choice(question: Question, reading: Reading) -> MultipleChoice | None:
    layout = layout_of(question.row, reading)
    found = Row(layout.keys, question.row).multiple_choice() if layout and question.expected else None
    if found is None:
        return None
    context, text, choices, answer = found
    asked = text.strip().removeprefix("Question:").removesuffix("Answer:").strip()
    return MultipleChoice(f"{context}\nQuestion: {asked}\nAnswer:".lstrip(), choices, answer, question.place)


def opens_with_multiple_choice(sources: Sequence[Source], reading: Reading) -> bool:
    def first_is(file: DataFile) -> bool:
        first = None if file.kind == "text" else next(_in_file(file, reading, Tally()), None)
        return bool(first and as_multiple_choice(first, reading))

    try:
        return any(first_is(identify(path, reading, named=False)) for each in sources[:1] for path in each.paths[:1])
    except (InputError, BadRecord, UnicodeError):  # the whole reading that follows says what is wrong
        return False


def _in_file(file: DataFile, reading: Reading, tally: Tally) -> Iterator[Question]:
    if file.kind == "text":
        with file.open() as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip():
                    yield Question({"prompt": text}, _asking(text), None, None, f"{file.path}, line {number}")
        return
    for place, row in rows_of(file, reading, tally):
        place = f"{file.path}, {place}"
        try:
            yield _question(row, reading, place)
        except BadRecord as bad:
            if not reading.skip_bad:
                raise bad.at(place) from None
            tally.skip("cannot be used", f"{place}: {bad.cause}")


def read_questions(sources: Sequence[Source], reading: Reading, tally: Tally) -> list[Question]:
    """Each line of a text file is a question."""
    reading = replace(reading, needs_answers=False)
    questions: list[Question] = []
    for source in sources:
        for path in source.paths:
            try:
                questions += decoded(
                    path, lambda file: list(_in_file(file, reading, tally)), reading, named=source.is_file
                )
            except NotData as error:
                if source.is_file:
                    raise
                tally.skip(error.reason, path)
    if not questions:
        raise InputError(
            "there is nothing to answer.\nName a table or JSONL file with questions, or a text with one a line."
        )
    return questions
