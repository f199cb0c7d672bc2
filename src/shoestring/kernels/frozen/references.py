"""The rotation and the rounding of packed matrices, in PyTorch. csrc/packed_rounding.h explains the limits.

Shapes: T = tokens, R = rows, K = columns, W = K padded to a multiple of 64, U = runs of 64.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

RUN = 64
TRAILER_BYTES = 8  # a packed row's scale, and the limit on its run's gradient
_LONGEST_HALF = 178.0
_ROUNDING_LENGTH = 2.84
_SMALLEST_SCALE = 1e-30


def padded(size: int) -> int:
    return -(-size // RUN) * RUN


def _pad(x_TK: Tensor) -> Tensor:
    return functional.pad(x_TK, (0, -x_TK.shape[1] % RUN))


@functools.cache
def _rotation(device: torch.device) -> Tensor:
    """The Hadamard matrix, with a sign for each column."""

    def sign(bits: int) -> int:
        return -1 if bits.bit_count() % 2 else 1

    entries = [[sign(i & j) * sign(j // 8 & j % 8) / math.sqrt(RUN) for j in range(RUN)] for i in range(RUN)]
    return torch.tensor(entries).to(device)


def rotate(x_TK: Tensor) -> Tensor:
    return (_rotation(x_TK.device) @ _pad(x_TK).view(len(x_TK), RUN, -1)).flatten(1)


def unrotate(x_TW: Tensor, columns: int) -> Tensor:
    return (_rotation(x_TW.device).T @ x_TW.view(len(x_TW), RUN, -1)).flatten(1)[:, :columns]


def _half_lengths(x_TW: Tensor) -> Tensor:
    """Return [T, U]: the length of each run's longer half."""
    return x_TW.reshape(len(x_TW), -1, RUN // 4, 2, 2).square().sum((2, 4)).amax(2).sqrt()


def _rounded(x_TW: Tensor, sizes_TW: Tensor, limits_U: Tensor | float) -> tuple[Tensor, Tensor]:
    by_length_T = (_half_lengths(x_TW) / limits_U).amax(1) + _SMALLEST_SCALE
    scales_T = torch.maximum(by_length_T, sizes_TW.amax(1) / 127)
    return (x_TW / scales_T[:, None]).round_(), scales_T


def round_tokens(x_TK: Tensor, limits_U: Tensor | float = _LONGEST_HALF) -> tuple[Tensor, Tensor]:
    """Return whole numbers, as floats, and each token's scale."""
    x_TW = _pad(x_TK)
    neighbours = x_TW[:, 1:].abs() + x_TW[:, :-1].abs()
    return _rounded(x_TW, neighbours, limits_U)


def pack_rows(w_RK: Tensor) -> Tensor:
    w_RW = rotate(w_RK)
    whole_RW, scales_R = _rounded(w_RW, w_RW.abs(), _LONGEST_HALF)
    limits_U = 32767 / _half_lengths(_pad(whole_RW.T)).amax(0).clamp(min=1) - _ROUNDING_LENGTH
    trailers = torch.stack([scales_R, limits_U.repeat_interleave(RUN)[: len(w_RK)]], dim=1)
    return torch.cat([whole_RW.to(torch.int8), trailers.view(torch.int8)], dim=1)


def split_rows(packed_RB: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the whole numbers as floats, the rows' scales, and the runs' limits."""
    trailers = packed_RB[:, -TRAILER_BYTES:].flatten().clone().view(torch.float32).view(-1, 2)
    return packed_RB[:, :-TRAILER_BYTES].float(), trailers[:, 0], trailers[::RUN, 1]
