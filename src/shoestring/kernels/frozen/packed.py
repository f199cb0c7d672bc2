"""A frozen matrix as rotated 8-bit rows, and its two products. The stored form is the same on every CPU.

With H orthonormal, x W^T = (x H)(W H)^T. Both sides are rotated, and rounded with one scale a row.

Shapes: T = tokens, R = rows, K = columns, W = K padded to a multiple of 64, B = a row's bytes, A = an adapter's rank.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.frozen import ggml, references
from shoestring.kernels.frozen.references import RUN, TRAILER_BYTES, padded
from shoestring.kernels.library import Kernel, is_native, require_shape, size

KIND = "i8"  # beside the names of ggml's types
RANK_MULTIPLE = 16  # of an adapter's rank, as the kernels take it
_TILE_TOKENS = 6
_MATVEC_TOKENS = 4  # for so few, reordering the matrix into panels costs more than it saves
_RUN_BYTES = _TILE_TOKENS * (RUN + 4)  # csrc's TokenRun

_ROTATE = Kernel("rotate_rows", "v FnnFF")
_UNROTATE = Kernel("unrotate_rows", "v FnnFF")
_PACK = Kernel("pack_rows", "v nBnnBF")
_ROUND_INPUTS = Kernel("round_inputs", "v FnnBFF")
_FORWARD = Kernel("packed_forward", "v BFnBnnFnFnFFnB")
_MATVEC = Kernel("packed_matvec", "v BFnBnnFnFnFFn")
_BACKWARD = Kernel("packed_backward", "v FnnBnnFnFnFFB")
_UP_BACKWARD = Kernel("lora_up_backward", "v FnnnFnFnFFF")
_DOWN_BACKWARD = Kernel("lora_down_backward", "v BFnnFnxFF")


class Rounded(NamedTuple):
    """Tokens in 8 bits, in the order in which the kernel in use reads them."""

    data: Tensor
    scales_T: Tensor


class Thin(NamedTuple):
    """A float product of small depth, which a kernel adds to its own."""

    tokens_TA: Tensor  # may be a slice of columns
    matrix: Tensor  # [R, A] in the forward product, and [A, W] in the backward


def row_bytes(kind: str, columns: int) -> int:
    return padded(columns) + TRAILER_BYTES if kind == KIND else ggml.row_bytes(kind, columns)


def rounded_bytes(tokens: int, columns: int) -> int:
    return -(-tokens // _TILE_TOKENS) * padded(columns) // RUN * _RUN_BYTES


def row_scratch(columns: int) -> Tensor:
    """What the threads of a kernel that works row by row need."""
    return empty(torch.get_num_threads() * size("row_scratch", columns))


def work_bytes(tokens: int, rows: int, columns: int) -> int:
    """The most that either product with a tile of that many rows needs, beside its input and its result."""
    width = padded(columns)
    padded_dx = 4 * tokens * width if width != columns else 0
    gradients = rounded_bytes(tokens, rows) + 4 * tokens + 8 * padded(rows)
    if not is_native():
        return padded_dx + gradients
    panels = max(size("packed_panels_size", width, rows, 0), size("packed_panels_size", padded(rows), width, 0))
    scratch = 4 * torch.get_num_threads() * size("row_scratch", max(rows, columns))
    return padded_dx + gradients + panels + scratch


def thin_work_bytes(tokens: int, rows: int, columns: int, rank: int) -> int:
    """What an adapter of that rank adds to `work_bytes`."""
    chunks = size("lora_chunks", rows) if is_native() else 1
    return 4 * rank * ((chunks + 1) * tokens + rows + padded(columns))


def _thin_arguments(thin: Thin | None) -> tuple[Tensor | None, int, Tensor | None, int]:
    if thin is None:
        return None, 0, None, 0
    return thin.tokens_TA[0], thin.tokens_TA.stride(0), thin.matrix, thin.tokens_TA.shape[1]


def rotate(x_TK: Tensor) -> Tensor:
    if not is_native():
        return references.rotate(x_TK)
    tokens, columns = x_TK.shape
    x_TW = empty(tokens, padded(columns))
    _ROTATE(x_TK, tokens, columns, x_TW, row_scratch(columns))
    return x_TW


def unrotate(x_TW: Tensor, columns: int) -> Tensor:
    """It may overwrite x."""
    tokens = len(x_TW)
    require_shape((tokens, padded(columns)), x_TW)
    x_TK = x_TW if columns == padded(columns) else empty(tokens, columns)
    if not is_native():
        return x_TK.copy_(references.unrotate(x_TW, columns))
    _UNROTATE(x_TW, tokens, columns, x_TK, row_scratch(columns))
    return x_TK


def pack_rows(kind: str, blocks_RB: Tensor, columns: int) -> Tensor:
    """From rows of a ggml type. The first must be a multiple of 64 rows into its matrix."""
    rows = len(blocks_RB)
    require_shape((rows, ggml.row_bytes(kind, columns)), blocks_RB)
    packed_RB = empty(rows, row_bytes(KIND, columns), dtype=torch.int8)
    if not is_native():
        return packed_RB.copy_(references.pack_rows(ggml.dequantize(kind, blocks_RB, columns)))
    _PACK(ggml.TYPES[kind], blocks_RB, rows, columns, packed_RB, row_scratch(columns))
    return packed_RB


def pack_floats(w_RK: Tensor) -> Tensor:
    return pack_rows("F32", w_RK.view(torch.int8), w_RK.shape[1])


def round_inputs(x_TK: Tensor) -> Rounded:
    """Rotated first."""
    tokens, columns = x_TK.shape
    if not is_native():
        whole_TW, scales_T = references.round_tokens(references.rotate(x_TK))
        return Rounded(empty(*whole_TW.shape, dtype=torch.int8).copy_(whole_TW), scales_T)
    rounded = Rounded(empty(rounded_bytes(tokens, columns), dtype=torch.int8), empty(tokens))
    _ROUND_INPUTS(x_TK, tokens, columns, *rounded, row_scratch(columns))
    return rounded


def forward(
    x: Rounded, packed_RB: Tensor, y_TR: Tensor, onto_TR: Tensor | None = None, thin: Thin | None = None
) -> None:
    """Set y to x W^T, plus `onto` and the thin product. Those two may be slices of columns, and must lie alike."""
    tokens = len(x.scales_T)
    rows = len(packed_RB)
    width = packed_RB.shape[1] - TRAILER_BYTES
    require_shape((tokens, rows), y_TR, onto_TR)
    if not is_native():
        whole_RW, scales_R, _ = references.split_rows(packed_RB)
        product_TR = (x.data.float() @ whole_RW.T).mul_(x.scales_T[:, None]).mul_(scales_R)
        if thin:
            product_TR.addmm_(thin.tokens_TA, thin.matrix.T)
        y_TR.copy_(product_TR if onto_TR is None else product_TR.add_(onto_TR))
        return
    h, h_stride, up, rank = _thin_arguments(thin)
    require_shape((rounded_bytes(tokens, width),), x.data)
    require_shape((rows, rank), up)
    if onto_TR is not None and tokens > 1 and onto_TR.stride() != y_TR.stride():
        raise ValueError("what is added must lie as the result does")
    onto = None if onto_TR is None else onto_TR[0]
    arguments = *x, tokens, packed_RB, rows, width, h, h_stride, up, rank, onto, y_TR[0], y_TR.stride(0)
    if tokens <= _MATVEC_TOKENS:
        _MATVEC(*arguments)
    else:
        _FORWARD(*arguments, empty(size("packed_panels_size", width, rows, rank), dtype=torch.int8))


def backward(dy_TR: Tensor, packed_RB: Tensor, dx_TW: Tensor, *, accumulate: bool, thin: Thin | None = None) -> None:
    """Set dx to (or add to it) dy W and the thin product, still rotated. dy may be a slice of columns."""
    tokens, width = dx_TW.shape
    rows = dy_TR.shape[1]
    require_shape((tokens, rows), dy_TR)
    require_shape((rows, width + TRAILER_BYTES), packed_RB)
    if not is_native():
        whole_RW, scales_R, limits = references.split_rows(packed_RB)
        whole_TR, scales_T = references.round_tokens(dy_TR * scales_R, limits)
        product_TW = (whole_TR[:, :rows] @ whole_RW).mul_(scales_T[:, None])
        if thin:
            product_TW.addmm_(*thin)
        dx_TW.copy_(product_TW.add_(dx_TW) if accumulate else product_TW)
        return
    dh, dh_stride, down, rank = _thin_arguments(thin)
    require_shape((rank, width), down)
    onto = dx_TW if accumulate else None
    work = empty(size("packed_backward_size", torch.get_num_threads(), tokens, rows, width, rank), dtype=torch.int8)
    _BACKWARD(dy_TR[0], dy_TR.stride(0), tokens, packed_RB, rows, width, dh, dh_stride, down, rank, onto, dx_TW, work)


def up_backward(dy_TR: Tensor, h_TA: Tensor, up_RA: Tensor, dh_TA: Tensor) -> Tensor:
    """For y = h up^T, return the gradient of `up`, and set dh. dy, h and dh may be slices of columns."""
    if not is_native():
        dh_TA.copy_(dy_TR @ up_RA)
        return dy_TR.T @ h_TA
    tokens = dy_TR.shape[0]
    rows, rank = up_RA.shape
    require_shape((tokens, rows), dy_TR)
    require_shape((tokens, rank + -rank % RANK_MULTIPLE), h_TA, dh_TA)
    if dh_TA.stride() != h_TA.stride():
        raise ValueError("h and its gradient must lie alike")
    dup_RA = empty(rows, rank)
    parts = empty(size("lora_chunks", rows), tokens, rank)
    _UP_BACKWARD(dy_TR[0], dy_TR.stride(0), tokens, rows, h_TA[0], h_TA.stride(0), up_RA, rank, dup_RA, dh_TA[0], parts)
    return dup_RA


def down_backward(x: Rounded, dh_TA: Tensor, columns: int, factor: float) -> Tensor:
    """For h = factor x down^T, return the gradient of `down`, as [A, K]."""
    if not is_native():
        return unrotate((dh_TA * x.scales_T[:, None]).T @ x.data.float(), columns).mul_(factor)
    tokens, rank = dh_TA.shape
    require_shape((x.scales_T.shape[0], rank + -rank % RANK_MULTIPLE), dh_TA)
    require_shape((rounded_bytes(tokens, columns),), x.data)
    ddown_AK = empty(rank, columns)
    work = empty(padded(columns) * rank + size("row_scratch", columns))
    _DOWN_BACKWARD(*x, tokens, columns, dh_TA, rank, factor, ddown_AK, work)
    return ddown_AK
