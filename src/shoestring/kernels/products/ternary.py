"""Integer products for ternary weights (BitNet b1.58).

Shapes: T = tokens, N = outputs, K = inputs. A code is a ternary weight plus one: 0, 1 or 2.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import total
from shoestring.kernels.library import Kernel, is_native, require_shape, size

_ABSOLUTE_SUM = Kernel("absolute_sum", "x Fn")
_TERNARIZE = Kernel("ternarize", "v FnxB")
_TERNARIZE_GROUPS = Kernel("ternarize_groups", "v FnnxBFF")
_PACK_TERNARY = Kernel("pack_ternary", "v BnnnnB")
_QUANTIZE_ROWS = Kernel("quantize_rows", "v FFnnxBF")
_TERNARY_PRODUCT = Kernel("ternary_product", "v BFBFnnnnFF")
_WEIGHT_GRADIENT = Kernel("weight_gradient", "v FnBFnnnnFI")
GRADIENT_BLOCK = 256  # tokens that share a scale in the weight gradient
TINY = 1e-30  # the least absmax of a gradient; only there to avoid dividing by zero


class Quantized(NamedTuple):
    """Rows of int8, padded with zeros to a multiple of four, and the scale of each."""

    values_TK: Tensor
    scales_T: Tensor


class TernaryMatrix(NamedTuple):
    """Codes in the order in which the kernel in use reads them."""

    codes: Tensor
    outputs: int
    inputs: int
    groups: int  # of a row's inputs, each with a scale


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def absolute_sum(x: Tensor) -> float:
    if is_native():
        return float(_ABSOLUTE_SUM(x, x.numel()))
    return total(torch.linalg.vector_norm(x, 1, dim=-1))


def ternarize(weight_NK: Tensor, scale: float, codes_NK: Tensor) -> None:
    """Fill `codes_NK` with clamp(round(weight / scale), -1, 1) + 1."""
    require_shape(weight_NK.shape, codes_NK)
    if is_native():
        _TERNARIZE(weight_NK, weight_NK.numel(), 1 / scale, codes_NK)
    else:
        scaled_NK = torch.mul(weight_NK, 1 / scale, out=empty(*weight_NK.shape))
        codes_NK.copy_(scaled_NK.round_().clamp_(-1, 1).add_(1))


def group_size(inputs: int) -> int:
    """Weights of a row that share a scale: 256, as in GGUF's ternary types, or what else divides the row."""
    return span if (span := math.gcd(inputs, 256)) >= 32 else inputs


