"""The gradient's norm and the updates. State is float32, or the bytes of `state_8bit`.

Shapes: R = the shorter side of a matrix, C = the longer.
"""

import math

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape
from shoestring.kernels.optimizer.state_8bit import decode, encode, require_coded
from shoestring.kernels.products.arithmetic import Arithmetic, IntegerArithmetic

_SQUARE_SUM = Kernel("square_sum", "x Fn")
_ADAMW_CODED = Kernel("adamw_coded", "v FFBBnxxxxxxx")
_ADAMW = Kernel("adamw", "v FFFFnxxxxxxx")
_NESTEROV_CODED = Kernel("nesterov_coded", "v FBnxx")
_NEWTON_SCHULZ = Kernel("newton_schulz", "v FnnxxxxFFFI")


def square_sum(x: Tensor) -> float:
    if is_native():
        return float(_SQUARE_SUM(x, x.numel()))
    return float(torch.linalg.vector_norm(x, dim=-1).cpu().double().square().sum())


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
    is_coded = mean.dtype == torch.int8
    require_shape(weight.shape, gradient, *(() if is_coded else (mean, square)))
    for data in (mean, square) if is_coded else ():
        require_coded(data, weight.numel())
    shrink = 1 - lr * decay
    step = lr / (1 - betas[0] ** count)
    root_correction = (1 - betas[1] ** count) ** -0.5
    if is_native():
        tensors = (weight, gradient, mean, square)
        kernel = _ADAMW_CODED if is_coded else _ADAMW
        kernel(*tensors, weight.numel(), clip, *betas, eps, shrink, step, root_correction)
        return
    m, v = (
        (decode(mean, weight.shape, signed=True), decode(square, weight.shape, signed=False))
        if is_coded
        else (mean, square)
    )
    work = torch.mul(gradient, clip, out=empty(*gradient.shape))
    m.lerp_(work, 1 - betas[0])
    v.mul_(betas[1]).addcmul_(work, work, value=1 - betas[1])
    weight.mul_(shrink).addcdiv_(m, torch.sqrt(v, out=work).mul_(root_correction).add_(eps), value=-step)
    del work
    if is_coded:
        encode(m, mean, signed=True)
        encode(v, square, signed=False)


def nesterov(gradient: Tensor, momentum: Tensor, *, beta: float, clip: float) -> Tensor:
    """The momentum takes in the gradient times `clip`. Return the look-ahead, in the gradient's place."""
    if momentum.dtype != torch.int8:
        momentum.lerp_(gradient.mul_(clip), round(1 - beta, 12))
        return gradient.lerp_(momentum, beta)
    require_coded(momentum, gradient.numel())
    if is_native():
        _NESTEROV_CODED(gradient, momentum, gradient.numel(), clip, beta)
        return gradient
    nesterov(gradient, values := decode(momentum, gradient.shape, signed=True), beta=beta, clip=clip)
    encode(values, momentum, signed=True)
    return gradient


def orthogonalise(matrix: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Push the singular values towards 1 by five Newton-Schulz steps. Overwrites its argument."""
    a = 3.4445
    b = -4.7750
    c = 2.0315
    norm = max(math.sqrt(square_sum(matrix)), 1e-7)
    spare = empty(*matrix.shape)
    tall = matrix.shape[0] > matrix.shape[1]
    gram_RR, poly_RR = (empty(min(matrix.shape), min(matrix.shape)) for _ in range(2))
    if isinstance(arithmetic, IntegerArithmetic) and is_native():  # in one call, which matters for small matrices
        size = max(arithmetic.right_bytes(*matrix.shape), arithmetic.right_bytes(*reversed(matrix.shape)))
        work = spare, gram_RR, poly_RR, empty(size // 4, dtype=torch.int32)
        _NEWTON_SCHULZ(matrix, *matrix.shape, 1 / norm, a, b, c, *work)
        return spare
    matrix.div_(norm)
    multiply = arithmetic.multiply
    right = arithmetic.right
    for _ in range(5):
        x_RC = matrix.T if tall else matrix
        multiply(x_RC, right(x_RC.T), gram_RR)
        multiply(gram_RR, right(gram_RR), poly_RR)
        poly_RR.mul_(c).add_(gram_RR, alpha=b).diagonal().add_(a)
        multiply(*((matrix, right(poly_RR)) if tall else (poly_RR, right(matrix))), spare)
        matrix, spare = spare, matrix
    return matrix
