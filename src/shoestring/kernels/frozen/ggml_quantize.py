"""Rounds matrices to llama.cpp's block types.

A block holds integer codes, and the scales that turn them back into floats. The simple types take their scale from a
block's extreme values. A k-quant splits its block into groups, and searches for each group's scale: it rounds with
ranges a little narrower and wider than the codes', fits a scale to each result by weighted least squares, and keeps
the best. The ranges and the weights are llama-quantize's, so the quality is too.

Shapes: R = rows, K = inputs, B = blocks, V = a block's values, N = a block's groups, G = all groups,
S = a group's values, Y = bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.frozen import ggml
from shoestring.kernels.library import Kernel, is_native

_FIT_AFFINE = Kernel("fit_affine_groups", "v FnnxnFF")
_FIT_SYMMETRIC = Kernel("fit_symmetric_groups", "v FnnxnF")
_RANGE_STEP = 0.1  # between two candidate ranges, in codes
_VALUES_AT_ONCE = 2**18  # bounds the temporary copies to a few megabytes


class _Search(NamedTuple):
    """The candidate ranges, in codes."""

    first_range: float
    candidates: int

    @property
    def ranges(self) -> list[float]:
        return [self.first_range + _RANGE_STEP * index for index in range(self.candidates)]


def _code_sums(x_GS: Tensor, weights_GS: Tensor, codes_GS: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weighted sums of the codes, of their squares, and of their products with the values."""
    weighted_GS = weights_GS * codes_GS
    return weighted_GS.sum(1), (weighted_GS * codes_GS).sum(1), (weighted_GS * x_GS).sum(1)


