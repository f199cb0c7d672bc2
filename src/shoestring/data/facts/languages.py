"""The few fixed phrases that a table's language needs. All of them are model-written."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from shoestring.data.facts.words import is_unspaced, split_words

_MIN_COMMON_SHARE = 0.12  # of a text's words, for it to be taken for that language
_MIN_ACCENTED_SHARE = 0.03  # of its letters, for a text in no listed language to be surely not English


@dataclass(frozen=True)
class Language:
    code: str  # empty for a language that is not listed
    name: str  # in English
    decline: str
    question_words: frozenset[str]  # a question may begin with one
    common_words: frozenset[str]  # they say little about a question's subject
    greetings: tuple[str, ...]
    openers: tuple[str, ...]  # a question may follow them
    closers: tuple[str, ...]


def shipped_text(name: str) -> str:
    return (resources.files("shoestring.data.facts") / "texts" / name).read_text(encoding="utf-8")


@functools.cache
def _languages() -> dict[str, Language]:
    return {
        code: Language(
            code,
            entry["name"],
            entry["decline"],
            frozenset(entry["question_words"].split()),
            frozenset(entry["common_words"].split()),
            *(tuple(entry[name]) for name in ("greetings", "openers", "closers")),
        )
        for code, entry in tomllib.loads(shipped_text("languages.toml")).items()
    }


def _common_share(language: Language, words: Sequence[str]) -> float:
    def is_common(word: str) -> bool:
        return word in language.common_words or (is_unspaced(word) and not language.common_words.isdisjoint(word))

    return sum(map(is_common, words)) / max(1, len(words))


def detect_language(texts: Sequence[str]) -> Language:
    """Choose by the share of common words. A language that is not listed gets the English decline and no phrases."""
    words = [word.casefold() for text in texts for word in split_words(text)]
    best = max(_languages().values(), key=lambda language: _common_share(language, words))
    if _common_share(best, words) >= _MIN_COMMON_SHARE:
        return best
    return Language("", "", _languages()["en"].decline, frozenset(), frozenset(), (), (), ())


def is_not_english(text: str) -> bool:
    """Only where that is plain. Names and numbers, as in a table, may be in any language."""
    code = detect_language([text]).code
    letters = [each for each in text if each.isalpha()]
    return code != "en" if code else sum(not each.isascii() for each in letters) > _MIN_ACCENTED_SHARE * len(letters)


def request_for_language(text: str) -> str:
    """The words with which a request in English asks for a reply in that text's language."""
    return f" in {detect_language([text]).name or 'the language of the text'}" if is_not_english(text) else ""
