"""The keyword lookup that a fine-tune is compared with: the nearest question by TF-IDF.

It counts the 3 to 5 character n-grams of each word, so it works in any script and forgives typos.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

_NGRAM_SIZES = (3, 4, 5)


def _ngrams(text: str) -> Counter[str]:
    padded = [f" {word} " for word in text.lower().split()]
    return Counter(
        word[start : start + size] for word in padded for size in _NGRAM_SIZES for start in range(len(word) - size + 1)
    )


class Lookup:
    """Equals scikit-learn's `TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._size = len(texts)
        frequencies = Counter(ngram for text in texts for ngram in _ngrams(text))
        self._idf = {ngram: 1 + math.log((1 + len(texts)) / (1 + count)) for ngram, count in frequencies.items()}
        postings = defaultdict[str, dict[int, float]](dict)
        for index, text in enumerate(texts):
            for ngram, weight in self._vector(text).items():
                postings[ngram][index] = weight
        self._postings = {
            ngram: (np.array(list(weights)), np.array(list(weights.values()))) for ngram, weights in postings.items()
        }

    def _vector(self, text: str) -> dict[str, float]:
        known = ((ngram, count) for ngram, count in _ngrams(text).items() if ngram in self._idf)
        weights = {ngram: (1 + math.log(count)) * self._idf[ngram] for ngram, count in known}
        norm = math.hypot(*weights.values())
        return {ngram: weight / norm for ngram, weight in weights.items()}

    def similarities(self, query: str) -> np.ndarray:
        """Return the cosine of the query with each text."""
        cosines = np.zeros(self._size)
        for ngram, weight in self._vector(query).items():
            indices, weights = self._postings[ngram]
            cosines[indices] += weight * weights
        return cosines

    def nearest(self, query: str) -> int | None:
        """Return the index of the most similar text, or None if no text has anything in common with the query."""
        cosines = self.similarities(query)
        return int(cosines.argmax()) if cosines.any() else None
