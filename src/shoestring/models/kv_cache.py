"""The keys and values of one sequence that is being continued."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty


class KVCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[Hashable, Tensor] = {}

    def attend(self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        """Store tokens from position `start` on, and attend. q, k and v are [1, heads, tokens, head size]."""
        if layer not in self._layers:
            self._layers[layer] = empty(2, 1, k.shape[1], self._capacity, k.shape[3])
        stop = start + k.shape[2]
        keys, values = self._layers[layer][:, :, :, :stop]
        keys[:, :, start:], values[:, :, start:] = k, v
        visible = torch.arange(stop) <= torch.arange(start, stop)[:, None]
        y = functional.scaled_dot_product_attention(q, keys, values, visible.to(q.device), enable_gqa=True)
        return y[0].transpose(0, 1).flatten(1).contiguous()
