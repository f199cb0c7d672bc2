"""What a model keeps of the sequences that it is continuing: keys and values, and the states of a hybrid's layers.

Shapes: T = new tokens, J = Q, K and V joined, C = channels, K = taps.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import is_native
from shoestring.kernels.mixers.attention import Heads
from shoestring.kernels.mixers.cached_attention import PAGE, Places, cached_attention, pages_for, store, stored
from shoestring.kernels.mixers.convolution import cached_convolution
from shoestring.kernels.mixers.recurrence import Steps, recur


class Cache(Protocol):
    hf_state: Any  # what a model without our attention keeps of its one sequence

    def attend(self, layer: Hashable, qkv_TJ: Tensor, positions_T: Tensor, rotation: Tensor, heads: Heads, /) -> Tensor:
        """Take in tokens at these positions, in place of any that were there, and return their attention."""


def attend_last(q: Tensor, keys: Tensor, values: Tensor, heads: Heads) -> Tensor:
    """The queries are those of the last keys. All are [1, heads, tokens, head size]."""
    stop = keys.shape[2]
    visible = heads.sees(torch.arange(stop - q.shape[2], stop)[:, None], torch.arange(stop))
    y = functional.scaled_dot_product_attention(q, keys, values, visible.to(q.device), enable_gqa=True)
    return y[0].transpose(0, 1).flatten(1).contiguous()


class KVCache:
    """Each sequence has a slot, and a list of pages for its keys and values. Those that begin alike share pages.

    The states of convolutions and recurrences belong to the slot. They cannot go back to an earlier token.
    """

    def __init__(self, slots: int, capacity: int, pages: int, most_tokens: int, *, is_alone: bool = False) -> None:
        """`capacity` is a whole sequence's length, and `most_tokens` that of a pass.

        Without native kernels, a sequence that `is_alone` takes its prompt in by matrix products, which are faster
        but round differently.
        """
        self.hf_state: Any = None
        self.pages = pages
        self._is_alone = is_alone
        self._layers: dict[Hashable, Tensor] = {}  # by page
        self._states: dict[Hashable, Tensor] = {}  # by slot
        # Always these two, so that a graph can read them.
        self._table = torch.zeros(slots, pages_for(capacity), dtype=torch.int32)
        self._slots = torch.empty(most_tokens, dtype=torch.int64)

    @property
    def state_bytes(self) -> int:
        """Of one slot."""
        return sum(states[0].nbytes for states in self._states.values())

    def assign(self, slot: int, pages: Sequence[int]) -> None:
        self._table.numpy()[slot, : len(pages)] = pages

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._layers.values() if source != target else ():
            cache[target] = cache[source]

    def copy_states(self, source: int, target: int) -> None:
        for states in self._states.values() if source != target else ():
            states[target] = states[source]

    def expect(self, slots: Sequence[int]) -> None:
        """Say to which sequences the tokens of the next pass belong. Those of one sequence lie side by side."""
        self._slots.numpy()[: len(slots)] = slots

    def attend(self, layer: Hashable, qkv_TJ: Tensor, positions_T: Tensor, rotation: Tensor, heads: Heads) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = empty(self.pages, heads.kv, 2, PAGE * heads.size)
        cache = self._layers[layer]
        places = Places(positions_T, self._slots[: len(qkv_TJ)], self._table)
        if is_native() or not self._is_alone:
            return cached_attention(qkv_TJ, places, rotation, heads, cache)
        q = store(qkv_TJ, places, rotation, heads, cache)
        seen = torch.arange(int(positions_T[-1]) + 1)[None]
        return attend_last(q, *stored(cache, self._table, places.slots_T[0], seen), heads)

    def _states_of(self, layer: Hashable, *shape: int) -> Tensor:
        if layer not in self._states:
            self._states[layer] = empty(len(self._table), *shape)
        return self._states[layer]

    def convolve(self, layer: Hashable, x_TC: Tensor, weight_KC: Tensor, positions_T: Tensor) -> Tensor:
        history = self._states_of(layer, *weight_KC.shape)
        return cached_convolution(x_TC, weight_KC, positions_T, self._slots[: len(x_TC)], history)

    def recur(self, layer: Hashable, steps: Steps, positions_T: Tensor) -> Tensor:
        tokens, heads, values = steps.v_THV.shape
        states = self._states_of(layer, heads, steps.q_TGE.shape[2], values)
        slots_T = self._slots[:tokens]
        starts = torch.from_numpy(np.flatnonzero(np.diff(slots_T.numpy(), prepend=-1, append=-1)))
        states[slots_T[positions_T == 0]] = 0
        return recur(steps, starts, states, slots_T[starts[:-1]])
