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
from shoestring.settings.run_config import CompressionConfig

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
        x = x_NK.view(-1)
        count = self.sent_bytes(*x_NK.shape) // 4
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
        x = x_NK.view(-1)
        residual = state[0].view(-1)
        parts = self.encode(residual.add_(x))
        self.add_decoded(parts, residual, -1)
        own = torch.cat([part.view(-1).view(torch.uint8) for part in parts])
        messages = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
        yield dist.all_gather(messages, own, group=group, async_op=True)
        x.zero_()
        for message in messages:
            pieces = zip(message.split([part.nbytes for part in parts]), parts, strict=True)
            self.add_decoded([piece.view(part.dtype).view(part.shape) for piece, part in pieces], x, 1)


def _blocks(x: Tensor, size: int = _BLOCK) -> Tensor:
    return torch.nn.functional.pad(x, (0, -len(x) % size)).view(-1, size)


def _counts(x: Tensor, size: int = _BLOCK) -> Tensor:
    """How many values of each block are no padding, as a column."""
    return (len(x) - torch.arange(0, len(x), size, device=x.device)).clamp_(max=size)[:, None]


def _pack(codes: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes.view(-1, len(shifts)) << shifts).sum(1, keepdim=True, dtype=torch.uint8)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    return (packed >> torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)) & ((1 << bits) - 1)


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
        blocks = _blocks(x)
        return [blocks.abs().sum(1, keepdim=True) / _counts(x), _pack((blocks >= 0).to(torch.uint8), 1)]

    def add_decoded(self, parts: Sequence[Tensor], x: Tensor, sign: int) -> None:
        bits = _unpack(parts[1], 1)
        x.add_(bits.view(-1, _BLOCK).float().mul_(2).sub_(1).mul_(parts[0]).view(-1)[: len(x)], alpha=sign)


class TwoBits(_Gathered):
    """A sign for each value, and which of its block's two magnitudes is nearer. Lloyd's algorithm picks those."""

    block = 128
    rounds = 3

    def sent_bytes(self, rows: int, columns: int) -> int:
        return -(-rows * columns // self.block) * (self.block // 4 + 4)

    def encode(self, x: Tensor) -> list[Tensor]:
        blocks = _blocks(x, self.block)
        counts_B1 = _counts(x, self.block)
        total_B1 = (sizes := blocks.abs()).sum(1, keepdim=True)
        between_B1 = total_B1 / counts_B1
        for _ in range(self.rounds):
            large = sizes > between_B1
            many_B1 = large.sum(1, keepdim=True)
            sum_B1 = (sizes * large).sum(1, keepdim=True)
            means_B2 = torch.cat([total_B1 - sum_B1, sum_B1], 1) / torch.cat([counts_B1 - many_B1, many_B1], 1).clamp_(
                min=1
            )
            between_B1 = means_B2.mean(1, keepdim=True)
        return [means_B2.bfloat16(), _pack(large.to(torch.uint8) + 2 * (blocks < 0).to(torch.uint8), 2)]

    def add_decoded(self, parts: Sequence[Tensor], x: Tensor, sign: int) -> None:
        levels_B4 = torch.cat([parts[0], -parts[0]], 1).float()
        codes = _unpack(parts[1], 2).view(-1, self.block)
        x.add_(levels_B4.gather(1, codes.long()).view(-1)[: len(x)], alpha=sign)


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
        residual_NK = state[0].add_(x_NK)
        left_NR = state[1][:, : min(self.rank, *x_NK.shape)]
        if not left_NR.any():
            left_NR.copy_(fill_normal(x_NK.new_empty(left_NR.shape), 1.0, seed))
        yield dist.all_reduce(right_KR := residual_NK.T @ left_NR, group=group, async_op=True)
        right_KR = torch.linalg.qr(right_KR).Q
        own_NR = residual_NK @ right_KR
        residual_NK.addmm_(own_NR, right_KR.T, alpha=-1)
        yield dist.all_reduce(own_NR, group=group, async_op=True)
        torch.mm(left_NR.copy_(own_NR), right_KR.T, out=x_NK)


def compressor_for(compression_config: CompressionConfig) -> Compressor:
    kinds = {
        "bf16": Bfloat16,
        "int8": Int8,
        "2-bit": TwoBits,
        "sign": Sign,
        "top-k": TopK,
        "random-k": RandomK,
        "powersgd": PowerSGD,
    }
    return kinds[compression_config.kind](compression_config.share or 1.0, compression_config.rank or 1)  # type: ignore[abstract]
