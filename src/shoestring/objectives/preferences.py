"""Learning from preferences: DPO (Rafailov et al. 2023), ORPO (Hong et al. 2024) and KTO (Ethayarajh et al. 2024).

Each loss is TRL's default one. By itself, DPO's and KTO's also lower the likelihood of the good answers, until the
model no longer gives them. So they add the mean cross-entropy of those answers' tokens (RPO, Pang et al. 2024).
In a batch of pairs, each chosen answer comes just before its rejected one.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.objectives.objective import Policy, PreparedBatch
from shoestring.objectives.sequences import SequenceObjective, Sequences


def unpaired(pairs: Batch) -> Batch:
    return Batch(sample for pair in pairs for sample in (pair, pair.extras["rejected"]))


def _mismatched(batch: Batch) -> Batch:
    return Batch(sample.extras["mismatched"] for sample in batch)


def _of_pairs(rewards_B: Tensor, sequences: Sequences) -> dict[str, Tensor]:
    margins = rewards_B[::2] - rewards_B[1::2]
    return {
        "reward": rewards_B[::2],
        "margin": margins,
        "accuracy": margins > 0,
        "answer_tokens": sequences.lengths / 2,
    }


class DPO(SequenceObjective):
    group_size = 2
    measure_names = ("reward", "margin", "accuracy", "answer_tokens", "distance")
    preparing_work = reference_work = 0.4

    def __init__(self, beta: float, sft_weight: float) -> None:
        self._beta = beta
        self._sft_weight = sft_weight

    def referenced(self, batch: Batch) -> list[Batch]:
        return [unpaired(batch)]

    def prepare(self, batch: Batch, policy: Policy) -> PreparedBatch:
        samples = unpaired(batch)
        pairs = zip(samples, policy.reference_log_probs(samples), strict=True)
        weight = (
            self._sft_weight * len(batch) / len(batch.targets)
        )  # the step's mean is over pairs, and this over tokens
        return PreparedBatch(Batch(sample.with_extras(reference=value, sft_weight=weight) for sample, value in pairs))

    def losses(self, sequences: Sequences) -> dict[str, Tensor]:
        log_ratios_B = sequences.log_probs - sequences.references
        measures = _of_pairs(self._beta * log_ratios_B, sequences)
        loss = -functional.logsigmoid(measures["margin"]) - (sequences.sft_weights * sequences.log_probs)[::2]
        return measures | {"loss": loss, "distance": log_ratios_B.abs() / 2}


class ORPO(SequenceObjective):
    group_size = 2
    measure_names = ("reward", "margin", "accuracy", "answer_tokens")

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def prepare(self, batch: Batch, policy: Policy) -> PreparedBatch:
        """The chosen sequence is learned whole, prompt and all, and each of its tokens counts alike."""
        samples = []
        for pair in batch:
            prompt = int((pair.targets_S != IGNORED).argmax())
            targets_S = np.concatenate([pair.ids_S[1 : prompt + 1], pair.targets_S[prompt:]])
            chosen = Sample(pair.ids_S, targets_S).with_extras(weight=len(batch) / batch.tokens, prompt_targets=prompt)
            samples += [chosen, pair.extras["rejected"]]
        return PreparedBatch(Batch(samples))

    def losses(self, sequences: Sequences) -> dict[str, Tensor]:
        means_B = (sequences.log_probs / sequences.lengths).clamp(
            max=-1e-9
        )  # the odds of a certain answer are infinite
        log_odds_B = means_B - torch.log(-torch.expm1(means_B))
        learning = -(sequences.weights * (sequences.log_probs + sequences.prompt_log_probs))[::2]
        preferring = -self._beta * functional.logsigmoid(log_odds_B[::2] - log_odds_B[1::2])
        return _of_pairs(self._beta * means_B, sequences) | {"loss": learning + preferring}


class KTO(SequenceObjective):
    measure_names = ("margin", "answer_tokens")  # no accuracy: on a batch of one kind it could not fail
    preparing_work = 1.2
    reference_work = 0.8

    def __init__(self, beta: float, sft_weight: float) -> None:
        self._beta = beta
        self._sft_weight = sft_weight

    def referenced(self, batch: Batch) -> list[Batch]:
        return [batch, _mismatched(batch)]

    def prepare(self, batch: Batch, policy: Policy) -> PreparedBatch:
        """An answer gains if it rises more than mismatched answers do, which is an estimate of the KL divergence."""
        mismatched = _mismatched(batch)
        rise = policy.sequence_log_probs(mismatched).numpy() - policy.reference_log_probs(mismatched)
        divergence = max(0.0, float(rise.mean()))
        pairs = zip(batch, policy.reference_log_probs(batch), strict=True)
        good_tokens = sum(len(Batch([each]).targets) for each in batch if each.extras["weight"] > 0)
        weight = self._sft_weight * len(batch) / max(1, good_tokens)
        samples = (each.with_extras(reference=value + divergence, sft_weight=weight) for each, value in pairs)
        return PreparedBatch(Batch(samples), {"distance": divergence})

    def losses(self, sequences: Sequences) -> dict[str, Tensor]:
        margins_B = sequences.weights * self._beta * (sequences.log_probs - sequences.references)
        cross_entropy_B = -sequences.sft_weights * sequences.log_probs * (sequences.weights > 0)
        measures = {"margin": margins_B, "accuracy": margins_B > 0, "answer_tokens": sequences.lengths}
        return measures | {"loss": 1 - torch.sigmoid(margins_B) + cross_entropy_B}
