"""Our attention, as an implementation that transformers can be told to use. It takes samples end to end.

Shapes: T = tokens, H = heads, E = a head's size, J = Q, K and V joined.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from shoestring.kernels.buffers import empty
from shoestring.kernels.mixers.attention import Heads, rotation_table
from shoestring.models.hf.call import CannotRun, current
from shoestring.nn.layers import attention

IMPLEMENTATION = "shoestring"
_OTHER_FUNCTIONS = ("softcap", "s_aux", "position_bias", "head_mask")  # arguments that our kernel lacks

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of a row, a head, a query and a key


class Band(NamedTuple):
    """Takes the place of a mask."""

    causal: bool
    window: int
    is_exact: bool = True  # otherwise the mask has another pattern


def _band_of(mask_function: MaskFunction, context: int) -> Band:
    zero = torch.zeros((), dtype=torch.int64)
    keys = torch.arange(context)
    queries = torch.tensor([[0], [1], [context // 2 + 1], [context - 2], [context - 1]]).clamp(0, context - 1)
    visible = mask_function(zero, zero, queries, keys).expand(len(queries), context)
    causal = not visible[0, 1:].any()
    window = int(visible[-1].sum()) % context
    return Band(causal, window, torch.equal(visible, Heads(1, 1, 2, causal, window).sees(queries, keys)))


class Masks:
    """Reads the pattern of each of a model's masks once, over its whole context."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._bands: dict[Hashable, Band] = {}

    def band(self, mask_function: MaskFunction) -> Band:
        site = current().site("mask")
        if site not in self._bands:
            self._bands[site] = _band_of(mask_function, self._context)
        return self._bands[site]


def _mask(*, mask_function: MaskFunction, config: Any, **_: object) -> Band:
    masks: Masks = config.shoestring_masks
    return masks.band(mask_function)


class _Joined(torch.autograd.Function):
    """From Q, K and V, each [1, H, T, E], to [T, J]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, q_scale: float) -> Tensor:
        ctx.counts = [x.shape[1] for x in (q, k, v)]
        ctx.q_scale = q_scale
        _, _, tokens, size = q.shape
        joined_TJ = empty(tokens, sum(ctx.counts) * size)
        parts = joined_TJ.view(tokens, -1, size).transpose(0, 1).split(ctx.counts)
        torch.mul(q[0], q_scale, out=parts[0])
        parts[1].copy_(k[0])
        parts[2].copy_(v[0])
        return joined_TJ

    @staticmethod
    def backward(ctx: Any, djoined_TJ: Tensor) -> tuple[Tensor | None, ...]:
        dq, dk, dv = djoined_TJ.unflatten(1, (sum(ctx.counts), -1)).transpose(0, 1)[None].split(ctx.counts, dim=1)
        return dq.mul_(ctx.q_scale), dk, dv, None


@functools.lru_cache(maxsize=4)
def _no_rotation(positions: int, size: int, device: torch.device) -> Tensor:
    """The model has turned its queries and keys itself."""
    return rotation_table(positions, torch.zeros(size // 2)).to(device)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Band | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    call = current()
    band = attention_mask
    if band is None:
        band = Band(getattr(module, "is_causal", True) if is_causal is None else is_causal, 0)
    rows, queries, tokens, size = query.shape
    is_plain = isinstance(band, Band) and band.is_exact and all(options.get(name) is None for name in _OTHER_FUNCTIONS)
    if (
        not is_plain
        or (rows, tokens) != call.rows.shape
        or not key.shape == value.shape == (1, key.shape[1], tokens, size)
    ):
        raise CannotRun("this attention is not the plain one")
    heads = Heads(queries, key.shape[1], size, band.causal, band.window)
    call.attention.append(heads)
    qkv_TJ = _Joined.apply(query, key, value, 1.0 if scaling is None else scaling * size**0.5)
    positions_T = call.rows.positions_T
    rotation = _no_rotation(call.seq, size, query.device)
    if call.cache is None:
        y = attention(qkv_TJ, positions_T, rotation, heads, torch.float32, call.dropout(dropout))
    else:
        y = call.cache.attend(call.site("attention"), qkv_TJ, positions_T, rotation, heads)
    return y.view(1, tokens, queries, size), None


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
