"""Ternary weights and int8 activations, with straight-through gradients (BitNet b1.58, Ma et al. 2024).

Shapes: T = tokens, K = inputs, N = outputs, R = rows of one tile.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shoestring.kernels import ternary
from shoestring.kernels.buffers import empty
from shoestring.kernels.library import is_native
from shoestring.nn.linear import Linear, LinearBytes, Saved, float_gradients
from shoestring.nn.weights import Bench, Weight

_FLOOR = 1e-5  # of both scales


class TernaryLinear(Linear):
    """One scale a matrix and one a token. The forward product is exact.

    With `integer_gradients`, the output's gradient is rounded too: to 8 bits a token for the input's
    gradient, and to 16 bits for the weight's.
    """

    def __init__(self, weights: Sequence[Weight], *, integer_gradients: bool) -> None:
        super().__init__(weights)
        self.integer_gradients = integer_gradients

    def memory(self, tokens: int) -> LinearBytes:
        size, x_bytes = self.outputs * self.inputs, 4 * tokens * self.inputs
        work = x_bytes + (tokens * self.outputs + 512 * self.inputs if self.integer_gradients else 0)
        if not is_native():
            work += 4 * size + 4 * tokens * max(self.inputs, self.outputs)
        return LinearBytes(tokens * (self.inputs + 8), work, size * (3 if self.integer_gradients else 6), 2 * size)

    def _rounded(self, bench: Bench) -> tuple[Tensor, Tensor]:
        """The codes of all the matrices, and each output's scale."""

        def make() -> tuple[Tensor, Tensor]:
            codes_NK, scales_N = empty(self.outputs, self.inputs, dtype=torch.int8), empty(self.outputs)
            for weight, rows, columns in self.tiles():
                if rows.start == 0:
                    total = sum(ternary.absolute_sum(bench.value(weight, tile)) for tile in weight.spec.tiles)
                    scale = max(total / math.prod(weight.spec.shape), _FLOOR)
                ternary.ternarize(bench.value(weight, rows), scale, codes_NK[columns])
                scales_N[columns] = scale
            return codes_NK, scales_N

        return bench.derived((self, "codes"), make)

    def prepare(self, x_TK: Tensor) -> Saved:
        return ternary.quantize(x_TK, floor=_FLOOR)

    def product(self, saved: Saved, bench: Bench) -> Tensor:
        codes_NK, scales_N = self._rounded(bench)
        packed = bench.derived((self, "packed"), lambda: ternary.pack(codes_NK))
        return ternary.product(ternary.Quantized(*saved), packed, scales_N)

    def differentiate(self, saved: Saved, dy_TN: Tensor, bench: Bench) -> Tensor:
        x, (codes_NK, scales_N) = ternary.Quantized(*saved), self._rounded(bench)
        if not self.integer_gradients:
            x_TK = ternary.as_floats(x.values_TK[:, : self.inputs]).mul_(x.scales_T[:, None])
            w_NK = bench.derived((self, "floats"), lambda: ternary.as_floats(codes_NK).sub_(1).mul_(scales_N[:, None]))
            return float_gradients(self, x_TK, dy_TN, bench, lambda _, __, columns: w_NK[columns])
        for weight, rows, columns in self.tiles():
            with bench.gradient(weight, rows) as (dw_RK, begun):
                ternary.weight_gradient(dy_TN[:, columns], x, dw_RK, accumulate=begun)
        packed = bench.derived((self, "transposed"), lambda: ternary.pack(codes_NK, transposed=True))
        return ternary.product(ternary.quantize(dy_TN, floor=ternary.TINY, scales_K=scales_N), packed)
