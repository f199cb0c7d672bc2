"""Products with a matrix that has a few entries in each row, at fixed places.

Shapes: T = tokens, K = inputs, N = outputs, M = entries of a row. The reference goes through the dense matrix.
"""

import numpy as np
import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape

_PRODUCT = Kernel("sparse_product", "v FnIFnnnnFnF")
_GRADIENTS = Kernel("sparse_gradients", "v FnIFnnnnFnFFF")
_PARTS = 8  # this and the next are those of csrc/sparse.h
_BAND = 32


def entries_per_row(inputs: int, share: float) -> int:
    return max(1, round(share * inputs)) if share else 0


def draw_places(outputs: int, inputs: int, count: int, seed: int) -> Tensor:
    """[N, M] columns: one in each of M even stretches of a row. Stored runs depend on these values."""
    edges = np.arange(count + 1, dtype=np.uint64) * np.uint64(inputs) // np.uint64(count)
    bits = np.random.PCG64(seed).random_raw((outputs, count))
    return torch.from_numpy((edges[:-1] + bits % np.diff(edges)).astype(np.int32))


def work_bytes(outputs: int, inputs: int, count: int) -> int:
    if is_native():
        return 4 * _PARTS * (2 * inputs * _BAND + outputs * count)
    return 4 * outputs * inputs


def _has_a_kernel(x_TK: Tensor) -> bool:
    """A user's own model may be on any device."""
    return is_native() and x_TK.is_cpu and len(x_TK) > 0


def _dense(places_NM: Tensor, values_NM: Tensor, inputs: int) -> Tensor:
    return values_NM.new_zeros(len(places_NM), inputs).scatter_(1, places_NM.long(), values_NM)


def _described(x_TK: Tensor, places_NM: Tensor, values_NM: Tensor, y_TN: Tensor) -> tuple[Tensor | int, ...]:
    """The first arguments of both kernels. x and y may be slices of columns."""
    outputs, count = places_NM.shape
    require_shape((outputs, count), values_NM)
    require_shape((len(x_TK), outputs), y_TN)
    return x_TK[0], x_TK.stride(0), places_NM, values_NM, len(x_TK), outputs, x_TK.shape[1], count


def add_product(x_TK: Tensor, places_NM: Tensor, values_NM: Tensor, y_TN: Tensor) -> None:
    inputs = x_TK.shape[1]
    if _has_a_kernel(x_TK):
        scratch = empty(_PARTS, inputs, _BAND)
        _PRODUCT(*_described(x_TK, places_NM, values_NM, y_TN), y_TN[0], y_TN.stride(0), scratch)
    else:
        y_TN.addmm_(x_TK, _dense(places_NM, values_NM, inputs).T)


def add_gradients(x_TK: Tensor, places_NM: Tensor, values_NM: Tensor, dy_TN: Tensor, dx_TK: Tensor) -> Tensor:
    """Add to the input's gradient, and return that of the values."""
    inputs = x_TK.shape[1]
    require_shape(x_TK.shape, dx_TK)
    if not _has_a_kernel(x_TK):
        dx_TK.addmm_(dy_TN, matrix_NK := _dense(places_NM, values_NM, inputs))
        return torch.mm(dy_TN.T, x_TK, out=matrix_NK).gather(1, places_NM.long())
    parts = empty(_PARTS, *places_NM.shape).zero_()
    scratch = empty(_PARTS, 2, inputs, _BAND)
    _GRADIENTS(*_described(x_TK, places_NM, values_NM, dy_TN), dy_TN[0], dy_TN.stride(0), dx_TK, parts, scratch)
    return parts.sum(0)
