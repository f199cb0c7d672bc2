"""What an update rule is: a function of one weight, its gradient and its state."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

Sides = tuple[int, ...]


@dataclass(frozen=True)
class Update:
    count: int  # from 1
    lr: float
    decay: float
    clip: float  # the factor on every gradient
    seed: int = 0  # when it reaches a rule, the tensor's own


class Slot(NamedTuple):
    """One tensor of a rule's state. It starts at zero."""

    name: str
    shape: Sides
    code: Literal["signed", "unsigned"] | None = None  # how it may be held in 8 bits; None if it must stay float


class Rule(ABC):
    # Whether it must see the whole matrix. If not, it is given tiles, and its state has a row for each of theirs.
    is_whole: ClassVar[bool] = False
    # Whether it takes its state coded, where that is in 8 bits. If not, it is given floats.
    is_fused: ClassVar[bool] = False

    @abstractmethod
    def slots(self, sides: Sides) -> list[Slot]: ...

    @abstractmethod
    def apply(self, weight: Tensor, gradient: Tensor, state: Sequence[Tensor], update: Update) -> None:
        """Change weight and state in place. The gradient may be overwritten."""

    @abstractmethod
    def with_momentum(self, momentum: float) -> "Rule": ...

    def work_bytes(self, sides: Sides) -> int:
        """From the pool, beside the weight, the gradient and the state."""
        return 0

    def unpooled_bytes(self, sides: Sides) -> int:
        return 0

    def flops(self, sides: Sides) -> int:
        """In matrix products."""
        return 0
