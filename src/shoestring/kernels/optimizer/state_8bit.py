"""Optimizer state in 8 bits, and rounding weights to 16.

Values are coded in blocks of 256 with one scale each: signed ones as scale * (q / 127)^2, and unsigned ones as
scale * ((q + 128) / 255)^4, so that small values keep their size. The scales are coded too: in a group of 4,096
values, each is the group's largest magnitude times 2^(-shift / 8).

The bytes are all the codes, padded to whole groups; a shift for each block; and a float32 for each group.
All zeros decode to zeros. Shapes: G = groups, B = blocks of a group, V = values of a block.
"""

import numpy as np
import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import CPU, using
from shoestring.kernels.library import Kernel, is_native

_DECODE_STATE = Kernel("decode_state", "v BnnF")
_ENCODE_STATE = Kernel("encode_state", "v FnnB")
_ROUND_STOCHASTICALLY = Kernel("round_stochastically", "v Fnn")
BLOCK = 256
GROUP = 4096
_LEAST = 1e-37
HASHED = 2**16  # values that the reference rounds at once


def coded_bytes(count: int) -> int:
    return -(-count // GROUP) * (GROUP + GROUP // BLOCK + 4)


def require_coded(data: Tensor, count: int) -> None:
    if data.numel() < coded_bytes(count):
        raise ValueError(f"{count} values do not fit in {data.numel()} bytes")


def _fields(data: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = -(-count // GROUP)
    codes, shifts, tops = data.view(-1)[: coded_bytes(count)].split([groups * n for n in (GROUP, GROUP // BLOCK, 4)])
    return (
        codes.view(groups, -1, BLOCK),
        shifts.view(torch.uint8).view(groups, -1, 1),
        tops.view(torch.float32)[:, None, None],
    )


def decode(data: Tensor, shape: tuple[int, ...], *, signed: bool) -> Tensor:
    x = empty(*shape)
    require_coded(data, x.numel())
    if is_native():
        _DECODE_STATE(data, x.numel(), signed, x)
        return x
    codes_GBV, shifts_GB1, tops_G11 = _fields(data, x.numel())
    x_GBV = empty(*codes_GBV.shape).copy_(codes_GBV)
    if signed:
        x_GBV.div_(127).square_().copysign_(codes_GBV)
    else:
        x_GBV.add_(128).div_(255).square_().square_()
    x.view(-1).copy_(x_GBV.mul_(tops_G11 * torch.exp2(shifts_GB1 * -0.125)).view(-1)[: x.numel()])
    return x


def encode(x: Tensor, data: Tensor, *, signed: bool) -> None:
    require_coded(data, count := x.numel())
    if is_native():
        _ENCODE_STATE(x, count, signed, data)
        return
    codes_GBV, shifts_GB1, tops_G11 = _fields(data, count)
    u_GBV = empty(*codes_GBV.shape).zero_()
    u = torch.abs(x.view(-1), out=u_GBV.view(-1)[:count])
    largest_GB1 = u_GBV.amax(2, keepdim=True)
    tops_G11.copy_(largest_GB1.amax(1, keepdim=True))
    shifts_GB1.copy_((8 * torch.log2(tops_G11 / largest_GB1)).nan_to_num_(255).clamp_(max=255))
    u_GBV.div_((tops_G11 * torch.exp2(shifts_GB1 * -0.125)).clamp_(min=_LEAST)).clamp_(max=1).sqrt_()
    if signed:
        u.mul_(127).copysign_(x.view(-1))
    else:
        u.sqrt_().mul_(255).clamp_(min=1).mul_(torch.ge(x, _LEAST, out=empty(*x.shape)).view(-1)).sub_(128)
    codes_GBV.view(-1)[:count] = u.round_()


def noise_at(start: int, count: int, seed: int) -> np.ndarray:
    """32 random bits for each of those indices."""
    noise = np.arange(start, start + count, dtype=np.uint32) + np.uint32(seed)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        noise = (noise ^ noise >> shift) * np.uint32(factor)
    return noise


def round_stochastically(x: Tensor, seed: int) -> Tensor:
    """Round in place to a neighbouring bfloat16, so that on average nothing is lost."""
    seed &= 2**32 - 1
    if is_native():
        _ROUND_STOCHASTICALLY(x, x.numel(), seed)
        return x
    if not x.is_cpu:
        with using(CPU):
            return x.copy_(round_stochastically(x.cpu(), seed))
    all_bits = x.view(-1).numpy().view(np.uint32)
    for start in range(0, len(all_bits), HASHED):
        bits = all_bits[start : start + HASHED]
        bits[:] = (bits + (noise_at(start, len(bits), seed) >> 16)) & np.uint32(0xFFFF0000)
    return x
