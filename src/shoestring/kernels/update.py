"""The gradient's norm and the AdamW update."""

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import call, is_native, require_shape


def square_sum(x: Tensor) -> float:
    if is_native():
        return float(call("square_sum", x, x.numel()))
    return float(torch.linalg.vector_norm(x, dim=-1).double().square().sum())


def adamw(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    *,
    count: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    clip: float,
) -> None:
    """Apply update number `count` (from 1) in place, for the gradient times `clip`."""
    require_shape(weight.shape, gradient, mean, square)
    shrink, step = 1 - lr * decay, lr / (1 - betas[0] ** count)
    root_correction = (1 - betas[1] ** count) ** -0.5
    if is_native():
        tensors = (weight, gradient, mean, square)
        call("adamw", *tensors, weight.numel(), clip, *betas, eps, shrink, step, root_correction)
        return
    work = torch.mul(gradient, clip, out=empty(*gradient.shape))
    mean.lerp_(work, 1 - betas[0])
    square.mul_(betas[1]).addcmul_(work, work, value=1 - betas[1])
    weight.mul_(shrink).addcdiv_(mean, torch.sqrt(square, out=work).mul_(root_correction).add_(eps), value=-step)
