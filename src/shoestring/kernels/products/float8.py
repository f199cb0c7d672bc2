"""Products of 8-bit floats on a GPU, by torchao's tensorwise recipe. Shapes: M, N = rows, K = depth."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.device import fusable

_ALIGNMENT = 16  # cuBLAS wants every side to be a multiple of this


class Scaled(NamedTuple):
    values: Tensor  # by rows, and padded with zeros
    scale: Tensor  # that they were multiplied by


@fusable
def _rounded(x_MK: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

    scale = tensor_to_scale(x_MK, dtype)
    return to_fp8_saturated(x_MK.float() * scale, dtype).contiguous(), scale


def scaled(x_MK: Tensor, dtype: torch.dtype) -> Scaled:
    rows, depth = (-side % _ALIGNMENT for side in x_MK.shape)
    return Scaled(*_rounded(functional.pad(x_MK, (0, depth, 0, rows)) if rows or depth else x_MK.detach(), dtype))


def product(a_MK: Scaled, b_NK: Scaled) -> Tensor:
    """Return a times the transpose of b, in bfloat16 and with their padding."""
    from torchao.float8.float8_ops import addmm_float8_unwrapped

    y_MN: Tensor = addmm_float8_unwrapped(a_MK.values, a_MK.scale, b_NK.values.T, b_NK.scale, torch.bfloat16)
    return y_MN
