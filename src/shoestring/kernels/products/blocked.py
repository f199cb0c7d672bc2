"""Matrix products in block-scaled integers, for float matrices stored by rows or by columns.

The depth is cut into blocks. Each row of `a` and column of `b` is scaled, block by block, and rounded; the sums are
exact. Shapes: M = rows, K = depth, N = columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape, size

_REPACK_I8 = Kernel("repack_i8", "v BnFnnI")
_DEPTH_BLOCK = 512
_SHORTEST = 1e-16


class Format(NamedTuple):
    """Its native kernels, and what their reference needs."""

    name: str
    pack: Kernel
    gemm: Kernel
    block: Callable[[int], int]  # for a depth
    scales: Callable[[Tensor, bool], Tensor]  # of one block of each row, and whether these are `b`'s columns


def _short_block(depth: int) -> int:
    return -(-depth // (32 * -(-depth // _DEPTH_BLOCK))) * 32


def _largest(x_MK: Tensor) -> Tensor:
    return torch.maximum(x_MK.amax(1, keepdim=True), -x_MK.amin(1, keepdim=True))


def _short_scales(x_MK: Tensor, _is_right: bool) -> Tensor:
    length_M1 = torch.linalg.vector_norm(x_MK, dim=1, keepdim=True).clamp_(min=_SHORTEST)
    return torch.maximum(length_M1 / 32000, _largest(x_MK) / 16383)


def _byte_scales(x_MK: Tensor, is_right: bool) -> Tensor:
    quarters = [torch.linalg.vector_norm(x_MK[:, k : k + 32], dim=1, keepdim=True) for k in range(0, 128, 32)]
    length_M1 = torch.maximum(quarters[0].hypot(quarters[2]), quarters[1].hypot(quarters[3])).clamp_(min=_SHORTEST)
    return torch.maximum(length_M1 / 177, _largest(x_MK) / (63 if is_right else 127))


# csrc/gemm_i16.h and csrc/gemm_i8.h give the reasons for their scales.
INT16 = Format("i16", Kernel("pack_i16", "v FnnnnI"), Kernel("gemm_i16", "v FnnInnnnFnFn"), _short_block, _short_scales)
INT8 = Format(
    "i8", Kernel("pack_i8", "v FnnnnI"), Kernel("gemm_i8", "v FnnInnnnFnFn"), lambda _depth: 128, _byte_scales
)


class BlockedMatrix(NamedTuple):
    """A right-hand matrix, rounded and in the order in which the kernel in use reads it."""

    form: Format
    data: Tensor
    depth: int
    columns: int


def packed_bytes(form: Format, depth: int, columns: int) -> int:
    return 4 * (size(f"packed_size_{form.name}", depth, columns) if is_native() else depth * columns)


def _as_stored(matrix: Tensor) -> tuple[Tensor, int, bool]:
    """Its first line, the distance between its lines, and whether they are its columns."""
    by_columns = matrix.stride(1) != 1 and matrix.shape[1] > 1
    lines = matrix.T if by_columns else matrix
    return lines[0], lines.stride(0), by_columns


def _rounded(form: Format, x_MK: Tensor, *, is_right: bool) -> Tensor:
    rounded_MK = empty(*x_MK.shape)
    block = form.block(x_MK.shape[1])
    for part, out in zip(x_MK.split(block, dim=1), rounded_MK.split(block, dim=1), strict=True):
        scales_M1 = form.scales(part, is_right)
        torch.div(part, scales_M1, out=out).round_().mul_(scales_M1)
    return rounded_MK


def pack(form: Format, b_KN: Tensor) -> BlockedMatrix:
    depth, columns = b_KN.shape
    if not is_native():
        return BlockedMatrix(form, _rounded(form, b_KN.T, is_right=True).T, depth, columns)
    packed = empty(packed_bytes(form, depth, columns) // 4, dtype=torch.int32)
    form.pack(*_as_stored(b_KN), depth, columns, packed)
    return BlockedMatrix(form, packed, depth, columns)


def repack(rows_KN: Tensor, scales_K: Tensor) -> BlockedMatrix:
    """Rows of int8 times their scales, as `BYTES`. They may be a slice of columns."""
    depth, columns = rows_KN.shape
    require_shape((depth,), scales_K)
    if not is_native():
        return pack(INT8, empty(depth, columns).copy_(rows_KN).mul_(scales_K[:, None]))
    packed = empty(packed_bytes(INT8, depth, columns) // 4, dtype=torch.int32)
    _REPACK_I8(rows_KN[0], rows_KN.stride(0), scales_K, depth, columns, packed)
    return BlockedMatrix(INT8, packed, depth, columns)


def multiply(a_MK: Tensor, b: BlockedMatrix, out_MN: Tensor, onto_MN: Tensor | None = None) -> None:
    """Set `out_MN` to a times b, plus `onto_MN`, which may be itself."""
    rows = len(a_MK)
    require_shape((rows, b.depth), a_MK)
    require_shape((rows, b.columns), out_MN, onto_MN)
    if not is_native():
        rounded_MK = _rounded(b.form, a_MK, is_right=False)
        if onto_MN is None:
            torch.mm(rounded_MK, b.data, out=out_MN)
        else:  # addmm may add the product in many parts, and round after each
            torch.add(onto_MN, torch.mm(rounded_MK, b.data, out=empty(rows, b.columns)), out=out_MN)
        return
    require_shape((packed_bytes(b.form, b.depth, b.columns) // 4,), b.data)
    onto = (None, 0) if onto_MN is None else (onto_MN[0], onto_MN.stride(0))
    shape = (rows, b.depth, b.columns)
    b.form.gemm(*_as_stored(a_MK), b.data, *shape, False, *onto, out_MN[0], out_MN.stride(0))
