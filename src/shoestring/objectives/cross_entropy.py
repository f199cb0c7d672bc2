"""The objectives whose loss is the cross-entropy of each target. Shapes: C = tokens of a chunk, V = logits."""

from torch import Tensor

from shoestring.kernels.device import total
from shoestring.kernels.rows import cross_entropy
from shoestring.models.stage import Head
from shoestring.objectives.objective import HeadInput, Objective


class CrossEntropy(Objective):
    def loss_and_grad(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        targets_T = micro_batch.targets_T

        def loss_on_logits(logits_CV: Tensor, tokens_C: Tensor) -> float:
            return total(cross_entropy(logits_CV, targets_T[tokens_C], scale))

        return head.backward(
            micro_batch.hidden_states_TD, targets_T, micro_batch.context, loss_on_logits, cross_entropy_scale=scale
        )
