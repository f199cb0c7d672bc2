"""A saved model's weights as they are shipped, a block of rows at a time, with adapters and factors multiplied out."""

import math
from collections.abc import Iterator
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


def rounded(block: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    result = block.to(dtype)
    if not all(map(math.isfinite, result.aminmax())):
        raise InputError(f"{name} has values that {str(dtype).removeprefix('torch.')} cannot hold.\nUse --quant f32.")
    return result


class Tensors:
    def __init__(self, saved: ModelFiles) -> None:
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

    def _factors(self, weight: Weight) -> tuple[Tensor, Tensor] | None:
        """Two matrices whose product is what the adapter adds."""
        lora = self._config.lora
        specs = [self._store.specs.get(name) for name in adapter_names(weight.spec.name)]
        if lora is None or None in specs:
            return None
        a, b = (self._store.read(spec, spec.rows) for spec in specs if spec)
        b.mul_(lora.alpha / lora.rank)
        return (a.T, b.T) if self.is_transposed(weight) else (b, a)

    def blocks(self, weight: Weight, multiple: int = 1) -> Iterator[Tensor]:
        """Each has a multiple of that many rows, and may be overwritten."""
        spec = weight.spec
        factors = self._factors(weight)
        height = max(1, _BLOCK_BYTES // spec.row_bytes // multiple) * multiple
        if factored := self._factored.get(spec.name):
            yield from self._multiplied_out(factored, height, transposed=self.is_transposed(weight))
            return
        for start in range(0, spec.shape[0], height):
            block = self._store.read(spec, spec.rows[start : start + height])
            yield block.addmm_(factors[0][start : start + height], factors[1]) if factors else block

    def _multiplied_out(self, factored: Factored, height: int, *, transposed: bool) -> Iterator[Tensor]:
        u, s, v = (self._store.read(weight.spec, weight.spec.rows) for weight in factored.triple)
        left, right = (v.T, u.mul_(s).T) if transposed else (u.mul_(s), v)
        rows = columns = torch.empty(0, dtype=torch.long)
        values = torch.empty(0)
        if part := factored.sparse:
            values = self._store.read(part.spec, part.spec.rows).view(-1)
            places = torch.arange(len(u)).repeat_interleave(part.spec.shape[1]), factored.places().view(-1).long()
            rows, columns = places[::-1] if transposed else places
        for start in range(0, len(left), height):
            inside = (rows >= start) & (rows < start + height)
            block = left[start : start + height] @ right
            yield block.index_put_((rows[inside] - start, columns[inside]), values[inside], accumulate=True)

    def scale(self, matrix: Weight) -> float:
        weight_cache = WeightCache(self._store)
        weight_cache.hold = False
        return ternary_scale(matrix, weight_cache)

    def codes(self, matrix: Weight, scale: float, multiple: int = 1) -> Iterator[Tensor]:
        """Blocks of ternary weights plus one, rounded as in training."""
        for block in self.blocks(matrix, multiple):
            ternarize(block, scale, codes := empty(*block.shape, dtype=torch.int8))
            yield codes

    def effective_blocks(self, weight: Weight, multiple: int = 1) -> Iterator[Tensor]:
        """As `blocks`, with ternary weights rounded as the forward pass rounds them."""
        if self._config.fully_ternary and not weight.is_vector:
            return map(round_groups, self.blocks(weight, multiple))
        if self.is_ternary(weight):
            scale = self.scale(weight)
            return (codes.float().sub_(1).mul_(scale) for codes in self.codes(weight, scale, multiple))
        return self.blocks(weight, multiple)

    def close(self) -> None:
        self._store.close()
