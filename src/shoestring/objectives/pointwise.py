"""Losses on the logits of a sample's one supervised token. Its "values" are the targets, and it may have a "weight".

Shapes: B = samples of a micro-batch, C = some of those, V = logits.
"""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.models.stage import Head
from shoestring.objectives.objective import HeadInput, Objective


class Pointwise(Objective):
    has_steady_loss = False

    @staticmethod
    @abstractmethod
    def losses_and_gradients(logits_CV: Tensor, values_CV: Tensor) -> tuple[Tensor, Tensor]: ...

    def loss_and_grad(self, head: Head, micro_batch: HeadInput, scale: float) -> tuple[float, Tensor]:
        x_TD = micro_batch.hidden_states_TD
        samples = micro_batch.packed.samples
        values_BV = torch.from_numpy(np.stack([sample.extras["values"] for sample in samples])).to(x_TD)
        # As in transformers, a sample's loss is the mean over its logits.
        weights_B = torch.tensor([float(sample.extras.get("weight", 1)) for sample in samples]).to(x_TD) / head.outputs
        samples_T = micro_batch.sample_indices().to(x_TD.device)

        def loss_on_logits(logits_CV: Tensor, tokens_C: Tensor) -> float:
            samples_C = samples_T[tokens_C]
            losses_CV, gradients_CV = self.losses_and_gradients(logits_CV, values_BV[samples_C])
            weights_C1 = weights_B[samples_C, None]
            logits_CV.copy_(scale * weights_C1 * gradients_CV)
            return float((weights_C1 * losses_CV).cpu().double().sum())

        return head.backward(x_TD, micro_batch.targets_T, micro_batch.context, loss_on_logits)


class BinaryCrossEntropy(Pointwise):
    @staticmethod
    def losses_and_gradients(logits_CV: Tensor, values_CV: Tensor) -> tuple[Tensor, Tensor]:
        return functional.softplus(logits_CV) - logits_CV * values_CV, logits_CV.sigmoid() - values_CV


class SquaredError(Pointwise):
    @staticmethod
    def losses_and_gradients(logits_CV: Tensor, values_CV: Tensor) -> tuple[Tensor, Tensor]:
        errors_CV = logits_CV - values_CV
        return errors_CV.square(), 2 * errors_CV
