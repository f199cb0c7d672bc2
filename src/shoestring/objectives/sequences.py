"""Objectives whose loss is a function of whole sequences' log-probabilities.

Shapes: T = tokens of a micro-batch, B = its samples, C = tokens of a chunk, D = width, V = logits.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoestring.data.sampling.batches import Batch, PackedBatch
from shoestring.kernels.rows import cross_entropy
from shoestring.models.stage import Head
from shoestring.objectives.objective import HeadInput, Objective

# The extras of a sample: its weight, such as 1 for a good answer and -1 for a bad one; the log-probability that its
# own is measured against; the weight of its cross-entropy; and how many of its first targets are the prompt's.
_EXTRAS = ("weight", "reference", "sft_weight", "prompt_targets")


def token_weights(packed: PackedBatch) -> np.ndarray:
    """Return [T]: each sample's "token_weights", or ones."""
    weights = (sample.extras.get("token_weights", np.ones(len(sample.ids_S))) for sample in packed.samples)
    return np.concatenate([weights_S[start:] for weights_S, start in zip(weights, packed.shared, strict=True)])


class Sequences(NamedTuple):
    """A micro-batch's samples. All are [B]; the first two have gradients."""

    log_probs: Tensor  # of the answers, each token times its weight
    prompt_log_probs: Tensor  # of the prompts, as far as they have targets
    lengths: Tensor  # of the answers: the sum of those weights
    weights: Tensor
    references: Tensor
    sft_weights: Tensor


class SequenceObjective(Objective):
    has_steady_loss = False

    @abstractmethod
    def losses(self, sequences: Sequences) -> dict[str, Tensor]:
        """Return "loss" and each of `measure_names`, for every term."""

    def count_terms(self, batch: Batch) -> int:
        return len(batch) // self.group_size

    def _summed_loss(self, log_probs_T: Tensor, micro_batch: HeadInput) -> Tensor:
        samples = micro_batch.packed.samples
        extras = [[sample.extras.get(name, 0) for name in _EXTRAS] for sample in samples]
        weights, references, sft_weights, prompt_targets = torch.tensor(extras, dtype=torch.float64).T
        is_answer_T = micro_batch.context.positions_T >= prompt_targets[micro_batch.sample_indices()]
        is_answer_T &= micro_batch.targets_T.cpu() >= 0
        answer_weights_T = torch.from_numpy(token_weights(micro_batch.packed)) * is_answer_T
        sequences = Sequences(
            micro_batch.by_sample(log_probs_T * answer_weights_T),
            micro_batch.by_sample(log_probs_T * ~is_answer_T),
            micro_batch.by_sample(answer_weights_T),
            weights,
            references,
            sft_weights,
        )
        losses = self.losses(sequences)
        for name in self.measure_names:
            micro_batch.measures[name] = micro_batch.measures.get(name, 0.0) + float(losses[name].detach().sum())
        return losses["loss"].sum()

    def _loss_and_weights(self, log_probs_T: Tensor, micro_batch: HeadInput) -> tuple[float, Tensor]:
        """The loss's gradient is that of the tokens' cross-entropies, each times its weight."""
        leaf_T = log_probs_T.cpu().double().requires_grad_()
        (loss := self._summed_loss(leaf_T, micro_batch)).backward()
        assert leaf_T.grad is not None
        return float(loss.detach()), (-leaf_T.grad).to(log_probs_T)

    @torch.no_grad()
    def loss(self, head: Head, micro_batch: HeadInput) -> float:
        log_probs_T = head.log_probs(micro_batch.hidden_states_TD, micro_batch.targets_T, micro_batch.context)
        return float(self._summed_loss(log_probs_T.cpu().double(), micro_batch))

    def loss_and_grad(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        x_TD = micro_batch.hidden_states_TD
        targets_T = micro_batch.targets_T
        context = micro_batch.context
        if all(weight.frozen for weight in head.weights):  # then a token's weight can wait until after the head
            log_probs_T = x_TD.new_zeros(len(x_TD))

            def unweighted(logits_CV: Tensor, tokens_C: Tensor) -> float:
                log_probs_T[tokens_C] = -cross_entropy(logits_CV, targets_T[tokens_C], scale)
                return 0.0

            _, dx_TD = head.backward(x_TD, targets_T, context, unweighted, cross_entropy_scale=scale)
            loss, weights_T = self._loss_and_weights(log_probs_T, micro_batch)
            return loss, dx_TD.mul_(weights_T[:, None])
        loss, weights_T = self._loss_and_weights(head.log_probs(x_TD, targets_T, context), micro_batch)

        def weighted(logits_CV: Tensor, tokens_C: Tensor) -> float:
            cross_entropy(logits_CV, targets_T[tokens_C], scale)
            logits_CV.mul_(weights_T[tokens_C, None])
            return 0.0

        return loss, head.backward(x_TD, targets_T, context, weighted)[1]
