"""Rules at full rank: AdamW (Loshchilov & Hutter 2019), Adam-mini (Zhang et al. 2024), Muon (Jordan et al. 2024).

Shapes: N = rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from shoestring.kernels.optimizer.update import adamw, nesterov, orthogonalise
from shoestring.kernels.products.arithmetic import FLOAT, Arithmetic
from shoestring.optim.rule import Rule, Sides, Slot, Update


def newton_schulz_flops(*sides: int) -> int:
    """What Muon spends on one matrix."""
    return 5 * (4 * min(sides) ** 2 * max(sides) + 2 * min(sides) ** 3)


@dataclass(frozen=True)
class WithMoments(Rule):
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8

    def with_momentum(self, momentum: float) -> Rule:
        return replace(self, betas=(momentum, self.betas[1]))

    def corrections(self, count: int) -> tuple[float, float]:
        """What the first moment, and the root of the second, are divided by for starting at zero."""
        return 1 - self.betas[0] ** count, math.sqrt(1 - self.betas[1] ** count)


class AdamW(WithMoments):
    is_fused = True

    def slots(self, sides: Sides) -> list[Slot]:
        return [Slot("mean", sides, "signed"), Slot("square", sides, "unsigned")]

    def work_bytes(self, sides: Sides) -> int:
        return 4 * math.prod(sides)

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        (mean, square) = state
        u = update
        adamw(
            weight,
            gradient,
            mean,
            square,
            count=u.count,
            lr=u.lr,
            betas=self.betas,
            eps=self.eps,
            decay=u.decay,
            clip=u.clip,
        )


class AdamMini(WithMoments):
    """One second moment for each row: an output neuron, or a token's embedding."""

    def slots(self, sides: Sides) -> list[Slot]:
        return [Slot("mean", sides, "signed"), Slot("row_square", sides[:1])]

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        (mean, square_N) = state
        (first, second) = self.corrections(update.count)
        mean.lerp_(gradient.mul_(update.clip), 1 - self.betas[0])
        square_N.lerp_(gradient.square_().mean(1), 1 - self.betas[1])
        size_N1 = (square_N.sqrt() / second + self.eps)[:, None]
        weight.mul_(1 - update.lr * update.decay).addcdiv_(mean, size_N1, value=-update.lr / first)


@dataclass(frozen=True)
class Muon(Rule):
    """Scaled to the size of an AdamW update (Liu et al. 2025), so that one learning rate serves both."""

    momentum: float = 0.95
    arithmetic: Arithmetic = FLOAT
    is_whole = is_fused = True

    def with_momentum(self, momentum: float) -> Rule:
        return replace(self, momentum=momentum)

    def slots(self, sides: Sides) -> list[Slot]:
        return [Slot("momentum", sides, "signed")]

    def work_bytes(self, sides: Sides) -> int:
        (short, long) = sorted(sides)
        right = self.arithmetic.right_bytes
        work = self.arithmetic.work_bytes
        products = max(right(long, short), right(short, long)) + max(work(long, short, short), work(short, short, long))
        return 4 * short * long + 8 * short**2 + products

    def flops(self, sides: Sides) -> int:
        return newton_schulz_flops(*sides)

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        direction = orthogonalise(nesterov(gradient, state[0], beta=self.momentum, clip=update.clip), self.arithmetic)
        weight.mul_(1 - update.lr * update.decay)
        weight.add_(direction, alpha=-update.lr * 0.2 * math.sqrt(max(weight.shape)))
