"""Layers that own no tensors: each fetches its weights from a `WeightCache`, and hands its gradients to it.

`__all__` is public, and is for users' own modules.
"""

from shoestring.nn.activations import Checkpoint8bit
from shoestring.nn.grafting import grow
from shoestring.nn.low_rank_module import LowRankLinear
from shoestring.nn.surgery import densify, factorize, memory_saved, refactorize, set_rank

__all__ = ["Checkpoint8bit", "LowRankLinear", "densify", "factorize", "grow", "memory_saved", "refactorize", "set_rank"]
