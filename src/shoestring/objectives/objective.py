"""What the step needs of an objective. Shapes: T = tokens of a micro-batch, D = width, B = its samples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch, Packed
from shoestring.models.stage import Context, Cost, Head, Stage
from shoestring.nn.weights import Weight


@dataclass(frozen=True)
class HeadInput:
    """One micro-batch, as it leaves the model's body."""

    hidden_states_TD: Tensor
    targets_T: Tensor
    context: Context
    packed: Packed
    auxiliary_TD: Tensor | None = None  # the output of the objective's `auxiliary_stages`

    def sample_indices(self) -> Tensor:
        """Return [T]: which of the micro-batch's samples each token belongs to."""
        pairs = zip(self.packed.samples, self.packed.shared, strict=True)
        lengths_B = torch.tensor([len(sample.ids_S) - shared for sample, shared in pairs])
        return torch.repeat_interleave(lengths_B).to(self.targets_T.device)

    def sequence_log_probs(self, head: Head) -> Tensor:
        """Return [B]: the log-probability of each sample's supervised tokens."""
        return self.by_sample(head.log_probs(self.hidden_states_TD, self.targets_T, self.context))

    def by_sample(self, values_T: Tensor) -> Tensor:
        """Return [B]: the sum over each sample's tokens."""
        return values_T.new_zeros(len(self.packed.samples)).index_add_(0, self.sample_indices(), values_T)


class Policy(Protocol):
    """The model in training, as an objective may use it before a step."""

    def sequence_log_probs(self, batch: Batch) -> Tensor: ...


class Objective(ABC):
    """A loss to train on. The step calls `prepare`, runs `auxiliary_stages` and the model's body, and calls `learn`."""

    group_size = 1  # so many consecutive samples stay together, on one process and in one micro-batch
    auxiliary_stages: Sequence[Stage] = ()  # a frozen model's body, which reads the same tokens
    auxiliary_width = 0  # of its output
    head_weights: Sequence[Weight] = ()  # what `learn` reads beside the head's own weights

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Return what to train on, given this process's share of the batch."""
        return batch

    def loss_terms(self, batch: Batch) -> int:
        """How many terms the whole batch's loss is the mean of."""
        return len(batch.targets)

    def head_cost(self, head: Head, sequences: int, seq: int) -> Cost:
        """What `learn` needs."""
        return head.cost(sequences, seq)

    @abstractmethod
    def learn(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        """Return the summed loss, and `scale` times its gradient with respect to the hidden states."""
