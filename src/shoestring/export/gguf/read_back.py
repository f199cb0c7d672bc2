"""The weights in a GGUF file that we wrote, to compare them with the run's."""

from pathlib import Path

import torch
from torch import Tensor

from shoestring.export.tensors import RowReader, Tensors
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import read_gguf
from shoestring.models.gguf.layout import Layout
from shoestring.models.gguf.weights import find_parts, read_floats
from shoestring.nn.weights import Weight


class WrittenWeights:
    def __init__(self, path: Path, config: ModelConfig, exact: Tensors) -> None:
        self._file = read_gguf(path)
        self._layout = Layout(config)
        self._exact = exact

    def __call__(self, weight: Weight) -> RowReader:
        parts = find_parts(self._layout, self._file, weight)
        if all(each.tensor.kind == "F32" for each in parts):
            return self._exact.effective_reader(weight)

        def read(rows: range) -> Tensor:
            read_floats(parts, rows, values := torch.empty(len(rows), *weight.shape[1:]))
            return values

        return read
