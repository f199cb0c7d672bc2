"""Entities as spans of characters, and as a tag for each word."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"
# B begins an entity, I goes on, E or L ends it, and S or U is a whole one.
TAG = re.compile(r"O|[BIESLU][-_]\S.*")
# Scripts in which a name has no space after it: Thai, Lao, Myanmar, Khmer, Japanese, Chinese and Korean.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
)
_SPACED_LETTER = re.compile(rf"[^\W_{UNSPACED}]")

Bounds = tuple[int, int]  # characters, as in a slice


class Span(NamedTuple):
    start: int
    end: int
    label: str


def is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def is_inside_a_word(text: str, at: int) -> bool:
    """Whether an entity cannot begin or end before that character."""
    if not 0 < at < len(text):
        return False
    if is_mark(text[at]):
        return not text[at - 1].isspace()
    letter = at - 1
    while letter and is_mark(text[letter]):
        letter -= 1
    return bool(_SPACED_LETTER.match(text[letter]) and _SPACED_LETTER.match(text[at]))


def split_tag(tag: str) -> tuple[str, str]:
    """Its prefix and its label. A published model may have labels without a prefix, which count as I."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    return (tag[0], tag[2:]) if TAG.fullmatch(tag) else ("I", tag)


def spans_of_tags(tags: Sequence[str]) -> list[Span]:
    """In words, not characters. An I with no B before it begins an entity, as in conlleval and seqeval."""
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, label = split_tag(tag)
        if is_open and prefix in "IEL" and label == spans[-1].label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif prefix != OUTSIDE:
            spans.append(Span(index, index + 1, label))
        is_open = prefix in "BI"
    return spans


def tags_of_spans(spans: Sequence[Span], words: Sequence[Bounds]) -> list[str]:
    """B, I or O for each word. Both are in the order of the text."""
    tags = []
    number = 0
    begun = None
    for start, end in words:
        while number < len(spans) and spans[number].end <= start:
            number += 1
        if number < len(spans) and spans[number].start < end:
            tags.append(f"{'I' if begun == number else 'B'}-{spans[number].label}")
            begun = number
        else:
            tags.append(OUTSIDE)
    return tags
