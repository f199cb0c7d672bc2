"""The operations of a hybrid's convolutions and recurrences, joined to autograd.

Shapes: T = tokens, C = channels, K = taps, H = heads, E = a key's size, V = a value's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.mixers.convolution import convolve, convolve_backward
from shoestring.kernels.mixers.recurrence import Steps, recur, recur_backward
from shoestring.kernels.rows import rms_norm, rms_norm_backward
from shoestring.nn.weights import Weight, WeightCache

_UNIT_EPS = 1e-6  # added to a squared length


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor) -> Tensor:
        ctx.save_for_backward(x_TC, weight_KC, positions_T)
        return convolve(x_TC, weight_KC, positions_T)

    @staticmethod
    def backward(ctx: Any, dy_TC: Tensor) -> tuple[Tensor | None, ...]:
        x_TC, weight_KC, positions_T = ctx.saved_tensors
        return *convolve_backward(x_TC, weight_KC, positions_T, dy_TC.contiguous()), None


def convolution(x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor) -> Tensor:
    y_TC: Tensor = _Convolution.apply(x_TC, weight_KC, positions_T)
    return y_TC


class _GatedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, weight_KC: Tensor, positions_T: Tensor) -> Tensor:
        ctx.save_for_backward(joined, weight_KC, positions_T)
        before_TC, after_TC, x_TC = joined.chunk(3, dim=1)
        return convolve(product(before_TC, x_TC), weight_KC, positions_T).mul_(after_TC)

    @staticmethod
    def backward(ctx: Any, dy_TC: Tensor) -> tuple[Tensor | None, ...]:
        joined, weight_KC, positions_T = (each.detach() for each in ctx.saved_tensors)
        before_TC, after_TC, x_TC = joined.chunk(3, dim=1)
        gated_TC = product(before_TC, x_TC)
        dgated_TC, dweight_KC = convolve_backward(gated_TC, weight_KC, positions_T, product(dy_TC, after_TC))
        torch.mul(convolve(gated_TC, weight_KC, positions_T), dy_TC, out=after_TC)
        dx_TC = torch.mul(dgated_TC, before_TC, out=gated_TC)
        torch.mul(dgated_TC, x_TC, out=before_TC)
        x_TC.copy_(dx_TC)
        return joined, dweight_KC, None


def gated_convolution(joined: Tensor, weight_KC: Tensor, positions_T: Tensor) -> Tensor:
    """Each row is a gate for before the convolution, one for after it, and x. The backward pass overwrites them."""
    y_TC: Tensor = _GatedConvolution.apply(joined, weight_KC, positions_T)
    return y_TC


def product(a_TC: Tensor, b_TC: Tensor) -> Tensor:
    """In the pool's memory, and without a gradient."""
    return torch.mul(a_TC, b_TC, out=empty(*a_TC.shape))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, starts: Tensor, *steps: Any) -> Tensor:
        ctx.save_for_backward(starts, *steps)
        return recur(Steps(*steps), starts)

    @staticmethod
    def backward(ctx: Any, dy_THV: Tensor) -> tuple[Tensor | None, ...]:
        starts, *steps = ctx.saved_tensors
        dq, dk, dv, ddecay, *dbeta = recur_backward(Steps(*steps), starts, dy_THV.contiguous())
        return None, dq, dk, dv, ddecay, dbeta[0] if dbeta else None


def recurrence(steps: Steps, positions_T: Tensor) -> Tensor:
    y_THV: Tensor = _Recurrence.apply(sample_starts(positions_T), *steps)
    return y_THV


def sample_starts(positions_T: Tensor) -> Tensor:
    """Each sample's first token, and then T."""
    return torch.cat([(positions_T == 0).nonzero()[:, 0], torch.tensor([len(positions_T)])])


class _ToLength(torch.autograd.Function):
    """It is RMSNorm with a constant gain."""

    @staticmethod
    def forward(ctx: Any, x_THE: Tensor, length: float) -> Tensor:
        ctx.save_for_backward(x_THE)
        size = x_THE.shape[2]
        ctx.arguments = x_THE.new_full((size,), length * size**-0.5), _UNIT_EPS / size
        return rms_norm(x_THE.flatten(0, 1), *ctx.arguments).view(x_THE.shape)

    @staticmethod
    def backward(ctx: Any, dy_THE: Tensor) -> tuple[Tensor, None]:
        (x_THE,) = ctx.saved_tensors
        gain_E, eps = ctx.arguments
        dx, _ = rms_norm_backward(x_THE.flatten(0, 1), gain_E, eps, dy_THE.flatten(0, 1), None)
        return dx.view(x_THE.shape), None


def to_length(x_THE: Tensor, length: float) -> Tensor:
    """Scale each head's vector to that Euclidean length."""
    y_THE: Tensor = _ToLength.apply(x_THE, length)
    return y_THE


class _SplitColumns(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
        return tuple(empty(*part.shape).copy_(part) for part in x.split(list(sizes), dim=1))

    @staticmethod
    def backward(_ctx: Any, *parts: Tensor) -> tuple[Tensor, None]:
        return torch.cat(parts, dim=1, out=empty(len(parts[0]), sum(part.shape[1] for part in parts))), None


def split_columns(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Into contiguous copies."""
    parts: tuple[Tensor, ...] = _SplitColumns.apply(x, sizes)
    return parts


class _SplitGates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, heads: int, size: int) -> tuple[Tensor, Tensor]:
        ctx.pairs = heads, 2, size
        width = heads * size
        q_THE, gate_THE = joined[:, : 2 * width].unflatten(1, ctx.pairs).unbind(2)
        qkv = empty(len(joined), joined.shape[1] - width)
        qkv[:, :width].unflatten(1, (heads, size)).copy_(q_THE)
        qkv[:, width:] = joined[:, 2 * width :]
        gates = empty(len(joined), width)
        gates.view(gate_THE.shape).copy_(gate_THE)
        return qkv, gates

    @staticmethod
    def backward(ctx: Any, dqkv: Tensor, dgates: Tensor) -> tuple[Tensor | None, ...]:
        tokens, width = dgates.shape
        djoined = empty(tokens, dqkv.shape[1] + width)
        pairs = djoined[:, : 2 * width].unflatten(1, ctx.pairs).unbind(2)
        for place_THE, part in zip(pairs, (dqkv[:, :width], dgates), strict=True):
            place_THE.copy_(part.unflatten(1, place_THE.shape[1:]))
        djoined[:, 2 * width :] = dqkv[:, width:]
        return djoined, None, None


def split_gates(joined: Tensor, heads: int, size: int) -> tuple[Tensor, Tensor]:
    """From rows in which a gate follows each head's query, to joined Q, K, V rows and the gates."""
    result: tuple[Tensor, Tensor] = _SplitGates.apply(joined, heads, size)
    return result


class _Parameter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, weight: Weight, weight_cache: WeightCache) -> Tensor:
        ctx.arguments = weight, weight_cache
        return weight_cache.whole(weight).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        weight, weight_cache = ctx.arguments
        weight_cache.add_gradient(weight, gradient)
        return None, None, None


def parameter(weight: Weight, weight_cache: WeightCache, anchor: Tensor) -> Tensor:
    """A small weight, for torch's own operations. Autograd visits it on its way to `anchor`."""
    value: Tensor = weight_cache.whole(weight) if weight.frozen else _Parameter.apply(anchor, weight, weight_cache)
    return value
