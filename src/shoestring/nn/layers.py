"""The operations between the products, joined to autograd. Shapes: T = tokens, D = width."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels import rows as row_kernels
from shoestring.kernels.activations import Activation, activate, activate_backward, gate, gate_backward
from shoestring.kernels.buffers import empty
from shoestring.kernels.device import here
from shoestring.kernels.dropout import Dropout, drop
from shoestring.kernels.mixers import attention as attention_kernels
from shoestring.kernels.mixers.attention import Heads
from shoestring.nn.linear import PrequantizedInput
from shoestring.nn.packed import unpacked_rows
from shoestring.nn.weights import Weight, WeightCache


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, prequantized: PrequantizedInput | None) -> Tensor:
        ctx.save_for_backward(x)
        if prequantized:
            return prequantized.fill(row_kernels.rounded_swiglu(x, prequantized.floor), (len(x), x.shape[1] // 2))
        return row_kernels.swiglu(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return row_kernels.swiglu_backward(ctx.saved_tensors[0].detach(), dy), None


def swiglu(x: Tensor, prequantized: PrequantizedInput | None = None) -> Tensor:
    """Each row is a gate, then a value. The backward pass overwrites x, so nothing else may use it."""
    y: Tensor = _SwiGLU.apply(x, prequantized)
    return y


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: Activation, has_halves: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.arguments = kind, has_halves
        return activate(kind, *(inputs[0].chunk(2, dim=1) if has_halves else inputs))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kind, has_halves = ctx.arguments
        inputs = [x.detach() for x in ctx.saved_tensors]
        first, *value = inputs[0].chunk(2, dim=1) if has_halves else inputs
        activate_backward(kind, first, value[0] if value else None, dy.contiguous())
        return None, None, *inputs


def activation(kind: Activation, x: Tensor, *value: Tensor) -> Tensor:
    """Times the value, if there is one. Like `swiglu`, it overwrites its inputs in the backward pass."""
    y: Tensor = _Activation.apply(kind, False, x, *value)
    return y


def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return activation("gelu_tanh" if approximate == "tanh" else "gelu", x)


def glu(x: Tensor, kind: Activation) -> Tensor:
    """`swiglu`, with any activation."""
    y: Tensor = _Activation.apply(kind, True, x)
    return y


class _LeanGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: Activation) -> Tensor:
        y, kept = gate(kind, x)
        ctx.save_for_backward(kept)
        ctx.kind = kind
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return gate_backward(ctx.kind, ctx.saved_tensors[0], dy.contiguous()), None


def lean_glu(x: Tensor, kind: Activation) -> Tensor:
    """`glu`, with x kept in 16 bits for the backward pass."""
    y: Tensor = _LeanGLU.apply(x, kind)
    return y


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: Dropout, onto: Tensor | None) -> Tensor:
        ctx.dropout = dropout
        return drop(x.contiguous(), dropout, onto)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy = dy.contiguous()
        return drop(dy, ctx.dropout), None, dy if ctx.needs_input_grad[2] else None


def dropped(x: Tensor, dropout: Dropout | None) -> Tensor:
    y: Tensor = _Dropout.apply(x, dropout, None) if dropout else x
    return y


def add_dropped(onto: Tensor, x: Tensor, dropout: Dropout) -> Tensor:
    y: Tensor = _Dropout.apply(x, dropout, onto)
    return y


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, positions: Tensor, rotation: Tensor, heads: Heads, *options: Any) -> Tensor:
        ctx.save_for_backward(qkv, positions, rotation)
        ctx.heads = heads
        ctx.options = options
        return attention_kernels.attention(qkv, positions, rotation, heads, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions, rotation = ctx.saved_tensors
        dqkv = attention_kernels.attention_backward(qkv, positions, rotation, ctx.heads, dy.contiguous(), *ctx.options)
        return dqkv, None, None, None, None, None


def attention(
    qkv: Tensor, positions: Tensor, rotation: Tensor, heads: Heads, dtype: torch.dtype, dropout: Dropout | None = None
) -> Tensor:
    y: Tensor = _Attention.apply(qkv, positions, rotation, heads, dtype, dropout)
    return y


def _within(ids_T: Tensor, rows: range) -> tuple[Tensor, Tensor]:
    """Which tokens have their row in this tile, and which row of it."""
    tokens = ((ids_T >= rows.start) & (ids_T < rows.stop)).nonzero()[:, 0]
    return tokens, ids_T[tokens] - rows.start


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, ids_T: Tensor, table: Weight, weight_cache: WeightCache) -> Tensor:
        ctx.arguments = ids_T, table, weight_cache
        y_TD = empty(len(ids_T), table.shape[1])
        work_TD = empty(*y_TD.shape)
        for rows in table.spec.tiles:
            tokens, index = _within(ids_T, rows)
            if not len(tokens):
                continue
            if table.packing:
                found = unpacked_rows(table, weight_cache.stored(table, rows), index)
            else:
                found = torch.index_select(weight_cache.value(table, rows), 0, index, out=work_TD[: len(tokens)])
            y_TD.index_copy_(0, tokens, found)
        return y_TD

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor) -> tuple[None, ...]:
        ids_T, table, weight_cache = ctx.arguments
        work_TD = empty(*dy_TD.shape)
        for rows in () if table.frozen else table.spec.tiles:
            tokens, index = _within(ids_T, rows)
            with weight_cache.gradient(table, rows) as (tile, begun):
                found = torch.index_select(dy_TD, 0, tokens, out=work_TD[: len(tokens)])
                (tile if begun else tile.zero_()).index_add_(0, index, found)
        return None, None, None, None


def lookup(ids_T: Tensor, table: Weight, weight_cache: WeightCache) -> Tensor:
    # Autograd visits only what has an input that wants a gradient, and ids cannot.
    y_TD: Tensor = _Lookup.apply(torch.zeros((), requires_grad=True), here(ids_T), table, weight_cache)
    return y_TD


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, box: list[Tensor]) -> Tensor:
        ctx.box = box
        return y.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.box.pop(), None


class Tape:
    """The graph from x to y, waiting for y's gradient.

    Unlike `y.backward(dy)`, it holds no reference to y, and does not make torch import sympy (36 MB).
    """

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self._x = x
        self._box = list[Tensor]()
        self._end = _Seed.apply(y, self._box)

    def backward(self, dy: Tensor, losses: Sequence[Tensor] = ()) -> Tensor | None:
        """Return x's gradient, or None if x is token ids. Only then may there be `losses` from the same graph."""
        self._box.append(dy)
        if not self._x.requires_grad:
            torch.autograd.backward([self._end, *losses])
            return None
        return torch.autograd.grad(self._end, self._x)[0]
