"""The keys and values of sequences that are being continued. Shapes: T = new tokens, J = Q, K and V joined."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import is_native
from shoestring.kernels.mixers.attention import Heads, split_and_rotate
from shoestring.kernels.mixers.cached_attention import cached_attention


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
    """A slot for each sequence. Their first `shared` tokens are the same, and are held once."""

    def __init__(self, slots: int, capacity: int, shared: int, most_tokens: int, *, is_alone: bool = False) -> None:
        """`capacity` is a whole sequence's length, and `most_tokens` that of a pass.

        A sequence that `is_alone` takes its prompt in by matrix products, which are faster but round differently.
        """
        self._is_alone = is_alone
        self.hf_state: Any = None
        self._shared = shared
        self._slot_rows = capacity - shared
        self._rows = shared + slots * self._slot_rows
        self._layers: dict[Hashable, Tensor] = {}
        self._offsets = torch.empty(most_tokens, dtype=torch.int64)  # always this one, so that a graph can read it

    def copy(self, source: int, target: int, tokens: int) -> None:
        """Give one slot the first so many tokens of another."""
        count = tokens - self._shared
        first, second = (self._shared + slot * self._slot_rows for slot in (source, target))
        for cache in self._layers.values():
            cache[:, :, second : second + count] = cache[:, :, first : first + count]

    def expect(self, slots: Sequence[int]) -> None:
        """Say to which sequences the tokens of the next pass belong."""
        self._offsets.numpy()[: len(slots)] = [slot * self._slot_rows for slot in slots]

    def attend(self, layer: Hashable, qkv_TJ: Tensor, positions_T: Tensor, rotation: Tensor, heads: Heads) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = empty(2, heads.kv, self._rows, heads.size)
        cache = self._layers[layer]
        if self._is_alone and (len(qkv_TJ) > 1 or not is_native()):
            start = int(positions_T[0])
            q, k, v = split_and_rotate(qkv_TJ, positions_T[None], rotation, heads)
            keys, values = cache[:, None, :, : start + len(qkv_TJ)]
            keys[:, :, start:] = k
            values[:, :, start:] = v
            return attend_last(q, keys, values, heads)
        return cached_attention(qkv_TJ, positions_T, self._offsets[: len(qkv_TJ)], rotation, heads, self._shared, cache)
