"""Matrix products in block-scaled 16-bit integers, for float matrices stored by rows or by columns.

The depth is cut into even blocks of up to 512. Each row of `a` and column of `b` is scaled, block by block, to a
Euclidean length of 32,000 and rounded; the sums are exact. Shapes: M = rows, K = depth, N = columns.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import call, is_native, require_shape, size

_DEPTH_BLOCK, _LENGTH, _SHORTEST = 512, 32000.0, 1e-16


class Shorts(NamedTuple):
    """A right-hand matrix, rounded and in the order in which the kernel in use reads it."""

    data: Tensor
    depth: int
    columns: int


def block_depth(depth: int) -> int:
    return -(-depth // (32 * -(-depth // _DEPTH_BLOCK))) * 32


def packed_bytes(depth: int, columns: int) -> int:
    return 4 * (size("shorts_size", depth, columns) if is_native() else depth * columns)


def _as_stored(matrix: Tensor) -> tuple[Tensor, int, bool]:
    """Its first line, the distance between its lines, and whether they are its columns."""
    by_columns = matrix.stride(1) != 1 and matrix.shape[1] > 1
    lines = matrix.T if by_columns else matrix
    return lines[0], lines.stride(0), by_columns


def _rounded(x_MK: Tensor) -> Tensor:
    rounded_MK, block = empty(*x_MK.shape), block_depth(x_MK.shape[1])
    for part, out in zip(x_MK.split(block, dim=1), rounded_MK.split(block, dim=1), strict=True):
        scales_M1 = torch.linalg.vector_norm(part, dim=1, keepdim=True).clamp_(min=_SHORTEST) / _LENGTH
        torch.div(part, scales_M1, out=out).round_().mul_(scales_M1)
    return rounded_MK


def pack(b_KN: Tensor) -> Shorts:
    depth, columns = b_KN.shape
    if not is_native():
        return Shorts(_rounded(b_KN.T).T, depth, columns)
    packed = empty(size("shorts_size", depth, columns), dtype=torch.int32)
    call("pack_shorts", *_as_stored(b_KN), depth, columns, packed)
    return Shorts(packed, depth, columns)


def multiply(a_MK: Tensor, b: Shorts, out_MN: Tensor, onto_MN: Tensor | None = None) -> None:
    """Set `out_MN` to a times b, plus `onto_MN`, which may be itself."""
    rows = len(a_MK)
    require_shape((rows, b.depth), a_MK)
    require_shape((rows, b.columns), out_MN, onto_MN)
    if onto_MN is not None and onto_MN.stride() != out_MN.stride():
        raise ValueError("what is added must lie as the result does")
    if not is_native():
        torch.addmm(
            out_MN if onto_MN is None else onto_MN, _rounded(a_MK), b.data, beta=onto_MN is not None, out=out_MN
        )
        return
    require_shape((size("shorts_size", b.depth, b.columns),), b.data)
    onto, shape = None if onto_MN is None else onto_MN[0], (rows, b.depth, b.columns)
    call("short_product", *_as_stored(a_MK), b.data, *shape, False, onto, out_MN[0], out_MN.stride(0))
