"""Rotary positions, and the ways in which published models stretch them. Shapes: F = half a head's size."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shoestring.kernels.mixers.attention import rotation_table


@dataclass(frozen=True)
class Rope:
    theta: float = 10000.0
    kind: str = "default"  # or "linear", "llama3", "yarn"; "none" does not turn at all
    factor: float = 1.0
    original: int = 0  # the context before it was stretched
    turns: tuple[float, float] = (1.0, 4.0)  # over that context: slower pairs are stretched, faster ones are not
    amplitude: float = 1.0

    def frequencies(self, head_size: int) -> Tensor:
        plain_F = 1.0 / self.theta ** (torch.arange(0, head_size, 2).float() / head_size)
        if self.kind in ("default", "none"):
            return plain_F * (self.kind == "default")
        slow, fast = self.turns
        kept_F = torch.zeros(head_size // 2)
        if self.kind == "llama3":
            kept_F = (self.original * plain_F / (2 * math.pi) - slow) / (fast - slow)
        elif self.kind == "yarn":  # Peng et al. 2023: the blend is linear in the pair's index
            first, last = (
                head_size * math.log(self.original / (2 * math.pi * n), self.theta) / 2 for n in (fast, slow)
            )
            first = max(math.floor(first), 0)
            last = min(math.ceil(last), head_size - 1)
            kept_F = 1 - (torch.arange(head_size // 2) - first) / max(last - first, 0.001)
        return torch.lerp(plain_F / self.factor, plain_F, kept_F.clamp(0, 1))


@dataclass(frozen=True)
class GivenRope:
    """Frequencies that transformers has worked out. There may be fewer than a head has pairs."""

    given: tuple[float, ...]
    amplitude: float

    def frequencies(self, _head_size: int) -> Tensor:
        return torch.tensor(self.given)


@functools.lru_cache(maxsize=2)
def rotation(rope: Rope | GivenRope, positions: int, head_size: int, device: torch.device) -> Tensor:
    return rotation_table(positions, rope.frequencies(head_size), rope.amplitude).to(device)
