"""The PyTorch references of the kernels in `rows.py`, which gives their meaning and the letters of their shapes."""

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import fusable


def _inverse_rms(x_TD: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(torch.linalg.vector_norm(x_TD, dim=1, keepdim=True).square_() / x_TD.shape[1] + eps)


@fusable
def rms_norm(x_TD: Tensor, gain_D: Tensor, eps: float) -> Tensor:
    return torch.mul(x_TD, _inverse_rms(x_TD, eps), out=empty(*x_TD.shape)).mul_(gain_D)


@fusable
def rms_norm_backward(
    x_TD: Tensor, gain_D: Tensor, eps: float, dy_TD: Tensor, dskip_TD: Tensor | None
) -> tuple[Tensor, Tensor]:
    dx_TD = empty(*x_TD.shape)
    width = x_TD.shape[1]
    inverse_T1 = _inverse_rms(x_TD, eps)
    terms_TD = torch.mul(x_TD, inverse_T1, out=dx_TD).mul_(dy_TD)
    dgain_D = terms_TD.sum(0)
    pull_T1 = (terms_TD @ gain_D)[:, None] * inverse_T1 / width
    torch.mul(dy_TD, gain_D, out=dx_TD).addcmul_(x_TD, pull_T1, value=-1).mul_(inverse_T1)
    return dx_TD if dskip_TD is None else dx_TD.add_(dskip_TD), dgain_D


def _centred(x_TD: Tensor, out_TD: Tensor) -> Tensor:
    return torch.sub(x_TD, x_TD.mean(1, keepdim=True), out=out_TD)


def layer_norm(x_TD: Tensor, gain_D: Tensor, bias_D: Tensor | None, eps: float) -> Tensor:
    y_TD = rms_norm(_centred(x_TD, empty(*x_TD.shape)), gain_D, eps)
    return y_TD if bias_D is None else y_TD.add_(bias_D)


def layer_norm_backward(
    x_TD: Tensor, gain_D: Tensor, eps: float, dy_TD: Tensor, more_dy_TD: Tensor | None, dskip_TD: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    dy_TD = dy_TD if more_dy_TD is None else dy_TD + more_dy_TD
    dx_TD, dgain_D = rms_norm_backward(_centred(x_TD, empty(*x_TD.shape)), gain_D, eps, dy_TD, None)
    return _centred(dx_TD, dx_TD).add_(0 if dskip_TD is None else dskip_TD), dgain_D, dy_TD.sum(0)


@fusable
def swiglu(x_TG: Tensor) -> Tensor:
    gate_TF, value_TF = x_TG.chunk(2, dim=1)
    return torch.sigmoid(gate_TF, out=empty(*gate_TF.shape)).mul_(gate_TF).mul_(value_TF)


@fusable
def swiglu_backward(x_TG: Tensor, dy_TF: Tensor) -> None:
    gate_TF, value_TF = x_TG.chunk(2, dim=1)
    open_TF = torch.sigmoid(gate_TF, out=empty(*dy_TF.shape))
    silu_TF = torch.mul(gate_TF, open_TF, out=empty(*dy_TF.shape))
    gate_TF.copy_(open_TF.addcmul_(silu_TF, open_TF, value=-1).add_(silu_TF).mul_(value_TF).mul_(dy_TF))
    value_TF.copy_(silu_TF.mul_(dy_TF))


@fusable
def cross_entropy(logits_TV: Tensor, targets_T: Tensor, scale: Tensor) -> Tensor:
    counted_T1 = (targets_T >= 0).float()[:, None]
    index_T1 = targets_T.clamp(min=0)[:, None]
    chosen_T1 = logits_TV.sub_(logits_TV.amax(1, keepdim=True)).gather(1, index_T1)
    total_T1 = logits_TV.exp_().sum(1, keepdim=True)
    logits_TV.mul_(counted_T1 * scale / total_T1).scatter_add_(1, index_T1, counted_T1 * -scale)
    return ((total_T1.log() - chosen_T1) * counted_T1)[:, 0]
