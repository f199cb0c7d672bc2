"""Other wordings of a question, made by dropping, swapping and adding words."""

import random
from collections.abc import Sequence

from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.words import is_unspaced, join_words, split_words, stem

_COMMON_DROPS = (0.0, 0.2, 0.5, 0.9)  # a wording loses one of these shares of its common words
_KEYWORD_DROPS = (0.0, 0.2, 0.4, 0.6)
_FOREIGN_WORDS = (0, 0, 1, 1, 2)  # a wording gains one of these counts
_MIN_COVERAGE = 0.25
_TRIES = 8
# Each of these is the chance of that change.
_ANSWER_WORD = 0.3
_OTHER_FRAME = 0.55
_SYNONYM = 0.35
_SHUFFLE = 0.3
_TYPO = 0.12
_OPENER = 0.3
_ASIDE = 0.12
_GREETING = 0.06
_CLOSER = 0.08


def _with_typo(word: str, rng: random.Random) -> str:
    at = rng.randrange(1, len(word) - 1)
    before, letter, following, rest = word[:at], word[at], word[at + 1], word[at + 2 :]
    return before + rng.choice([following, following + letter, letter + letter + following]) + rest


def _insert(words: list[str], word: str, rng: random.Random) -> None:
    words.insert(rng.randint(0, len(words)), word)


class Noise:
    """Facts, declines and replayed prompts all get this noise, or the model would learn that noise means a fact."""

    def __init__(self, keywords: Keywords, other_questions: Sequence[str]) -> None:
        """`other_questions` lend their sentence frames, and words that the table does not know."""
        self._keywords = keywords
        own_questions = [question for fact in keywords.facts for question in fact.questions]
        self._frames = [split_words(question) for question in (*own_questions, *other_questions)]
        asides = (
            [word for word in frame if not keywords.is_key(word) or keywords.is_foreign(word)] for frame in self._frames
        )
        self._asides = [aside for aside in asides if len(aside) > 3]
        words = {word.lower() for question in other_questions for word in split_words(question)}
        self.foreign_words = sorted(word for word in words if keywords.is_foreign(word) and not word[0].isdigit())

    def reword_fact(self, question: str, fact: int, rng: random.Random) -> str:
        """Return a wording that still points to that fact. If none is found, the question's words stay as they are."""
        keywords = self._keywords
        answer_words = [word for word in keywords.of(keywords.facts[fact].answer) if not word[0].isdigit()]
        for _ in range(_TRIES):
            drop = rng.choice(_KEYWORD_DROPS)
            words = [word for word in split_words(question) if not keywords.is_key(word) or rng.random() >= drop]
            while answer_words and rng.random() < _ANSWER_WORD:
                _insert(words, rng.choice(answer_words), rng)
            words = self._rearranged(words, rng)
            if keywords.points_to(words, fact, _MIN_COVERAGE):
                return self._typed([self._synonym(word, rng) for word in words], rng)
        return self._typed(split_words(question) or [question], rng)

    def reword(self, prompt: str, rng: random.Random) -> str:
        """Return a wording of a prompt that is not in the table. It keeps all the keywords."""
        return self._typed(self._rearranged(split_words(prompt), rng), rng)

    def retype(self, prompt: str, rng: random.Random) -> str:
        """Return the prompt as someone else might type it, with its words in their order."""
        return self._typed(self._opened(prompt.rstrip("?.!").split(), rng), rng)

    def _synonym(self, word: str, rng: random.Random) -> str:
        synonyms = self._keywords.synonyms(word)
        return rng.choice(synonyms) if synonyms and rng.random() < _SYNONYM else word

    def _rearranged(self, words: list[str], rng: random.Random) -> list[str]:
        is_key = self._keywords.is_key
        if rng.random() < _SHUFFLE:
            places = [index + rng.uniform(0, 4) for index in range(len(words))]
            words = [word for _, word in sorted(zip(places, words, strict=True))]
        if rng.random() < _OTHER_FRAME:
            return self._in_other_frame([word for word in words if is_key(word)], rng)
        drop = rng.choice(_COMMON_DROPS)
        words = [word for word in words if is_key(word) or rng.random() >= drop]
        for _ in range(rng.choice(_FOREIGN_WORDS) if self.foreign_words else 0):
            _insert(words, rng.choice(self.foreign_words), rng)
        return self._opened(words, rng)

    def _in_other_frame(self, keywords: list[str], rng: random.Random) -> list[str]:
        """Put the keywords in the places of another question's keywords."""
        frame = rng.choice(self._frames)
        slots = [index for index, word in enumerate(frame) if self._keywords.is_key(word)] or [len(frame)]
        chosen = sorted((rng.sample(slots, len(slots)) * len(keywords))[: len(keywords)])
        words: list[str] = []
        for index, word in enumerate([*frame, ""]):
            placed = [keyword for keyword, slot in zip(keywords, chosen, strict=True) if slot == index]
            stays = word and (index not in slots or self._keywords.is_foreign(word))
            words += placed or ([word] if stays else [])
        return words

    def _opened(self, words: list[str], rng: random.Random) -> list[str]:
        openers = self._keywords.language.openers
        return [*rng.choice(openers).split(), *words] if openers and rng.random() < _OPENER else words

    def _typed(self, words: list[str], rng: random.Random) -> str:
        """Add a typo, a greeting, thanks, and other case and punctuation."""
        language = self._keywords.language
        if self._asides and rng.random() < _ASIDE:
            aside = rng.choice(self._asides)
            words = rng.choice([aside + words, words + aside])
        words = [word.lower() if word.istitle() and rng.random() < 0.7 else word for word in words]
        long_words = [index for index, word in enumerate(words) if len(word) > 4 and word.isalpha()]
        if long_words and rng.random() < _TYPO:
            index = rng.choice(long_words)
            typo = _with_typo(words[index], rng)
            if stem(typo) == stem(words[index]) or self._keywords.is_foreign(typo):
                words[index] = typo
        if language.greetings and rng.random() < _GREETING:
            words.insert(0, rng.choice(language.greetings))
        if language.closers and rng.random() < _CLOSER:
            words.append(rng.choice(language.closers))
        text = join_words(words)
        marks = ("", "\uff1f", "\u3002") if is_unspaced(text[-1:]) else ("", "", "?", "?", ".")
        return rng.choice([text.lower(), text[:1].upper() + text[1:]]) + rng.choice(marks)
