"""What the step needs of an objective.

Shapes: T = tokens of a micro-batch, R = some of those, D = width, B = its samples, N = those of the batch.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shoestring.data.sampling.batches import ROW, Batch, PackedBatch
from shoestring.models.head import gathered
from shoestring.models.stage import Context, Cost, Head, Stage
from shoestring.nn.weights import Weight


@dataclass(frozen=True)
class HeadInput:
    """One micro-batch, as it leaves the model's body."""

    hidden_states_TD: Tensor
    targets_T: Tensor
    context: Context
    packed: PackedBatch
    auxiliary_TD: Tensor | None = None  # the output of the objective's `auxiliary_stages`
    measures: dict[str, float] = field(default_factory=dict)  # the step's sums, by the objective's `measure_names`

    @property
    def rows(self) -> Tensor:
        """Return [B]: where its samples are in the whole batch, if the objective needs all of that."""
        return torch.tensor([int(sample.extras[ROW]) for sample in self.packed.samples])

    def sample_indices(self) -> Tensor:
        """Return [T]: which of the micro-batch's samples each token belongs to."""
        pairs = zip(self.packed.samples, self.packed.shared, strict=True)
        lengths_B = torch.tensor([len(sample.ids_S) - shared for sample, shared in pairs])
        return torch.repeat_interleave(lengths_B)

    def of_source(self, source: str) -> "tuple[Tensor, HeadInput]":
        """Return which tokens belong to the samples of that source, and those samples alone."""
        packed = self.packed
        is_own_B = torch.tensor([sample.source == source for sample in packed.samples])
        rows_R = is_own_B[self.sample_indices()].nonzero()[:, 0]
        own = PackedBatch(
            packed.ids_T[rows_R.numpy()],
            packed.targets_T[rows_R.numpy()],
            packed.positions_T[rows_R.numpy()],
            tuple(itertools.compress(packed.samples, is_own_B)),
            tuple(itertools.compress(packed.shared, is_own_B)),
        )
        context = replace(self.context, positions_T=self.context.positions_T[rows_R], dropout_seeds_T=None)
        rows_R = rows_R.to(self.targets_T.device)
        auxiliary_RD = None if self.auxiliary_TD is None else gathered(self.auxiliary_TD, rows_R)
        hidden_states_RD = gathered(self.hidden_states_TD.detach(), rows_R)
        return rows_R, HeadInput(hidden_states_RD, self.targets_T[rows_R], context, own, auxiliary_RD, self.measures)

    def sequence_log_probs(self, head: Head) -> Tensor:
        """Return [B]: the log-probability of each sample's supervised tokens."""
        return self.by_sample(head.log_probs(self.hidden_states_TD, self.targets_T, self.context).cpu().double())

    def by_sample(self, values_T: Tensor) -> Tensor:
        """Return [B]: the sum over each sample's tokens."""
        return values_T.new_zeros(len(self.packed.samples)).index_add_(
            0, self.sample_indices().to(values_T.device), values_T
        )


class Policy(Protocol):
    """The model in training, as an objective may use it before a step."""

    def sequence_log_probs(self, batch: Batch) -> Tensor: ...

    def reference_log_probs(self, batch: Batch) -> list[float]:
        """Those of the model as it was when the run began."""


class PreparedBatch(NamedTuple):
    batch: Batch  # empty if there is nothing to learn from
    measures: Mapping[str, float] = {}


class LossTerm(NamedTuple):
    """A part of a step's loss: the mean of an objective over the samples of one source, times a weight."""

    objective: "Objective"
    weight: float = 1.0


class Objective(ABC):
    """A loss to train on.

    The loop calls `prepare`, in the leading process. The step runs `auxiliary_stages` and the model's body on the
    result, and calls `loss_and_grad`.
    """

    group_size = 1  # so many consecutive samples stay together, on one process and in one micro-batch
    auxiliary_stages: Sequence[Stage] = ()  # a frozen model's body, which reads the same tokens
    auxiliary_width = 0  # of its output
    head_weights: Sequence[Weight] = ()  # what `loss_and_grad` reads beside the head's own weights
    measure_names: Sequence[str] = ()  # `loss_and_grad` adds these up, and they are logged as means, like the loss
    has_steady_loss = True  # so that a spike means trouble
    needs_whole_batch = False  # so `outputs` and `observe` are called before any gradient
    answers_at_once = 1  # that it has memory to sample between steps, for each sequence of a micro-batch
    preparing_work = 0.0  # beside a step's own, as a share of that
    reference_work = 0.0  # the part of that which is the reference model's, and is done before the first step

    def prepare(self, batch: Batch, policy: Policy) -> PreparedBatch:
        """Return what to train on, given a batch of the data."""
        return PreparedBatch(batch)

    def referenced(self, batch: Batch) -> list[Batch]:
        """Those whose `reference_log_probs` it will want, for that batch of the data."""
        return []

    def count_terms(self, batch: Batch) -> int:
        """How many terms the whole batch's loss is the mean of."""
        return len(batch.targets)

    def outputs(self, head: Head, micro_batch: HeadInput) -> Tensor:
        """Return [B, head.outputs]: what `observe` is to see of each sample."""
        raise NotImplementedError

    def observe(self, batch: Batch, outputs_ND: Tensor) -> None:
        """See the outputs of all micro-batches and processes, as a loss with in-batch negatives must."""
        raise NotImplementedError

    def head_cost(self, head: Head, sequences: int, seq: int) -> Cost:
        """What `loss_and_grad` needs."""
        return head.cost(sequences, seq)

    @abstractmethod
    def loss_and_grad(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        """Return the summed loss, and `scale` times its gradient with respect to the hidden states."""
