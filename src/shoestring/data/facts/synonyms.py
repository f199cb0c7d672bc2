"""Words of similar meaning, from a model's own input embedding. Shapes: W = words, D = width."""

from collections.abc import Iterable, Sequence

import numpy as np

_REMOVED_DIRECTIONS = 6
_CANDIDATES = 12
_MIN_COSINE = 0.3


def embedding_neighbours(wanted: Iterable[str], words: Sequence[str], vectors_WD: np.ndarray) -> dict[str, list[str]]:
    """Return the nearest other words of each wanted word, the nearest first.

    `words` are the vocabulary's whole words in lower case. `vectors_WD` are their embeddings, which it changes.
    """
    if len(words) <= _CANDIDATES:
        return {}
    vectors_WD -= vectors_WD.mean(0)
    # The strongest directions tell how frequent a word is, not what it means (Mu & Viswanath 2018).
    strongest = np.linalg.eigh(vectors_WD.T @ vectors_WD).eigenvectors[:, -_REMOVED_DIRECTIONS:]
    for chunk in np.array_split(vectors_WD, 16):  # so that no second copy is made
        chunk -= chunk @ strongest @ strongest.T
        chunk /= np.linalg.norm(chunk, axis=1, keepdims=True).clip(min=1e-12)
    rows = {word: row for row, word in enumerate(words)}
    neighbours = {}
    for word in sorted({word.casefold() for word in wanted} & rows.keys()):
        cosines_W = vectors_WD @ vectors_WD[rows[word]]
        nearest = np.argsort(-cosines_W, kind="stable")[: _CANDIDATES + 1]
        neighbours[word] = [words[row] for row in nearest if row != rows[word] and cosines_W[row] >= _MIN_COSINE]
    return neighbours
