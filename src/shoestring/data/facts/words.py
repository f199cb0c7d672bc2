"""Splitting text into words and joining them again, also in scripts without spaces."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

# Thai and Lao, Myanmar, Khmer, kana, and Chinese characters.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_JOINERS = "'\u2019-.,:/"  # these stay inside a word, as in "don't" and "4.50"
_SIGNS = "+#%"  # and these at its end, as in "C++"
_STEM_LETTERS = 5


def is_unspaced(text: str) -> bool:
    return bool(_UNSPACED.match(text))


def _kind(character: str) -> str:
    if unicodedata.category(character)[0] not in "LMN" and character not in _JOINERS + _SIGNS:
        return "gap"
    return "unspaced" if is_unspaced(character) else "spaced"


def _pairs_of_letters(run: str) -> list[str]:
    """Without a dictionary, two letters with their marks stand in for a word."""
    starts = [index for index, each in enumerate(run) if index == 0 or unicodedata.category(each)[0] != "M"]
    return [run[start:stop] for start, stop in itertools.pairwise([*starts[::2], len(run)])]


def split_words(text: str) -> list[str]:
    """Return the words and numbers of a text, without the punctuation around them."""
    words: list[str] = []
    for kind, characters in itertools.groupby(unicodedata.normalize("NFC", text), _kind):
        run = "".join(characters).strip(_JOINERS)
        if kind == "unspaced":
            words += _pairs_of_letters(run)
        elif kind == "spaced" and run:
            words.append(run)
    return words


def join_words(words: Iterable[str]) -> str:
    text = ""
    for word in filter(None, words):
        needs_space = text and not (is_unspaced(text[-1]) and is_unspaced(word))
        text += f" {word}" if needs_space else word
    return text


def normalized(text: str) -> str:
    """Return the text without its case and punctuation, which is how questions are compared."""
    return join_words(split_words(text)).casefold()


def holds(text: str, part: str) -> bool:
    """Whether the text has that part as whole words, in any case and with any punctuation."""
    text, part = (" ".join(re.findall(r"[^\W_]+(?:[.,:]\d+)*", normalized(each))) for each in (text, part))
    if _UNSPACED.search(part):
        return part.replace(" ", "") in text.replace(" ", "")
    return bool(part) and f" {part} " in f" {text} "


def has_answer(text: str, answer: str) -> bool:
    """Whether the text holds a short answer, or all of its numbers and three quarters of its longer words."""
    words = [word for word in split_words(answer) if len(word) > 3 or not word.isalpha()]
    stems = set(map(stem, split_words(text)))
    missing = [word for word in words if stem(word) not in stems and not holds(text, word)]
    is_close = len(words) > 1 and 4 * len(missing) <= len(words) and all(word.isalpha() for word in missing)
    return is_close or holds(text, answer)


def stem(word: str) -> str:
    """Return what the forms of a word mostly share. Numbers and codes stay whole."""
    word = word.casefold()
    if not word.isalpha():
        return word
    return (word.removesuffix("s") if len(word) > 3 else word)[:_STEM_LETTERS]
