"""AdamW (Loshchilov & Hutter 2019) and Muon (Jordan et al. 2024).

Shapes: R = the shorter side of a matrix, C = the longer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.update import adamw, square_sum
from shoestring.nn.weights import Weight
from shoestring.settings.recipe import newton_schulz_flops
from shoestring.settings.schema import Optimizer
from shoestring.store.tensor_files import Spec


@dataclass(frozen=True)
class Update:
    """What all tensors share in one update."""

    count: int  # from 1
    lr: float
    decay: float
    clip: float  # the factor on every gradient


class Rule(Protocol):
    slots: tuple[str, ...]  # its state: tensors shaped like the weight, which start at zero

    def parts(self, spec: Spec) -> Sequence[range]:
        """The rows that it must see together."""

    def work_bytes(self, spec: Spec) -> int:
        """Memory beside one part of the weight, the gradient and the state."""

    def flops(self, spec: Spec) -> int:
        """In matrix products."""

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        """Change weight and state in place. The gradient may be overwritten."""


class AdamW:
    slots: tuple[str, ...] = ("mean", "square")

    def parts(self, spec: Spec) -> Sequence[range]:
        return spec.tiles

    def work_bytes(self, spec: Spec) -> int:
        return spec.tile_bytes

    def flops(self, spec: Spec) -> int:
        return 0

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        mean, square = state
        decay = update.decay if weight.ndim > 1 else 0.0
        count, lr, clip = update.count, update.lr, update.clip
        adamw(
            weight,
            gradient,
            mean,
            square,
            count=count,
            lr=lr,
            betas=(0.9, 0.95),
            eps=1e-8,
            decay=decay,
            clip=clip,
        )


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1 by five Newton-Schulz steps. Overwrites its argument."""
    a, b, c = 3.4445, -4.7750, 2.0315
    matrix.div_(max(math.sqrt(square_sum(matrix)), 1e-7))
    spare, tall = empty(*matrix.shape), matrix.shape[0] > matrix.shape[1]
    gram_RR, poly_RR = (empty(min(matrix.shape), min(matrix.shape)) for _ in range(2))
    for _ in range(5):
        x_RC, next_RC = (matrix.T, spare.T) if tall else (matrix, spare)
        torch.mm(x_RC, x_RC.T, out=gram_RR)
        torch.addmm(gram_RR, gram_RR, gram_RR, beta=b, alpha=c, out=poly_RR).diagonal().add_(a)
        next_RC.addmm_(poly_RR, x_RC, beta=0)
        matrix, spare = spare, matrix
    return matrix


class Muon:
    """Scaled to the size of an AdamW update (Liu et al. 2025), so that one learning rate serves both."""

    slots: tuple[str, ...] = ("momentum",)

    def parts(self, spec: Spec) -> Sequence[range]:
        return [spec.rows]

    def work_bytes(self, spec: Spec) -> int:
        return spec.nbytes + 8 * min(spec.shape) ** 2

    def flops(self, spec: Spec) -> int:
        return newton_schulz_flops(*spec.shape)

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        (momentum,) = state
        momentum.lerp_(gradient.mul_(update.clip), 0.05)
        direction = orthogonalise(gradient.lerp_(momentum, 0.95))  # Nesterov
        weight.mul_(1 - update.lr * update.decay)
        weight.add_(direction, alpha=-update.lr * 0.2 * math.sqrt(max(weight.shape)))


def rule_for(optimizer: Optimizer, weight: Weight) -> Rule:
    return Muon() if optimizer == "muon" and weight.role == "matrix" else AdamW()
