"""Ternary weights and int8 activations, with straight-through gradients (BitNet b1.58, Ma et al. 2024).

Shapes: T = tokens, K = inputs, N = outputs, R = rows of one tile.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import is_native
from shoestring.kernels.products import blocked, hadamard, ternary
from shoestring.kernels.products.arithmetic import Arithmetic, IntegerArithmetic
from shoestring.nn.linear import (
    DenseLinear,
    Extended,
    Linear,
    LinearBytes,
    PrequantizedInput,
    SavedInput,
    float_gradients,
)
from shoestring.nn.weights import Weight, WeightCache

FLOOR = 1e-5  # of both scales


def ternary_scale(matrix: Weight, weight_cache: WeightCache) -> float:
    total = sum(ternary.absolute_sum(weight_cache.value(matrix, rows)) for rows in matrix.spec.tiles)
    return max(total / math.prod(matrix.spec.shape), FLOOR)


@dataclass(frozen=True)
class Rounding:
    """Of a linear's input."""

    bits: int = 8
    turned: bool = False  # by the Hadamard transform, first


PLAIN = Rounding()


class TernaryLinear(Linear):
    """One scale a matrix and one a token. The forward product is exact.

    In integer arithmetic the output's gradient is rounded too: to 8 bits a token for the input's
    gradient, and for the weight's as the arithmetic rounds gradients.
    """

    def __init__(self, weights: Sequence[Weight], arithmetic: Arithmetic, rounding: Rounding = PLAIN) -> None:
        super().__init__(weights)
        self.arithmetic = arithmetic
        self.integer_gradients = isinstance(arithmetic, IntegerArithmetic)
        self.rounding = rounding
        self._groups = 1
        self._in_bytes = isinstance(arithmetic, IntegerArithmetic) and arithmetic.gradient_form == blocked.INT8

    def memory(self, tokens: int) -> LinearBytes:
        size = self.outputs * self.inputs
        x_bytes = 4 * tokens * self.inputs
        work = x_bytes + (tokens * self.outputs + 512 * self.inputs if self.integer_gradients else 0)
        if self._in_bytes:
            work = max(work, self.arithmetic.backward.right_bytes(tokens, self.inputs) + x_bytes * (not is_native()))
        if not self.integer_gradients:
            work += x_bytes + DenseLinear(self.matrices, self.arithmetic).memory(tokens).work  # x as floats
        if not is_native():
            work += 4 * size + 4 * tokens * max(self.inputs, self.outputs)
        work += x_bytes * (self.rounding != PLAIN)
        packed = ternary.packed_bytes(self.outputs, self.inputs, self._groups) + 4 * self.outputs * self._groups
        turned = ternary.packed_bytes(self.inputs, self.outputs) if self.integer_gradients else 4 * size
        return LinearBytes(tokens * (self.inputs + 8), work, size + packed + turned, packed)

    def _round(self, weight_cache: WeightCache) -> tuple[Tensor, Tensor]:
        """The codes of all the matrices, and each output's scale."""
        codes_NK = empty(self.outputs, self.inputs, dtype=torch.int8)
        scales_N = empty(self.outputs)
        for weight, rows, columns in self.tiles():
            if rows.start == 0:
                scale = ternary_scale(weight, weight_cache)
            ternary.ternarize(weight_cache.value(weight, rows), scale, codes_NK[columns])
            scales_N[columns] = scale
        return codes_NK, scales_N

    def _rounded(self, weight_cache: WeightCache) -> tuple[Tensor, Tensor]:
        return weight_cache.derived((self, "codes"), lambda: self._round(weight_cache))

    def _pack(self, weight_cache: WeightCache) -> tuple[ternary.TernaryMatrix, Tensor]:
        """The codes themselves are kept only if a backward pass follows."""
        codes_NK, scales = (
            self._rounded(weight_cache)
            if weight_cache.recomputing and self.integer_gradients
            else self._round(weight_cache)
        )
        return ternary.pack(codes_NK, groups=self._groups), scales

    def prepare(self, x_TK: Tensor) -> SavedInput:
        if self.rounding == PLAIN:
            return ternary.quantize(x_TK, floor=FLOOR)
        return hadamard.rounded(x_TK, turned=self.rounding.turned, bits=self.rounding.bits, floor=FLOOR)

    def prequantized(self) -> PrequantizedInput | None:
        return PrequantizedInput(FLOOR) if self.rounding == PLAIN else None

    def forward(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor | None = None) -> Tensor:
        packed, scales = weight_cache.derived((self, "packed"), lambda: self._pack(weight_cache))
        return ternary.product(ternary.Quantized(*saved), packed, scales, onto_TN)

    def forward_onto(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor) -> Tensor:
        return self.forward(saved, weight_cache, onto_TN)

    def _as_floats(self, weight: Weight, rows: range, columns: slice, weight_cache: WeightCache) -> Any:
        """A tile as the forward pass had it, in the arithmetic's form."""
        codes_NK, scales_N = self._rounded(weight_cache)
        w_NK = weight_cache.derived(
            (self, "floats"), lambda: ternary.as_floats(codes_NK).sub_(1).mul_(scales_N[:, None])
        )
        return self.arithmetic.backward.right(w_NK[columns])

    def _weight_gradients(self, x: ternary.Quantized, dy_TN: Tensor, weight_cache: WeightCache) -> None:
        packed = blocked.repack(x.values_TK[:, : self.inputs], x.scales_T) if self._in_bytes else None
        for weight, rows, columns in self.tiles():
            with weight_cache.gradient(weight, rows) as (dw_RK, begun):
                if packed:
                    blocked.multiply(dy_TN[:, columns].T, packed, dw_RK, dw_RK if begun else None)
                else:
                    ternary.weight_gradient(dy_TN[:, columns], x, dw_RK, accumulate=begun)

    def _gradients(self, x: ternary.Quantized, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        if not self.integer_gradients:
            x_TK = ternary.as_floats(x.values_TK[:, : self.inputs]).mul_(x.scales_T[:, None])
            right = functools.partial(self._as_floats, weight_cache=weight_cache)
            return float_gradients(self, self.arithmetic.backward, x_TK, dy_TN, weight_cache, right)
        self._weight_gradients(x, dy_TN, weight_cache)
        codes_NK, scales_N = self._rounded(weight_cache)
        packed = weight_cache.derived((self, "transposed"), lambda: ternary.pack(codes_NK, transposed=True))
        return ternary.product(ternary.quantize(dy_TN, floor=ternary.TINY, scales_K=scales_N), packed)

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        dx_TK = self._gradients(ternary.Quantized(*saved), dy_TN, weight_cache)
        return hadamard.transform(dx_TK) if self.rounding.turned else dx_TK


def round_groups(w_NK: Tensor) -> Tensor:
    """In place."""
    ternary.ternarize_groups(w_NK, FLOOR, rounded_NK=w_NK)
    return w_NK


class GroupedLinear(TernaryLinear):
    """A scale for each group of a row's weights. They vary along both sides, so gradients take float products."""

    def __init__(self, weights: Sequence[Weight], arithmetic: Arithmetic, rounding: Rounding = PLAIN) -> None:
        super().__init__(weights, arithmetic, rounding)
        self.integer_gradients = False
        self._groups = self.inputs // ternary.group_size(self.inputs)

    def memory(self, tokens: int) -> LinearBytes:
        own = super().memory(tokens)
        size = self.outputs * self.inputs
        tile = max(4 * len(rows) * self.inputs for _, rows, _ in self.tiles())
        cached = DenseLinear(self.matrices, self.arithmetic).memory(tokens).cached // 2 or 4 * size
        return LinearBytes(own.saved, own.work + max(size, 2 * tile), own.packed, own.packed, cached)

    def _round(self, weight_cache: WeightCache) -> tuple[Tensor, Tensor]:
        codes_NK = empty(self.outputs, self.inputs, dtype=torch.int8)
        scales_NG = empty(self.outputs, self._groups)
        for weight, rows, columns in self.tiles():
            scales_NG[columns] = ternary.ternarize_groups(
                weight_cache.value(weight, rows), FLOOR, codes_NK=codes_NK[columns]
            )
        return codes_NK, scales_NG

    def _as_floats(self, weight: Weight, rows: range, columns: slice, weight_cache: WeightCache) -> Any:
        def make() -> Any:
            ternary.ternarize_groups(
                weight_cache.value(weight, rows), FLOOR, rounded_NK=(tile := empty(len(rows), self.inputs))
            )
            return self.arithmetic.backward.right(tile)

        return weight_cache.cached((weight.spec.name, rows, "rounded"), make)


class BlendedLinear(Extended):
    """For a float model, which rounding at once would destroy: its product gives way to the ternary one."""

    def __init__(self, inner: TernaryLinear, ramp: int) -> None:
        super().__init__(inner, ())
        self._dense = DenseLinear(inner.matrices, inner.arithmetic)
        self._ramp = ramp

    def _share(self, weight_cache: WeightCache) -> float:
        return 1.0 if weight_cache.step is None else min(1.0, weight_cache.step / self._ramp)

    def memory(self, tokens: int) -> LinearBytes:
        own = self.inner.memory(tokens)
        x_bytes = 4 * tokens * self.inputs
        dense = self._dense.memory(tokens)
        work = max(own.work, dense.work + x_bytes) + x_bytes + 4 * tokens * self.outputs
        return own._replace(saved=own.saved + x_bytes, work=work, cached=dense.cached)

    def prepare(self, x_TK: Tensor) -> SavedInput:
        return (x_TK, *self.inner.prepare(x_TK))

    def forward(self, saved: SavedInput, weight_cache: WeightCache) -> Tensor:
        y_TN = self.inner.forward(saved[1:], weight_cache)
        share = self._share(weight_cache)
        return y_TN if share == 1 else y_TN.lerp_(self._dense.forward(saved[:1], weight_cache), 1 - share)

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        if (share := self._share(weight_cache)) == 1:
            return self.inner.backward(saved[1:], dy_TN, weight_cache)
        part_TN = empty(*dy_TN.shape)
        dx_TK = self.inner.backward(saved[1:], torch.mul(dy_TN, share, out=part_TN), weight_cache)
        return dx_TK.add_(self._dense.backward(saved[:1], torch.mul(dy_TN, 1 - share, out=part_TN), weight_cache))
