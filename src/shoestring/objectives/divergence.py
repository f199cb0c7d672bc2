"""The forward KL divergence from stored next-token distributions, each kept as its top tokens and the rest as one.

It has no gradient while the model agrees with them. Shapes: C = tokens of a chunk, K = top tokens, V = logits.
"""

import numpy as np
import torch
from torch import Tensor

from shoestring.kernels.device import here, total
from shoestring.kernels.rows import cross_entropy
from shoestring.models.stage import Head
from shoestring.objectives.objective import HeadInput, Objective

_LEAST_REST = 1e-6  # float32 cannot tell a smaller remainder of the probability from none


def _stored(micro_batch: HeadInput, name: str) -> Tensor:
    """Return [supervised tokens, K]."""
    return here(torch.from_numpy(np.concatenate([sample.extras[name] for sample in micro_batch.packed.samples])))


class TopKDivergence(Objective):
    """A sample has "top_ids" and "top_log_probs", with a row for each of its targets."""

    def loss_and_grad(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        top_ids = _stored(micro_batch, "top_ids").long()
        top_log_probs = _stored(micro_batch, "top_log_probs").float()
        rows_T = (micro_batch.targets_T >= 0).cumsum(0) - 1

        def loss_on_logits(logits_CV: Tensor, tokens_C: Tensor) -> float:
            ids_CK = top_ids[rows_T[tokens_C]]
            log_p_CK = top_log_probs[rows_T[tokens_C]]
            top_logits_CK = logits_CV.gather(1, ids_CK)
            # This leaves `scale` times the softmax in the logits, at all but the first of the top tokens.
            first_loss_C = cross_entropy(logits_CV, ids_CK[:, 0].contiguous(), scale)
            log_q_CK = top_logits_CK - (top_logits_CK[:, 0] + first_loss_C)[:, None]
            p_CK = log_p_CK.exp()
            q_CK = log_q_CK.exp()
            p_rest_C = (1 - p_CK.sum(1)).clamp(min=_LEAST_REST)
            q_rest_C = (1 - q_CK.sum(1)).clamp(min=_LEAST_REST)
            logits_CV.mul_((1 - p_rest_C / q_rest_C)[:, None]).scatter_(1, ids_CK, scale * (q_CK - p_CK))
            return total((p_CK * (log_p_CK - log_q_CK)).sum(1) + p_rest_C * (p_rest_C / q_rest_C).log())

        return head.backward(micro_batch.hidden_states_TD, micro_batch.targets_T, micro_batch.context, loss_on_logits)
