"""Layers that own no tensors: each fetches its weights from a `Bench`, and hands its gradients to it.

`__all__` is public, and is for users' own modules.
"""

from shoestring.nn.activations import Checkpoint8bit

__all__ = ["Checkpoint8bit"]
