"""Attention for generating many sequences at once. csrc/cached_attention.h has the layout of the cache.

Shapes: T = tokens, J = Q, K and V joined, H = heads with keys, R = rows of the cache, E = a head's size.
"""

import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import HERE, here
from shoestring.kernels.library import Kernel, is_native, require_shape
from shoestring.kernels.mixers.attention import Heads, split_and_rotate

_ATTEND = Kernel("cached_attention", "v FLLFnnnnnnnnFFF")
_GATHERED_BYTES = 64 * 2**20


def _gathering(q: Tensor, positions_T: Tensor, offsets_T: Tensor, heads: Heads, shared: int, cache: Tensor) -> Tensor:
    """For a GPU, where a call for each token is slow. Each token gets a copy of its keys, padded to the longest, L."""
    keys_L = torch.arange(int(positions_T.max()) + 1, device=q.device)
    positions_T1, offsets_T1 = here(torch.stack([positions_T, offsets_T]))[:, :, None]
    seen_TL = keys_L.minimum(positions_T1)  # later rows may hold NaN, which no mask hides
    rows_TL = seen_TL + offsets_T1 * (seen_TL >= shared)
    visible_TL = heads.sees(positions_T1, keys_L)
    count = max(1, _GATHERED_BYTES // (len(keys_L) * cache[:, :, 0].nbytes))
    outputs = []
    for queries, rows, visible in zip(q.split(count), rows_TL.split(count), visible_TL.split(count), strict=True):
        keys, values = cache[:, :, rows].transpose(1, 2)
        grouped = queries.unflatten(1, (heads.kv, -1))
        outputs.append(functional.scaled_dot_product_attention(grouped, keys, values, visible[:, None, None]))
    return torch.cat(outputs).flatten(1)


def _reference(
    qkv_TJ: Tensor, positions_T: Tensor, offsets_T: Tensor, rotation: Tensor, heads: Heads, shared: int, cache: Tensor
) -> Tensor:
    q, k, v = split_and_rotate(qkv_TJ, positions_T[None], rotation, heads)
    cache[:, :, positions_T + offsets_T * (positions_T >= shared)] = torch.cat([k, v])
    if not HERE.is_cpu:
        return _gathering(q[0].transpose(0, 1), positions_T, offsets_T, heads, shared, cache)
    outputs = []
    for token, (position, offset) in enumerate(zip(positions_T.tolist(), offsets_T.tolist(), strict=True)):
        seen = torch.arange(position + 1)[-heads.window :]
        keys, values = cache[:, None, :, seen + offset * (seen >= shared)]
        outputs.append(functional.scaled_dot_product_attention(q[:, :, token, None], keys, values, enable_gqa=True))
    return torch.cat(outputs).flatten(1)


def cached_attention(
    qkv_TJ: Tensor,
    positions_T: Tensor,
    offsets_T: Tensor,
    rotation: Tensor,
    heads: Heads,
    shared: int,
    cache_2HRE: Tensor,
) -> Tensor:
    """Put the tokens' keys and values into the cache, and return their attention."""
    tokens = len(qkv_TJ)
    rows = cache_2HRE.shape[2]
    require_shape((tokens, (heads.queries + 2 * heads.kv) * heads.size), qkv_TJ)
    require_shape((tokens,), positions_T, offsets_T)
    require_shape((2, heads.kv, rows, heads.size), cache_2HRE)
    positions = positions_T.numpy()
    offsets = offsets_T.numpy()
    longest = len(rotation)
    if min(positions.min(), offsets.min()) < 0 or (positions + offsets).max() >= rows or positions.max() >= longest:
        raise ValueError("a token lies outside the cache or the rotation table")
    if not is_native():
        return _reference(qkv_TJ, positions_T, offsets_T, rotation, heads, shared, cache_2HRE)
    y_TD = empty(tokens, heads.queries * heads.size)
    scratch = empty(torch.get_num_threads() * (longest + heads.size))
    sizes = tokens, heads.queries, heads.kv, heads.size, heads.window, shared, rows, longest
    _ATTEND(qkv_TJ, positions_T, offsets_T, rotation, *sizes, cache_2HRE, y_TD, scratch)
    return y_TD
