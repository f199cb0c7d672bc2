"""The linear seam: how matrices are held and multiplied.

Shapes: T = tokens, K = inputs, N = outputs of all the joined matrices, R = rows of one tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoestring.kernels.buffers import empty
from shoestring.kernels.products.arithmetic import FLOAT, Arithmetic
from shoestring.nn.weights import Weight, WeightCache

SavedInput = tuple[Tensor, ...]


@dataclass
class PrequantizedInput:
    """Lets the layer before a linear hand it rows that are already rounded to int8, and never write out the floats."""

    floor: float  # of a row's scale
    saved: SavedInput | None = None

    def fill(self, saved: SavedInput, shape: Sequence[int]) -> Tensor:
        """Return a tensor without memory, to take the floats' place in the graph."""
        self.saved = saved
        return saved[1].new_zeros(()).expand(*shape)


class LinearBytes(NamedTuple):
    saved: int  # of the input, from the forward pass to the backward
    work: int  # during one product, beside its inputs and outputs
    derived: int  # copies of the weights, for the stage's turn
    packed: int  # the part of those that the forward pass needs
    cached: int = 0  # more such copies, kept only while the weight cache holds its weights
    unpooled: int = 0  # that torch allocates itself


class Linear(nn.Module, ABC):
    """Matrices that read the same input, with their outputs side by side. Each keeps its own name and state."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__()
        self.matrices = self.weights = tuple(weights)
        self.inputs = self.sides(weights[0])[1]
        self.outputs = sum(self.sides(weight)[0] for weight in weights)

    @staticmethod
    def sides(matrix: Weight) -> tuple[int, ...]:
        """Its outputs and its inputs."""
        return matrix.shape

    def columns(self) -> Iterator[tuple[Weight, slice]]:
        """Each matrix, and the outputs that it makes."""
        start = 0
        for matrix in self.matrices:
            yield matrix, slice(start, start := start + self.sides(matrix)[0])

    def tiles(self) -> Iterator[tuple[Weight, range, slice]]:
        """Each tile of each matrix, and the outputs that it makes."""
        for matrix, columns in self.columns():
            for rows in matrix.spec.tiles:
                yield matrix, rows, slice(columns.start + rows.start, columns.start + rows.stop)

    def flops(self, tokens: int) -> int:
        return 2 * tokens * self.inputs * self.outputs

    @abstractmethod
    def memory(self, tokens: int) -> LinearBytes: ...

    @abstractmethod
    def prepare(self, x_TK: Tensor) -> SavedInput:
        """The input in the form that both passes use."""

    def prequantized(self) -> PrequantizedInput | None:
        """A new one for each call, if `prepare` does nothing but round the rows."""
        return None

    @abstractmethod
    def forward(self, saved: SavedInput, weight_cache: WeightCache) -> Tensor: ...

    def forward_onto(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor) -> Tensor:
        return self.forward(saved, weight_cache).add_(onto_TN)

    @abstractmethod
    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        """Hand the weights' gradients to the weight cache, and return the input's."""

    def backward_from_logits(
        self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache, _scale: float
    ) -> Tensor:
        """`backward`, for a dy that is `scale` times (softmax - one-hot), and so nearly sparse."""
        return self.backward(saved, dy_TN, weight_cache)

    def __call__(
        self,
        x_TK: Tensor,
        weight_cache: WeightCache,
        prequantized: PrequantizedInput | None = None,
        *,
        onto: Tensor | None = None,
    ) -> Tensor:
        """With `onto`, this is a stage's last product, and is added to that residual."""
        saved = prequantized.saved if prequantized and prequantized.saved else self.prepare(x_TK.detach())
        y_TN: Tensor = _Product.apply(x_TK, onto, saved, self, weight_cache)
        return y_TN


LinearKind = Callable[[Sequence[Weight]], Linear]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _x_TK: Tensor, onto_TN: Tensor | None, saved: SavedInput, linear: Linear, weight_cache: WeightCache
    ) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.linear = linear
        ctx.weight_cache = weight_cache
        if onto_TN is None:
            return linear.forward(saved, weight_cache)
        if weight_cache.recomputing:
            return onto_TN.new_zeros(()).expand_as(onto_TN)
        return linear.forward_onto(saved, weight_cache, onto_TN)

    @staticmethod
    def backward(ctx: Any, dy_TN: Tensor) -> tuple[Tensor | None, ...]:
        dx_TK = ctx.linear.backward(ctx.saved_tensors, dy_TN.contiguous(), ctx.weight_cache)
        return dx_TK, dy_TN if ctx.needs_input_grad[1] else None, None, None, None


