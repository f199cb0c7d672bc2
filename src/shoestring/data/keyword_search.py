"""BM25 (Robertson & Zaragoza 2009): the search that needs no model. Shapes: N = texts, P = postings."""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from shoestring.data.entities import UNSPACED

_K1 = 1.2
_B = 0.75
_STEM = 5  # characters
_WORD = re.compile(rf"([{UNSPACED}]+)|[^\s\x00-/:-@\[-`{{-\xbf\u2000-\u206f\u3000-\u303f\uff00-\uff0f{UNSPACED}]+")


def _words(text: str) -> Iterator[str]:
    """A long word also counts by its beginning. A script without spaces counts by pairs of characters."""
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text).casefold()):
        word = match[0]
        if match[1]:
            yield from (word[start : start + 2] for start in range(max(1, len(word) - 1)))
        else:
            yield from dict.fromkeys([word, word[:_STEM]])


def _terms(text: str) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of its words, and how often it has each."""
    hashes = np.fromiter((zlib.crc32(word.encode()) for word in _words(text)), np.uint32)
    terms, counts = np.unique(hashes, return_counts=True)
    return terms, counts.astype(np.float32)


class KeywordSearch:
    def __init__(self, texts: Iterable[str]) -> None:
        found = [_terms(text) for text in texts]
        self.size = len(found)
        terms_P = np.concatenate([np.empty(0, np.uint32), *(terms for terms, _ in found)])
        order_P = terms_P.argsort(kind="stable")
        self._terms_P = terms_P[order_P]
        self._texts_P = np.repeat(np.arange(self.size, dtype=np.int32), [len(terms) for terms, _ in found])[order_P]
        counts_P = np.concatenate([np.empty(0, np.float32), *(counts for _, counts in found)])[order_P]
        lengths_N = np.array([counts.sum() for _, counts in found], np.float32)
        relative_N = lengths_N * self.size / max(1.0, float(lengths_N.sum()))
        self._weights_P = counts_P * (_K1 + 1) / (counts_P + _K1 * (1 - _B + _B * relative_N)[self._texts_P])

    def scores(self, query: str) -> np.ndarray:
        """Return [N]. A text that has no word of the query scores 0."""
        scores_N = np.zeros(self.size, np.float32)
        terms = _terms(query)[0]
        for start, stop in zip(*(self._terms_P.searchsorted(terms, side) for side in ("left", "right")), strict=True):
            holders = stop - start
            idf = np.log1p((self.size - holders + 0.5) / (holders + 0.5))
            scores_N[self._texts_P[start:stop]] += idf * self._weights_P[start:stop]
        return scores_N
