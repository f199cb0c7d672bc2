"""Attention with rotary positions, on joined Q, K, V rows.

Shapes: T = tokens, B = samples, S = their length, H = heads, E = a head's size, D = H E, J = the joined width,
P = positions. Samples lie end to end; positions count up in each, and a token sees only its own sample.
A sample whose positions start past 0 shares its first tokens with the sample before.
"""

import itertools
import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import HERE
from shoestring.kernels.dropout import Dropout, mask, seeds_by_head
from shoestring.kernels.library import Kernel, is_native, require_shape, size

_FORWARD = Kernel("attention", "v FLLLFnnnnnnnnIxFF")
_BACKWARD = Kernel("attention_backward", "v FLLLFnFnnnnnnnIxFF")


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    causal: bool = True
    window: int = 0  # a token sees only those that are fewer positions away; 0 for all

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Given their positions, which broadcast."""
        distances = queries - keys
        is_near = distances.abs() < (self.window or sys.maxsize)
        return is_near & (distances >= 0) if self.causal else is_near


def rotation_table(positions: int, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
    """Return [P, E]: each position's cosines, then its sines. A narrower table turns a head's first values."""
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(amplitude)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """By those rows of the table, which broadcast against x."""
    (cos, sin) = rotation.chunk(2, dim=-1)
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def turned(rotation_PE: Tensor, heads: Heads) -> int:
    """How many of a head's values the table turns."""
    _, width = rotation_PE.shape
    if width % 2 or width > heads.size:
        raise ValueError(f"a rotation of {width} values does not suit {heads}")
    return width


def split_and_rotate(
    qkv_TJ: Tensor, positions_BS: Tensor, rotation_PE: Tensor, heads: Heads
) -> tuple[Tensor, Tensor, Tensor]:
    """Return rotated queries, rotated keys and values, each as [B, heads, S, E]."""
    joined = qkv_TJ.view(*positions_BS.shape, -1, heads.size).transpose(1, 2)
    unturned, v = joined.split([heads.queries + heads.kv, heads.kv], dim=1)
    q, k = rotate(unturned, rotation_PE[positions_BS][:, None]).split([heads.queries, heads.kv], dim=1)
    return q, k, v


class _Samples(NamedTuple):
    positions_T: Tensor
    starts: Tensor  # where each sample starts, and the last one stops
    chains: Tensor  # the samples that share nothing with the one before, and then the number of samples

    @property
    def lengths(self) -> list[int]:
        """With the shared tokens."""
        lengths: list[int] = (self.positions_T.numpy()[self.starts.numpy()[1:] - 1] + 1).tolist()
        return lengths


