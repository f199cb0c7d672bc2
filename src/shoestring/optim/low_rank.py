"""Rules whose moments are of a projected gradient: GaLore (Zhao et al. 2024) and APOLLO (Zhu et al. 2024).

A matrix is seen with its longer side first. Shapes: L = that side, S = the shorter, R = the rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import fill_normal, here
from shoestring.kernels.optimizer.update import square_sum
from shoestring.optim.rule import Sides, Slot, Update
from shoestring.optim.rules import WithMoments
from shoestring.randomness import derive_seed

_SHARED = 1024  # projected values with one second moment
_GROWTH = 1.01  # the most by which an update's norm may exceed the last one's


def _upright(matrix: Tensor) -> Tensor:
    return matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T


def _project(gradient_LS: Tensor, basis_RS: Tensor) -> Tensor:
    return torch.mm(gradient_LS, basis_RS.T, out=empty(len(gradient_LS), len(basis_RS)))


def top_directions(gradient_LS: Tensor, basis_RS: Tensor) -> None:
    """Set the basis to the top right singular vectors, found from the Gram matrix at a fraction of an SVD's cost.

    Each points the way that the one before it did, so the first moment keeps its sense.
    """
    size = basis_RS.shape[1]
    gram_SS = torch.mm(gradient_LS.T, gradient_LS, out=empty(size, size))
    gram_SS.div_(max(float(gram_SS.trace()), 1e-30))
    vectors_RS = here(torch.linalg.eigh(gram_SS.cpu())[1][:, -len(basis_RS) :].T.flip(0))  # not every GPU has it
    agreement_R1 = basis_RS.mul_(vectors_RS).sum(1, keepdim=True)
    torch.mul(vectors_RS, torch.where(agreement_R1 < 0, -1.0, 1.0), out=basis_RS)


def random_directions(rank: int, size: int, seed: int) -> Tensor:
    return fill_normal(empty(rank, size), rank**-0.5, seed)


@dataclass(frozen=True)
class _Projected(WithMoments):
    rank: int = 128
    renew_every: int = 200  # steps with one projection
    is_whole = True

    def projected(self, sides: Sides) -> tuple[int, int]:
        return max(sides), min(self.rank, *sides)

    def moments(self, sides: Sides) -> list[Slot]:
        return [Slot("mean", self.projected(sides), "signed"), Slot("square", self.projected(sides), "unsigned")]

    def work_bytes(self, sides: Sides) -> int:
        return 4 * self.projected(sides)[1] * (2 * max(sides) + min(sides))

    def flops(self, sides: Sides) -> int:
        return 2 * math.prod(sides) * self.projected(sides)[1]

    def adam(self, low_LR: Tensor, mean_LR: Tensor, square_LR: Tensor) -> Tensor:
        """Take in the projected gradient, and return Adam's direction before its corrections."""
        mean_LR.lerp_(low_LR, 1 - self.betas[0])
        square_LR.mul_(self.betas[1]).addcmul_(low_LR, low_LR, value=1 - self.betas[1])
        size_LR = torch.sqrt(square_LR, out=empty(*low_LR.shape)).add_(self.eps)
        return torch.div(mean_LR, size_LR, out=size_LR)

    def rate(self, update: Update) -> float:
        first, second = self.corrections(update.count)
        return update.lr * second / first


@dataclass(frozen=True)
class GaLore(_Projected):
    scale: float = 0.25

    def slots(self, sides: Sides) -> list[Slot]:
        return [Slot("basis", (self.projected(sides)[1], min(sides))), *self.moments(sides)]

    def work_bytes(self, sides: Sides) -> int:
        return max(super().work_bytes(sides), 4 * min(sides) ** 2)

    def unpooled_bytes(self, sides: Sides) -> int:
        return 16 * min(sides) ** 2  # eigh's result and workspace

    def flops(self, sides: Sides) -> int:
        return 2 * super().flops(sides)

    def direction(self, gradient_LS: Tensor, basis_RS: Tensor, moments: Sequence[Tensor]) -> Tensor:
        return self.adam(_project(gradient_LS, basis_RS), *moments)

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        (basis_RS, *moments) = state
        gradient_LS = _upright(gradient.mul_(update.clip))
        if (update.count - 1) % self.renew_every == 0:
            top_directions(gradient_LS, basis_RS)
        direction_LR = self.direction(gradient_LS, basis_RS, moments)
        shrink = 1 - update.lr * update.decay
        _upright(weight.mul_(shrink)).addmm_(direction_LR, basis_RS, alpha=-self.rate(update) * self.scale)


