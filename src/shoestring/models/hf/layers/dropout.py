"""A transformers model's dropout, with our seeds. Shapes: B = rows, S = their length, H = heads."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shoestring.kernels.dropout import Dropout, seeds_by_head
from shoestring.models.hf.call import current
from shoestring.nn.layers import dropped


def has_dropout(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return any("dropout" in name and isinstance(value, float) and value > 0 for name, value in vars(module).items())


def _row_seeds(shape: torch.Size, seeds_T: Tensor) -> Tensor:
    """One for each row of a tensor of that shape, from the token that the row belongs to."""
    seeds_BS = current().rows.spread(seeds_T)
    rows, length = seeds_BS.shape
    leading = shape[:-1]
    if leading in ((rows, length), (rows * length,)):
        return seeds_BS.flatten()
    if leading == (rows,):  # pooled
        return seeds_BS[:, 0].contiguous()
    if len(leading) > 1 and leading[-1] == length and leading.numel() % (rows * length) == 0:  # attention's weights
        by_head = seeds_by_head(seeds_BS.flatten(), leading.numel() // (rows * length))
        return by_head.view(-1, rows, length).transpose(0, 1).flatten()
    return seeds_by_head(seeds_T[:1], leading.numel()).flatten()


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    dropout = current().dropout(p) if training else None
    if dropout is None:
        return input
    by_row = Dropout(p, _row_seeds(input.shape, dropout.seeds_R))
    return dropped(input.reshape(-1, input.shape[-1]), by_row).view(input.shape)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.where(attn_mask, torch.finfo(scores.dtype).min)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return _dropout(scores.softmax(-1), dropout_p) @ value


class _Seeded(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.dropout:
            func = _dropout
        elif func is functional.scaled_dot_product_attention:
            func = _attention
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def dropping(modules: Sequence[nn.Module], seed: int) -> Iterator[None]:
    """Only these modules are in training mode meanwhile. `seed` is for whatever else they draw."""
    try:
        for module in modules:
            module.training = True
        with torch.random.fork_rng(devices=[]), _Seeded():
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        for module in modules:
            module.training = False
