"""Scores of rankings, of sets and of numbers. Shapes: N = items that are ranked."""

import statistics
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_DISCOUNTS = 1 / np.log2(np.arange(2, 12))  # of the first ten ranks


class Ranking(NamedTuple):
    """Of one query."""

    first: int  # the item that comes first
    rank: int  # of the first relevant one, from 1
    ndcg_at_10: float
    loss: float  # the cross-entropy of the best relevant item against all the others


def ranking_of(logits_N: np.ndarray, is_relevant_N: np.ndarray) -> Ranking:
    """In a tie the relevant item comes last, so that a search which tells nothing apart scores nothing."""
    best = np.sort(logits_N[is_relevant_N])[::-1][: len(_DISCOUNTS)]
    others = logits_N[~is_relevant_N]
    ranks = np.arange(1, len(best) + 1) + (others >= best[:, None]).sum(1)
    gain = _DISCOUNTS[ranks[ranks <= len(_DISCOUNTS)] - 1].sum()
    first = np.where(is_relevant_N == (ranks[0] == 1), logits_N, -np.inf).argmax()
    loss = np.logaddexp.reduce(others.astype(np.float64) - best[0], initial=0)
    return Ranking(int(first), int(ranks[0]), float(gain / _DISCOUNTS[: len(best)].sum()), float(loss))


def ranking_scores(rankings: Sequence[Ranking]) -> dict[str, float]:
    return {
        "recall_at_1": statistics.fmean(each.rank == 1 for each in rankings),
        "mrr": statistics.fmean(1 / each.rank for each in rankings),
        "ndcg_at_10": statistics.fmean(each.ndcg_at_10 for each in rankings),
    }


def _ranks(values: Sequence[float]) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: np.ndarray = (counts.cumsum() - (counts - 1) / 2)[inverse]
    return ranks


def spearman(expected: Sequence[float], found: Sequence[float]) -> float:
    """It is 0 if either has only one value."""
    ranks = _ranks(expected), _ranks(found)
    return float(np.corrcoef(ranks)[0, 1]) if all(each.std() for each in ranks) else 0.0


@dataclass
class SetCounts:
    """For the micro-averaged F1 of sets, such as each text's entities or labels."""

    expected: int = 0
    found: int = 0
    right: int = 0

    def add(self, expected: Set[Hashable], found: Set[Hashable]) -> None:
        self.expected += len(expected)
        self.found += len(found)
        self.right += len(expected & found)

    def scores(self) -> dict[str, float]:
        return {
            "f1": 2 * self.right / max(1, self.expected + self.found),
            "precision": self.right / max(1, self.found),
            "recall": self.right / max(1, self.expected),
        }
