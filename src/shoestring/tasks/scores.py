"""How well answers match the expected ones. Every score is from 0 to 1."""

import json
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence

from shoestring.data.chat.reasoning import without_reasoning
from shoestring.data.numbers import ends_in_a_number, last_number, plain_digits

Expected = str | Sequence[str]  # one answer, or all that are accepted

# Scripts that put no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_THOUSANDS = re.compile(r"(?<=\d)(,|\{,\})(?=\d{3}(?!\d))")
_NO_JSON = object()


def _as_json(text: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _NO_JSON
    return value if isinstance(value, dict | list) else _NO_JSON


def is_json(text: str) -> bool:
    return _as_json(text) is not _NO_JSON


def is_exact(answer: str, expected: str) -> bool:
    """The same text, however its accents are encoded, or JSON of the same value."""
    answer = unicodedata.normalize("NFC", answer)
    expected = unicodedata.normalize("NFC", expected)
    value = _as_json(expected)
    if answer == expected or value is _NO_JSON:
        return answer == expected
    found = _as_json(answer)
    return found is not _NO_JSON and json.dumps(found, sort_keys=True) == json.dumps(value, sort_keys=True)


def is_same_number(answer: str, expected: str) -> bool:
    number = last_number(expected)
    return number is not None and last_number(answer) == number


def _words(text: str) -> Counter[str]:
    """A word keeps its combining marks, such as Hindi's vowels, at which the pattern \\w would split it."""
    text = _THOUSANDS.sub("", plain_digits(unicodedata.normalize("NFKC", text).casefold()))
    return Counter(_WORD.findall("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text)))


def f1(answer: str, expected: str) -> float:
    """Of the words, whatever their order and letter case. In a script without spaces, of the characters."""
    found = _words(answer)
    wanted = _words(expected)
    words = found.total() + wanted.total()
    return 2 * (found & wanted).total() / words if words else float(answer == expected)


def _has_a_result(expected: str) -> bool:
    return not is_json(expected) and ends_in_a_number(expected)


def _has_the_result(answer: str, accepted: Sequence[str]) -> bool:
    return any(_has_a_result(each) and is_same_number(answer, each) for each in accepted)


def _pairs(answers: Sequence[str], expected: Sequence[Expected]) -> list[tuple[str, list[str]]]:
    """Each answer, with the texts that are accepted for it."""
    return [
        (without_reasoning(answer), [text.strip() for text in ([each] if isinstance(each, str) else each)])
        for answer, each in zip(answers, expected, strict=True)
    ]


def is_right(answers: Sequence[str], expected: Sequence[Expected]) -> list[bool]:
    """Exact, or with the right result if most expected answers are long workings that end in a number."""
    pairs = _pairs(answers, expected)
    by_result = 2 * sum(_has_a_result(accepted[0]) and "\n" in accepted[0] for _, accepted in pairs) > len(pairs)
    return [
        any(is_exact(answer, each) for each in accepted) or (by_result and _has_the_result(answer, accepted))
        for answer, accepted in pairs
    ]


def scores(answers: Sequence[str], expected: Sequence[Expected]) -> dict[str, float]:
    """Each answer is scored against the accepted answer that suits it best.

    `valid_json` and `number_match` are there if most expected answers are of that kind, and count only those.
    """
    pairs = _pairs(answers, expected)
    found = {
        name: statistics.fmean(max(score(answer, each) for each in accepted) for answer, accepted in pairs)
        for name, score in (("exact_match", is_exact), ("f1", f1))
    }
    valid = [is_json(answer) for answer, accepted in pairs if is_json(accepted[0])]
    if 2 * len(valid) > len(pairs):
        found["valid_json"] = statistics.fmean(valid)
    matching = [_has_the_result(answer, accepted) for answer, accepted in pairs if any(map(_has_a_result, accepted))]
    if 2 * len(matching) > len(pairs):
        found["number_match"] = statistics.fmean(matching)
    return found
