"""The weights in a GGUF file that we wrote, in the model's own order again. It undoes `layout.py`."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shoestring.export.gguf.layout import PlacedTensor, placed_tensors
from shoestring.export.tensors import RowReader, Tensors
from shoestring.kernels.frozen import ggml
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import GgufTensor, read_gguf
from shoestring.nn.weights import Weight


def _dequantized(stored: GgufTensor, rows: range) -> Tensor:
    blocks = np.empty((len(rows), stored.row_bytes), np.uint8)
    stored.read_bytes(rows, blocks)
    return ggml.dequantize(stored.kind, torch.from_numpy(blocks.view(np.int8)), stored.shape[-1])


class WrittenWeights:
    def __init__(self, path: Path, config: ModelConfig, exact: Tensors) -> None:
        self._exact = exact
        stored = read_gguf(path).tensors
        # By weight: each tensor that has some of its rows, and which of a stack's experts it is.
        self._places = defaultdict[str, list[tuple[PlacedTensor, GgufTensor, int]]](list)
        for placed in placed_tensors(config, exact.weights):
            if stored[placed.name].kind != "F32":
                for expert, weight in enumerate(placed.weights):
                    self._places[weight.spec.name].append((placed, stored[placed.name], expert))

    def __call__(self, weight: Weight) -> RowReader:
        places = self._places.get(weight.spec.name)
        if not places:
            return self._exact.effective_reader(weight)
        if places[0][0].is_transposed:
            whole = _dequantized(places[0][1], range(weight.shape[1])).T
            return lambda rows: whole[rows.start : rows.stop]

        def read(rows: range) -> Tensor:
            values = torch.empty(len(rows), weight.shape[1])
            for placed, stored, expert in places:
                order = placed.row_order
                wanted = ((order >= rows.start) & (order < rows.stop)).nonzero()[:, 0]
                if len(wanted):
                    first = int(wanted[0])
                    offset = expert * len(order)
                    block = _dequantized(stored, range(offset + first, offset + int(wanted[-1]) + 1))[wanted - first]
                    block = block if placed.columns is None else block[:, placed.columns.argsort()]
                    values[order[wanted] - rows.start] = block
            return values

        return read
