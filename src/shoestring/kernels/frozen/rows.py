"""Using a frozen matrix a row at a time, as it is stored. `kind` is that of packed rows, or a ggml type.

Shapes: T = tokens, R = rows, K = columns, B = a row's bytes, W = the width that `stored_width` gives.
"""

from torch import Tensor

from shoestring.kernels.frozen import ggml, packed, references
from shoestring.kernels.library import Kernel, is_native, require_shape

_PACKED_TYPE = -1
_MATVEC = Kernel("frozen_matvec", "v FnnBnnFnF")
_SPARSE_BACKWARD = Kernel("sparse_backward", "v FnnnBnnxFF")


def stored_width(kind: str, columns: int) -> int:
    """Packed rows are padded and rotated."""
    return references.padded(columns) if kind == packed.KIND else columns


def _stored_floats(kind: str, rows_RB: Tensor, columns: int) -> Tensor:
    if kind != packed.KIND:
        return ggml.dequantize(kind, rows_RB, columns)
    whole_RW, scales_R, _ = references.split_rows(rows_RB)
    return whole_RW.mul_(scales_R[:, None])


def as_plain(kind: str, x_TW: Tensor, columns: int) -> Tensor:
    """Undo the padding and the rotation of that kind's rows. It may overwrite x."""
    return packed.unrotate(x_TW, columns) if kind == packed.KIND else x_TW


def unpack(kind: str, rows_RB: Tensor, columns: int) -> Tensor:
    return as_plain(kind, _stored_floats(kind, rows_RB, columns), columns)


def matvec(x_TK: Tensor, kind: str, rows_RB: Tensor, y_TR: Tensor) -> None:
    """Set y, which may be a slice of columns, to x W^T in floats. The rows are of a ggml type."""
    tokens, columns = x_TK.shape
    rows = len(rows_RB)
    require_shape((rows, ggml.row_bytes(kind, columns)), rows_RB)
    require_shape((tokens, rows), y_TR)
    if not is_native():
        y_TR.copy_(x_TK @ ggml.dequantize(kind, rows_RB, columns).T)
        return
    scratch = packed.row_scratch(columns)
    _MATVEC(x_TK, tokens, ggml.TYPES[kind], rows_RB, rows, columns, y_TR[0], y_TR.stride(0), scratch)


def sparse_backward(g_TR: Tensor, kind: str, rows_RB: Tensor, threshold: float, dx_TW: Tensor) -> None:
    """Add g W to dx, for a softmax's gradient g. Its positive entries below `threshold` are sampled by their mass."""
    tokens, width = dx_TW.shape
    rows = len(rows_RB)
    require_shape((tokens, rows), g_TR)
    require_shape((rows, packed.row_bytes(kind, width)), rows_RB)
    if not is_native():
        is_small_TR = (g_TR >= 0) & (g_TR < threshold)
        drawn_TR = (g_TR * is_small_TR / threshold).cumsum_(1).add_(0.5).floor_()
        drawn_TR = drawn_TR.diff(dim=1, prepend=drawn_TR.new_zeros(tokens, 1))
        dx_TW.addmm_(drawn_TR.mul_(threshold).where(is_small_TR, g_TR), _stored_floats(kind, rows_RB, width))
        return
    number = _PACKED_TYPE if kind == packed.KIND else ggml.TYPES[kind]
    scratch = packed.row_scratch(width)
    _SPARSE_BACKWARD(g_TR[0], g_TR.stride(0), tokens, number, rows_RB, rows, width, threshold, dx_TW, scratch)
