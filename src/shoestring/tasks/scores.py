"""How well answers match the expected ones. Every score is from 0 to 1."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

_NUMBER = re.compile(r"(?<![\w.])-?\d{1,30}(?:,\d{3}){0,9}(?:\.\d{1,30})?")
_NO_JSON = object()


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _as_json(text: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _NO_JSON
    return value if isinstance(value, dict | list) else _NO_JSON


def is_json(text: str) -> bool:
    return _as_json(text) is not _NO_JSON


def last_number(text: str) -> Fraction | None:
    numbers = _NUMBER.findall(text)
    return Fraction(numbers[-1].replace(",", "")) if numbers else None


def _ends_in_a_number(text: str) -> bool:
    return not is_json(text) and re.search(r"\d[\s.%}$*]*$", text[-40:]) is not None


def is_exact(answer: str, expected: str) -> bool:
    """The same text, or JSON of the same value."""
    value = _as_json(expected)
    if answer == expected or value is _NO_JSON:
        return answer == expected
    found = _as_json(answer)
    return found is not _NO_JSON and json.dumps(found, sort_keys=True) == json.dumps(value, sort_keys=True)


def f1(answer: str, expected: str) -> float:
    """Of the words, whatever their order and letter case."""
    found, wanted = (Counter(re.findall(r"\w+", text.casefold())) for text in (answer, expected))
    words = found.total() + wanted.total()
    return 2 * (found & wanted).total() / words if words else float(answer == expected)


def _has_a_result(expected: str) -> bool:
    return _ends_in_a_number(expected) and last_number(expected) is not None


def is_right(answers: Sequence[str], expected: Sequence[str]) -> list[bool]:
    """Exact, or with the right result if most expected answers are long workings that end in a number."""
    pairs = [(without_reasoning(answer), each.strip()) for answer, each in zip(answers, expected, strict=True)]
    by_result = 2 * sum(_has_a_result(each) and "\n" in each for _, each in pairs) > len(pairs)
    return [
        is_exact(answer, each) or (by_result and _has_a_result(each) and last_number(answer) == last_number(each))
        for answer, each in pairs
    ]


def scores(answers: Sequence[str], expected: Sequence[str]) -> dict[str, float]:
    """`valid_json` and `number_match` are there if most expected answers are of that kind, and count only those."""
    pairs = [(without_reasoning(answer), each.strip()) for answer, each in zip(answers, expected, strict=True)]
    found = {
        "exact_match": statistics.fmean(is_exact(*pair) for pair in pairs),
        "f1": statistics.fmean(f1(*pair) for pair in pairs),
    }
    valid = [is_json(answer) for answer, each in pairs if is_json(each)]
    if 2 * len(valid) > len(pairs):
        found["valid_json"] = statistics.fmean(valid)
    matching = [last_number(answer) == last_number(each) for answer, each in pairs if _has_a_result(each)]
    if 2 * len(matching) > len(pairs):
        found["number_match"] = statistics.fmean(matching)
    return found
