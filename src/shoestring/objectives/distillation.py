"""Distillation (Hinton et al. 2015): the student learns from a frozen teacher's probabilities as well as the data.

Shapes: C = tokens of a chunk, V = vocabulary.
"""

from dataclasses import replace

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import total
from shoestring.kernels.rows import cross_entropy
from shoestring.models.head import gathered
from shoestring.models.stage import Cost, Head, Model
from shoestring.objectives.objective import HeadInput, Objective

TEACHER = "teacher."  # how the names of its weights begin


class Distillation(Objective):
    """The loss that it reports is that of the real tokens alone, so that runs with and without a teacher compare."""

    def __init__(self, teacher: Model, temperature: float, weight: float) -> None:
        self.auxiliary_stages = teacher.body
        self.auxiliary_width = teacher.width
        self.head_weights = teacher.head.weights
        self._teacher_head = teacher.head
        self._temperature = temperature
        self._weight = weight

    def _chunk(self, head: Head) -> int:
        """Two models' logits exist at once."""
        return max(64, min(head.chunk, self._teacher_head.chunk) // 2)

    def head_cost(self, head: Head, sequences: int, seq: int) -> Cost:
        chunk = min(sequences * seq, self._chunk(head))
        student = head.cost(sequences, seq, chunk)
        teacher = self._teacher_head.cost(1, chunk)
        teacher_flops = self._teacher_head.cost(sequences, seq).float_flops // 3  # it has no gradients
        return replace(
            student,
            work=student.work + teacher.work + 4 * chunk * head.outputs,
            derived=student.derived + teacher.derived,
            cached=student.cached + teacher.cached // 2,
            unpooled=student.unpooled + teacher.unpooled,
            float_flops=student.float_flops + teacher_flops,
            row_bytes=3 * student.row_bytes,
        )

    def _softened(self, logits_CV: Tensor, targets_C: Tensor, scale: float) -> Tensor:
        """`scale` times (the softmax at the temperature - one-hot)."""
        soft_CV = torch.div(logits_CV, self._temperature, out=empty(*logits_CV.shape))
        cross_entropy(soft_CV, targets_C, scale)
        return soft_CV

    def loss_and_grad(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        teacher_hidden_TD = micro_batch.auxiliary_TD
        assert teacher_hidden_TD is not None
        vocab = min(head.outputs, self._teacher_head.outputs)  # either model may have rows that no token uses
        # The gradient of T^2 times the divergence is T (p - q), in which the one-hot targets cancel.
        soft_scale = scale * self._weight * self._temperature

        def teacher_softened(tokens_C: Tensor, targets_C: Tensor) -> Tensor:
            with torch.no_grad():
                logits_CV = self._teacher_head(gathered(teacher_hidden_TD, tokens_C), micro_batch.context)
                return self._softened(logits_CV[:, :vocab], targets_C, soft_scale)

        def loss_on_logits(logits_CV: Tensor, tokens_C: Tensor) -> float:
            targets_C = micro_batch.targets_T[tokens_C]
            teacher_CV = teacher_softened(tokens_C, targets_C)
            soft_CV = self._softened(logits_CV[:, :vocab], targets_C, soft_scale).sub_(teacher_CV)
            loss = total(cross_entropy(logits_CV, targets_C, scale * (1 - self._weight)))
            logits_CV[:, :vocab].add_(soft_CV)
            return loss

        return head.backward(
            micro_batch.hidden_states_TD,
            micro_batch.targets_T,
            micro_batch.context,
            loss_on_logits,
            chunk=self._chunk(head),
        )
