"""Summing a gradient over processes in fewer bytes. What a collective is given is what is sent.

Error feedback: Seide et al. 2014. PowerSGD: Vogels et al. 2019. Shapes: N = rows, K = columns, R = rank, B = blocks.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from shoestring.kernels.device import fill_normal
from shoestring.settings.recipe import Compressing

Works = Iterator[Any]  # each collective as it is started; it must be finished before the next is asked for
_BLOCK = 256


@dataclass(frozen=True)
class Compressor(ABC):
    share: float
    rank: int
    feeds_back: ClassVar[bool] = True

    def slots(self, rows: int, columns: int) -> dict[str, int]:
        """The columns of each tensor of state, which has the gradient's rows and starts at zero."""
        return {"residual": columns} if self.feeds_back else {}

    @abstractmethod
    def sent_bytes(self, rows: int, columns: int) -> int: ...

    @abstractmethod
    def sum(self, x_NK: Tensor, state: Sequence[Tensor], seed: int, group: Any = None) -> Works:
        """Replace x by roughly its sum, the same on every process, and update the state. All give one seed."""


class Bfloat16(Compressor):
    feeds_back = False

    def sent_bytes(self, rows: int, columns: int) -> int:
        return 2 * rows * columns

    def sum(self, x_NK: Tensor, state: Sequence[Tensor], seed: int, group: Any = None) -> Works:
        yield dist.all_reduce(narrow := x_NK.bfloat16(), group=group, async_op=True)
        x_NK.copy_(narrow)


class RandomK(Compressor):
    """The same entries everywhere, scaled up so that the mean is right. With error feedback that diverges."""

    feeds_back = False

    def sent_bytes(self, rows: int, columns: int) -> int:
        return 4 * math.ceil(self.share * rows * columns)

    def sum(self, x_NK: Tensor, state: Sequence[Tensor], seed: int, group: Any = None) -> Works:
        x, count = x_NK.view(-1), self.sent_bytes(*x_NK.shape) // 4
        chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:count].to(x.device)
        yield dist.all_reduce(values := x[chosen] + 0 * x.sum(), group=group, async_op=True)  # a NaN is never lost
        x.zero_().index_copy_(0, chosen, values * (len(x) / count))


class _Gathered(Compressor):
    """Its messages cannot be added, so each process gets them all."""

    @abstractmethod
    def encode(self, x: Tensor) -> list[Tensor]:
        """The widest type first."""

    @abstractmethod
    def add_decoded(self, parts: Sequence[Tensor], x: Tensor, sign: int) -> None: ...

    def sum(self, x_NK: Tensor, state: Sequence[Tensor], seed: int, group: Any = None) -> Works:
        x, residual = x_NK.view(-1), state[0].view(-1)
        parts = self.encode(residual.add_(x))
        self.add_decoded(parts, residual, -1)
        own = torch.cat([part.view(-1).view(torch.uint8) for part in parts])
        messages = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
        yield dist.all_gather(messages, own, group=group, async_op=True)
        x.zero_()
        for message in messages:
            pieces = zip(message.split([part.nbytes for part in parts]), parts, strict=True)
            self.add_decoded([piece.view(part.dtype).view(part.shape) for piece, part in pieces], x, 1)


def _blocks(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, -len(x) % _BLOCK)).view(-1, _BLOCK)


class Int8(_Gathered):
    def sent_bytes(self, rows: int, columns: int) -> int:
        return -(-rows * columns // _BLOCK) * (_BLOCK + 4)

    def encode(self, x: Tensor) -> list[Tensor]:
        scales_B1 = (blocks := _blocks(x)).abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
        return [scales_B1, (blocks / scales_B1).round_().to(torch.int8)]

    def add_decoded(self, parts: Sequence[Tensor], x: Tensor, sign: int) -> None:
        x.add_((parts[0] * parts[1]).view(-1)[: len(x)], alpha=sign)


class Sign(_Gathered):
    """A bit for each value, and the mean magnitude of each block."""

    def sent_bytes(self, rows: int, columns: int) -> int:
        return -(-rows * columns // _BLOCK) * (_BLOCK // 8 + 4)

    def encode(self, x: Tensor) -> list[Tensor]:
        blocks, counts_B = _blocks(x), (len(x) - torch.arange(0, len(x), _BLOCK, device=x.device)).clamp_(max=_BLOCK)
        bits = (blocks >= 0).view(-1, 8).to(torch.uint8) << torch.arange(8, dtype=torch.uint8, device=x.device)
        return [(blocks.abs().sum(1) / counts_B)[:, None], bits.sum(1, keepdim=True, dtype=torch.uint8)]

    def add_decoded(self, parts: Sequence[Tensor], x: Tensor, sign: int) -> None:
        bits = parts[1] >> torch.arange(8, dtype=torch.uint8, device=x.device) & 1
        x.add_(bits.view(-1, _BLOCK).float().mul_(2).sub_(1).mul_(parts[0]).view(-1)[: len(x)], alpha=sign)


class TopK(_Gathered):
    def sent_bytes(self, rows: int, columns: int) -> int:
        return 6 * math.ceil(self.share * rows * columns)

    def encode(self, x: Tensor) -> list[Tensor]:
        chosen = x.abs().topk(math.ceil(self.share * len(x)), sorted=False).indices
        return [chosen.int(), x[chosen].bfloat16()]

    def add_decoded(self, parts: Sequence[Tensor], x: Tensor, sign: int) -> None:
        x.index_add_(0, parts[0], parts[1].float(), alpha=sign)


class PowerSGD(Compressor):
    """One step of power iteration, from where the last one ended."""

    def slots(self, rows: int, columns: int) -> dict[str, int]:
        return {"residual": columns, "start": self.rank}

    def sent_bytes(self, rows: int, columns: int) -> int:
        return 4 * min(self.rank, rows, columns) * (rows + columns)

    def sum(self, x_NK: Tensor, state: Sequence[Tensor], seed: int, group: Any = None) -> Works:
        residual_NK, left_NR = state[0].add_(x_NK), state[1][:, : min(self.rank, *x_NK.shape)]
        if not left_NR.any():
            left_NR.copy_(fill_normal(x_NK.new_empty(left_NR.shape), 1.0, seed))
        yield dist.all_reduce(right_KR := residual_NK.T @ left_NR, group=group, async_op=True)
        right_KR = torch.linalg.qr(right_KR).Q
        own_NR = residual_NK @ right_KR
        residual_NK.addmm_(own_NR, right_KR.T, alpha=-1)
        yield dist.all_reduce(own_NR, group=group, async_op=True)
        torch.mm(left_NR.copy_(own_NR), right_KR.T, out=x_NK)


def compressor_for(compressing: Compressing) -> Compressor:
    kinds = {"bf16": Bfloat16, "int8": Int8, "sign": Sign, "top-k": TopK, "random-k": RandomK, "powersgd": PowerSGD}
    return kinds[compressing.kind](compressing.share or 1.0, compressing.rank or 1)  # type: ignore[abstract]
