"""Attention with rotary positions, on joined Q, K, V rows.

Shapes: T = tokens, B = samples, S = their length, H = heads, E = a head's size, D = H E, J = the joined width,
P = positions. Samples lie end to end; positions count up from 0 in each, and a token sees only its own sample.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import HERE
from shoestring.kernels.library import call, is_native, require_shape, size


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    causal: bool = True


def rotation_table(positions: int, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
    """Return [P, E]: each position's cosines, then its sines."""
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(amplitude)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """By those rows of the table, which broadcast against x."""
    (cos, sin), (a, b) = rotation.chunk(2, dim=-1), x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def split_and_rotate(
    qkv_TJ: Tensor, positions_BS: Tensor, rotation_PE: Tensor, heads: Heads
) -> tuple[Tensor, Tensor, Tensor]:
    """Return rotated queries, rotated keys and values, each as [B, heads, S, E]."""
    joined = qkv_TJ.view(*positions_BS.shape, -1, heads.size).transpose(1, 2)
    turned, v = joined.split([heads.queries + heads.kv, heads.kv], dim=1)
    q, k = rotate(turned, rotation_PE[positions_BS][:, None]).split([heads.queries, heads.kv], dim=1)
    return q, k, v


def _reference(qkv_TJ: Tensor, lengths: list[int], rotation_PE: Tensor, heads: Heads, dtype: torch.dtype) -> Tensor:
    """On a GPU, a 16-bit `dtype` lets PyTorch choose flash attention."""
    runs = [(len(list(same)), length) for length, same in itertools.groupby(lengths)]
    outputs = []
    for (count, length), rows in zip(runs, qkv_TJ.split([count * length for count, length in runs]), strict=True):
        q, k, v = split_and_rotate(
            rows, torch.arange(length, device=rows.device).expand(count, length), rotation_PE, heads
        )
        if not HERE.is_cpu:  # the kernel that serves cards before Ampere cannot share keys
            k, v = (x.repeat_interleave(heads.queries // heads.kv, dim=1) for x in (k, v))
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=heads.causal, enable_gqa=HERE.is_cpu).float()
        outputs.append(y.transpose(1, 2).reshape(len(rows), -1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _samples(qkv_TJ: Tensor, positions_T: Tensor, rotation_PE: Tensor, heads: Heads) -> tuple[Tensor, list[int]]:
    """Check the shapes. Return where each sample starts and the last one stops, and their lengths."""
    require_shape((len(positions_T), (heads.queries + 2 * heads.kv) * heads.size), qkv_TJ)
    require_shape((len(rotation_PE), heads.size), rotation_PE)
    positions = positions_T.numpy()
    counts_on = (positions[1:] == positions[:-1] + 1) | (positions[1:] == 0)
    if positions[0] or not counts_on.all() or positions.max() >= len(rotation_PE):
        raise ValueError("positions must count up from 0 in each sample, within the rotation table")
    if heads.queries % heads.kv or heads.size % 2:
        raise ValueError(f"impossible heads: {heads}")
    starts = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int64)
    return torch.from_numpy(starts), np.diff(starts).tolist()


def scratch_floats(length: int, heads: Heads) -> int:
    """What the native kernel's threads work in."""
    return torch.get_num_threads() * size("attention_scratch", length, heads.size)


def attention(
    qkv_TJ: Tensor, positions_T: Tensor, rotation_PE: Tensor, heads: Heads, dtype: torch.dtype = torch.float32
) -> Tensor:
    starts, lengths = _samples(qkv_TJ, positions_T, rotation_PE, heads)
    y_TD = empty(len(qkv_TJ), heads.queries * heads.size)
    if not is_native():
        return y_TD.copy_(_reference(qkv_TJ, lengths, rotation_PE, heads, dtype))
    scratch = empty(scratch_floats(max(lengths), heads))
    call("attention", qkv_TJ, starts, rotation_PE, len(lengths), max(lengths), *heads, y_TD, scratch)
    return y_TD


def attention_backward(
    qkv_TJ: Tensor,
    positions_T: Tensor,
    rotation_PE: Tensor,
    heads: Heads,
    dy_TD: Tensor,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    starts, lengths = _samples(qkv_TJ, positions_T, rotation_PE, heads)
    tokens, width = len(qkv_TJ), heads.queries * heads.size
    require_shape((tokens, width), dy_TD)
    if not is_native():
        with torch.enable_grad():
            leaf_TJ = qkv_TJ.detach().requires_grad_()
            along = (_reference(leaf_TJ, lengths, rotation_PE, heads, dtype) * dy_TD).sum()
        return torch.autograd.grad(along, leaf_TJ)[0]
    parts, scratch = empty(tokens, 3 * width), empty(scratch_floats(max(lengths), heads))
    inputs = (qkv_TJ, starts, rotation_PE, dy_TD)
    call("attention_backward", *inputs, len(lengths), max(lengths), *heads, parts, scratch)
    if heads.kv == heads.queries:
        return parts
    dqkv_TJ = empty(*qkv_TJ.shape)
    dqkv_TJ[:, :width] = parts[:, :width]
    shared = parts[:, width:].view(tokens, 2 * heads.kv, -1, heads.size)
    torch.sum(shared, dim=2, out=dqkv_TJ[:, width:].view(tokens, -1, heads.size))
    return dqkv_TJ
