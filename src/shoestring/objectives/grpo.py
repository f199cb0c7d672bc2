"""Learning from rewards: GRPO (Shao et al. 2024), with TRL's defaults.

Every token of the step counts alike (DAPO), and there is no reference. One update follows each sampling, so the
ratio of probabilities is 1, and nothing is clipped.
"""

import statistics
from dataclasses import replace

from torch import Tensor

from shoestring.data.sampling.batches import Batch, Signal
from shoestring.models.stage import Cost, Head, Model
from shoestring.objectives.objective import Policy, Prepared
from shoestring.objectives.sequences import SequenceObjective, Sequences

SLOTS_A_SEQUENCE = 4  # so many answers are written at once for each sequence of a micro-batch
_LEAST_SPREAD = 1e-4


class GRPO(SequenceObjective):
    preparing_work = 1.0

    def __init__(self, model: Model, group: int, processes: int = 1) -> None:
        self._model = model
        self._group = group
        self._processes = processes

    def head_cost(self, head: Head, sequences: int, seq: int) -> Cost:
        """Sampling happens between steps, but only a stage's cost can reserve its memory."""
        cost = head.cost(sequences, seq)
        stages = [stage.cost(sequences, seq) for stage in self._model.stages]
        cache = SLOTS_A_SEQUENCE * sequences * self._model.cache_bytes(seq)
        adapters = sum(stage.derived for stage in stages) if self._model.is_packed else 0
        graph = self._model.replay_bytes(SLOTS_A_SEQUENCE * sequences) if self._model.is_packed else 0
        return replace(cost, work=max(stage.work + stage.kept for stage in stages) + cache + adapters + graph)

    def prepare(self, batch: Batch, policy: Policy) -> Prepared:
        groups = policy.answer(batch, self._group)
        answers = Batch(answer.sample for group in groups for answer in group)
        measures = {
            "reward": statistics.fmean(answer.reward for group in groups for answer in group),
            "answer_tokens": len(answers.targets) / len(answers),
        }
        advantages = []
        for group in groups:
            rewards = [answer.reward for answer in group]
            if min(rewards) < max(rewards):  # otherwise every advantage is zero
                mean = statistics.fmean(rewards)
                spread = statistics.stdev(rewards) + _LEAST_SPREAD
                advantages += [(answer.sample, (answer.reward - mean) / spread) for answer in group]
        while 0 < len(advantages) < self._processes:  # each must have a gradient to exchange
            advantages.append((advantages[0][0]._replace(), 0.0))
        share = len(advantages) / len(answers.targets)  # the step takes a mean over samples, and this is over tokens
        samples = (sample._replace(signal=Signal(weight=share * advantage)) for sample, advantage in advantages)
        return Prepared(Batch(samples), measures)

    def losses(self, sequences: Sequences) -> dict[str, Tensor]:
        ratios_B = sequences.lengths + sequences.log_probs - sequences.log_probs.detach()  # summed over the tokens
        return {"loss": -sequences.weights * ratios_B}
