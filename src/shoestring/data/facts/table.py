"""Grouping a table's rows into facts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shoestring.data.facts.words import normalized

Row = tuple[str, str]  # a prompt and its answer
TableKind = Literal["plain", "reworded", "documents"]  # the last two are what `synth` writes


class Fact(NamedTuple):
    questions: tuple[str, ...]
    answer: str
    title: str | None = None  # of the passage, if the answer is a sentence of a document


class Conflict(NamedTuple):
    """A question that the table answers in several ways."""

    question: str
    answers: tuple[str, ...]
    rows: tuple[int, ...]  # counted from 0


def group_facts(rows: Sequence[Row]) -> list[Fact]:
    """Rows that share an answer are wordings of one fact. The facts keep the order of the rows."""
    questions = defaultdict[str, dict[str, str]](dict)
    for question, answer in rows:
        questions[answer.strip()].setdefault(_question_key(question), question.strip())
    return [Fact(tuple(wordings.values()), answer) for answer, wordings in questions.items()]


def _question_key(question: str) -> str:
    return normalized(question) or question.strip()


def find_conflicts(rows: Sequence[Row]) -> list[Conflict]:
    """Questions count as the same if they differ only in case and punctuation."""
    numbers = defaultdict[str, list[int]](list)
    for number, (question, _) in enumerate(rows):
        numbers[_question_key(question)].append(number)
    groups = (
        Conflict(rows[same[0]][0], tuple(dict.fromkeys(rows[number][1].strip() for number in same)), tuple(same))
        for same in numbers.values()
    )
    return [group for group in groups if len(group.answers) > 1]
