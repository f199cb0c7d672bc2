"""The short causal convolution of hybrid models, within each sample. Shapes: T = tokens, C = channels, K = taps."""

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape

_FORWARD = Kernel("short_convolution", "v FFLnnnF")
_BACKWARD = Kernel("short_convolution_backward", "v FFLFnnnFF")
_CACHED = Kernel("cached_convolution", "v FFLLnnnFF")


def _reference(x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor) -> Tensor:
    y_TC = torch.zeros_like(x_TC)
    for back, weight_C in enumerate(weight_KC.flip(0)):
        y_TC = y_TC + x_TC.roll(back, 0) * weight_C * (positions_T >= back)[:, None]
    return y_TC


def _check(x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor) -> None:
    require_shape((len(positions_T), weight_KC.shape[1]), x_TC)
    is_next_T = positions_T.diff(prepend=torch.tensor([-1])) == 1
    if not (is_next_T | (positions_T == 0)).all():
        raise ValueError("positions must count up from 0 in each sample")


def convolve(x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor) -> Tensor:
    _check(x_TC, weight_KC, positions_T)
    if not is_native():
        return _reference(x_TC, weight_KC, positions_T)
    y_TC = empty(*x_TC.shape)
    _FORWARD(x_TC, weight_KC, positions_T, *x_TC.shape, len(weight_KC), y_TC)
    return y_TC


def cached_convolution(
    x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor, slots_T: Tensor, history_SKC: Tensor
) -> Tensor:
    """For tokens that continue the sequences in those slots. Position p of each is kept in row p % K of its history."""
    taps, channels = weight_KC.shape
    require_shape((len(positions_T), channels), x_TC)
    require_shape(positions_T.shape, slots_T)
    require_shape((len(history_SKC), taps, channels), history_SKC)
    if positions_T.numpy().min() < 0 or not 0 <= slots_T.numpy().min() <= slots_T.numpy().max() < len(history_SKC):
        raise ValueError("a token lies outside the history")
    y_TC = empty(*x_TC.shape)
    if is_native():
        _CACHED(x_TC, weight_KC, positions_T, slots_T, *x_TC.shape, taps, history_SKC, y_TC)
        return y_TC
    for token, (position, slot) in enumerate(zip(positions_T.tolist(), slots_T.tolist(), strict=True)):
        history_SKC[slot, position % taps] = x_TC[token]
        seen = torch.arange(position + 1)[-taps:]
        y_TC[token] = (history_SKC[slot, seen % taps] * weight_KC[-len(seen) :]).sum(0)
    return y_TC


def convolve_backward(x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor, dy_TC: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of x and of the weight."""
    _check(x_TC, weight_KC, positions_T)
    require_shape(x_TC.shape, dy_TC)
    if not is_native():
        with torch.enable_grad():
            leaves = x_TC.detach().requires_grad_(), weight_KC.detach().requires_grad_()
            return torch.autograd.grad(_reference(*leaves, positions_T), leaves, dy_TC)
    gradients = empty(*x_TC.shape), empty(*weight_KC.shape)
    _BACKWARD(x_TC, weight_KC, positions_T, dy_TC, *x_TC.shape, len(weight_KC), *gradients)
    return gradients
