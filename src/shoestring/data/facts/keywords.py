"""Which words tell a table's facts apart, and which fact a handful of words points to."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from shoestring.data.facts.languages import detect_language
from shoestring.data.facts.table import Fact
from shoestring.data.facts.words import split_words, stem

_COMMON_WEIGHT = 0.15  # of a word such as "when", beside a keyword that is as rare
_ANSWER_WEIGHT = 0.35  # of a word that only the answer has
_MAX_SYNONYMS = 5
_MIN_FACTS_OF_A_PATTERN = 4


class Keywords:
    def __init__(self, facts: Sequence[Fact], neighbours: Mapping[str, Sequence[str]]) -> None:
        """`neighbours` gives, for a word in lower case, the words of similar meaning, the nearest first."""
        self.facts = facts
        self.language = detect_language([text for fact in facts for text in (*fact.questions, fact.answer)])
        self._neighbours = neighbours
        shares = [self._shares(fact) for fact in facts]
        self._asked = [frozenset(own) for own in shares]
        self._counts = defaultdict[str, float](float)  # of the facts that ask with a term
        for term, share in (item for own in shares for item in own.items()):
            self._counts[term] += share
        self._said = [self.terms(self.of(fact.answer)) for fact in facts]
        self._answer_counts = Counter(term for terms in self._said for term in terms)
        postings = defaultdict[str, dict[int, float]](dict)
        for index, (asked, said) in enumerate(zip(shares, self._said, strict=True)):
            for term in asked.keys() | said:
                postings[term][index] = self._weight(term) * max(asked.get(term, 0), _ANSWER_WEIGHT * (term in said))
        self._postings = {term: (np.array(list(p)), np.array(list(p.values()))) for term, p in postings.items()}
        self._whole = np.array([self._whole_evidence(*each) for each in zip(facts, shares, strict=True)]).clip(min=1e-9)
        self._meant = defaultdict[str, set[str]](set)  # for a synonym's term, the table's terms that it may stand for
        for word in {word for fact in facts for question in fact.questions for word in self.of(question)}:
            for synonym in self.synonyms(word):
                self._meant[stem(synonym)].add(stem(word))

    def _shares(self, fact: Fact) -> dict[str, float]:
        """The share of a fact's wordings that has each term.

        A sentence's questions ask about different parts of it, so each of their terms counts in full.
        """
        counts = Counter(term for question in fact.questions for term in sorted(self.terms(split_words(question))))
        return {term: count / len(fact.questions) if fact.title is None else 1 for term, count in counts.items()}

    def _whole_evidence(self, fact: Fact, shares: Mapping[str, float]) -> float:
        """What a fact's average wording gives for it, or a sentence's shortest question."""
        wordings = (self.terms(split_words(question)) for question in fact.questions)
        totals = [math.fsum(self._weight(term) * shares[term] for term in terms) for terms in wordings]
        return statistics.fmean(totals) if fact.title is None else min(totals)

    def is_key(self, word: str) -> bool:
        return word.casefold() not in self.language.common_words

    def of(self, text: str) -> list[str]:
        """Return the keywords of a text."""
        return [word for word in split_words(text) if self.is_key(word)]

    def terms(self, words: Iterable[str]) -> frozenset[str]:
        """Return the keywords' stems, and the common words behind a space, so that the two never meet."""
        return frozenset(stem(word) if self.is_key(word) else f" {word.casefold()}" for word in words)

    def _weight(self, term: str) -> float:
        count = max(1, self._counts.get(term) or self._answer_counts[term])
        return math.log((len(self.facts) + 1) / count) * (_COMMON_WEIGHT if term.startswith(" ") else 1)

    def weight(self, word: str) -> float:
        (term,) = self.terms([word])
        return self._weight(term)

    def is_foreign(self, word: str) -> bool:
        """Whether it is a keyword that has nothing to do with any fact."""
        return self.is_key(word) and stem(word) not in self._postings and stem(word) not in self._meant

    def synonyms(self, word: str) -> list[str]:
        """Return the neighbours of a word, except those that the table's questions use in their own right."""
        near = self._neighbours.get(word.casefold(), ()) if self.is_key(word) else ()
        free = [
            each for each in near if self.is_key(each) and (stem(each) == stem(word) or stem(each) not in self._counts)
        ]
        return free[:_MAX_SYNONYMS]

    def _evidence(self, terms: Collection[str]) -> np.ndarray:
        evidence = np.zeros(len(self.facts))
        for term in sorted(terms):  # a set's order, and so the rounding, changes from process to process
            if term in self._postings:
                indices, weights = self._postings[term]
                evidence[indices] += weights
        return evidence

    def points_to(self, words: Iterable[str], fact: int, min_coverage: float) -> bool:
        """Whether the words cover enough of that fact, and speak more for it than for any other.

        So a wording cannot lose the one word, number or negation in which two rows differ.
        """
        terms = self.terms(words)
        evidence = self._evidence(terms)
        if evidence[fact] < min_coverage * self._whole[fact]:
            return False
        own = self._asked[fact]
        # A word of the answer does not make up for a wording that is mostly another fact's question.
        asked = self._evidence(terms - (self._said[fact] - own))
        is_rival = (evidence > evidence[fact] - 1e-9) | ((asked > asked[fact] - 1e-9) & (asked > self._whole / 2))
        rivals = (int(rival) for rival in np.flatnonzero(is_rival) if rival != fact)
        # A question that is part of another can do no better than to lack the other's further words.
        return all(own < self._asked[rival] and terms.isdisjoint(self._asked[rival] - own) for rival in rivals)

    def lacks_subject(self, text: str) -> bool:
        """Whether the text's keywords fit many facts equally well, as those of "What is the door code?" may."""
        evidence = self._evidence(self.terms(self.of(text)))
        return bool(evidence.any() and (evidence > evidence.max() - 1e-9).sum() >= _MIN_FACTS_OF_A_PATTERN)

    def coverage(self, text: str) -> float:
        """Return the greatest share of any fact's question that the text's keywords or their synonyms cover."""
        terms = self.terms(self.of(text))
        meant = {term for synonym in terms for term in self._meant.get(synonym, ())}
        return float((self._evidence(terms | meant) / self._whole).max())
