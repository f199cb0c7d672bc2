"""Telling a table of facts from a task, whose answers are worked out from its prompts.

Noise on a task's prompts would corrupt its labels, so a doubtful table is taken for a task.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoestring.data.facts.languages import detect_language
from shoestring.data.facts.table import Row
from shoestring.data.facts.words import split_words

_MAX_PROMPT_WORDS = 22  # this and the next two are medians
_MAX_HEADING_WORDS = 4
_MAX_LABEL_WORDS = 3
_MIN_ROWS_A_LABEL = 4
_MAX_COPIED_SHARE = 0.7
_MAX_LENGTH_CORRELATION = 0.7
_MIN_ROWS_TO_CORRELATE = 20
_CODE = re.compile(r"^[{<]|^\w+_\w+$|^\[[\"{\[\d]|```|\bSELECT\b|\w\([^)]*\)[:;]|\w ?= ?[\w\"']")
_QUESTION_MARK = re.compile("[?¿\uff1f\u061f]")
_NUMBER = re.compile(r"\d+(?:[.,:-]\d+)*")


class Verdict(NamedTuple):
    is_facts: bool
    reason: str  # follows "because"


def _copied_share(prompts: Sequence[list[str]], answers: Sequence[list[str]]) -> float:
    """Return how many of an answer's own words are in its prompt. Words that many answers have are a template's."""
    counts = Counter(word for answer in answers for word in set(answer))
    shares = []
    for prompt, answer in zip(prompts, answers, strict=True):
        if own := {word for word in answer if counts[word] <= max(2, len(answers) // 50)}:
            shares.append(len(own.intersection(prompt)) / len(own))
    return statistics.fmean(shares) if shares else 0.0


def _length_correlation(rows: Sequence[Row]) -> float:
    prompt_lengths = [len(prompt) for prompt, _ in rows]
    answer_lengths = [len(answer) for _, answer in rows]
    if len(rows) < _MIN_ROWS_TO_CORRELATE or len(set(prompt_lengths)) == 1 or len(set(answer_lengths)) == 1:
        return 0.0
    return statistics.correlation(prompt_lengths, answer_lengths)


def _signs_of_a_task(rows: Sequence[Row]) -> Iterator[str]:
    distinct_answers = len({answer.strip() for _, answer in rows})
    if distinct_answers < 2:
        yield "it has only one answer"
    prompts = [split_words(prompt.casefold()) for prompt, _ in rows]
    answers = [split_words(answer.casefold()) for _, answer in rows]
    prompt_words = statistics.median(map(len, prompts))
    if prompt_words > _MAX_PROMPT_WORDS:
        yield "its prompts are long"
    if len(rows) >= _MIN_ROWS_A_LABEL * distinct_answers and statistics.median(map(len, answers)) <= _MAX_LABEL_WORDS:
        yield "its answers are a few labels"
    if statistics.fmean(bool(_CODE.search(answer)) for _, answer in rows) > 0.5:
        yield "its answers are code or structured data"
    if statistics.fmean(len(_NUMBER.findall(prompt)) > 1 for prompt, _ in rows) > 0.7:
        yield "its prompts give numbers to work on"
    if _copied_share(prompts, answers) > _MAX_COPIED_SHARE:
        yield "its answers are drawn from its prompts"
    if _length_correlation(rows) > _MAX_LENGTH_CORRELATION:
        yield "its answers grow with its prompts, as translations do"
    language = detect_language([prompt for prompt, _ in rows])
    if language.code and detect_language([answer for _, answer in rows]).code not in ("", language.code):
        yield "its answers are in another language than its prompts"
    are_questions = (
        bool(_QUESTION_MARK.search(prompt)) or not language.question_words.isdisjoint(words[:1])
        for (prompt, _), words in zip(rows, prompts, strict=True)
    )
    if prompt_words > _MAX_HEADING_WORDS and statistics.fmean(are_questions) < 0.5:
        yield "most of its prompts are not questions"


def recognize(rows: Sequence[Row]) -> Verdict:
    """Judge rows of one prompt and one answer each."""
    if sign := next(_signs_of_a_task(rows), None):
        return Verdict(is_facts=False, reason=sign)
    return Verdict(is_facts=True, reason="its prompts are short questions whose answers are not drawn from them")
