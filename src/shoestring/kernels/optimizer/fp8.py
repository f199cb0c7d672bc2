"""Weights and gradients that are stored in fewer bits than the float32 in which they are worked on.

A uint8 tensor holds 8-bit floats: a sign, 3 bits of exponent and 4 of fraction. They reach 31/32, and below 1/64 they
are 1/2048 apart, which suits the latent weights of a ternary model.

A gradient in 4 bits is cut into blocks of 128 values of a row. Each is -7 to 7 times the block's scale.
A row's bytes are 64 for each block, where byte i is value i plus 16 times value i + 64; and then a float32 for each.
Shapes: N = rows, K = columns, B = a row's bytes, G = its blocks, V = a block's values.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape
from shoestring.kernels.optimizer.state_8bit import HASHED, noise_at, round_stochastically

FLOAT8 = torch.uint8
_DECODE_FLOAT8 = Kernel("decode_float8", "v BnF")
_ENCODE_FLOAT8 = Kernel("encode_float8", "v FnnB")
_DECODE_INT4 = Kernel("decode_int4", "v BnnF")
_ENCODE_INT4 = Kernel("encode_int4", "v FnnB")
_LEAST_NORMAL = np.float32(2**-7)
_OFFSET = 119 << 4  # added to a code, it gives the top bits of a float32
_BLOCK = 128
_HALF = _BLOCK // 2


def _float8_values() -> np.ndarray:
    normal = ((np.arange(128, dtype=np.uint32) + _OFFSET) << 19).view(np.float32)
    sizes = np.minimum(normal, 2 * normal - _LEAST_NORMAL)
    return np.concatenate([sizes, -sizes])


FLOAT8_VALUES = _float8_values()  # by code


def widened(x: Tensor) -> Tensor:
    """x itself if it is float32, and otherwise a copy that is."""
    if x.dtype == torch.float32:
        return x
    wide = empty(*x.shape)
    if x.dtype != FLOAT8:
        return wide.copy_(x)
    if is_native():
        _DECODE_FLOAT8(x.view(torch.int8), x.numel(), wide)
        return wide
    values = torch.from_numpy(FLOAT8_VALUES).to(x.device)
    for codes, part in zip(x.view(-1).split(HASHED), wide.view(-1).split(HASHED), strict=True):
        part.copy_(values[codes.long()])
    return wide


def round_into(narrow: Tensor, x: Tensor, seed: int) -> None:
    """Stochastically, so that on average nothing is lost. x may be overwritten."""
    require_shape(x.shape, narrow)
    seed &= 2**32 - 1
    if narrow.dtype != FLOAT8:
        narrow.copy_(round_stochastically(x, seed))
    elif is_native():
        _ENCODE_FLOAT8(x, x.numel(), seed, narrow.view(torch.int8))
    else:
        for start in range(0, x.numel(), HASHED):
            values = x.view(-1)[start : start + HASHED].cpu().numpy()
            sizes = np.minimum(np.abs(values), FLOAT8_VALUES[127])
            bits = np.maximum(sizes, (sizes + _LEAST_NORMAL) / 2).view(np.uint32)
            codes = ((bits + (noise_at(start, len(bits), seed) >> 13)) >> 19) - _OFFSET + 128 * np.signbit(values)
            narrow.view(-1)[start : start + HASHED] = torch.from_numpy(codes.astype(np.uint8))


def int4_row_bytes(columns: int) -> int:
    return -(-columns // _BLOCK) * (_HALF + 4)


def encode_int4(x_NK: Tensor) -> Tensor:
    rows, columns = x_NK.shape
    data_NB = empty(rows, int4_row_bytes(columns), dtype=torch.int8)
    if is_native():
        _ENCODE_INT4(x_NK, rows, columns, data_NB)
        return data_NB
    height = max(1, HASHED // columns)
    for part_NK, out_NB in zip(x_NK.split(height), data_NB.split(height), strict=True):
        x_NGV = functional.pad(part_NK, (0, -columns % _BLOCK)).view(len(part_NK), -1, _BLOCK)
        scales_NG1 = x_NGV.abs().amax(2, keepdim=True).clamp_(min=1e-30) / 7
        low, high = (x_NGV * scales_NG1.reciprocal()).round_().split(_HALF, 2)
        codes = (low + 16 * high).flatten(1).to(torch.int8)
        torch.cat([codes, scales_NG1.flatten(1).view(torch.int8)], 1, out=out_NB)
    return data_NB


def decode_int4(data_NB: Tensor, columns: int) -> Tensor:
    require_shape((len(data_NB), int4_row_bytes(columns)), data_NB)
    x_NK = empty(len(data_NB), columns)
    if is_native():
        _DECODE_INT4(data_NB, len(data_NB), columns, x_NK)
        return x_NK
    blocks = -(-columns // _BLOCK)
    height = max(1, HASHED // columns)
    for part_NB, out_NK in zip(data_NB.split(height), x_NK.split(height), strict=True):
        codes, scales = part_NB.split([blocks * _HALF, blocks * 4], 1)
        both = codes.float().view(len(codes), blocks, _HALF)
        high = (both / 16).round_()
        x_NGV = torch.cat([both - 16 * high, high], 2) * scales.contiguous().view(torch.float32)[:, :, None]
        out_NK.copy_(x_NGV.flatten(1)[:, :columns])
    return x_NK
