"""The tensor types of GGUF files, and turning their rows into float32.

A row is a sequence of blocks. In each, a weight is `step * code + offset`, with the step and offset in float16. The K
types split a block of 256 weights into groups, whose small integer scales multiply the block's step and offset.

Shapes: R = rows, C = columns, B = bytes of a row, N = blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoestring.kernels.buffers import host_empty
from shoestring.kernels.library import REFERENCE, Kernel, kernel, require_shape

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_REFERENCE_WEIGHTS = 2**17  # at once, which bounds numpy's temporary arrays
_dequantize = Kernel("ggml_dequantize", "v nBnnF")


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpack fields of `bits` bits. Each `run` bytes give their lowest fields first, then their next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = packed.reshape(len(packed), -1, 1, run)
    fields: Bytes = (runs >> shifts) & np.uint8(2**bits - 1)
    return fields.reshape(len(packed), -1)


def _centered(codes: NDArray[np.generic], zero: int) -> Floats:
    return codes.astype(np.float32) - np.float32(zero)


def _scaled(codes: NDArray[np.generic], steps: Floats, offsets: Floats | None = None) -> Floats:
    """`steps` and `offsets` have a column for each group of codes."""
    weights = codes.astype(np.float32).reshape(*steps.shape, -1)
    weights *= steps[:, :, None]
    if offsets is not None:
        weights += offsets[:, :, None]
    return weights


def _five_bits(packed: Bytes) -> NDArray[np.generic]:
    """From 4 bytes of fifth bits, and 16 of nibbles."""
    return _fields(packed[:, 4:], 4, 16) | _fields(packed[:, :4], 1, 1) << 4


def _iq4_levels(nibbles: Bytes) -> Floats:
    return np.array(IQ4_LEVELS, dtype=np.float32)[_fields(nibbles, 4, 16)]


def _steps_and_offsets(blocks: Bytes) -> tuple[Floats, Floats]:
    """Of Q4_K and Q5_K: a step, a step of the minima, and 12 bytes that hold 8 scales and 8 minima of 6 bits."""
    first_scales, first_minima, last_nibbles = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.hstack([first_scales & 63, last_nibbles & 15 | first_scales >> 6 << 4])
    minima = np.hstack([first_minima & 63, last_nibbles >> 4 | first_minima >> 6 << 4])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _f32(blocks: Bytes) -> Floats:
    return blocks.view(np.float32)


def _f16(blocks: Bytes) -> Floats:
    return _half(blocks, 0)


def _bf16(blocks: Bytes) -> Floats:
    return (blocks.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _q4_0(blocks: Bytes) -> Floats:
    return _scaled(_centered(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0))


def _q4_1(blocks: Bytes) -> Floats:
    return _scaled(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Bytes) -> Floats:
    return _scaled(_centered(_five_bits(blocks[:, 2:]), 16), _half(blocks, 0))


def _q5_1(blocks: Bytes) -> Floats:
    return _scaled(_five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: Bytes) -> Floats:
    return _scaled(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _q2_k(blocks: Bytes) -> Floats:
    scales = blocks[:, :16] & 15
    minima = blocks[:, :16] >> 4
    return _scaled(_fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * scales, -_half(blocks, 82) * minima)


def _q3_k(blocks: Bytes) -> Floats:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _scaled(_centered(codes, 4), np.multiply(_half(blocks, 108), _centered(scales, 32)))


def _q4_k(blocks: Bytes) -> Floats:
    return _scaled(_fields(blocks[:, 16:], 4, 32), *_steps_and_offsets(blocks))


def _q5_k(blocks: Bytes) -> Floats:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _scaled(codes, *_steps_and_offsets(blocks))


def _q6_k(blocks: Bytes) -> Floats:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _scaled(_centered(codes, 32), _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_nl(blocks: Bytes) -> Floats:
    return _scaled(_iq4_levels(blocks[:, 2:]), _half(blocks, 0))


def _iq4_xs(blocks: Bytes) -> Floats:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _scaled(_iq4_levels(blocks[:, 8:]), np.multiply(_half(blocks, 0), _centered(scales, 32)))


@dataclass(frozen=True)
class GgmlType:
    number: int  # stands for it in a file, and in csrc/ggml_blocks.h
    block_weights: int
    block_bytes: int
    reference: Callable[[Bytes], Floats]


TYPES = {
    "F32": GgmlType(0, 1, 4, _f32),
    "F16": GgmlType(1, 1, 2, _f16),
    "BF16": GgmlType(30, 1, 2, _bf16),
    "Q4_0": GgmlType(2, 32, 18, _q4_0),
    "Q4_1": GgmlType(3, 32, 20, _q4_1),
    "Q5_0": GgmlType(6, 32, 22, _q5_0),
    "Q5_1": GgmlType(7, 32, 24, _q5_1),
    "Q8_0": GgmlType(8, 32, 34, _q8_0),
    "Q2_K": GgmlType(10, 256, 84, _q2_k),
    "Q3_K": GgmlType(11, 256, 110, _q3_k),
    "Q4_K": GgmlType(12, 256, 144, _q4_k),
    "Q5_K": GgmlType(13, 256, 176, _q5_k),
    "Q6_K": GgmlType(14, 256, 210, _q6_k),
    "IQ4_NL": GgmlType(20, 32, 18, _iq4_nl),
    "IQ4_XS": GgmlType(23, 256, 136, _iq4_xs),
}


def row_bytes(kind: str, columns: int) -> int:
    blocks, rest = divmod(columns, TYPES[kind].block_weights)
    if rest:
        raise ValueError(f"a row of {columns} weights is no whole number of {kind} blocks")
    return blocks * TYPES[kind].block_bytes


def dequantize(kind: str, blocks_RB: Tensor, columns: int, out_RC: Tensor | None = None) -> Tensor:
    """Return the float32 weights of rows of int8 bytes, on their device. `out_RC`, if given, is on the CPU."""
    rows = len(blocks_RB)
    require_shape((rows, row_bytes(kind, columns)), blocks_RB)
    require_shape((rows, columns), out_RC)
    result_RC = host_empty(rows, columns) if out_RC is None else out_RC
    host_RB = blocks_RB.cpu().contiguous()
    if kernel() == REFERENCE:
        _dequantize_in_numpy(TYPES[kind], host_RB, result_RC)
    else:
        _dequantize(TYPES[kind].number, host_RB, rows, columns, result_RC)
    return result_RC.to(blocks_RB.device)


def _dequantize_in_numpy(ggml_type: GgmlType, blocks_RB: Tensor, out_RC: Tensor) -> None:
    blocks = blocks_RB.view(torch.uint8).numpy().reshape(-1, ggml_type.block_bytes)
    weights = out_RC.view(-1, ggml_type.block_weights).numpy()
    count = _REFERENCE_WEIGHTS // ggml_type.block_weights
    with np.errstate(invalid="ignore"):  # an infinite step gives NaN, as in the native kernel
        for start in range(0, len(blocks), count):
            part = ggml_type.reference(blocks[start : start + count])
            weights[start : start + count] = part.reshape(-1, ggml_type.block_weights)
