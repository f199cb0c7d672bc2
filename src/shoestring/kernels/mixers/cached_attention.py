"""Attention for generating many sequences at once. csrc/cached_attention.h has the layout of the paged cache.

Shapes: T = tokens, J = Q, K and V joined, H = heads with keys, E = a head's size, N = pages of the cache,
P = tokens in a page, X = P E, S = slots, C = pages of the longest sequence, L = keys that are seen.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import HERE, here
from shoestring.kernels.library import Kernel, is_native, require_shape, size
from shoestring.kernels.mixers.attention import Heads, split_and_rotate, turned

PAGE = 16  # tokens
_ATTEND = Kernel("cached_attention", "v FLLIFnnnnnnnFFF")
_GATHERED_BYTES = 64 * 2**20


class Places(NamedTuple):
    """Where a pass's tokens are. Those of one sequence must be in the order of their positions."""

    positions_T: Tensor
    slots_T: Tensor
    table_SC: Tensor  # each slot's pages


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _by_place(cache_NH2X: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the keys and of the values, each as [N, P, H, E]."""
    keys, values = cache_NH2X.unbind(2)
    return keys.unflatten(2, (-1, PAGE)).permute(0, 3, 1, 2), values.unflatten(2, (PAGE, -1)).transpose(1, 2)


def _index(table_SC: Tensor, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Their pages, and their places in those."""
    return here(table_SC[slots, positions // PAGE].long()), here(positions % PAGE)


def stored(cache_NH2X: Tensor, table_SC: Tensor, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Copies of the keys and of the values, each as [..., H, L, E]. Slots and positions broadcast to [..., L]."""
    index = _index(table_SC, slots, positions)
    keys, values = (part[index].transpose(-3, -2) for part in _by_place(cache_NH2X))
    return keys, values


def store(qkv_TJ: Tensor, places: Places, rotation: Tensor, heads: Heads, cache_NH2X: Tensor) -> Tensor:
    """Put the tokens' keys and values into the cache, and return their queries as [1, heads, T, E]."""
    q, *new = split_and_rotate(qkv_TJ, places.positions_T[None], rotation, heads)
    index = _index(places.table_SC, places.slots_T, places.positions_T)
    for part, x in zip(_by_place(cache_NH2X), new, strict=True):
        part[index] = x[0].transpose(0, 1)
    return q


def _gathering(q: Tensor, places: Places, heads: Heads, cache_NH2X: Tensor) -> Tensor:
    """For a GPU, where a call for each token is slow. Each token gets a copy of its keys, padded to the longest."""
    keys_L = torch.arange(int(places.positions_T.max()) + 1)
    count = max(1, _GATHERED_BYTES // (len(keys_L) * cache_NH2X[0].nbytes // PAGE))
    outputs = []
    for start in range(0, len(q), count):
        part = slice(start, start + count)
        positions_T1 = places.positions_T[part, None]
        seen_TL = keys_L.minimum(positions_T1)  # later places may hold NaN, which no mask hides
        keys, values = stored(cache_NH2X, places.table_SC, places.slots_T[part, None], seen_TL)
        visible = here(heads.sees(positions_T1, keys_L))[:, None, None]
        outputs.append(
            functional.scaled_dot_product_attention(q[part].unflatten(1, (heads.kv, -1)), keys, values, visible)
        )
    return torch.cat(outputs).flatten(1)


def _reference(qkv_TJ: Tensor, places: Places, rotation: Tensor, heads: Heads, cache_NH2X: Tensor) -> Tensor:
    q = store(qkv_TJ, places, rotation, heads, cache_NH2X)
    if not HERE.is_cpu:
        return _gathering(q[0].transpose(0, 1), places, heads, cache_NH2X)
    outputs = []
    for token, position in enumerate(places.positions_T.tolist()):
        seen_1L = torch.arange(position + 1)[None, -heads.window :]
        keys, values = stored(cache_NH2X, places.table_SC, places.slots_T[token], seen_1L)
        outputs.append(functional.scaled_dot_product_attention(q[:, :, token, None], keys, values, enable_gqa=True))
    return torch.cat(outputs).flatten(1)


def cached_attention(qkv_TJ: Tensor, places: Places, rotation: Tensor, heads: Heads, cache_NH2X: Tensor) -> Tensor:
    """Put the tokens' keys and values into the cache, and return their attention."""
    tokens = len(qkv_TJ)
    require_shape((tokens, (heads.queries + 2 * heads.kv) * heads.size), qkv_TJ)
    require_shape((tokens,), places.positions_T, places.slots_T)
    require_shape((len(cache_NH2X), heads.kv, 2, PAGE * heads.size), cache_NH2X)
    slots, columns = places.table_SC.shape
    for indices, stop in zip(places, (min(len(rotation), columns * PAGE), slots, len(cache_NH2X)), strict=True):
        if not 0 <= indices.numpy().min() <= indices.numpy().max() < stop:
            raise ValueError("a token lies outside the cache or the rotation table")
    if not is_native():
        return _reference(qkv_TJ, places, rotation, heads, cache_NH2X)
    y_TD = empty(tokens, heads.queries * heads.size)
    floats = size("cached_attention_scratch", tokens, heads.queries // heads.kv, heads.size, columns)
    sizes = tokens, heads.queries, heads.kv, heads.size, heads.window, columns
    _ATTEND(
        qkv_TJ,
        *places,
        rotation,
        turned(rotation, heads),
        *sizes,
        cache_NH2X,
        y_TD,
        empty(torch.get_num_threads() * floats),
    )
    return y_TD
