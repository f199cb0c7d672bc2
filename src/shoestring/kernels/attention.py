"""Causal attention with rotary positions, on joined Q, K, V rows.

Shapes: B = sequences, S = their length, T = B S, H = heads, E = a head's size, D = H E, J = the joined
width, P = positions. Positions count up from 0 within each document, and a token sees only its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import call, is_native, require_shape, size


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int


def rotation_table(positions: int, head_size: int, theta: float) -> Tensor:
    """Return [P, E]: each position's cosines, then its sines."""
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2).float() / head_size)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def split_and_rotate(
    qkv_TJ: Tensor, positions_BS: Tensor, rotation_PE: Tensor, heads: Heads
) -> tuple[Tensor, Tensor, Tensor]:
    """Return rotated queries, rotated keys and values, each as [B, heads, S, E]."""
    joined = qkv_TJ.view(*positions_BS.shape, -1, heads.size).transpose(1, 2)
    turned, v = joined.split([heads.queries + heads.kv, heads.kv], dim=1)
    cos, sin = rotation_PE[positions_BS][:, None].chunk(2, dim=-1)
    a, b = turned.chunk(2, dim=-1)
    q, k = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).split([heads.queries, heads.kv], dim=1)
    return q, k, v


def _twin(qkv_TJ: Tensor, positions_BS: Tensor, rotation_PE: Tensor, heads: Heads) -> Tensor:
    index_S = torch.arange(positions_BS.shape[1])
    starts_BS, mask = index_S - positions_BS, None
    if starts_BS.any():
        mask = ((index_S <= index_S[:, None]) & (index_S >= starts_BS[:, :, None]))[:, None]
    q, k, v = split_and_rotate(qkv_TJ, positions_BS, rotation_PE, heads)
    y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return y.transpose(1, 2).reshape(len(qkv_TJ), -1)


def _check(qkv_TJ: Tensor, positions_BS: Tensor, rotation_PE: Tensor, heads: Heads) -> None:
    require_shape((positions_BS.numel(), (heads.queries + 2 * heads.kv) * heads.size), qkv_TJ)
    require_shape((len(rotation_PE), heads.size), rotation_PE)
    positions = positions_BS.numpy()
    counts_on = (positions[:, 1:] == positions[:, :-1] + 1) | (positions[:, 1:] == 0)
    if positions[:, 0].any() or not counts_on.all() or positions.max() >= len(rotation_PE):
        raise ValueError("positions must count up from 0 in each document, within the rotation table")
    if heads.queries % heads.kv or heads.size % 2:
        raise ValueError(f"impossible heads: {heads}")


def scratch_floats(length: int, heads: Heads) -> int:
    """What the native kernel's threads work in."""
    return torch.get_num_threads() * size("attention_scratch", length, heads.size)


def attention(qkv_TJ: Tensor, positions_BS: Tensor, rotation_PE: Tensor, heads: Heads) -> Tensor:
    _check(qkv_TJ, positions_BS, rotation_PE, heads)
    y_TD = empty(len(qkv_TJ), heads.queries * heads.size)
    if not is_native():
        return y_TD.copy_(_twin(qkv_TJ, positions_BS, rotation_PE, heads))
    scratch = empty(scratch_floats(positions_BS.shape[1], heads))
    call("attention", qkv_TJ, positions_BS, rotation_PE, *positions_BS.shape, *heads, y_TD, scratch)
    return y_TD


def attention_backward(
    qkv_TJ: Tensor, positions_BS: Tensor, rotation_PE: Tensor, heads: Heads, dy_TD: Tensor
) -> Tensor:
    _check(qkv_TJ, positions_BS, rotation_PE, heads)
    tokens, width = len(qkv_TJ), heads.queries * heads.size
    require_shape((tokens, width), dy_TD)
    if not is_native():
        with torch.enable_grad():
            leaf_TJ = qkv_TJ.detach().requires_grad_()
            along = (_twin(leaf_TJ, positions_BS, rotation_PE, heads) * dy_TD).sum()
        return torch.autograd.grad(along, leaf_TJ)[0]
    parts, scratch = empty(tokens, 3 * width), empty(scratch_floats(positions_BS.shape[1], heads))
    inputs = (qkv_TJ, positions_BS, rotation_PE, dy_TD)
    call("attention_backward", *inputs, *positions_BS.shape, *heads, parts, scratch)
    if heads.kv == heads.queries:
        return parts
    dqkv_TJ = empty(*qkv_TJ.shape)
    dqkv_TJ[:, :width] = parts[:, :width]
    shared = parts[:, width:].view(tokens, 2 * heads.kv, -1, heads.size)
    torch.sum(shared, dim=2, out=dqkv_TJ[:, width:].view(tokens, -1, heads.size))
    return dqkv_TJ