def float_gradients(
    linear: Linear,
    arithmetic: Arithmetic,
    x_TK: Tensor,
    dy_TN: Tensor,
    weight_cache: WeightCache,
    right: Callable[[Weight, range, slice], Any],
) -> Tensor:
    """Both gradients, for a product whose weights had the tiles that `right` returns, in the arithmetic's form."""
    dx_TK = empty(*x_TK.shape)
    x = None
    for weight, rows, columns in linear.tiles():
        arithmetic.multiply(dy_TN[:, columns], right(weight, rows, columns), dx_TK, dx_TK if columns.start else None)
        if not weight.frozen:
            x = arithmetic.right(x_TK) if x is None else x
            with weight_cache.gradient(weight, rows) as (dw_RK, begun):
                arithmetic.multiply(dy_TN[:, columns].T, x, dw_RK, dw_RK if begun else None)
    return dx_TK


class DenseLinear(Linear):
    def __init__(self, weights: Sequence[Weight], arithmetic: Arithmetic = FLOAT) -> None:
        super().__init__(weights)
        self.arithmetic = arithmetic

    def memory(self, tokens: int) -> LinearBytes:
        forward = self.arithmetic
        backward = self.arithmetic.backward
        tiles = [(len(rows), weight.spec.shape[1]) for weight in self.matrices for rows in weight.spec.tiles]
        turned = self.sides(self.matrices[0]) != self.matrices[0].spec.shape
        sides = [(c, r) if turned else (r, c) for r, c in tiles]
        copies = [(forward.right_bytes(k, n), backward.right_bytes(n, k)) for n, k in sides]
        (r, c) = max(tiles)
        work = forward.work_bytes
        most = max(work(tokens, r, c), work(tokens, c, r), work(r, tokens, c)) + max(map(max, copies))
        return LinearBytes(
            4 * tokens * self.inputs, most + backward.right_bytes(tokens, c), 0, 0, sum(map(sum, copies))
        )

    def _right(
        self, arithmetic: Arithmetic, weight: Weight, rows: range, weight_cache: WeightCache, *, transposed: bool
    ) -> Any:
        def make() -> Any:
            tile = weight_cache.value(weight, rows)
            return arithmetic.right(tile.T if transposed else tile)

        return (
            weight_cache.cached((weight.spec.name, rows, transposed, arithmetic), make) if arithmetic.packs else make()
        )

    def prepare(self, x_TK: Tensor) -> SavedInput:
        return (x_TK,)

    def forward(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor | None = None) -> Tensor:
        return self.forward_into(saved, weight_cache, empty(len(saved[0]), self.outputs), onto_TN)

    def forward_into(
        self, saved: SavedInput, weight_cache: WeightCache, y_TN: Tensor, onto_TN: Tensor | None
    ) -> Tensor:
        for weight, rows, columns in self.tiles():
            onto = None if onto_TN is None else onto_TN[:, columns]
            w = self._right(self.arithmetic, weight, rows, weight_cache, transposed=True)
            self.arithmetic.multiply(saved[0], w, y_TN[:, columns], onto)
            del w  # before the next tile's is made
        return y_TN

    def forward_onto(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor) -> Tensor:
        return self.forward(saved, weight_cache, onto_TN)

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        def right(weight: Weight, rows: range, _: slice) -> Any:
            return self._right(self.arithmetic.backward, weight, rows, weight_cache, transposed=False)

        return float_gradients(self, self.arithmetic.backward, saved[0], dy_TN, weight_cache, right)


class TransposedLinear(DenseLinear):
    """One matrix held as [inputs, outputs], as GPT-2 holds it. A tile is a block of inputs."""

    @staticmethod
    def sides(matrix: Weight) -> tuple[int, ...]:
        return matrix.spec.shape[::-1]

    def forward(self, saved: SavedInput, weight_cache: WeightCache, onto_TN: Tensor | None = None) -> Tensor:
        (weight,) = self.matrices
        y_TN = empty(len(saved[0]), self.outputs)
        for rows in weight.spec.tiles:
            x_TR = saved[0][:, rows.start : rows.stop]
            onto = y_TN if rows.start else onto_TN
            self.arithmetic.multiply(
                x_TR, self._right(self.arithmetic, weight, rows, weight_cache, transposed=False), y_TN, onto
            )
        return y_TN

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        (weight,) = self.matrices
        dx_TK = empty(*saved[0].shape)
        backward = self.arithmetic.backward
        dy = None if weight.frozen else backward.right(dy_TN)
        multiply = backward.multiply
        for rows in weight.spec.tiles:
            multiply(
                dy_TN,
                self._right(backward, weight, rows, weight_cache, transposed=True),
                dx_TK[:, rows.start : rows.stop],
            )
            if not weight.frozen:
                with weight_cache.gradient(weight, rows) as (dw_RN, begun):
                    multiply(saved[0][:, rows.start : rows.stop].T, dy, dw_RN, dw_RN if begun else None)
        return dx_TK


