"""Layers that own no tensors: each fetches its weights from a `WeightCache`, and hands its gradients to it.

`__all__` is public, and is for users' own modules.
"""

import importlib
from typing import TYPE_CHECKING

from shoestring.nn.activations import Checkpoint8bit

if TYPE_CHECKING:
    from shoestring.growth.modules import LowRankLinear, densify, memory_saved, refactorize, set_rank
    from shoestring.growth.modules import factorizing as factorize
    from shoestring.growth.modules import growing as grow

__all__ = ["Checkpoint8bit", "LowRankLinear", "densify", "factorize", "grow", "memory_saved", "refactorize", "set_rank"]


def __getattr__(name: str) -> object:
    """`growth` builds on this package, so its names are imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'shoestring.nn' has no attribute {name!r}")
    return getattr(importlib.import_module("shoestring.growth.modules"), name)
