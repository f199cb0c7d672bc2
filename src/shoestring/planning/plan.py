"""A job, and a plan for running it. Of a plan, only the micro-batch can change a bit of the result."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shoestring.kernels.arithmetic import ARITHMETICS
from shoestring.models.stage import Model
from shoestring.nn.activations import InputCodec
from shoestring.nn.weights import Weight
from shoestring.optim.procedure import Procedure, rule_for
from shoestring.planning.sharing import Sharing, World
from shoestring.runs.checkpoints import STATE, WEIGHTS
from shoestring.settings.recipe import Updating
from shoestring.store.tensor_files import Spec

if TYPE_CHECKING:
    from shoestring.distributed.compression import Compressor


@dataclass(frozen=True)
class Job:
    model: Model
    updating: Updating
    batch: int
    seq: int  # no sample is longer
    fill: float = 1.0  # the mean length of a sample, as a share of that
    inputs: InputCodec = field(default_factory=InputCodec)
    seed: int = 0
    recomputes: bool = False  # every stage, even with room to keep its activations
    world: World = field(default_factory=World)
    compressor: "Compressor | None" = None

    @functools.cached_property
    def sharing(self) -> Sharing:
        return Sharing(self.model.trained, self.world, self.compressor)

    @property
    def own_batch(self) -> int:
        """The most samples that one process takes."""
        return -(-self.batch // self.world.size)

    @functools.cached_property
    def procedures(self) -> dict[Weight, Procedure]:
        """Of the weights that are trained."""
        bits, arithmetic = self.updating.state_bits, ARITHMETICS[self.model.precision]
        return {w: Procedure(rule_for(self.updating, w.role, arithmetic), w.spec, bits) for w in self.model.trained}

    @property
    def flops_per_token(self) -> float:
        """As MFU counts them: nothing for recomputing or the optimizer, and attention in full."""
        total = 0.0
        for stage in self.model.stages[self.model.lead :]:
            cost, passes = stage.cost(1, self.seq), 2 if stage.weights[0].frozen else 3
            total += passes * (cost.linear_flops + cost.float_flops) + 3 * self.fill * cost.attention_flops
        return total / self.seq

    def state(self, weight: Weight) -> list[Spec]:
        """What this process keeps for it."""
        if weight.frozen:
            return []
        residuals = self.sharing.residuals(weight)
        return (
            self.procedures[weight].state * self.sharing.updates(weight)
            + residuals
            + [*map(Sharing.pending, residuals)]
        )

    @functools.cached_property
    def holders(self) -> dict[Spec, tuple[int, ...]]:
        """The state that a checkpoint has, and the places of the processes that keep each tensor of it."""
        holders, everyone = dict[Spec, tuple[int, ...]](), tuple(range(self.world.size))
        for weight, procedure in self.procedures.items():
            owner = self.sharing.owners.get(weight)
            holders |= dict.fromkeys(procedure.state, everyone if owner is None else (owner,))
            holders |= {spec: (rank,) for rank in everyone for spec in self.sharing.residuals(weight, rank)}
        return holders

    @property
    def checkpoint_kinds(self) -> dict[str, list[Spec]]:
        return {WEIGHTS: [weight.spec for weight in self.model.trained], STATE: list(self.holders)}

    @property
    def checkpoint_specs(self) -> list[Spec]:
        return [spec for specs in self.checkpoint_kinds.values() for spec in specs]


@dataclass(frozen=True)
class Plan:
    micro_batch: int
    recomputed: int  # the first stages keep only their input, and are run again for the backward pass
    held: tuple[bool, ...]  # for each stage, whether its weights and gradients stay for its whole turn
    on_disk: frozenset[str]
    window: int  # bytes read ahead, and as many written behind
    pooled: Mapping[str, int]  # bytes of RAM in tensors, by purpose
    unpooled: int = 0  # the process itself, and what torch allocates
    scratch_bytes: int = 0
    written_bytes: int = 0  # each step
    pinned: frozenset[str] = frozenset()  # in RAM, while a GPU computes
    on_device: Mapping[str, int] = field(default_factory=dict)  # bytes on that GPU, by purpose
    keeps_packed: bool = False  # for inference: ternary matrices are read once, and live on as their packed copies

    @property
    def peak_bytes(self) -> int:
        return self.unpooled + sum(self.pooled.values())


def hidden_states_name(micro_batch: int) -> str:
    """What passes from one stage to the next: activations forward, and their gradient back."""
    return f"carry#{micro_batch}"


def lesson_name(micro_batch: int) -> str:
    """What a teacher's body leaves for the head."""
    return f"lesson#{micro_batch}"


def input_name(stage: int, micro_batch: int) -> str:
    return f"input/{stage}#{micro_batch}"
