"""Distillation (Hinton et al. 2015): a frozen teacher's stages go before the student's, and its logits meet theirs.

Shapes: C = tokens of a chunk, V = vocabulary.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.rows import cross_entropy
from shoestring.models.config import ModelConfig
from shoestring.models.head import LogitHead, gathered
from shoestring.models.stage import Context, Cost, Model


@dataclass(frozen=True)
class Teacher:
    config: ModelConfig
    temperature: float
    weight: float  # the share of the loss that is the teacher's


class _DistillingHead(LogitHead):
    """The loss that it reports is that of the real tokens alone, so that runs with and without a teacher compare."""

    def __init__(self, own: LogitHead, teacher: LogitHead, distilled_from: Teacher) -> None:
        super().__init__(own.norm, own.linear, own.transform)
        self.teacher, self._teaching, self.weights = teacher, distilled_from, (*own.weights, *teacher.weights)
        self.chunk = max(64, min(own.chunk, teacher.chunk) // 2)

    def cost(self, sequences: int, seq: int) -> Cost:
        own, chunk = super().cost(sequences, seq), min(sequences * seq, self.chunk)
        other = self.teacher.cost(1, chunk)
        return replace(
            own,
            work=own.work + other.work + 4 * chunk * self.linear.outputs,
            derived=own.derived + other.derived,
            cached=own.cached + other.cached // 2,
            unpooled=own.unpooled + other.unpooled,
            float_flops=own.float_flops + self.teacher.linear.flops(sequences * seq) // 3,  # which has no gradients
            row_bytes=3 * own.row_bytes,
        )

    def _softened(self, logits_CV: Tensor, targets_C: Tensor, scale: float) -> Tensor:
        """`scale` times the probabilities less the target. Either model may have rows that no token uses."""
        shared = min(self.linear.outputs, self.teacher.linear.outputs)
        soft_CV = torch.div(logits_CV[:, :shared], self._teaching.temperature, out=empty(len(logits_CV), shared))
        cross_entropy(soft_CV, targets_C, scale)
        return soft_CV

    def _to_gradient(
        self, logits_CV: Tensor, chunk_C: Tensor, targets_C: Tensor, context: Context, scale: float
    ) -> float:
        # The gradient of T^2 times the divergence is T (p - q), in which the targets cancel.
        share, factor = self._teaching.weight, scale * self._teaching.weight * self._teaching.temperature
        assert context.teacher_hidden_TD is not None
        with torch.no_grad():
            theirs_CV = self._softened(
                self.teacher(gathered(context.teacher_hidden_TD, chunk_C), context), targets_C, factor
            )
        soft_CV = self._softened(logits_CV, targets_C, factor).sub_(theirs_CV)
        loss = super()._to_gradient(logits_CV, chunk_C, targets_C, context, scale * (1 - share))
        logits_CV[:, : soft_CV.shape[1]].add_(soft_CV)
        return loss


def taught(student: Model, teacher: Model, distilled_from: Teacher) -> Model:
    assert isinstance(student.head, LogitHead)
    assert isinstance(teacher.head, LogitHead)
    head = _DistillingHead(student.head, teacher.head, distilled_from)
    return replace(
        student, body=[*teacher.body, *student.body], head=head, lead=len(teacher.body), lead_width=teacher.width
    )