@dataclass(frozen=True)
class GaLoreMini(GaLore):
    """GaLore's projection, with one second moment for each 1,024 projected values.

    With `error_feedback`, what the projection drops is added to the next gradient, fading like the first moment,
    so that the next projection turns towards it. That remainder is as large as the weight.
    """

    error_feedback: bool = False

    def moments(self, sides: Sides) -> list[Slot]:
        blocks = -(-math.prod(self.projected(sides)) // _SHARED)
        return [super().moments(sides)[0], Slot("block_square", (blocks,))]

    def slots(self, sides: Sides) -> list[Slot]:
        dropped = [Slot("dropped", sides, "signed")] if self.error_feedback else []
        return super().slots(sides) + dropped

    def flops(self, sides: Sides) -> int:
        return super().flops(sides) * (2 + self.error_feedback) // 2

    def direction(self, gradient_LS: Tensor, basis_RS: Tensor, moments: Sequence[Tensor]) -> Tensor:
        low_LR = _project(gradient_LS, basis_RS)
        (mean_LR, squares, *dropped) = moments
        if dropped:
            torch.addmm(gradient_LS, low_LR, basis_RS, alpha=-1, out=_upright(dropped[0]))
        mean_LR.lerp_(low_LR, 1 - self.betas[0])
        whole = low_LR.numel() // _SHARED
        values = low_LR.square_().view(-1)
        blocks = values[: whole * _SHARED].view(whole, _SHARED)
        rest = values[whole * _SHARED :]
        squares.lerp_(torch.cat([blocks.mean(1), rest.mean()[None]])[: len(squares)], 1 - self.betas[1])
        sizes = squares.sqrt().add_(self.eps)
        low_LR.copy_(mean_LR)
        blocks.div_(sizes[:whole, None])
        rest.div_(sizes[-1])
        return low_LR

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        if self.error_feedback:
            gradient.mul_(update.clip).add_(state[-1], alpha=self.betas[0])
        super().apply(weight, gradient, state, replace(update, clip=1.0) if self.error_feedback else update)


@dataclass(frozen=True)
class Apollo(_Projected):
    """The whole gradient is applied, scaled as Adam would scale its random projection."""

    scale: float = 1.0  # the update is multiplied by its root
    per_channel: bool = True  # or one factor for the matrix, as in APOLLO-Mini

    def slots(self, sides: Sides) -> list[Slot]:
        return [*self.moments(sides), Slot("norm", (1,))]

    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        (mean_LR, square_LR, last_norm) = state
        gradient_LS = _upright(gradient.mul_(update.clip))
        seed = derive_seed(update.seed, "projection", (update.count - 1) // self.renew_every)
        low_LR = _project(gradient_LS, random_directions(mean_LR.shape[1], gradient_LS.shape[1], seed))
        after, before = (
            torch.linalg.vector_norm(x, dim=1 if self.per_channel else (0, 1), keepdim=True)
            for x in (self.adam(low_LR, mean_LR, square_LR), low_LR)
        )
        gradient_LS.mul_(after / (before + 1e-8))
        norm = math.sqrt(square_sum(gradient))
        most = _GROWTH * float(last_norm)
        limited = min(norm, most) if most else norm
        last_norm.fill_(limited)
        rate = self.rate(update) * math.sqrt(self.scale) * (limited / norm if norm else 0)
        weight.mul_(1 - update.lr * update.decay).add_(gradient, alpha=-rate)


APOLLO_MINI = Apollo(rank=1, scale=128.0, per_channel=False)
