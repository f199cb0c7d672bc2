"""What the engine needs of a model. Shapes: T = tokens of a micro-batch, D = width."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoestring.models.kv_cache import Cache
from shoestring.nn.low_rank import Factored, FactoredLinear
from shoestring.nn.weights import Weight, WeightCache

TEACHER = "teacher."  # how the names of its weights begin


@dataclass(frozen=True)
class Context:
    """What a stage is given beside its input."""

    weight_cache: WeightCache
    positions_T: Tensor  # a 0 starts a new sample, which sees nothing before it
    seq: int  # no position reaches this
    cache: Cache | None = None
    dtype: torch.dtype = torch.float32  # of attention, where it is PyTorch's
    teacher_hidden_TD: Tensor | None = None  # for the head: what a teacher's body made of the same tokens


@dataclass(frozen=True)
class Cost:
    """A stage's needs for one micro-batch. The planner knows a stage by nothing else."""

    kept: int = 0  # bytes from the forward pass to the backward, its input included
    work: int = 0  # bytes on top of those, at the worst moment of either pass
    derived: int = 0  # bytes in copies of its weights
    packed: int = 0  # the part of those that the forward pass needs
    cached: int = 0  # more such copies, while its weights are held
    unpooled: int = 0  # bytes that torch allocates itself
    uses: int = 1  # how often it goes through its weights
    linear_flops: int = 0  # forward, in the blocks' kind of linear
    out_proj_flops: int = 0  # the part of those that a replay skips
    float_flops: int = 0  # forward, in dense products that are not the blocks'
    attention_flops: int = 0  # forward, as if not causal
    row_bytes: int = 0  # moved between the products, forward


class Stage(nn.Module, ABC):
    weights: Sequence[Weight]  # in the order of their first use

    @abstractmethod
    def cost(self, sequences: int, seq: int) -> Cost: ...

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Take [T] token ids or [T, D] vectors. The head returns logits, and all others [T, D].

        Between the first stage and the head, each returns its input plus something.
        """


class Head(Stage):
    @abstractmethod
    def loss(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> float:
        """The summed loss of the supervised tokens."""

    @abstractmethod
    def learn(self, x_TD: Tensor, targets_T: Tensor, context: Context, scale: float) -> tuple[float, Tensor]:
        """Return that sum and x's gradient, and hand over the weights'. Gradients are times `scale`."""


@dataclass(frozen=True)
class Model:
    body: Sequence[Stage]
    head: Head
    width: int
    cache_bytes_per_token: int
    precision: str
    lead: int = 0  # the first stages are a teacher's: they run only in training, and only forward
    lead_width: int = 0

    @property
    def stages(self) -> list[Stage]:
        return [*self.body, self.head]

    @property
    def weights(self) -> list[Weight]:
        """Each once, tied or not."""
        return list(dict.fromkeys(weight for stage in self.stages for weight in stage.weights))

    @property
    def trained(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.frozen]

    @property
    def factored(self) -> list[Factored]:
        linears = (part for stage in self.body for part in stage.modules() if isinstance(part, FactoredLinear))
        return [each for linear in linears for each in linear.factored]

    @property
    def parameters(self) -> int:
        """Without a teacher's."""
        own = (weight for weight in self.weights if not (self.lead and weight.spec.name.startswith(TEACHER)))
        return sum(math.prod(weight.spec.shape) for weight in own)
