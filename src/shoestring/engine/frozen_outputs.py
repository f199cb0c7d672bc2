"""What the frozen first stages gave for each sample, kept for the epochs that follow.

A causal model's output at a token depends only on the tokens up to it. So it is kept in blocks, each under a hash of
all the tokens up to the block's end, and samples that begin alike share their first blocks.

Shapes: T = tokens of a micro-batch, S = of a sample, D = width.
"""

from collections.abc import Iterator

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoestring.data.sampling.batches import PackedBatch
from shoestring.kernels.buffers import empty
from shoestring.planning.plan import KEPT_BLOCK_TOKENS


def _blocks(packed: PackedBatch) -> Iterator[tuple[int, np.ndarray]]:
    """Each block's key, and where its tokens lie in the micro-batch."""
    for sample, indices_S in zip(packed.samples, packed.token_indices(), strict=True):
        digest = xxhash.xxh3_128()
        for start in range(0, len(indices_S), KEPT_BLOCK_TOKENS):
            digest.update(sample.ids_S[start : start + KEPT_BLOCK_TOKENS].tobytes())
            yield digest.intdigest(), indices_S[start : start + KEPT_BLOCK_TOKENS]


class FrozenOutputs:
    def __init__(self, size: int, width: int) -> None:
        """It never holds more than `size` bytes."""
        self._rows = empty(size // (4 * width), width)
        self._starts: dict[int, int] = {}  # of each block among the rows
        self._used = 0

    def get(self, packed: PackedBatch) -> Tensor | None:
        rows_T = np.empty(len(packed.ids_T), np.int64)
        for key, indices in _blocks(packed):
            if key not in self._starts:
                return None
            rows_T[indices] = self._starts[key] + np.arange(len(indices))
        return torch.index_select(self._rows, 0, torch.from_numpy(rows_T), out=empty(len(rows_T), self._rows.shape[1]))

    def put(self, packed: PackedBatch, x_TD: Tensor) -> None:
        for key, indices in _blocks(packed):
            stop = self._used + len(indices)
            if key not in self._starts and stop <= len(self._rows):
                torch.index_select(x_TD, 0, torch.from_numpy(indices), out=self._rows[self._used : stop])
                self._starts[key] = self._used
                self._used = stop
