"""Dropout whose mask is a hash of a row's seed and a column, so that it is the same however rows are batched.

Shapes: R = rows, C = columns, H = heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape

_DROP = Kernel("dropout", "v FInnxFF")
_WORD = 2**32 - 1


class Dropout(NamedTuple):
    share: float
    seeds_R: Tensor  # int32, on the CPU


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def seeds_by_head(seeds_R: Tensor, heads: int) -> Tensor:
    """Return [H, R]: those of the rows of attention weights."""
    return (seeds_R.long() + torch.arange(1, heads + 1)[:, None] * 0x9E3779B9).int()


def mask(dropout: Dropout, columns: int, device: torch.device) -> Tensor:
    """What each value is multiplied by. The seeds may have any shape."""
    keys = _scramble(dropout.seeds_R.to(device).long() & _WORD)
    drawn = _scramble(keys[..., None] ^ torch.arange(columns, device=device)) >> 8
    return (drawn.float() >= dropout.share * 2**24) * (1 / (1 - dropout.share))


def drop(x_RC: Tensor, dropout: Dropout, onto_RC: Tensor | None = None) -> Tensor:
    """It is its own backward pass. The result is added to `onto_RC`, which stays as it is."""
    rows, columns = x_RC.shape
    require_shape((rows,), dropout.seeds_R)
    require_shape((rows, columns), onto_RC)
    y_RC = empty(rows, columns)
    if not is_native():
        torch.mul(x_RC, mask(dropout, columns, x_RC.device), out=y_RC)
        return y_RC if onto_RC is None else y_RC.add_(onto_RC)
    _DROP(x_RC, dropout.seeds_R, rows, columns, dropout.share, onto_RC, y_RC)
    return y_RC