def ternarize_groups(
    weight_NK: Tensor, floor: float, *, codes_NK: Tensor | None = None, rounded_NK: Tensor | None = None
) -> Tensor:
    """Return the [N, groups] scales. Fill in the codes or the rounded weights, which may be the weights themselves."""
    require_shape(weight_NK.shape, codes_NK, rounded_NK)
    span = group_size(weight_NK.shape[1])
    scales_NG = empty(len(weight_NK), weight_NK.shape[1] // span)
    if is_native():
        _TERNARIZE_GROUPS(weight_NK, scales_NG.numel(), span, floor, codes_NK, rounded_NK, scales_NG)
        return scales_NG
    grouped = weight_NK.view(-1, span)
    values = empty(scales_NG.numel(), span)
    scales = torch.mean(torch.abs(grouped, out=values), 1, keepdim=True, out=scales_NG.view(-1, 1)).clamp_(min=floor)
    torch.mul(grouped, scales.reciprocal(), out=values).round_().clamp_(-1, 1)
    if rounded_NK is not None:
        torch.mul(values, scales, out=rounded_NK.view(-1, span))
    if codes_NK is not None:
        codes_NK.copy_(values.add_(1).view_as(codes_NK))
    return scales_NG


def packed_bytes(outputs: int, inputs: int, groups: int = 1) -> int:
    return size("ternary_size", outputs, inputs, _round_up(inputs, 4) // groups) if is_native() else outputs * inputs


def pack(codes: Tensor, *, transposed: bool = False, groups: int = 1) -> TernaryMatrix:
    """Pack codes of shape [N, K], or with `transposed` of shape [K, N]."""
    codes_NK = codes.T if transposed else codes
    outputs, inputs = codes_NK.shape
    if groups > 1 and inputs % (4 * groups):
        raise ValueError(f"{inputs} inputs do not make {groups} groups of whole words")
    if not is_native():
        return TernaryMatrix(codes_NK, outputs, inputs, groups)
    packed = empty(packed_bytes(outputs, inputs, groups), dtype=torch.int8)
    _PACK_TERNARY(codes, outputs, inputs, _round_up(inputs, 4) // groups, transposed, packed)
    return TernaryMatrix(packed, outputs, inputs, groups)


def round_rows(x_TK: Tensor, *, floor: float) -> tuple[Tensor, Tensor]:
    """`quantize` in plain torch, for any device. Return x, rounded in place, and the scales."""
    factors_T = torch.tensor(127.0) / torch.maximum(x_TK.amax(1), -x_TK.amin(1)).clamp_(min=floor)
    return x_TK.mul_(factors_T[:, None]).round_(), factors_T.reciprocal_()


def quantize(x_TK: Tensor, *, floor: float, scales_K: Tensor | None = None) -> Quantized:
    """Round each row of `x_TK * scales_K` to int8, with a scale of max(absmax, floor) / 127."""
    tokens, inputs = x_TK.shape
    require_shape((inputs,), scales_K)
    values_TK = empty(tokens, _round_up(inputs, 4), dtype=torch.int8)
    if is_native():
        scales_T = empty(tokens)
        _QUANTIZE_ROWS(x_TK, scales_K, tokens, inputs, floor, values_TK, scales_T)
        return Quantized(values_TK, scales_T)
    x_TK = torch.mul(x_TK, 1.0 if scales_K is None else scales_K, out=empty(tokens, inputs))
    values_TK[:, :inputs], scales_T = round_rows(x_TK, floor=floor)
    values_TK[:, inputs:] = 0
    return Quantized(values_TK, scales_T)


def as_floats(values: Tensor) -> Tensor:
    return empty(*values.shape).copy_(values)


def product(
    x: Quantized, weight: TernaryMatrix, scales_N: Tensor | None = None, onto_TN: Tensor | None = None
) -> Tensor:
    """Return x times the transposed weight, plus `onto_TN`. The sums are exact; only the scaling rounds.

    The scales may be [N, groups], for equal groups of inputs.
    """
    tokens = len(x.scales_T)
    depth = _round_up(weight.inputs, 4)
    groups = weight.groups
    require_shape((tokens, depth), x.values_TK)
    require_shape((weight.outputs * groups,), None if scales_N is None else scales_N.view(-1))
    require_shape((tokens, weight.outputs), onto_TN)
    y_TN = empty(tokens, weight.outputs)
    if is_native():
        require_shape((packed_bytes(weight.outputs, weight.inputs, groups),), weight.codes)
        _TERNARY_PRODUCT(*x, weight.codes, scales_N, tokens, weight.outputs, depth, depth // groups, onto_TN, y_TN)
        return y_TN
    # float32 holds these sums exactly, up to 131,072 inputs.
    w_NK = as_floats(weight.codes).sub_(1)
    if scales_N is not None and scales_N.ndim == 2:
        w_NK.view(*scales_N.shape, -1).mul_(scales_N[:, :, None])
    torch.mm(as_floats(x.values_TK[:, : weight.inputs]), w_NK.T, out=y_TN).mul_(x.scales_T[:, None])
    y_TN = y_TN if scales_N is None or scales_N.ndim == 2 else y_TN.mul_(scales_N)
    return y_TN if onto_TN is None else y_TN.add_(onto_TN)


def weight_gradient(dy_TN: Tensor, x: Quantized, dw_NK: Tensor, *, accumulate: bool) -> None:
    """Set `dw_NK` to dy^T x, or add that, with dy in 16 bits. `dy_TN` may be a slice of columns."""
    (tokens, outputs) = dy_TN.shape
    inputs = dw_NK.shape[1]
    require_shape((outputs, inputs), dw_NK)
    require_shape((tokens, _round_up(inputs, 4)), x.values_TK)
    require_shape((tokens,), x.scales_T)
    if is_native():
        scratch = empty(size("weight_gradient_scratch", inputs), dtype=torch.int32)
        shape = (tokens, outputs, inputs)
        _WEIGHT_GRADIENT(dy_TN[0], dy_TN.stride(0), *x, *shape, accumulate, dw_NK, scratch)
        return
    if not accumulate:
        dw_NK.zero_()
    for start in range(0, tokens, GRADIENT_BLOCK):
        block = slice(start, start + GRADIENT_BLOCK)
        g_TN = dy_TN[block] * x.scales_T[block, None]
        factors_N = torch.tensor(32767.0) / g_TN.abs().amax(0).clamp_(min=TINY)
        dw_NK.addmm_(g_TN.mul_(factors_N).round_().div_(factors_N).T, as_floats(x.values_TK[block, :inputs]))
