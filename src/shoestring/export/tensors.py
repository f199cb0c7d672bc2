"""A saved model's weights as they are shipped, a block of rows at a time, with adapters and factors multiplied out."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shoestring.errors import InputError
from shoestring.kernels.buffers import empty
from shoestring.kernels.products.ternary import ternarize
from shoestring.models.build import build_model
from shoestring.models.loading import adopt_weights
from shoestring.models.saved import ModelFiles
from shoestring.nn.lora import adapter_names
from shoestring.nn.low_rank import Factored
from shoestring.nn.ternary import round_groups, ternary_scale
from shoestring.nn.weights import Weight, WeightCache
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec

_BLOCK_BYTES = 2**21

Contents = tuple[list[Spec], Iterator[Tensor]]  # of some tensors of a file, in blocks
RowReader = Callable[[range], Tensor]  # gives those rows of a weight, which may be overwritten


def rounded(block: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    result = block.to(dtype)
    if not all(map(math.isfinite, result.aminmax())):
        raise InputError(f"{name} has values that {str(dtype).removeprefix('torch.')} cannot hold.\nUse --quant f32.")
    return result


def block_rows(weight: Weight) -> int:
    """How many of its rows to work on at once."""
    return max(1, _BLOCK_BYTES // weight.spec.row_bytes)


class Tensors:
    def __init__(self, saved: ModelFiles) -> None:
        self._scales: dict[str, float] = {}
        self._config = saved.config
        self._store = Store()
        model = build_model(replace(saved.config, ggml_types={}))  # a GGUF base is read as floats
        everything = model.weights
        self.weights = build_model(saved.config.standard).weights
        self._factored = {each.matrix.spec.name: each for each in model.factored}
        self.adapters = [weight for weight in everything if saved.config.lora and not weight.frozen]
        adopt_weights(everything, saved.files, saved.config, self._store, saved.name)
        self._store.place(set(self._store.specs), window=0)

    def is_ternary(self, weight: Weight) -> bool:
        return self._config.ternary and weight.role == "matrix"

    def is_transposed(self, weight: Weight) -> bool:
        """Whether it is held as [inputs, outputs]."""
        return self._config.stores_transposed and weight.role == "matrix"

    def reader(self, weight: Weight, adapter_dtype: torch.dtype = torch.float32) -> RowReader:
        """Its adapter is rounded to that type before it is added."""
        if factored := self._factored.get(weight.spec.name):
            return self._multiplied_out(factored, transposed=self.is_transposed(weight))
        lora = self._config.lora
        specs = [self._store.specs.get(name) for name in adapter_names(weight.spec.name)]
        if lora is None or None in specs:
            return functools.partial(self._store.read, weight.spec)
        a, b = (self._store.read(spec, spec.rows).to(adapter_dtype).float() for spec in specs if spec)
        b.mul_(lora.alpha / lora.rank)
        left, right = (a.T, b.T) if self.is_transposed(weight) else (b, a)
        return lambda rows: self._store.read(weight.spec, rows).addmm_(left[rows.start : rows.stop], right)

    def blocks(self, weight: Weight) -> Iterator[Tensor]:
        read = self.reader(weight)
        height = block_rows(weight)
        for start in range(0, weight.shape[0], height):
            yield read(weight.spec.rows[start : start + height])

    def _multiplied_out(self, factored: Factored, *, transposed: bool) -> RowReader:
        u, s, v = (self._store.read(weight.spec, weight.spec.rows) for weight in factored.triple)
        left, right = (v.T, u.mul_(s).T) if transposed else (u.mul_(s), v)
        rows = columns = torch.empty(0, dtype=torch.long)
        values = torch.empty(0)
        if part := factored.sparse:
            values = self._store.read(part.spec, part.spec.rows).view(-1)
            places = torch.arange(len(u)).repeat_interleave(part.spec.shape[1]), factored.places().view(-1).long()
            rows, columns = places[::-1] if transposed else places

        def read(wanted: range) -> Tensor:
            inside = (rows >= wanted.start) & (rows < wanted.stop)
            block = left[wanted.start : wanted.stop] @ right
            return block.index_put_((rows[inside] - wanted.start, columns[inside]), values[inside], accumulate=True)

        return read

    def scale(self, matrix: Weight) -> float:
        if matrix.spec.name not in self._scales:
            weight_cache = WeightCache(self._store)
            weight_cache.hold = False
            self._scales[matrix.spec.name] = ternary_scale(matrix, weight_cache)
        return self._scales[matrix.spec.name]

    def codes(self, matrix: Weight, block: Tensor) -> Tensor:
        """Rows of the matrix as ternary weights plus one, rounded as in training."""
        ternarize(block, self.scale(matrix), codes := empty(*block.shape, dtype=torch.int8))
        return codes

    def effective_reader(self, weight: Weight) -> RowReader:
        """With ternary weights rounded as the forward pass rounds them."""
        read = self.reader(weight)
        if self._config.fully_ternary and not weight.is_vector:
            return lambda rows: round_groups(read(rows))
        if self.is_ternary(weight):
            return lambda rows: self.codes(weight, read(rows)).float().sub_(1).mul_(self.scale(weight))
        return read

    def close(self) -> None:
        self._store.close()
