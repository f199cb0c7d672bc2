"""The loss that spreads tokens over a mixture's experts (Fedus et al. 2022), as transformers computes it.

It is the number of experts times the sum, over them, of the share of tokens sent to one times its mean probability.
Both are means over all layers and all of a step's tokens. Shapes: T = tokens, E = experts.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Balancing(NamedTuple):
    coefficient: float
    experts_a_token: int

    def begin(self, scale: float = 1.0) -> "Balance":
        return Balance(self, scale)


class Balance:
    """Of one step. The forward pass adds every router's logits before the backward pass asks for a term."""

    def __init__(self, balancing: Balancing, scale: float) -> None:
        self._balancing = balancing
        self._scale = scale  # of the gradient
        self._counts_E = torch.zeros((), dtype=torch.float64)
        self._probabilities_E = torch.zeros((), dtype=torch.float64)
        self._rows = 0

    @torch.no_grad()
    def add(self, logits_TE: Tensor) -> None:
        probabilities_TE = logits_TE.softmax(1).cpu()
        chosen = probabilities_TE.topk(self._balancing.experts_a_token).indices
        self._counts_E = self._counts_E + chosen.flatten().bincount(minlength=logits_TE.shape[1])
        self._probabilities_E = self._probabilities_E + probabilities_TE.sum(0).double()
        self._rows += len(logits_TE)

    @property
    def _weights_E(self) -> Tensor:
        return self._counts_E * (self._balancing.coefficient * len(self._counts_E) / self._rows**2)

    @property
    def loss(self) -> float:
        return float(self._weights_E @ self._probabilities_E) if self._rows else 0.0

    def term(self, logits_TE: Tensor) -> Tensor:
        """These logits' part of the loss, times the scale, to be differentiated."""
        return logits_TE.softmax(1).sum(0) @ (self._scale * self._weights_E).to(logits_TE)
