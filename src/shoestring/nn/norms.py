"""Normalising a token's vector, or each of its heads. Shapes: T = tokens, D = width, E = a head's size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.mixers.attention import Heads
from shoestring.kernels.rows import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward, rounded_rms_norm
from shoestring.nn.linear import PrequantizedInput
from shoestring.nn.weights import Weight, WeightCache


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if it has a bias or `centres`. Its result is multiplied by scale (offset + gain)."""

    gain: Weight
    eps: float
    bias: Weight | None = None
    centres: bool = False
    offset: float = 0.0
    scale: float = 1.0

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.gain, self.bias) if self.bias else (self.gain,)

    @property
    def is_layer_norm(self) -> bool:
        return self.centres or self.bias is not None

    def factors(self, weight_cache: WeightCache) -> Tensor:
        gain_D = weight_cache.whole(self.gain)
        return gain_D if (self.offset, self.scale) == (0, 1) else (gain_D + self.offset).mul_(self.scale)

    def add_gradient(self, dfactors_D: Tensor, weight_cache: WeightCache) -> None:
        weight_cache.add_gradient(self.gain, dfactors_D if self.scale == 1 else dfactors_D * self.scale)

    def __call__(
        self,
        x_TD: Tensor,
        weight_cache: WeightCache,
        prequantized: PrequantizedInput | None = None,
        *,
        is_residual: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the normed x, and x for the residual path, so that one pass can add both gradients.

        The result of a LayerNorm that `is_residual` takes x's place on that path.
        """
        result: tuple[Tensor, Tensor] = _Norm.apply(x_TD, self, weight_cache, prequantized, is_residual)
        return result


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x_TD: Tensor,
        norm: Norm,
        weight_cache: WeightCache,
        prequantized: PrequantizedInput | None,
        is_residual: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x_TD)
        ctx.set_materialize_grads(False)
        ctx.arguments = norm, weight_cache, is_residual
        factors_D = norm.factors(weight_cache)
        if norm.is_layer_norm:
            y_TD = layer_norm(x_TD, factors_D, weight_cache.whole(norm.bias) if norm.bias else None, norm.eps)
            return y_TD, y_TD.detach() if is_residual else x_TD
        assert not is_residual
        if prequantized:
            return prequantized.fill(rounded_rms_norm(x_TD, factors_D, norm.eps, prequantized.floor), x_TD.shape), x_TD
        return rms_norm(x_TD, factors_D, norm.eps), x_TD

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor, dskip_TD: Tensor | None) -> tuple[Tensor | None, ...]:
        (norm, weight_cache, is_residual) = ctx.arguments
        (x_TD,) = ctx.saved_tensors
        factors_D = norm.factors(weight_cache)
        if norm.is_layer_norm:
            others = (dskip_TD, None) if is_residual else (None, dskip_TD)
            dx_TD, dfactors_D, dbias_D = layer_norm_backward(x_TD, factors_D, norm.eps, dy_TD, *others)
            if norm.bias:
                weight_cache.add_gradient(norm.bias, dbias_D)
        else:
            dx_TD, dfactors_D = rms_norm_backward(x_TD, factors_D, norm.eps, dy_TD, dskip_TD)
        norm.add_gradient(dfactors_D, weight_cache)
        return dx_TD, None, None, None, None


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
            normed = rms_norm(_head_rows(qkv[:, columns], heads.size), norm.factors(weight_cache), norm.eps)
            y[:, columns] = normed.view(len(y), -1)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (heads, norms, weight_cache) = ctx.arguments
        (qkv,) = ctx.saved_tensors
        for norm, columns in _by_head(heads, norms):
            x, part = (_head_rows(tensor[:, columns], heads.size) for tensor in (qkv, dy))
            dx, dgain_E = rms_norm_backward(x, norm.factors(weight_cache), norm.eps, part, None)
            dy[:, columns] = dx.view(len(dy), -1)  # attention made dy, and nothing else reads it
            norm.add_gradient(dgain_E, weight_cache)
            del x, part, dx
        return dy, None, None, None


def norm_heads(qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm], weight_cache: WeightCache) -> Tensor:
    """Norm each head of the queries and of the keys, in joined Q, K, V rows."""
    y: Tensor = _HeadNorms.apply(qkv, heads, norms, weight_cache)
    return y
