"""What lies between the products, one token's row at a time: RMSNorm, SwiGLU and the loss.

Shapes: T = tokens, D = width, F = the MLP's width, G = 2 F (gate, then value), V = vocabulary.
"""

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import call, is_native, require_shape
from shoestring.kernels.ternary import Quantized, quantize

_GAIN_BLOCK = 64  # tokens in one partial sum of the gain's gradient


def _inverse_rms(x_TD: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(torch.linalg.vector_norm(x_TD, dim=1, keepdim=True).square_() / x_TD.shape[1] + eps)


def rms_norm(x_TD: Tensor, gain_D: Tensor, eps: float) -> Tensor:
    tokens, width = x_TD.shape
    require_shape((width,), gain_D)
    y_TD = empty(tokens, width)
    if is_native():
        call("rms_norm", x_TD, gain_D, tokens, width, eps, y_TD, 0.0, None, None)
        return y_TD
    return torch.mul(x_TD, _inverse_rms(x_TD, eps), out=y_TD).mul_(gain_D)


def _rounded(name: str, *arguments: object, tokens: int, width: int, floor: float) -> Quantized:
    result = Quantized(empty(tokens, -(-width // 4) * 4, dtype=torch.int8), empty(tokens))
    call(name, *arguments, empty(torch.get_num_threads(), width), floor, *result)
    return result


def rounded_rms_norm(x_TD: Tensor, gain_D: Tensor, eps: float, floor: float) -> Quantized:
    """`quantize` of `rms_norm`, whose floats never leave the cache."""
    if not is_native():
        return quantize(rms_norm(x_TD, gain_D, eps), floor=floor)
    tokens, width = x_TD.shape
    require_shape((width,), gain_D)
    return _rounded("rms_norm", x_TD, gain_D, tokens, width, eps, tokens=tokens, width=width, floor=floor)


def rms_norm_backward(
    x_TD: Tensor, gain_D: Tensor, eps: float, dy_TD: Tensor, dskip_TD: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x, with `dskip_TD` added, and of the gain."""
    tokens, width = x_TD.shape
    require_shape((width,), gain_D)
    require_shape((tokens, width), dy_TD, dskip_TD)
    dx_TD = empty(tokens, width)
    if is_native():
        parts = empty(-(-tokens // _GAIN_BLOCK), width)
        call("rms_norm_backward", x_TD, gain_D, dy_TD, dskip_TD, tokens, width, eps, _GAIN_BLOCK, dx_TD, parts)
        return dx_TD, parts.sum(0)
    inverse_T1 = _inverse_rms(x_TD, eps)
    terms_TD = torch.mul(x_TD, inverse_T1, out=dx_TD).mul_(dy_TD)
    dgain_D, pull_T1 = terms_TD.sum(0), (terms_TD @ gain_D)[:, None] * inverse_T1 / width
    torch.mul(dy_TD, gain_D, out=dx_TD).addcmul_(x_TD, pull_T1, value=-1).mul_(inverse_T1)
    return dx_TD if dskip_TD is None else dx_TD.add_(dskip_TD), dgain_D


def swiglu(x_TG: Tensor) -> Tensor:
    tokens, width = len(x_TG), x_TG.shape[1] // 2
    require_shape((tokens, 2 * width), x_TG)
    y_TF = empty(tokens, width)
    if is_native():
        call("swiglu", x_TG, tokens, width, y_TF, 0.0, None, None)
        return y_TF
    gate_TF, value_TF = x_TG.chunk(2, dim=1)
    return torch.sigmoid(gate_TF, out=y_TF).mul_(gate_TF).mul_(value_TF)


def rounded_swiglu(x_TG: Tensor, floor: float) -> Quantized:
    if not is_native():
        return quantize(swiglu(x_TG), floor=floor)
    tokens, width = len(x_TG), x_TG.shape[1] // 2
    require_shape((tokens, 2 * width), x_TG)
    return _rounded("swiglu", x_TG, tokens, width, tokens=tokens, width=width, floor=floor)


def swiglu_backward(x_TG: Tensor, dy_TF: Tensor) -> Tensor:
    """Replace x by its gradient, which spares the largest buffer of a block."""
    tokens, width = dy_TF.shape
    require_shape((tokens, 2 * width), x_TG)
    if is_native():
        call("swiglu_backward", x_TG, dy_TF, tokens, width)
        return x_TG
    gate_TF, value_TF = x_TG.chunk(2, dim=1)
    open_TF = torch.sigmoid(gate_TF, out=empty(tokens, width))
    silu_TF = torch.mul(gate_TF, open_TF, out=empty(tokens, width))
    slope_TF = open_TF.addcmul_(silu_TF, open_TF, value=-1).add_(silu_TF)
    torch.mul(slope_TF, value_TF, out=gate_TF).mul_(dy_TF)
    torch.mul(silu_TF, dy_TF, out=value_TF)
    return x_TG


def cross_entropy(logits_TV: Tensor, targets_T: Tensor, scale: float) -> Tensor:
    """Return each token's loss, and replace the logits by their gradient times `scale`.

    A token whose target is negative is not supervised: its loss and gradient are zero.
    """
    tokens, vocab = logits_TV.shape
    require_shape((tokens,), targets_T)
    if int(targets_T.max()) >= vocab:
        raise ValueError(f"a target lies outside the vocabulary of {vocab}")
    if is_native():
        losses_T = empty(tokens)
        call("cross_entropy", logits_TV, targets_T, tokens, vocab, scale, losses_T)
        return losses_T
    counted_T1, index_T1 = (targets_T >= 0).float()[:, None], targets_T.clamp(min=0)[:, None]
    chosen_T1 = logits_TV.sub_(logits_TV.amax(1, keepdim=True)).gather(1, index_T1)
    total_T1 = logits_TV.exp_().sum(1, keepdim=True)
    logits_TV.mul_(counted_T1 * scale / total_T1).scatter_add_(1, index_T1, counted_T1 * -scale)
    return ((total_T1.log() - chosen_T1) * counted_T1)[:, 0]
