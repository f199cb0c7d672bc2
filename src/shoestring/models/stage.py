"""The stage seam: what the engine needs of a model.

Shapes: T = tokens of a micro-batch, D = width, C = tokens of a chunk, V = logits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoestring.kernels.dropout import Dropout
from shoestring.kernels.mixers.cached_attention import PAGE, pages_for
from shoestring.models.kv_cache import Cache
from shoestring.models.load_balancing import Balance, Balancing
from shoestring.nn.low_rank import Factored, FactoredLinear
from shoestring.nn.weights import Weight, WeightCache
from shoestring.randomness import derive_seed

GUESSING_TOKENS = 4  # in a pass that checks guesses for a lone sequence
_SMALL_TENSORS = 200_000  # bytes in one stage's pass, for each thread


def dropout_at(seeds_T: Tensor | None, share: float, site: object) -> Dropout | None:
    """`site` tells it from the model's other dropouts."""
    return Dropout(share, seeds_T ^ derive_seed(site) % 2**31) if share and seeds_T is not None else None


@dataclass(frozen=True)
class Context:
    """What a stage is given beside its input."""

    weight_cache: WeightCache
    positions_T: Tensor  # of each token in its sample; `PackedBatch` says how samples lie end to end
    seq: int  # no position reaches this
    cache: Cache | None = None  # the keys and values of earlier tokens, when generating
    dtype: torch.dtype = torch.float32  # of attention, where it is PyTorch's
    ids_T: Tensor | None = None  # for a layer that has embeddings of its own
    dropout_seeds_T: Tensor | None = None  # only in a step
    balance: Balance | None = None  # likewise
    token_types_T: Tensor | None = None  # 1 in the second text of a pair; None if all are 0

    def dropout(self, share: float, site: object) -> Dropout | None:
        return dropout_at(self.dropout_seeds_T, share, site)


@dataclass(frozen=True)
class Cost:
    """A stage's needs for one micro-batch. The planner knows a stage by nothing else."""

    kept: int = 0  # bytes from the forward pass to the backward, its input included
    outside: int = 0  # the part of those that torch allocates itself
    work: int = 0  # bytes on top of those, at the worst moment of either pass
    derived: int = 0  # bytes in copies of its weights
    packed: int = 0  # the part of those that the forward pass needs
    cached: int = 0  # more such copies, while its weights are held
    unpooled: int = 0  # bytes that torch allocates itself
    uses: int = 1  # how often it goes through its weights
    linear_flops: int = 0  # forward, in the blocks' kind of linear
    out_proj_flops: int = 0  # the part of those that recomputing skips
    float_flops: int = 0  # forward, in dense products that are not the blocks'
    attention_flops: int = 0  # forward, as if not causal
    row_bytes: int = 0  # moved between the products, forward


class Stage(nn.Module, ABC):
    weights: Sequence[Weight]  # in the order of their first use
    pads = False  # its samples to one length, so it takes no more of them than the plan's micro-batch
    shares_prefixes = True  # it can take a sample's first tokens from the sample before

    @abstractmethod
    def cost(self, sequences: int, seq: int) -> Cost: ...

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Take [T] token ids or [T, D] hidden states. The head returns logits, and all others [T, D].

        In our own families, each between the first stage and the head returns its input plus something.
        """


# Takes the logits [C, V] of some tokens and their indices [C]. It replaces the logits by their gradient, and returns
# the tokens' summed loss.
LossOnLogits = Callable[[Tensor, Tensor], float]


class Head(Stage):
    """The last stage. It makes logits only for tokens that have a target, and for `chunk` of them at a time."""

    outputs: int  # logits for each token
    chunk: int

    @abstractmethod
    def cost(self, sequences: int, seq: int, chunk: int | None = None) -> Cost: ...

    @abstractmethod
    def loss(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> float:
        """The summed cross-entropy."""

    @abstractmethod
    def log_probs(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> Tensor:
        """Return [T]: the log-probability of each target, and 0 where there is none."""

    @abstractmethod
    def score_targets(self, x_TD: Tensor, targets_T: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Return `log_probs`, and [T]: whether another token is likelier than the target."""

    @abstractmethod
    def backward(
        self,
        x_TD: Tensor,
        targets_T: Tensor,
        context: Context,
        loss_on_logits: LossOnLogits,
        *,
        chunk: int | None = None,
        cross_entropy_scale: float | None = None,
    ) -> tuple[float, Tensor]:
        """Return the summed loss and x's gradient, and give the weights' gradients to the weight cache.

        Give `cross_entropy_scale` if the logits' gradient is that times (softmax - one-hot). It is then nearly sparse,
        which a packed head makes use of.
        """


@dataclass(frozen=True)
class Model:
    body: Sequence[Stage]
    head: Head
    width: int
    cache_bytes_per_token: int
    precision: str
    shares_prefixes: bool = False  # tokens with which several samples begin are computed once
    has_dropout: bool = False
    has_experts: bool = False
    balancing: Balancing | None = None  # a loss on its routers
    # For generating, if the stages cannot take a cache one at a time.
    whole_body: Callable[[Tensor, Context], Tensor] | None = None
    has_kv_cache: bool = True  # of ours. Otherwise it writes one sequence at a time.
    state_bytes: int = 0  # in its cache for a sequence, whatever the length

    def cache_bytes(self, tokens: int) -> int:
        return pages_for(tokens) * PAGE * self.cache_bytes_per_token + self.state_bytes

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
    def is_packed(self) -> bool:
        return any(weight.packing for weight in self.weights)

    @property
    def frozen_stages(self) -> int:
        """How many of the first stages have nothing to train, and so need no backward pass."""
        for index, stage in enumerate(self.body):
            if not all(weight.frozen for weight in stage.weights):
                return index
        return len(self.body)

    def replay_bytes(self, slots: int) -> int:
        """What the graphs of a generator hold. With one slot, it has one for a token and one for guesses."""
        if self.whole_body:
            return 0
        return self._graph_bytes(max(slots, GUESSING_TOKENS)) + (self._graph_bytes(1) if slots == 1 else 0)

    def _graph_bytes(self, tokens: int) -> int:
        """Each kind of stage's work, and every small tensor."""
        costs = [stage.cost(tokens, 1) for stage in self.stages]
        small = torch.get_num_threads() * _SMALL_TENSORS * len(costs)
        return sum({cost.kept + cost.work + cost.cached for cost in costs}) + small

    @property
    def factored(self) -> list[Factored]:
        linears = (part for stage in self.body for part in stage.modules() if isinstance(part, FactoredLinear))
        return [each for linear in linears for each in linear.factored]

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)
