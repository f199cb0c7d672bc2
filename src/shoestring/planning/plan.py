"""A job, and a plan for running it. Of a plan, only the micro-batch can change a bit of the result."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING

from shoestring.data.sampling.batches import DATA
from shoestring.kernels.library import is_native
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.models.stage import Cost, Model, Stage
from shoestring.nn.activations import InputCodec
from shoestring.nn.weights import Weight
from shoestring.objectives.cross_entropy import CrossEntropy
from shoestring.objectives.objective import LossTerm, Objective
from shoestring.optim.param_updater import ParamUpdater, rule_for
from shoestring.planning.sharing import Sharing, World
from shoestring.runs.checkpoints import STATE, WEIGHTS
from shoestring.settings.run_config import OptimizerConfig
from shoestring.store.tensor_files import Spec

if TYPE_CHECKING:
    from shoestring.distributed.compression import Compressor

KEPT_BLOCK_TOKENS = 16  # the frozen stages' output is kept in blocks of so many
FROZEN_OUTPUTS = "frozen layers' output"  # among a plan's purposes


@dataclass(frozen=True)
class Job:
    model: Model
    optimizer_config: OptimizerConfig
    batch: int
    seq: int  # no sample is longer
    _: KW_ONLY
    fill: float = 1.0  # the mean length of a sample, as a share of that
    inputs: InputCodec = field(default_factory=InputCodec)
    seed: int = 0
    recomputes: bool = False  # every stage, even with room to keep its activations
    world: World = field(default_factory=World)
    compressor: "Compressor | None" = None
    objective: Objective = field(default_factory=CrossEntropy)
    other_losses: Mapping[str, LossTerm] = field(default_factory=dict)  # by the source of their samples
    shared_prefix: int = 0  # tokens with which the samples of a batch usually all begin, if the model shares them
    spared_tokens: float = 0.0  # by which a sample's work falls further short of `fill`, on average
    revisited_samples: int = 0  # in the data, if the run goes through it more than once
    sync_every: int = 0  # steps that each process takes alone; the last step also ends with an exchange
    last_step: int = 0

    @property
    def stages(self) -> list[Stage]:
        """In the order in which they run. A plan numbers them so."""
        return [*self.objective.auxiliary_stages, *self.model.stages]

    @property
    def losses(self) -> dict[str, LossTerm]:
        return {DATA: LossTerm(self.objective), **self.other_losses}

    def head_cost(self, micro_batch: int) -> Cost:
        """The terms of the loss take turns at the head, each with a copy of its own hidden states."""
        costs = [term.objective.head_cost(self.model.head, micro_batch, self.seq) for term in self.losses.values()]
        copies = 8 * micro_batch * self.seq * self.model.width if self.other_losses else 0
        return replace(costs[0], work=max(cost.work for cost in costs) + copies)

    @property
    def first_own(self) -> int:
        """The number of the model's first stage."""
        return len(self.objective.auxiliary_stages)

    @property
    def first_trained(self) -> int:
        """The stages before it only run forward."""
        return self.first_own + self.model.frozen_stages

    @property
    def frozen_output_bytes(self) -> int:
        """What it takes to keep the frozen stages' output for every sample. 0 if that would not help or be exact."""
        # Only these kernels give a token the same bits whatever else is in its micro-batch.
        if self.model.frozen_stages < 2 or not (self.model.shares_prefixes and is_native()):
            return 0
        tokens = self.fill * self.seq - self.shared_prefix + KEPT_BLOCK_TOKENS
        return (
            math.ceil(self.revisited_samples * tokens + self.shared_prefix) * 4 * self.model.width
            if self.revisited_samples
            else 0
        )

    @functools.cached_property
    def stage_weights(self) -> list[list[Weight]]:
        """What each stage's turn reads."""
        *body, head = self.stages
        return [*(list(stage.weights) for stage in body), [*head.weights, *self.objective.head_weights]]

    @property
    def weights(self) -> list[Weight]:
        """The model's and the objective's, each once."""
        return list(dict.fromkeys(weight for weights in self.stage_weights for weight in weights))

    @functools.cached_property
    def sharing(self) -> Sharing:
        return Sharing(self.model.trained, self.world, self.compressor, self.sync_every)

    @property
    def own_batch(self) -> int:
        """The most samples that one process takes."""
        return -(-self.batch // self.world.size)

    @functools.cached_property
    def param_updaters(self) -> dict[Weight, ParamUpdater]:
        """Of the weights that are trained."""
        bits = self.optimizer_config.state_bits
        arithmetic = ARITHMETICS[self.model.precision]
        return {
            w: ParamUpdater(rule_for(self.optimizer_config, w.role, arithmetic), w.spec, bits)
            for w in self.model.trained
        }

    @property
    def flops_per_token(self) -> float:
        """As MFU counts them: nothing for recomputing or the optimizer, and attention in full."""
        total = 0.0
        for index, stage in enumerate(self.model.stages):
            cost = stage.cost(1, self.seq)
            products = cost.linear_flops + cost.float_flops
            attention = self.fill * cost.attention_flops
            if index < self.model.frozen_stages:
                total += products + attention
            else:
                total += (2 if all(weight.frozen for weight in stage.weights[:1]) else 3) * products + 3 * attention
        return total / self.seq

    def state(self, weight: Weight) -> list[Spec]:
        """What this process keeps for it."""
        if weight.frozen:
            return []
        residuals = self.sharing.residuals(weight)
        own = self.param_updaters[weight].state if self.sharing.updates(weight) else []
        return own + residuals + (self.sharing.outer_state(weight) or [*map(Sharing.pending, residuals)])

    @functools.cached_property
    def originals(self) -> dict[Spec, Spec]:
        """For each of this process's own copies in a checkpoint, the tensor that it is here."""
        return dict(self._copies(self.world.rank))

    def _copies(self, rank: int) -> Iterator[tuple[Spec, Spec]]:
        """The leader's go by their plain names."""
        for weight, param_updater in self.param_updaters.items() if self.sharing.sync_every and rank else ():
            for spec in (weight.spec, *param_updater.state):
                yield self.sharing.copy_at(spec, rank), spec

    @functools.cached_property
    def holders(self) -> dict[Spec, tuple[int, ...]]:
        """The state that a checkpoint has, and the places of the processes that keep each tensor of it."""
        holders = dict[Spec, tuple[int, ...]]()
        everyone = tuple(range(self.world.size))
        for weight, param_updater in self.param_updaters.items():
            owner = self.sharing.owners.get(weight)
            holders |= dict.fromkeys(param_updater.state, everyone if owner is None else (owner,))
            holders |= {spec: (rank,) for rank in everyone for spec in self.sharing.residuals(weight, rank)}
            holders |= dict.fromkeys(self.sharing.outer_state(weight), everyone)
        return holders | {copy: (rank,) for rank in everyone for copy, _ in self._copies(rank)}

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
    depth_first: bool = False  # each micro-batch goes forward and back before the next begins
    keeps_packed: bool = False  # for inference: ternary matrices are read once, and live on as their packed copies
    outside_pool: int = 0  # the part of `pooled` that a model's own code has torch allocate

    @property
    def pool_bytes(self) -> int:
        return sum(self.pooled.values()) - self.outside_pool

    @property
    def peak_bytes(self) -> int:
        return self.unpooled + sum(self.pooled.values())


def hidden_states_name(micro_batch: int) -> str:
    """What passes from one stage to the next: activations forward, and their gradient back."""
    return f"carry#{micro_batch}"


def auxiliary_name(micro_batch: int) -> str:
    """What an objective's own stages, such as a teacher's, leave for the head."""
    return f"auxiliary#{micro_batch}"


def input_name(stage: int, micro_batch: int) -> str:
    return f"input/{stage}#{micro_batch}"
