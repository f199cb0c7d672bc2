"""The mathematics of a matrix held as U diag(S) V. Shapes: N = outputs, K = inputs, R = rank, Q = the new rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.device import fill_normal
from shoestring.randomness import derive_seed

RANK_AXES = (1, 0, 0)  # of U, S and V
_NEWBORN = 1e-2  # a new direction's S, against the mean
_SMALL = 0.1
_IDLE = 0.5
_ALIKE = 0.95
_FLAT = 0.25


class Triple(NamedTuple):
    u_NR: Tensor
    s_R: Tensor
    v_RK: Tensor

    def dense(self) -> Tensor:
        return (self.u_NR * self.s_R) @ self.v_RK

    def strengths(self) -> Tensor:
        """The norm of each direction's part of the matrix."""
        return torch.mul(self.u_NR.norm(dim=0), self.v_RK.norm(dim=1)) * self.s_R.abs()

    def take(self, directions: Sequence[int]) -> "Triple":
        index = torch.tensor(directions, dtype=torch.long, device=self.s_R.device)
        return Triple(*(part.index_select(axis, index) for part, axis in zip(self, RANK_AXES, strict=True)))

    def join(self, other: "Triple") -> "Triple":
        return Triple(*(torch.cat(pair, axis) for *pair, axis in zip(self, other, RANK_AXES, strict=True)))


def truncate(w_NK: Tensor, rank: int) -> Triple:
    """The nearest matrix of that rank. It comes from the Gram matrix, in a fraction of an SVD's time and memory."""
    if len(w_NK) < w_NK.shape[1]:
        v_KR, s_R, u_RN = truncate(w_NK.T, rank)
        return Triple(u_RN.T.contiguous(), s_R, v_KR.T.contiguous())
    v_RK = torch.linalg.eigh(w_NK.T @ w_NK)[1][:, -rank:].T.flip(0).contiguous()
    s_R = (u_NR := w_NK @ v_RK.T).norm(dim=0)
    return Triple(u_NR.div_(s_R.clamp(min=1e-30)), s_R, v_RK)


def approximate(w_NK: Tensor, rank: int, places_NM: Tensor | None = None) -> tuple[Triple, Tensor | None, float]:
    """Factors, what they miss at the sparse places, and the remaining error against w's norm. It overwrites w."""
    norm = float(w_NK.norm())
    triple = truncate(w_NK, rank)
    values_NM = None
    w_NK.addmm_(triple.u_NR * triple.s_R, triple.v_RK, alpha=-1)
    if places_NM is not None:
        values_NM = w_NK.gather(1, places_NM.long())
        w_NK.scatter_(1, places_NM.long(), 0.0)
    return triple, values_NM, float(w_NK.norm()) / max(norm, 1e-30)


def diagonalise(old: Triple) -> tuple[Triple, Triple]:
    """The same matrix with orthonormal U and V, so that S is its spectrum; and [R, Q] maps of each one's gradient.

    With G the matrix's gradient, U's is G (S V)^T, and S' V' = U'^T U S V: so U's map is exact, and V's likewise.
    """
    (left_NR, a_RR) = torch.linalg.qr(old.u_NR)
    (right_KR, b_RR) = torch.linalg.qr(old.v_RK.T)
    p_RR, s_R, q_RR = torch.linalg.svd(((a_RR * old.s_R) @ b_RR.T).double())
    p_RR = p_RR.float()
    q_RR = q_RR.float()
    u_RQ = a_RR.T @ p_RR
    v_RQ = b_RR.T @ q_RR.T
    return Triple(left_NR @ p_RR, s_R.float(), q_RR @ right_KR.T), Triple(u_RQ, u_RQ * v_RQ, v_RQ)


def mapped(moment: Tensor, axis: int, map_RQ: Tensor, *, is_square: bool) -> Tensor:
    """A moment of a factor's gradient, in new directions. A second moment takes the old ones as independent."""
    return (moment.movedim(axis, -1) @ (map_RQ.square() if is_square else map_RQ)).movedim(-1, axis).contiguous()


def newborn(old: Triple, count: int, seed: int) -> Triple:
    """Random directions, too faint to move the function."""
    outputs = len(old.u_NR)
    inputs = old.v_RK.shape[1]
    u_NR = fill_normal(old.u_NR.new_empty(outputs, count), outputs**-0.5, derive_seed(seed, "U"))
    v_RK = fill_normal(old.v_RK.new_empty(count, inputs), inputs**-0.5, derive_seed(seed, "V"))
    return Triple(u_NR, old.s_R.new_full((count,), faint(old)), v_RK)


def faint(old: Triple) -> float:
    return _NEWBORN * float(old.strengths().mean())


def is_flat(triple: Triple) -> bool:
    """Whether even the weakest singular direction is in use, so that more would be too."""
    s_R = diagonalise(triple)[0].s_R
    return bool(s_R[-1] > _FLAT * s_R.mean())


def superfluous(triple: Triple, drive_R: Tensor) -> tuple[Tensor, list[int]]:
    """Directions that are small and idle, or repeat a stronger one; and the S with which that one takes them over.

    `drive_R` says how steadily each S is being pushed: its first moment over the root of its second.
    """
    strengths_R = triple.strengths()
    s_R = triple.s_R.clone()
    overlaps_RR = (triple.u_NR.T @ triple.u_NR) * (triple.v_RK @ triple.v_RK.T)
    lengths_R = overlaps_RR.diagonal().sqrt().clamp(min=1e-15)
    alike_RR = (overlaps_RR / lengths_R / lengths_R[:, None]).abs() > _ALIKE
    idle_R = (strengths_R < _SMALL * strengths_R.mean()) & (drive_R.abs() < _IDLE)
    kept = list[int]()
    gone = list[int]()
    for index in strengths_R.argsort(descending=True, stable=True).tolist():
        twins = alike_RR[index, kept].nonzero()
        if len(twins):
            twin = kept[int(twins[0])]
            s_R[twin] += s_R[index] * overlaps_RR[index, twin] / overlaps_RR[twin, twin]
        (gone if len(twins) or idle_R[index] else kept).append(index)
    return s_R, gone
