"""What lies between the products, one token's row at a time: norms, SwiGLU and the loss.

Shapes: T = tokens, D = width, F = the MLP's width, G = 2 F (gate, then value), V = vocabulary.
"""

import torch
from torch import Tensor

from shoestring.kernels import row_references
from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape
from shoestring.kernels.products.ternary import Quantized, quantize

_RMS_NORM = Kernel("rms_norm", "v FFnnxFxBF")
_RMS_NORM_BACKWARD = Kernel("rms_norm_backward", "v FFFFnnxnFF")
_LAYER_NORM = Kernel("layer_norm", "v FFFnnxF")
_LAYER_NORM_BACKWARD = Kernel("layer_norm_backward", "v FFFFFnnxnFF")
_SWIGLU = Kernel("swiglu", "v FnnFxBF")
_SWIGLU_BACKWARD = Kernel("swiglu_backward", "v FFnn")
_CROSS_ENTROPY = Kernel("cross_entropy", "v FLnnxF")
_GAIN_BLOCK = 64  # tokens in one partial sum of the gain's gradient


def rms_norm(x_TD: Tensor, gain_D: Tensor, eps: float) -> Tensor:
    tokens, width = x_TD.shape
    require_shape((width,), gain_D)
    if not is_native():
        return row_references.rms_norm(x_TD, gain_D, eps)
    _RMS_NORM(x_TD, gain_D, tokens, width, eps, y_TD := empty(tokens, width), 0.0, None, None)
    return y_TD


def _rounded(kernel: Kernel, *arguments: object, tokens: int, width: int, floor: float) -> Quantized:
    result = Quantized(empty(tokens, -(-width // 4) * 4, dtype=torch.int8), empty(tokens))
    kernel(*arguments, empty(torch.get_num_threads(), width), floor, *result)
    return result


def rounded_rms_norm(x_TD: Tensor, gain_D: Tensor, eps: float, floor: float) -> Quantized:
    """`quantize` of `rms_norm`, whose floats never leave the cache."""
    if not is_native():
        return quantize(rms_norm(x_TD, gain_D, eps), floor=floor)
    tokens, width = x_TD.shape
    require_shape((width,), gain_D)
    return _rounded(_RMS_NORM, x_TD, gain_D, tokens, width, eps, tokens=tokens, width=width, floor=floor)


def rms_norm_backward(
    x_TD: Tensor, gain_D: Tensor, eps: float, dy_TD: Tensor, dskip_TD: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x, with `dskip_TD` added, and of the gain."""
    tokens, width = x_TD.shape
    require_shape((width,), gain_D)
    require_shape((tokens, width), dy_TD, dskip_TD)
    if not is_native():
        return row_references.rms_norm_backward(x_TD, gain_D, eps, dy_TD, dskip_TD)
    dx_TD = empty(tokens, width)
    parts = empty(-(-tokens // _GAIN_BLOCK), width)
    _RMS_NORM_BACKWARD(x_TD, gain_D, dy_TD, dskip_TD, tokens, width, eps, _GAIN_BLOCK, dx_TD, parts)
    return dx_TD, parts.sum(0)


def layer_norm(x_TD: Tensor, gain_D: Tensor, bias_D: Tensor | None, eps: float) -> Tensor:
    tokens, width = x_TD.shape
    require_shape((width,), gain_D, bias_D)
    if not is_native():
        return row_references.layer_norm(x_TD, gain_D, bias_D, eps)
    _LAYER_NORM(x_TD, gain_D, bias_D, tokens, width, eps, y_TD := empty(tokens, width))
    return y_TD


def layer_norm_backward(
    x_TD: Tensor, gain_D: Tensor, eps: float, dy_TD: Tensor, more_dy_TD: Tensor | None, dskip_TD: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, with `dskip_TD` added, of the gain and of the bias. y's may come in two parts."""
    tokens, width = x_TD.shape
    require_shape((width,), gain_D)
    require_shape((tokens, width), dy_TD, more_dy_TD, dskip_TD)
    if not is_native():
        return row_references.layer_norm_backward(x_TD, gain_D, eps, dy_TD, more_dy_TD, dskip_TD)
    dx_TD = empty(tokens, width)
    parts = empty(-(-tokens // _GAIN_BLOCK), 2, width)
    _LAYER_NORM_BACKWARD(x_TD, gain_D, dy_TD, more_dy_TD, dskip_TD, tokens, width, eps, _GAIN_BLOCK, dx_TD, parts)
    dgain_D, dbias_D = parts.sum(0)
    return dx_TD, dgain_D, dbias_D


def swiglu(x_TG: Tensor) -> Tensor:
    tokens = len(x_TG)
    width = x_TG.shape[1] // 2
    require_shape((tokens, 2 * width), x_TG)
    if not is_native():
        return row_references.swiglu(x_TG)
    _SWIGLU(x_TG, tokens, width, y_TF := empty(tokens, width), 0.0, None, None)
    return y_TF


def rounded_swiglu(x_TG: Tensor, floor: float) -> Quantized:
    if not is_native():
        return quantize(swiglu(x_TG), floor=floor)
    tokens = len(x_TG)
    width = x_TG.shape[1] // 2
    require_shape((tokens, 2 * width), x_TG)
    return _rounded(_SWIGLU, x_TG, tokens, width, tokens=tokens, width=width, floor=floor)


def swiglu_backward(x_TG: Tensor, dy_TF: Tensor) -> Tensor:
    """Replace x by its gradient, which spares the largest buffer of a block."""
    tokens, width = dy_TF.shape
    require_shape((tokens, 2 * width), x_TG)
    if is_native():
        _SWIGLU_BACKWARD(x_TG, dy_TF, tokens, width)
    else:
        row_references.swiglu_backward(x_TG, dy_TF)
    return x_TG


def cross_entropy(logits_TV: Tensor, targets_T: Tensor, scale: float) -> Tensor:
    """Return each token's loss, and replace the logits by their gradient times `scale`.

    A token whose target is negative is not supervised: its loss and gradient are zero.
    """
    tokens, vocab = logits_TV.shape
    require_shape((tokens,), targets_T)
    if int(targets_T.max()) >= vocab:
        raise ValueError(f"a target lies outside the vocabulary of {vocab}")
    if not is_native():
        return row_references.cross_entropy(logits_TV, targets_T, logits_TV.new_full((), scale))
    _CROSS_ENTROPY(logits_TV, targets_T, tokens, vocab, scale, losses_T := empty(tokens))
    return losses_T
