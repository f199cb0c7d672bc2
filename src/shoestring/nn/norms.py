"""Normalising a token's vector, or each of its heads. Shapes: T = tokens, D = width, E = a head's size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.mixers.attention import Heads
from shoestring.kernels.rows import rms_norm, rms_norm_backward, rounded_rms_norm
from shoestring.nn.linear import PrequantizedInput
from shoestring.nn.weights import Weight, WeightCache


@dataclass(frozen=True)
class Norm:
    """RMSNorm; with a bias, LayerNorm, which is RMSNorm of the centred vector."""

    gain: Weight
    eps: float
    bias: Weight | None = None

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.gain, self.bias) if self.bias else (self.gain,)

    def __call__(
        self, x_TD: Tensor, weight_cache: WeightCache, prequantized: PrequantizedInput | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the normed x, and x for the residual path, so that one pass can add both gradients."""
        result: tuple[Tensor, Tensor] = _Norm.apply(x_TD, self, weight_cache, prequantized)
        return result


def _centred(x_TD: Tensor, out_TD: Tensor) -> Tensor:
    return torch.sub(x_TD, x_TD.mean(1, keepdim=True), out=out_TD)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x_TD: Tensor, norm: Norm, weight_cache: WeightCache, prequantized: PrequantizedInput | None
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x_TD)
        ctx.set_materialize_grads(False)
        ctx.arguments = norm, weight_cache
        if norm.bias is None and prequantized:
            return prequantized.fill(
                rounded_rms_norm(x_TD, weight_cache.whole(norm.gain), norm.eps, prequantized.floor), x_TD.shape
            ), x_TD
        if norm.bias is None:
            return rms_norm(x_TD, weight_cache.whole(norm.gain), norm.eps), x_TD
        y_TD = rms_norm(_centred(x_TD, empty(*x_TD.shape)), weight_cache.whole(norm.gain), norm.eps)
        return y_TD.add_(weight_cache.whole(norm.bias)), x_TD

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor, dskip_TD: Tensor | None) -> tuple[Tensor | None, ...]:
        (norm, weight_cache) = ctx.arguments
        (x_TD,) = ctx.saved_tensors
        gain_D = weight_cache.whole(norm.gain)
        if norm.bias is None:
            dx_TD, dgain_D = rms_norm_backward(x_TD, gain_D, norm.eps, dy_TD, dskip_TD)
        else:
            dx_TD, dgain_D = rms_norm_backward(_centred(x_TD, empty(*x_TD.shape)), gain_D, norm.eps, dy_TD, None)
            _centred(dx_TD, dx_TD).add_(0 if dskip_TD is None else dskip_TD)
            weight_cache.add_gradient(norm.bias, dy_TD.sum(0))
        weight_cache.add_gradient(norm.gain, dgain_D)
        return dx_TD, None, None, None


def _by_head(heads: Heads, norms: tuple[Norm, Norm]) -> Iterator[tuple[Norm, slice]]:
    queries = heads.queries * heads.size
    keys = heads.kv * heads.size
    return zip(norms, (slice(0, queries), slice(queries, queries + keys)), strict=True)


def _head_rows(x: Tensor, size: int) -> Tensor:
    return empty(*x.shape).copy_(x).view(-1, size)


class _HeadNorms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm], weight_cache: WeightCache) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.arguments = heads, norms, weight_cache
        y = empty(*qkv.shape).copy_(qkv)
        for norm, columns in _by_head(heads, norms):
            normed = rms_norm(_head_rows(qkv[:, columns], heads.size), weight_cache.whole(norm.gain), norm.eps)
            y[:, columns] = normed.view(len(y), -1)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (heads, norms, weight_cache) = ctx.arguments
        (qkv,) = ctx.saved_tensors
        for norm, columns in _by_head(heads, norms):
            x, part = (_head_rows(tensor[:, columns], heads.size) for tensor in (qkv, dy))
            dx, dgain_E = rms_norm_backward(x, weight_cache.whole(norm.gain), norm.eps, part, None)
            dy[:, columns] = dx.view(len(dy), -1)  # attention made dy, and nothing else reads it
            weight_cache.add_gradient(norm.gain, dgain_E)
            del x, part, dx
        return dy, None, None, None


def norm_heads(qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm], weight_cache: WeightCache) -> Tensor:
    """Norm each head of the queries and of the keys, in joined Q, K, V rows."""
    y: Tensor = _HeadNorms.apply(qkv, heads, norms, weight_cache)
    return y
