"""How an input is kept for the backward pass: exactly, or as int8 with a scale for each block of 64 values."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from shoestring.kernels.buffers import empty
from shoestring.kernels.products.ternary import TINY, quantize, round_rows

_BLOCK = 64


class InputCodec:
    """This one changes nothing."""

    size = 1.0  # of what is kept, against float32
    work = 0.0  # likewise, while the stage runs

    def split(self, x_TD: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return what to keep; what the stage is to see, which that restores; and what is lost between x and that."""
        return x_TD, x_TD, None

    def restore(self, kept: Tensor, width: int) -> Tensor:
        return kept


class Int8Codec(InputCodec):
    """A row is kept as its values and then its scales."""

    def __init__(self, width: int) -> None:
        self._padded = -(-width // _BLOCK) * _BLOCK
        self.size = (self._padded + 4 * self._padded // _BLOCK) / (4 * width)
        self.work = 2 * self.size + 2 * self._padded / width

    def split(self, x_TD: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (tokens, width) = x_TD.shape
        padded = self._padded
        whole = x_TD
        if padded != width:
            (whole := empty(tokens, padded).zero_())[:, :width] = x_TD
        values, scales = quantize(whole.view(-1, _BLOCK), floor=TINY)
        kept = empty(tokens, padded + 4 * padded // _BLOCK, dtype=torch.int8)
        torch.cat([values.view(tokens, -1), scales.view(torch.int8).view(tokens, -1)], dim=1, out=kept)
        del whole, values
        seen_TD = self.restore(kept, width)
        return kept, seen_TD, x_TD.sub_(seen_TD)

    def restore(self, kept: Tensor, width: int) -> Tensor:
        x = empty(len(kept), self._padded).copy_(kept[:, : self._padded])
        x.view(len(kept), -1, _BLOCK).mul_(kept[:, self._padded :].view(torch.float32)[:, :, None])
        return x if width == self._padded else empty(len(kept), width).copy_(x[:, :width])


def _coded(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = nn.functional.pad(x.flatten().float(), (0, -x.numel() % _BLOCK)).view(-1, _BLOCK)
    values, scales = round_rows(blocks.clone(), floor=TINY)
    return values.to(torch.int8), scales[:, None]


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(
        _ctx: Any, _anchor: Tensor, values: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        return (values * scales).flatten()[: math.prod(shape)].reshape(shape).to(dtype).clone()

    @staticmethod
    def backward(_ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy, None, None, None, None


class _Stand(torch.autograd.Function):
    """Takes x's place in the graph, and none of its memory."""

    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(_ctx: Any, dy: Tensor) -> Tensor:
        return dy


class Checkpoint8bit(nn.Module):
    """Runs a module again in the backward pass, keeping only its first input, in 8 bits.

    In training the module sees the rounded input both times, with the same dropout, and the gradient passes
    straight through the rounding. With `residual`, for a module that returns its input plus something, what the
    rounding lost is added back to the output. In evaluation it is the module itself.
    """

    def __init__(self, module: nn.Module, *, residual: bool = False) -> None:
        super().__init__()
        self.module = module
        self.residual = residual

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and torch.is_grad_enabled()):
            return self.module(x, *args, **kwargs)
        if not x.is_floating_point():
            raise TypeError(f"the first input must be floating point, not {x.dtype}")
        from torch.utils.checkpoint import checkpoint

        shape = x.shape
        dtype = x.dtype
        (values, scales) = _coded(x.detach())

        def run(stand: Tensor, values: Tensor, scales: Tensor, *others: Any) -> Any:
            return self.module(_Rounded.apply(stand, values, scales, shape, dtype), *others, **kwargs)

        y = checkpoint(run, _Stand.apply(x), values, scales, *args, use_reentrant=False)
        if not self.residual:
            return y
        with torch.no_grad():
            lost = x - _Rounded.apply(x, values, scales, shape, dtype)
        return (y[0] + lost, *y[1:]) if isinstance(y, tuple) else y + lost
