"""The loss of an embedding model, in which each text's vector is compared with all others of the batch.

A sample with a "key" is a candidate, and one that lists "relevant" keys is an anchor; it may be both. If samples have
a "score" instead, they are consecutive pairs.

Shapes: N = samples of the batch, A = some anchors, C = candidates, P = pairs, B = samples of a micro-batch, D = width.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.data.sampling.batches import Batch, Sample
from shoestring.models.head import PoolingHead
from shoestring.models.stage import Cost, Head
from shoestring.nn.layers import Tape
from shoestring.objectives.objective import HeadInput, Objective, Policy, PreparedBatch

SCALE = 20.0  # of the cosines, as in sentence-transformers
_ANCHORS_AT_ONCE = 128


def contrastive_losses(logits_AC: Tensor, is_positive_AC: Tensor, is_negative_AC: Tensor) -> Tensor:
    """Return [A]. Each positive is set against all the negatives, so positives do not compete with each other.

    With one positive, this is InfoNCE, or sentence-transformers' MultipleNegativesRankingLoss.
    """
    negatives_A1 = logits_AC.masked_fill(~is_negative_AC, -1e4).logsumexp(1, keepdim=True)
    return (functional.softplus(negatives_A1 - logits_AC) * is_positive_AC).sum(1) / is_positive_AC.sum(1)


def cosent_loss(logits_P: Tensor, scores_P: Tensor) -> Tensor:
    """CoSENT (Su 2022): of any two pairs, the one with the higher score should have the higher cosine."""
    gaps_PP = (logits_P[None] - logits_P[:, None]).masked_fill(scores_P[:, None] <= scores_P[None], -math.inf)
    return torch.cat([gaps_PP.new_zeros(1), gaps_PP.flatten()]).logsumexp(0)


class Contrastive(Objective):
    needs_whole_batch = True
    has_steady_loss = False

    def __init__(self, samples: int, pairs: int) -> None:
        """A batch has at most that many of each."""
        self._samples = samples
        self._pairs = pairs
        self._losses_N = torch.empty(0)
        self._gradient_ND = torch.empty(0)

    def prepare(self, batch: Batch, policy: Policy) -> PreparedBatch:
        """A passage that comes with several queries is computed once."""
        distinct: dict[object, Sample] = {}
        for number, sample in enumerate(batch):
            is_passage = "key" in sample.extras and "relevant" not in sample.extras
            distinct.setdefault((sample.extras["key"], sample.ids_S.tobytes()) if is_passage else number, sample)
        return PreparedBatch(Batch(distinct.values()))

    def count_terms(self, batch: Batch) -> int:
        return sum("relevant" in sample.extras for sample in batch) or 1

    def head_cost(self, head: Head, sequences: int, seq: int) -> Cost:
        cost = head.cost(sequences, seq)
        floats = self._samples * (7 * head.outputs + 10 * _ANCHORS_AT_ONCE) + 6 * self._pairs**2
        return replace(cost, unpooled=cost.unpooled + 4 * floats)

    def outputs(self, head: Head, micro_batch: HeadInput) -> Tensor:
        assert isinstance(head, PoolingHead)
        return head.vectors(micro_batch.hidden_states_TD, micro_batch.targets_T, micro_batch.context)

    def observe(self, batch: Batch, outputs_ND: Tensor) -> None:
        self._losses_N = torch.zeros(len(batch))
        vectors_ND = outputs_ND.requires_grad_()
        if "score" in batch[0].extras:
            logits_P = SCALE * functional.cosine_similarity(vectors_ND[::2], vectors_ND[1::2])
            loss = cosent_loss(logits_P, torch.tensor([float(sample.extras["score"]) for sample in batch[::2]]))
            loss.backward()
            self._losses_N[0] = loss.detach()
        else:
            self._observe_anchors(batch, vectors_ND)
        assert vectors_ND.grad is not None
        self._gradient_ND = vectors_ND.grad

    def _observe_anchors(self, batch: Batch, vectors_ND: Tensor) -> None:
        anchors = torch.tensor([row for row, sample in enumerate(batch) if "relevant" in sample.extras])
        candidates_C = torch.tensor([row for row, sample in enumerate(batch) if "key" in sample.extras])
        keys_C = np.array([batch[row].extras["key"] for row in candidates_C.tolist()])
        for anchors_A in anchors.split(_ANCHORS_AT_ONCE):
            relevant = [np.isin(keys_C, batch[row].extras["relevant"]) for row in anchors_A.tolist()]
            is_relevant_AC = torch.from_numpy(np.stack(relevant))
            units_ND = functional.normalize(vectors_ND)
            logits_AC = SCALE * units_ND.index_select(0, anchors_A) @ units_ND.index_select(0, candidates_C).T
            is_positive_AC = is_relevant_AC & (anchors_A[:, None] != candidates_C)
            losses_A = contrastive_losses(logits_AC, is_positive_AC, ~is_relevant_AC)
            losses_A.sum().backward()
            self._losses_N[anchors_A] = losses_A.detach()

    def loss_and_grad(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        rows_B = micro_batch.rows
        x_TD = micro_batch.hidden_states_TD.requires_grad_()
        vectors_BD = self.outputs(head, micro_batch)
        dx_TD = Tape(x_TD, vectors_BD).backward((scale * self._gradient_ND[rows_B]).to(vectors_BD))
        assert dx_TD is not None
        return float(self._losses_N[rows_B].double().sum()), dx_TD
