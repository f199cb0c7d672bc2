"""Ternary weights and int8 activations, with straight-through gradients (BitNet b1.58, Ma et al. 2024).

Shapes: T = tokens, K = inputs, N = outputs, R = rows of one tile.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shoestring.kernels import ternary
from shoestring.kernels.arithmetic import Arithmetic, ShortArithmetic
from shoestring.kernels.buffers import empty
from shoestring.kernels.library import is_native
from shoestring.nn.linear import DenseLinear, Extended, Inlet, Linear, LinearBytes, Saved, float_gradients
from shoestring.nn.weights import Bench, Weight

_FLOOR = 1e-5  # of both scales


def ternary_scale(matrix: Weight, bench: Bench) -> float:
    total = sum(ternary.absolute_sum(bench.value(matrix, rows)) for rows in matrix.spec.tiles)
    return max(total / math.prod(matrix.spec.shape), _FLOOR)


class TernaryLinear(Linear):
    """One scale a matrix and one a token. The forward product is exact.

    In integer arithmetic the output's gradient is rounded too: to 8 bits a token for the input's
    gradient, and to 16 bits for the weight's.
    """

    def __init__(self, weights: Sequence[Weight], arithmetic: Arithmetic) -> None:
        super().__init__(weights)
        self.arithmetic, self.integer_gradients = arithmetic, isinstance(arithmetic, ShortArithmetic)

    def memory(self, tokens: int) -> LinearBytes:
        size, x_bytes = self.outputs * self.inputs, 4 * tokens * self.inputs
        work = x_bytes + (tokens * self.outputs + 512 * self.inputs if self.integer_gradients else 0)
        if not self.integer_gradients:
            work += DenseLinear(self.matrices, self.arithmetic).memory(tokens).work
        if not is_native():
            work += 4 * size + 4 * tokens * max(self.inputs, self.outputs)
        return LinearBytes(tokens * (self.inputs + 8), work, size * (3 if self.integer_gradients else 6), 2 * size)

    def _rounded(self, bench: Bench) -> tuple[Tensor, Tensor]:
        """The codes of all the matrices, and each output's scale."""

        def make() -> tuple[Tensor, Tensor]:
            codes_NK, scales_N = empty(self.outputs, self.inputs, dtype=torch.int8), empty(self.outputs)
            for weight, rows, columns in self.tiles():
                if rows.start == 0:
                    scale = ternary_scale(weight, bench)
                ternary.ternarize(bench.value(weight, rows), scale, codes_NK[columns])
                scales_N[columns] = scale
            return codes_NK, scales_N

        return bench.derived((self, "codes"), make)

    def prepare(self, x_TK: Tensor) -> Saved:
        return ternary.quantize(x_TK, floor=_FLOOR)

    def inlet(self) -> Inlet:
        return Inlet(_FLOOR)

    def product(self, saved: Saved, bench: Bench, onto_TN: Tensor | None = None) -> Tensor:
        codes_NK, scales_N = self._rounded(bench)
        packed = bench.derived((self, "packed"), lambda: ternary.pack(codes_NK))
        return ternary.product(ternary.Quantized(*saved), packed, scales_N, onto_TN)

    def product_onto(self, saved: Saved, bench: Bench, onto_TN: Tensor) -> Tensor:
        return self.product(saved, bench, onto_TN)

    def differentiate(self, saved: Saved, dy_TN: Tensor, bench: Bench) -> Tensor:
        x, (codes_NK, scales_N) = ternary.Quantized(*saved), self._rounded(bench)
        if not self.integer_gradients:
            x_TK = ternary.as_floats(x.values_TK[:, : self.inputs]).mul_(x.scales_T[:, None])
            w_NK = bench.derived((self, "floats"), lambda: ternary.as_floats(codes_NK).sub_(1).mul_(scales_N[:, None]))
            return float_gradients(
                self, self.arithmetic, x_TK, dy_TN, bench, lambda _, __, columns: self.arithmetic.right(w_NK[columns])
            )
        for weight, rows, columns in self.tiles():
            with bench.gradient(weight, rows) as (dw_RK, begun):
                ternary.weight_gradient(dy_TN[:, columns], x, dw_RK, accumulate=begun)
        packed = bench.derived((self, "transposed"), lambda: ternary.pack(codes_NK, transposed=True))
        return ternary.product(ternary.quantize(dy_TN, floor=ternary.TINY, scales_K=scales_N), packed)


class BlendedLinear(Extended):
    """For a float model, which rounding at once would destroy: its product gives way to the ternary one."""

    def __init__(self, inner: TernaryLinear, ramp: int) -> None:
        super().__init__(inner, ())
        self._dense, self._ramp = DenseLinear(inner.matrices, inner.arithmetic), ramp

    def _share(self, bench: Bench) -> float:
        return 1.0 if bench.step is None else min(1.0, bench.step / self._ramp)

    def memory(self, tokens: int) -> LinearBytes:
        own, x_bytes = self.inner.memory(tokens), 4 * tokens * self.inputs
        dense = self._dense.memory(tokens)
        work = max(own.work, dense.work + x_bytes) + x_bytes + 4 * tokens * self.outputs
        return own._replace(saved=own.saved + x_bytes, work=work, cached=dense.cached)

    def prepare(self, x_TK: Tensor) -> Saved:
        return (x_TK, *self.inner.prepare(x_TK))

    def product(self, saved: Saved, bench: Bench) -> Tensor:
        y_TN, share = self.inner.product(saved[1:], bench), self._share(bench)
        return y_TN if share == 1 else y_TN.lerp_(self._dense.product(saved[:1], bench), 1 - share)

    def differentiate(self, saved: Saved, dy_TN: Tensor, bench: Bench) -> Tensor:
        if (share := self._share(bench)) == 1:
            return self.inner.differentiate(saved[1:], dy_TN, bench)
        part_TN = empty(*dy_TN.shape)
        dx_TK = self.inner.differentiate(saved[1:], torch.mul(dy_TN, share, out=part_TN), bench)
        return dx_TK.add_(self._dense.differentiate(saved[:1], torch.mul(dy_TN, 1 - share, out=part_TN), bench))
