"""An activation, alone or as the gate of a value. Shapes: T = tokens, F = width, G = a gate and then its value."""

from typing import Literal, get_args

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape

Activation = Literal["gelu", "gelu_tanh", "silu", "sigmoid"]  # in the order of csrc/activations.h
_FORWARD = Kernel("activation", "v nFFnnnF")
_BACKWARD = Kernel("activation_backward", "v nFFnFnn")
_GATE = Kernel("gate", "v nFnnFI")
_GATE_BACKWARD = Kernel("gate_backward", "v nIFnnF")
_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}
_aten = torch.ops.aten


def _reference(kind: Activation, x_TF: Tensor) -> Tensor:
    y_TF = empty(*x_TF.shape)
    if kind in _APPROXIMATIONS:
        _aten.gelu.out(x_TF, approximate=_APPROXIMATIONS[kind], out=y_TF)
    else:
        (_aten.silu if kind == "silu" else _aten.sigmoid).out(x_TF, out=y_TF)
    return y_TF


def _reference_backward(kind: Activation, x_TF: Tensor, dy_TF: Tensor) -> None:
    if kind in _APPROXIMATIONS:
        _aten.gelu_backward.grad_input(dy_TF, x_TF, approximate=_APPROXIMATIONS[kind], grad_input=x_TF)
    elif kind == "silu":
        _aten.silu_backward.grad_input(dy_TF, x_TF, grad_input=x_TF)
    else:
        _aten.sigmoid_backward.grad_input(dy_TF, x_TF.sigmoid_(), grad_input=x_TF)


def _arguments(kind: Activation, gate_TF: Tensor, value_TF: Tensor | None) -> tuple[object, ...]:
    require_shape(gate_TF.shape, value_TF)
    if value_TF is not None and len(gate_TF) > 1 and value_TF.stride(0) != gate_TF.stride(0):
        raise ValueError("a gate and its value must lie alike")
    return get_args(Activation).index(kind), gate_TF[0], None if value_TF is None else value_TF[0], gate_TF.stride(0)


def activate(kind: Activation, gate_TF: Tensor, value_TF: Tensor | None = None) -> Tensor:
    """f(gate) * value. Both may be slices of columns."""
    if not is_native():
        y_TF = _reference(kind, gate_TF)
        return y_TF if value_TF is None else y_TF.mul_(value_TF)
    y_TF = empty(*gate_TF.shape)
    _FORWARD(*_arguments(kind, gate_TF, value_TF), *gate_TF.shape, y_TF)
    return y_TF


def activate_backward(kind: Activation, gate_TF: Tensor, value_TF: Tensor | None, dy_TF: Tensor) -> None:
    """Replace the gate and the value by their gradients."""
    require_shape(gate_TF.shape, dy_TF)
    if is_native():
        _BACKWARD(*_arguments(kind, gate_TF, value_TF), dy_TF, *gate_TF.shape)
    elif value_TF is None:
        _reference_backward(kind, gate_TF, dy_TF)
    else:
        dvalue_TF = _reference(kind, gate_TF).mul_(dy_TF)
        _reference_backward(kind, gate_TF, value_TF.mul_(dy_TF))
        value_TF.copy_(dvalue_TF)


def gate(kind: Activation, x_TG: Tensor) -> tuple[Tensor, Tensor]:
    """Return f(gate) * value, and for `gate_backward` each gate with its value as two bfloat16 in a word."""
    tokens = len(x_TG)
    width = x_TG.shape[1] // 2
    require_shape((tokens, 2 * width), x_TG)
    kept_TF = empty(tokens, width, dtype=torch.int32)
    if not is_native():
        _halves(kept_TF).copy_(x_TG.view(tokens, 2, width))
        return activate(kind, *x_TG.chunk(2, dim=1)), kept_TF
    y_TF = empty(tokens, width)
    _GATE(get_args(Activation).index(kind), x_TG, tokens, width, y_TF, kept_TF)
    return y_TF, kept_TF


def _halves(kept_TF: Tensor) -> Tensor:
    """As [T, 2, F]."""
    return kept_TF.view(torch.bfloat16).view(*kept_TF.shape, 2).mT


def gate_backward(kind: Activation, kept_TF: Tensor, dy_TF: Tensor) -> Tensor:
    """Return [T, G]."""
    tokens, width = dy_TF.shape
    require_shape((tokens, width), kept_TF)
    dx_TG = empty(tokens, 2 * width)
    if is_native():
        _GATE_BACKWARD(get_args(Activation).index(kind), kept_TF, dy_TF, tokens, width, dx_TG)
    else:
        dx_TG.view(tokens, 2, width).copy_(_halves(kept_TF))
        activate_backward(kind, dx_TG[:, :width], dx_TG[:, width:], dy_TF)
    return dx_TG
