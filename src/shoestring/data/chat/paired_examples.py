"""A file of tokens in which each record is two examples, as `examples.py` stores them.

The second may be a sequence too, such as a rejected answer, or any numbers that go with the first.
"""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from shoestring.data.chat.examples import LAST, SUPERVISED, WORD, Examples, example_bounds
from shoestring.data.sampling.batches import Overlong


def as_example(values: Iterable[int]) -> list[int]:
    *first, last = values
    return [*first, last | SUPERVISED | LAST]


@functools.lru_cache(maxsize=16)  # of the shards in use
def _bounds(file: "PairedExamples") -> np.ndarray:
    """For each record that is usable: where it starts, where its second example does, and where it stops."""
    starts, _, stops = example_bounds(file.path)
    return np.stack([starts[::2], starts[1::2], stops[1::2]])[:, file.usable_R]


class PairedExamples(Examples):
    def __init__(self, path: Path, seq: int, *, skips: bool, are_both_sequences: bool = False) -> None:
        self.path = path
        self.seq = seq
        starts, firsts, stops = example_bounds(path)
        lengths_R2 = (stops - starts - 1).reshape(-1, 2)[:, : 1 + are_both_sequences]
        self.usable_R = usable = (lengths_R2.max(1, initial=0) if skips else (firsts - starts)[::2]) <= seq
        self.lengths_R = np.minimum(lengths_R2[usable], seq).sum(1)
        self.samples = int(usable.sum())
        self.tokens = int(self.lengths_R.sum())
        cut = int((lengths_R2[usable] > seq).any(1).sum())
        self.overlong = Overlong(cut, int((~usable).sum()), int(lengths_R2.max(initial=0)))
        self.longest = int(self.lengths_R.max(initial=0))

    def examples(self, index: int) -> Sequence[np.ndarray]:
        start, second, stop = map(int, _bounds(self)[:, index])
        words = np.fromfile(self.path, WORD, stop - start, offset=start * WORD.itemsize)
        return np.split(words, [second - start])