def _fit_affine(x_GS: Tensor, top: int, search: _Search) -> tuple[Tensor, Tensor]:
    """Return the scale and offset of `x = scale * code + offset`. Codes run from 0 to `top`; no offset is positive."""
    if is_native():
        scale_G = torch.empty(len(x_GS))
        offset_G = torch.empty(len(x_GS))
        _FIT_AFFINE(x_GS, len(x_GS), top, *search, scale_G, offset_G)
        return scale_G, offset_G
    weights_GS = x_GS.abs() + x_GS.square().mean(1, keepdim=True).sqrt()
    sum_w = weights_GS.sum(1)
    sum_x = (weights_GS * x_GS).sum(1)
    highest_G = x_GS.amax(1)
    offset_G = x_GS.amin(1).clamp(max=0)
    scale_G = (highest_G - offset_G) / top

    def codes_for(span: float) -> Tensor:
        factor_G = span / (highest_G - offset_G)
        return ((x_GS - offset_G[:, None]) * factor_G[:, None]).nan_to_num_(0).clamp_(0, top).round_()

    def error_of(codes_GS: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        return (codes_GS * scale[:, None]).add_(offset[:, None]).sub_(x_GS).square_().mul_(weights_GS).sum(1)

    least_error_G = error_of(codes_for(top), scale_G, offset_G)
    for span in search.ranges:
        codes_GS = codes_for(span)
        sum_q, sum_qq, sum_qx = _code_sums(x_GS, weights_GS, codes_GS)
        determinant = sum_w * sum_qq - sum_q * sum_q
        offset = ((sum_qq * sum_x - sum_q * sum_qx) / determinant).clamp_(max=0)
        scale = (sum_qx - offset * sum_q) / sum_qq
        error = error_of(codes_GS, scale, offset)
        # Where all codes are equal, the determinant is only rounding error.
        is_better = (error < least_error_G) & (determinant > 1e-5 * sum_w * sum_qq)
        scale_G = scale.where(is_better, scale_G)
        offset_G = offset.where(is_better, offset_G)
        least_error_G = error.where(is_better, least_error_G)
    return scale_G, offset_G


def _fit_symmetric(x_GS: Tensor, half: int, search: _Search) -> Tensor:
    """Return the scale of `x = scale * code`. Codes run from `-half` to `half - 1`."""
    scale_G = torch.zeros(len(x_GS))
    if is_native():
        _FIT_SYMMETRIC(x_GS, len(x_GS), half, *search, scale_G)
        return scale_G
    weights_GS = x_GS.square()
    extreme_G1 = _extreme(x_GS)
    most_explained_G = torch.zeros(len(x_GS))
    for span in search.ranges:
        codes_GS = (x_GS * (-span / extreme_G1)).clamp_(-half, half - 1).round_()
        _, sum_qq, sum_qx = _code_sums(x_GS, weights_GS, codes_GS)
        scale = sum_qx / sum_qq
        is_better = scale * sum_qx > most_explained_G
        scale_G = scale.where(is_better, scale_G)
        most_explained_G = (scale * sum_qx).where(is_better, most_explained_G)
    return scale_G


def _extreme(x: Tensor) -> Tensor:
    """Each row's first value of the greatest magnitude, with its sign."""
    return x.gather(1, x.abs().argmax(1, keepdim=True))


def _inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _half_bytes(scale_B1: Tensor) -> Tensor:
    return scale_B1.half().view(torch.uint8)


# Each `_round_*` returns the bytes that hold a block's scales, and its codes as unsigned integers.


def _round_centered(x_BV: Tensor, half: int) -> tuple[Tensor, Tensor]:
    """Q4_0 and Q5_0."""
    scale_B1 = _extreme(x_BV) / -half
    codes_BV = (x_BV * _inverse(scale_B1)).add_(half + 0.5).clamp_(0, 2 * half - 1)
    return _half_bytes(scale_B1), codes_BV.to(torch.uint8)


def _round_q5_1(x_BV: Tensor) -> tuple[Tensor, Tensor]:
    lowest_B1 = x_BV.amin(1, keepdim=True)
    scale_B1 = (x_BV.amax(1, keepdim=True) - lowest_B1) / 31
    codes_BV = (x_BV - lowest_B1).mul_(_inverse(scale_B1)).add_(0.5).clamp_(0, 31)
    return _half_bytes(torch.cat([scale_B1, lowest_B1], 1)), codes_BV.to(torch.uint8)


def _round_q8_0(x_BV: Tensor) -> tuple[Tensor, Tensor]:
    scale_B1 = x_BV.abs().amax(1, keepdim=True) / 127
    scaled_BV = x_BV * _inverse(scale_B1)
    # Ties go away from zero, as in C. Adding one half would round twice.
    codes_BV = (2 * scaled_BV).trunc_().sub_(scaled_BV.trunc_()).add_(128)
    return _half_bytes(scale_B1), codes_BV.to(torch.uint8)


def _six_bits(scales_BN: Tensor) -> tuple[Tensor, Tensor]:
    """Return a float16 unit for each block, and each group's multiple of it."""
    unit_B1 = scales_BN.amax(1, keepdim=True) / 63
    return unit_B1.half(), (scales_BN * _inverse(unit_B1)).round_().clamp_(0, 63).to(torch.uint8)


def _round_affine_k(x_BV: Tensor, top: int, search: _Search) -> tuple[Tensor, Tensor]:
    """Q4_K and Q5_K."""
    x_GS = x_BV.view(-1, 32)
    scale_G, offset_G = _fit_affine(x_GS, top, search)
    scale_unit_B1, scales_BN = _six_bits(scale_G.view(-1, 8))
    min_unit_B1, mins_BN = _six_bits(offset_G.abs().view(-1, 8))
    scale_G1 = (scale_unit_B1.float() * scales_BN).view(-1, 1)
    min_G1 = (min_unit_B1.float() * mins_BN).view(-1, 1)
    codes_GS = (x_GS + min_G1).mul_(_inverse(scale_G1)).round_().clamp_(0, top)
    # The first four groups have a byte each. The last four put their two high bits on top of those.
    header = [
        _half_bytes(scale_unit_B1),
        _half_bytes(min_unit_B1),
        scales_BN[:, :4] | (scales_BN[:, 4:] >> 4 << 6),
        mins_BN[:, :4] | (mins_BN[:, 4:] >> 4 << 6),
        (scales_BN[:, 4:] & 15) | (mins_BN[:, 4:] << 4),
    ]
    return torch.cat(header, 1), codes_GS.to(torch.uint8).view(x_BV.shape)


def _round_q6_k(x_BV: Tensor) -> tuple[Tensor, Tensor]:
    x_GS = x_BV.view(-1, 16)
    fitted_BN = _fit_symmetric(x_GS, 32, _Search(31.1, 19)).view(-1, 16)
    unit_B1 = _extreme(fitted_BN) / -128
    scales_BN = (fitted_BN * _inverse(unit_B1)).round_().clamp_(-128, 127).to(torch.int8)
    scale_G1 = (unit_B1.half().float() * scales_BN).view(-1, 1)
    codes_GS = (x_GS * _inverse(scale_G1)).round_().clamp_(-32, 31).add_(32)
    scale_bytes = torch.cat([scales_BN.view(torch.uint8), _half_bytes(unit_B1)], 1)
    return scale_bytes, codes_GS.to(torch.uint8).view(x_BV.shape)


def _interleave(fields_BV: Tensor, bits: int, stride: int) -> Tensor:
    """Pack fields of that many bits into bytes. Those that share a byte are `stride` values apart."""
    lowest, *others = fields_BV.view(len(fields_BV), -1, 8 // bits, stride).unbind(2)
    packed = lowest.clone()
    for index, fields in enumerate(others, 1):
        packed |= fields << (bits * index)
    return packed.flatten(1)


def _pack_q4_0(codes_BV: Tensor) -> list[Tensor]:
    return [_interleave(codes_BV, 4, 16)]


def _pack_q5(codes_BV: Tensor) -> list[Tensor]:
    return [_interleave(codes_BV >> 4, 1, 1), _interleave(codes_BV & 15, 4, 16)]


def _pack_q8_0(codes_BV: Tensor) -> list[Tensor]:
    return [codes_BV ^ 128]  # two's complement


def _pack_q4_k(codes_BV: Tensor) -> list[Tensor]:
    return [_interleave(codes_BV, 4, 32)]


def _pack_q5_k(codes_BV: Tensor) -> list[Tensor]:
    return [_interleave(codes_BV >> 4, 1, 32), _interleave(codes_BV & 15, 4, 32)]


def _pack_q6_k(codes_BV: Tensor) -> list[Tensor]:
    return [_interleave(codes_BV & 15, 4, 64), _interleave(codes_BV >> 4, 2, 32)]


class BlockType(NamedTuple):
    bits: int  # of a code
    scale_bytes: int
    round: Callable[[Tensor], tuple[Tensor, Tensor]]
    pack: Callable[[Tensor], list[Tensor]]
    scales_last: bool = False

    def join(self, scales_BY: Tensor, codes_BV: Tensor) -> Tensor:
        if self.scales_last:
            return torch.cat([*self.pack(codes_BV), scales_BY], 1)
        return torch.cat([scales_BY, *self.pack(codes_BV)], 1)


_MARGIN = 2.0**-10
BLOCK_TYPES = {
    "Q4_0": BlockType(4, 2, partial(_round_centered, half=8), _pack_q4_0),
    "Q5_0": BlockType(5, 2, partial(_round_centered, half=16), _pack_q5),
    "Q5_1": BlockType(5, 4, _round_q5_1, _pack_q5),
    "Q8_0": BlockType(8, 2, _round_q8_0, _pack_q8_0),
    "Q4_K": BlockType(4, 16, partial(_round_affine_k, top=15, search=_Search(14.0, 21)), _pack_q4_k),
    "Q5_K": BlockType(5, 16, partial(_round_affine_k, top=31, search=_Search(30.5, 16)), _pack_q5_k),
    "Q6_K": BlockType(6, 18, _round_q6_k, _pack_q6_k, scales_last=True),
}


def quantize(kind: str, w_RK: Tensor) -> Tensor:
    """Return the rows as a GGUF file holds them: int8 of shape [R, a row's bytes]. `w_RK` is float32, on the CPU."""
    block = BLOCK_TYPES[kind]
    size = ggml.block_size(kind)
    rows_RY = torch.empty(len(w_RK), ggml.row_bytes(kind, w_RK.shape[1]), dtype=torch.uint8)
    x_BV = w_RK.contiguous().view(-1, size)
    blocks_BY = rows_RY.view(len(x_BV), -1)
    count = _VALUES_AT_ONCE // size
    for x, target in zip(x_BV.split(count), blocks_BY.split(count), strict=True):
        target.copy_(block.join(*block.round(x)))
    return rows_RY.view(torch.int8)


def with_codes(kind: str, rows_RY: Tensor, codes_RK: Tensor) -> Tensor:
    """Return quantized rows with their scales kept and their codes replaced. The codes are uint8, counted from 0."""
    block = BLOCK_TYPES[kind]
    codes_BV = codes_RK.view(-1, ggml.block_size(kind))
    blocks_BY = rows_RY.view(torch.uint8).view(len(codes_BV), -1)
    scales_BY = blocks_BY[:, -block.scale_bytes :] if block.scales_last else blocks_BY[:, : block.scale_bytes]
    return block.join(scales_BY, codes_BV).view(rows_RY.shape).view(torch.int8)


def round_onto(kind: str, rows_RY: Tensor, w_RK: Tensor, generator: torch.Generator) -> Tensor:
    """Return the rows with their scales kept, and codes for w. Each is rounded up as often as w is near that level."""
    top = 2 ** BLOCK_TYPES[kind].bits - 1

    def level(code: int) -> Tensor:
        codes_RK = torch.full(w_RK.shape, code, dtype=torch.uint8)
        return ggml.dequantize(kind, with_codes(kind, rows_RY, codes_RK), w_RK.shape[1])

    lowest_RK = level(0)
    step_RK = level(top).sub_(lowest_RK).div_(top)
    position_RK = (w_RK - lowest_RK).div_(step_RK).nan_to_num_()
    # The margin keeps a weight that is on a level there, whatever the error of the division.
    noise_RK = torch.empty_like(position_RK).uniform_(_MARGIN, 1 - _MARGIN, generator=generator)
    return with_codes(kind, rows_RY, position_RK.add_(noise_RK).floor_().clamp_(0, top).to(torch.uint8))