class Extended(Linear):
    """Another linear, with more weights of its own."""

    def __init__(self, inner: Linear, more: Sequence[Weight]) -> None:
        super().__init__(inner.matrices)
        self.inner = inner
        self.inputs = inner.inputs
        self.outputs = inner.outputs
        self.weights = (*inner.weights, *more)

    def columns(self) -> Iterator[tuple[Weight, slice]]:
        return self.inner.columns()

    def flops(self, tokens: int) -> int:
        return self.inner.flops(tokens)

    def memory(self, tokens: int) -> LinearBytes:
        return self.inner.memory(tokens)

    def prepare(self, x_TK: Tensor) -> SavedInput:
        return self.inner.prepare(x_TK)


class Biased(Extended):
    def __init__(self, inner: Linear, biases: Sequence[Weight]) -> None:
        super().__init__(inner, biases)
        self._biases = [(bias, columns) for bias, (_, columns) in zip(biases, inner.columns(), strict=True)]

    def forward(self, saved: SavedInput, weight_cache: WeightCache) -> Tensor:
        if type(self.inner) is DenseLinear:  # its product adds them on the way out
            biases_N = torch.cat([weight_cache.whole(bias) for bias, _ in self._biases])
            return self.inner.forward_onto(saved, weight_cache, biases_N.expand(len(saved[0]), -1))
        y_TN = self.inner.forward(saved, weight_cache)
        for bias, columns in self._biases:
            y_TN[:, columns].add_(weight_cache.value(bias, bias.spec.rows))
        return y_TN

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        self._add_bias_gradients(dy_TN, weight_cache)
        return self.inner.backward(saved, dy_TN, weight_cache)

    def backward_from_logits(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache, scale: float) -> Tensor:
        self._add_bias_gradients(dy_TN, weight_cache)
        return self.inner.backward_from_logits(saved, dy_TN, weight_cache, scale)

    def _add_bias_gradients(self, dy_TN: Tensor, weight_cache: WeightCache) -> None:
        for bias, columns in self._biases:
            if not bias.frozen:
                weight_cache.add_gradient(bias, dy_TN[:, columns].sum(0))


class Scaled(Extended):
    """Times a constant, as what Granite's blocks add to the residual stream is."""

    def __init__(self, inner: Linear, factor: float) -> None:
        super().__init__(inner, ())
        self._factor = factor

    def memory(self, tokens: int) -> LinearBytes:
        inner = self.inner.memory(tokens)
        return inner._replace(work=inner.work + 4 * tokens * self.outputs)

    def forward(self, saved: SavedInput, weight_cache: WeightCache) -> Tensor:
        return self.inner.forward(saved, weight_cache).mul_(self._factor)

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        return self.inner.backward(saved, torch.mul(dy_TN, self._factor, out=empty(*dy_TN.shape)), weight_cache)


class SoftCapped(Extended):
    """cap tanh(y / cap), as Gemma's logits are. The forward pass leaves its slope with the saved input."""

    def __init__(self, inner: Linear, cap: float) -> None:
        super().__init__(inner, ())
        self._cap = cap

    def memory(self, tokens: int) -> LinearBytes:
        inner = self.inner.memory(tokens)
        return inner._replace(work=inner.work + 4 * tokens * self.outputs)

    def prepare(self, x_TK: Tensor) -> SavedInput:
        return *self.inner.prepare(x_TK), x_TK.new_empty(0)

    def forward(self, saved: SavedInput, weight_cache: WeightCache) -> Tensor:
        y_TN = self.inner.forward(saved[:-1], weight_cache).div_(self._cap).tanh_()
        saved[-1].data = torch.square(y_TN, out=empty(*y_TN.shape)).neg_().add_(1)
        return y_TN.mul_(self._cap)

    def backward(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache) -> Tensor:
        return self.inner.backward(saved[:-1], saved[-1].mul_(dy_TN), weight_cache)

    def backward_from_logits(self, saved: SavedInput, dy_TN: Tensor, weight_cache: WeightCache, scale: float) -> Tensor:
        return self.inner.backward_from_logits(saved[:-1], saved[-1].mul_(dy_TN), weight_cache, scale)