def _dropping_reference(
    qkv_TJ: Tensor, lengths: list[int], rotation_PE: Tensor, heads: Heads, dropout: Dropout
) -> Tensor:
    outputs = []
    for rows, seeds_S in zip(qkv_TJ.split(lengths), dropout.seeds_R.split(lengths), strict=True):
        positions_S = torch.arange(len(rows), device=rows.device)
        q, k, v = split_and_rotate(rows, positions_S[None], rotation_PE, heads)
        k, v = (x.repeat_interleave(heads.queries // heads.kv, dim=1) for x in (k, v))
        scores = (q @ k.mT * heads.size**-0.5).where(heads.sees(positions_S[:, None], positions_S), -torch.inf)
        kept = mask(Dropout(dropout.share, seeds_by_head(seeds_S, heads.queries)), len(rows), rows.device)
        outputs.append((scores.softmax(-1) * kept @ v).transpose(1, 2).reshape(len(rows), -1))
    return torch.cat(outputs)


def _reference(
    qkv_TJ: Tensor, samples: _Samples, rotation_PE: Tensor, heads: Heads, dtype: torch.dtype, dropout: Dropout | None
) -> Tensor:
    if dropout:
        return _dropping_reference(qkv_TJ, samples.lengths, rotation_PE, heads, dropout)
    if len(samples.chains) == len(samples.starts):
        return _unshared_reference(qkv_TJ, samples.lengths, rotation_PE, heads, dtype)
    outputs = []
    tokens_S = torch.arange(0)
    for start, stop in itertools.pairwise(samples.starts.tolist()):
        shared = int(samples.positions_T[start])
        tokens_S = torch.cat([tokens_S[:shared], torch.arange(start, stop)])
        outputs.append(_unshared_reference(qkv_TJ[tokens_S], [len(tokens_S)], rotation_PE, heads, dtype)[shared:])
    return torch.cat(outputs)


def _unshared_reference(
    qkv_TJ: Tensor, lengths: list[int], rotation_PE: Tensor, heads: Heads, dtype: torch.dtype
) -> Tensor:
    """On a GPU, a 16-bit `dtype` lets PyTorch choose flash attention."""
    runs = [(len(list(same)), length) for length, same in itertools.groupby(lengths)]
    outputs = []
    for (count, length), rows in zip(runs, qkv_TJ.split([count * length for count, length in runs]), strict=True):
        positions_S = torch.arange(length, device=rows.device)
        q, k, v = split_and_rotate(rows, positions_S.expand(count, length), rotation_PE, heads)
        if not HERE.is_cpu:  # the kernel that serves cards before Ampere cannot share keys
            k, v = (x.repeat_interleave(heads.queries // heads.kv, dim=1) for x in (k, v))
        q = q.to(dtype)
        k = k.to(dtype)
        v = v.to(dtype)
        visible = heads.sees(positions_S[:, None], positions_S) if 0 < heads.window < length else None
        y = functional.scaled_dot_product_attention(
            q, k, v, visible, is_causal=heads.causal and visible is None, enable_gqa=HERE.is_cpu
        ).float()
        outputs.append(y.transpose(1, 2).reshape(len(rows), -1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _samples(qkv_TJ: Tensor, positions_T: Tensor, rotation_PE: Tensor, heads: Heads) -> _Samples:
    """Check the shapes, and find the samples."""
    require_shape((len(positions_T), (heads.queries + 2 * heads.kv) * heads.size), qkv_TJ)
    positions = positions_T.numpy()
    steps = np.diff(positions, prepend=-1)
    if steps.max() > 1 or positions.min() < 0 or positions.max() >= len(rotation_PE):
        raise ValueError("positions must count up in each sample, with no gap, within the rotation table")
    if heads.queries % heads.kv or heads.size % 2:
        raise ValueError(f"impossible heads: {heads}")
    starts = np.flatnonzero((steps != 1) | (positions == 0))
    chains = np.flatnonzero(positions[starts] == 0)
    if len(chains) < len(starts) and not heads.causal:
        raise ValueError("samples can share tokens only in causal attention")
    bounds = np.append(starts, len(positions)), np.append(chains, len(starts))
    return _Samples(positions_T, *(torch.from_numpy(each.astype(np.int64)) for each in bounds))


def _dropping(dropout: Dropout | None, tokens: int) -> tuple[Tensor | None, float]:
    if dropout is None:
        return None, 0.0
    require_shape((tokens,), dropout.seeds_R)
    return dropout.seeds_R, dropout.share


def scratch_floats(length: int, heads: Heads) -> int:
    """What the native kernel's threads work in."""
    return torch.get_num_threads() * size("attention_scratch", length, heads.size)


def attention(
    qkv_TJ: Tensor,
    positions_T: Tensor,
    rotation_PE: Tensor,
    heads: Heads,
    dtype: torch.dtype = torch.float32,
    dropout: Dropout | None = None,
) -> Tensor:
    samples = _samples(qkv_TJ, positions_T, rotation_PE, heads)
    y_TD = empty(len(qkv_TJ), heads.queries * heads.size)
    if not is_native():
        return y_TD.copy_(_reference(qkv_TJ, samples, rotation_PE, heads, dtype, dropout))
    longest = max(samples.lengths)
    scratch = empty(scratch_floats(longest, heads))
    _FORWARD(
        qkv_TJ,
        *samples,
        rotation_PE,
        turned(rotation_PE, heads),
        len(samples.chains) - 1,
        longest,
        *heads,
        *_dropping(dropout, len(qkv_TJ)),
        y_TD,
        scratch,
    )
    return y_TD


def attention_backward(
    qkv_TJ: Tensor,
    positions_T: Tensor,
    rotation_PE: Tensor,
    heads: Heads,
    dy_TD: Tensor,
    dtype: torch.dtype = torch.float32,
    dropout: Dropout | None = None,
) -> Tensor:
    samples = _samples(qkv_TJ, positions_T, rotation_PE, heads)
    tokens = len(qkv_TJ)
    width = heads.queries * heads.size
    require_shape((tokens, width), dy_TD)
    if not is_native():
        with torch.enable_grad():
            leaf_TJ = qkv_TJ.detach().requires_grad_()
            along = (_reference(leaf_TJ, samples, rotation_PE, heads, dtype, dropout) * dy_TD).sum()
        return torch.autograd.grad(along, leaf_TJ)[0]
    longest = max(samples.lengths)
    parts = empty(tokens, 3 * width)
    scratch = empty(scratch_floats(longest, heads))
    _BACKWARD(
        qkv_TJ,
        *samples,
        rotation_PE,
        turned(rotation_PE, heads),
        dy_TD,
        len(samples.chains) - 1,
        longest,
        *heads,
        *_dropping(dropout, len(qkv_TJ)),
        parts,
        scratch,
    )
    if heads.kv == heads.queries:
        return parts
    dqkv_TJ = empty(*qkv_TJ.shape)
    dqkv_TJ[:, :width] = parts[:, :width]
    shared = parts[:, width:].view(tokens, 2 * heads.kv, -1, heads.size)
    torch.sum(shared, dim=2, out=dqkv_TJ[:, width:].view(tokens, -1, heads.size))
    return dqkv_TJ
