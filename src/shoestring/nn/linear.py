"""The linear seam: how matrices are held and multiplied.

Shapes: T = tokens, K = inputs, N = outputs of all the joined matrices, R = rows of one tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoestring.kernels.buffers import empty
from shoestring.nn.weights import Bench, Weight

Saved = tuple[Tensor, ...]


class LinearBytes(NamedTuple):
    saved: int  # of the input, from the forward pass to the backward
    work: int  # during one product, beside its inputs and outputs
    derived: int  # copies of the weights, for the stage's turn
    packed: int  # the part of those that the forward pass needs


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
        return matrix.spec.shape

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
    def prepare(self, x_TK: Tensor) -> Saved:
        """The input in the form that both passes use."""

    @abstractmethod
    def product(self, saved: Saved, bench: Bench) -> Tensor: ...

    @abstractmethod
    def differentiate(self, saved: Saved, dy_TN: Tensor, bench: Bench) -> Tensor:
        """Hand the weights' gradients to the bench, and return the input's."""

    def forward(self, x_TK: Tensor, bench: Bench, *, onto: Tensor | None = None) -> Tensor:
        """With `onto`, this is a stage's last product, and is added to that residual."""
        y_TN: Tensor = _Product.apply(x_TK, onto, self, bench)
        return y_TN


LinearKind = Callable[[Sequence[Weight]], Linear]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TK: Tensor, onto_TN: Tensor | None, linear: Linear, bench: Bench) -> Tensor:
        saved = linear.prepare(x_TK)
        ctx.save_for_backward(*saved)
        ctx.linear, ctx.bench = linear, bench
        if onto_TN is None:
            return linear.product(saved, bench)
        if bench.replaying:
            return torch.zeros(()).expand_as(onto_TN)
        return linear.product(saved, bench).add_(onto_TN)

    @staticmethod
    def backward(ctx: Any, dy_TN: Tensor) -> tuple[Tensor | None, ...]:
        dx_TK = ctx.linear.differentiate(ctx.saved_tensors, dy_TN.contiguous(), ctx.bench)
        return dx_TK, dy_TN if ctx.needs_input_grad[1] else None, None, None


def float_gradients(
    linear: Linear, x_TK: Tensor, dy_TN: Tensor, bench: Bench, value: Callable[[Weight, range, slice], Tensor]
) -> Tensor:
    """Both gradients in float32, for a product whose weights had the tiles that `value` returns."""
    dx_TK = empty(*x_TK.shape)
    for weight, rows, columns in linear.tiles():
        dx_TK.addmm_(dy_TN[:, columns], value(weight, rows, columns), beta=columns.start > 0)
        if not weight.frozen:
            with bench.gradient(weight, rows) as (dw_RK, begun):
                dw_RK.addmm_(dy_TN[:, columns].T, x_TK, beta=begun)
    return dx_TK


class DenseLinear(Linear):
    def memory(self, tokens: int) -> LinearBytes:
        return LinearBytes(saved=4 * tokens * self.inputs, work=0, derived=0, packed=0)

    def prepare(self, x_TK: Tensor) -> Saved:
        return (x_TK,)

    def product(self, saved: Saved, bench: Bench) -> Tensor:
        y_TN = empty(len(saved[0]), self.outputs)
        for weight, rows, columns in self.tiles():
            y_TN[:, columns].addmm_(saved[0], bench.value(weight, rows).T, beta=0)
        return y_TN

    def differentiate(self, saved: Saved, dy_TN: Tensor, bench: Bench) -> Tensor:
        return float_gradients(self, saved[0], dy_TN, bench, lambda weight, rows, _: bench.value(weight, rows))


class TransposedLinear(DenseLinear):
    """One matrix held as [inputs, outputs], as GPT-2 holds it. A tile is a block of inputs."""

    @staticmethod
    def sides(matrix: Weight) -> tuple[int, ...]:
        return matrix.spec.shape[::-1]

    def product(self, saved: Saved, bench: Bench) -> Tensor:
        (weight,), y_TN = self.matrices, empty(len(saved[0]), self.outputs)
        for rows in weight.spec.tiles:
            y_TN.addmm_(saved[0][:, rows.start : rows.stop], bench.value(weight, rows), beta=rows.start > 0)
        return y_TN

    def differentiate(self, saved: Saved, dy_TN: Tensor, bench: Bench) -> Tensor:
        (weight,), dx_TK = self.matrices, empty(*saved[0].shape)
        for rows in weight.spec.tiles:
            dx_TK[:, rows.start : rows.stop].addmm_(dy_TN, bench.value(weight, rows).T, beta=0)
            if not weight.frozen:
                with bench.gradient(weight, rows) as (dw_RN, begun):
                    dw_RN.addmm_(saved[0][:, rows.start : rows.stop].T, dy_TN, beta=begun)
        return dx_TK


class Extended(Linear):
    """Another linear, with more weights of its own."""

    def __init__(self, inner: Linear, more: Sequence[Weight]) -> None:
        super().__init__(inner.matrices)
        self.inner, self.inputs, self.outputs = inner, inner.inputs, inner.outputs
        self.weights = (*inner.weights, *more)

    def columns(self) -> Iterator[tuple[Weight, slice]]:
        return self.inner.columns()

    def flops(self, tokens: int) -> int:
        return self.inner.flops(tokens)

    def memory(self, tokens: int) -> LinearBytes:
        return self.inner.memory(tokens)

    def prepare(self, x_TK: Tensor) -> Saved:
        return self.inner.prepare(x_TK)


class Biased(Extended):
    def __init__(self, inner: Linear, biases: Sequence[Weight]) -> None:
        super().__init__(inner, biases)
        self._biases = [(bias, columns) for bias, (_, columns) in zip(biases, inner.columns(), strict=True)]

    def product(self, saved: Saved, bench: Bench) -> Tensor:
        y_TN = self.inner.product(saved, bench)
        for bias, columns in self._biases:
            y_TN[:, columns].add_(bench.value(bias, bias.spec.rows))
        return y_TN

    def differentiate(self, saved: Saved, dy_TN: Tensor, bench: Bench) -> Tensor:
        for bias, columns in self._biases:
            bench.add_gradient(bias, dy_TN[:, columns].sum(0))
        return self.inner.differentiate(saved, dy_TN, bench)
