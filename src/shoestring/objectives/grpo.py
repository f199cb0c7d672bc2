"""Learning from rewards: GRPO (Shao et al. 2024), with TRL's defaults.

Every token of the step counts alike (DAPO), and there is no reference. One update follows each sampling, so the
ratio of probabilities is 1, and nothing is clipped.

Shapes: G = the answers of a group, S = a sample's tokens.
"""

import statistics
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.models.stage import Cost, Head, Model
from shoestring.objectives.objective import PreparedBatch
from shoestring.objectives.sequences import SequenceObjective, Sequences

_LEAST_SPREAD = 1e-4
_CANCELLED = 1e-9  # a sum of advantages that is only rounding


class Rollout(NamedTuple):
    sample: Sample  # the prompt, with a sampled answer as its targets
    reward: float


def _common_length(a: Sample, b: Sample) -> int:
    most = min(len(a.ids_S), len(b.ids_S))
    differs = a.targets_S[:most] != b.targets_S[:most]
    return int(differs.argmax()) if differs.any() else most


def weighted_by_token(answers: list[Sample], advantages: list[float]) -> list[Sample]:
    """Answers to one prompt. Where several begin alike, the first takes all their advantages, and the others no target.

    The gradient is the same, and a micro-batch can then hold those tokens once. Where all begin alike, none is left.
    """
    ordered = sorted(zip(answers, advantages, strict=True), key=lambda pair: pair[0].targets_S.tolist())
    weights_GS = np.zeros((len(answers), max(len(answer.ids_S) for answer in answers)))
    holders_S = np.zeros(weights_GS.shape[1], np.int64)
    for number, (answer, advantage) in enumerate(ordered):
        holders_S[_common_length(ordered[number - 1][0], answer) if number else 0 :] = number
        supervised = np.flatnonzero(answer.targets_S != IGNORED)
        weights_GS[holders_S[supervised], supervised] += advantage
    samples = []
    for (answer, _), row in zip(ordered, weights_GS, strict=True):
        weights_S = row[: len(answer.ids_S)]
        if (counts_S := np.abs(weights_S) > _CANCELLED).any():
            targets_S = np.where(counts_S, answer.targets_S, IGNORED)
            samples.append(answer._replace(targets_S=targets_S).with_extras(token_weights=weights_S))
    return samples


class GRPO(SequenceObjective):
    preparing_work = 1.0
    answers_at_once = 4

    def __init__(self, model: Model, processes: int = 1) -> None:
        self._model = model
        self._processes = processes

    def head_cost(self, head: Head, sequences: int, seq: int) -> Cost:
        """Sampling happens between steps, but only a stage's cost can reserve its memory."""
        cost = head.cost(sequences, seq)
        stages = [stage.cost(sequences, seq) for stage in self._model.stages]
        cache = self.answers_at_once * sequences * self._model.cache_bytes(seq)
        adapters = sum(stage.derived for stage in stages) if self._model.is_packed else 0
        graph = self._model.replay_bytes(self.answers_at_once * sequences) if self._model.is_packed else 0
        return replace(cost, work=max(stage.work + stage.kept for stage in stages) + cache + adapters + graph)

    def with_advantages(self, groups: list[list[Rollout]]) -> PreparedBatch:
        """What to train on, given the rollouts of each prompt."""
        answers = Batch(answer.sample for group in groups for answer in group)
        measures = {
            "reward": statistics.fmean(answer.reward for group in groups for answer in group),
            "answer_tokens": len(answers.targets) / len(answers),
        }
        samples = []
        for group in groups:
            rewards = [answer.reward for answer in group]
            if min(rewards) < max(rewards):  # otherwise every advantage is zero
                mean = statistics.fmean(rewards)
                spread = statistics.stdev(rewards) + _LEAST_SPREAD
                advantages = [(reward - mean) / spread for reward in rewards]
                samples += weighted_by_token([answer.sample for answer in group], advantages)
        while 0 < len(samples) < self._processes:  # each must have a gradient to exchange
            samples.append(samples[0].with_extras(token_weights=np.zeros(len(samples[0].ids_S))))
        share = len(samples) / len(answers.targets)  # the step takes a mean over samples, and this is over tokens
        return PreparedBatch(Batch(sample.with_extras(weight=share) for sample in samples), measures)

    def losses(self, sequences: Sequences) -> dict[str, Tensor]:
        ratios_B = sequences.lengths + sequences.log_probs - sequences.log_probs.detach()  # summed over the tokens
        return {"loss": -sequences.weights * ratios_B}
