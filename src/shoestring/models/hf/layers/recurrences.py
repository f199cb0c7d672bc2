"""Native kernels in place of transformers' PyTorch code for the gated delta rule, Mamba-2 and short convolutions.

Each function has the signature of the one that it replaces. Unlike that, it knows where one sample ends.
Shapes: B = rows, S = their length, T = B S, H = heads, G = groups of them, E = a key's size, V = a value's.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from shoestring.kernels.mixers.recurrence import Steps, recur
from shoestring.models.hf.call import CannotRun, current
from shoestring.models.hf.rows import BatchLayout
from shoestring.models.kv_cache import KVCache
from shoestring.nn.hybrid import convolution, recurrence, sample_starts

_LEAST_GROUPS = 8  # the backward kernel has a job for each


def _positions(rows: int, length: int) -> Tensor:
    call = current()
    call.recurs = True
    return call.rows.positions_T if call.rows.layout is BatchLayout.PACKED else torch.arange(length).repeat(rows)


def _flat(x_BS: Tensor) -> Tensor:
    return x_BS.flatten(0, 1).contiguous()


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    if dilation != 1:
        raise CannotRun("the convolution is dilated")
    rows, channels, length = hidden_states.shape
    arguments = _flat(hidden_states.mT), weight.T.contiguous(), _positions(rows, length)
    call = current()
    if isinstance(call.cache, KVCache):
        y_TC = call.cache.convolve(call.site("convolution"), *arguments)
    else:
        y_TC = convolution(*arguments)
    if bias is not None:
        y_TC = y_TC.add_(bias)
    if activation is not None:
        y_TC = ACT2FN[activation](y_TC)
    return y_TC.view(rows, length, channels).mT


def _recur(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor | None, keeps_state: bool
) -> tuple[Tensor, Tensor | None]:
    """All are [B, S, ...] but the state, which is [B, H, E, V]. Only transformers' own cache gives one."""
    rows, length, heads, values = v.shape
    positions_T = _positions(rows, length)
    if q.shape[2] < _LEAST_GROUPS:
        copies = math.gcd(heads // q.shape[2], _LEAST_GROUPS)
        q, k = (x.repeat_interleave(copies, dim=2) for x in (q, k))
    steps = Steps(_flat(q), _flat(k), _flat(v), _flat(decay), None if beta is None else _flat(beta))
    call = current()
    if isinstance(call.cache, KVCache):
        return call.cache.recur(call.site("recurrence"), steps, positions_T).view(v.shape), None
    if state is None and not keeps_state:
        return recurrence(steps, positions_T).view(v.shape), None
    if not call.continues:  # there is no backward pass from a state
        raise CannotRun("the model keeps a state in training")
    states = torch.zeros(rows, heads, q.shape[3], values)
    if state is not None:
        states.copy_(state)
    return recur(steps, sample_starts(positions_T), states).view(v.shape), states


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def torch_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    if use_qk_l2norm_in_kernel:
        query = _unit(query)
        key = _unit(key)
    return _recur(query * query.shape[3] ** -0.5, key, value, g.exp(), beta, initial_state, output_final_state)


def mamba2_chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Tensor | tuple[Tensor, Tensor]:
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    state = None if initial_states is None else initial_states.mT
    y, state = _recur(C, B, hidden_states * dt[..., None], (A * dt).exp(), None, state, return_final_states)
    if D is not None:
        y = y.addcmul(hidden_states, D[..., None])
    return (y, state.mT.contiguous()) if return_final_states and state is not None else y


def _in_short_chunks(original: Callable[..., Any]) -> Callable[..., Any]:
    """The same function. Its usual chunks take hundreds of megabytes, however short the text."""
    return lambda *arguments, **options: original(*arguments, **options | {"chunk_size": 16})


@contextlib.contextmanager
def replacing(modules: Iterable[ModuleType], *, native: bool) -> Iterator[None]:
    """Meanwhile, these Python modules of transformers call our functions, or else their own."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            for ours in (causal_conv1d_fn, torch_chunk_gated_delta_rule, mamba2_chunk_scan):
                original = vars(module).get(ours.__name__)
                if original and (native or ours is mamba2_chunk_scan):
                    stack.callback(setattr, module, ours.__name__, original)
                    setattr(module, ours.__name__, ours if native else _in_short_chunks(original))
        yield
