"""Which new values of a larger model must be zero, for it to compute what the smaller one did.

Whatever writes to the residual stream's new dimensions, or writes a new head, neuron or block to it, is zero.
Whatever only reads keeps its random start, so the zeros get a gradient at once, and need no noise to tell them apart.
"""

from collections.abc import Collection

from torch import Tensor

WRITERS = ("embed_tokens", "o_proj", "down_proj")


def is_writer(name: str, writers: Collection[str] = WRITERS) -> bool:
    """For a tensor's full name, such as `model.layers.0.mlp.down_proj.weight`."""
    return name.rpartition(".")[0].rpartition(".")[2] in writers


def starts_at_zero(name: str, *, in_new_block: bool, writers: Collection[str] = WRITERS) -> bool:
    """Of a new block's factors a zero U is enough, and with a zero V as well neither would ever learn."""
    return is_writer(name, writers) and not (in_new_block and name.endswith((".S", ".V")))


def overlay(new: Tensor, old: Tensor) -> Tensor:
    """Old values keep their indices."""
    new[tuple(map(slice, old.shape))] = old
    return new


def gain_factor(old_width: int, new_width: int) -> float:
    """Zeros lower a vector's root mean square by this. RMSNorm's eps must fall by its square."""
    return float((old_width / new_width) ** 0.5)
