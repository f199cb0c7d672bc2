"""The gated delta rule and Mamba-2, as one recurrence. csrc/recurrence.h states it.

Shapes: T = tokens, B = samples, S = slots, H = heads, G = groups of heads that share q and k,
E = their size, V = a head's values.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.library import Kernel, is_native, require_shape, size

_FORWARD = Kernel("recurrence", "v FFFFFLnnnnnFLFF")
_BACKWARD = Kernel("recurrence_backward", "v FFFFFLFnnnnnFFFFFF")


class Steps(NamedTuple):
    q_TGE: Tensor
    k_TGE: Tensor
    v_THV: Tensor
    decay_TH: Tensor
    beta_TH: Tensor | None  # None for Mamba-2


def _reference(steps: Steps, starts: Tensor, states: list[Tensor]) -> Tensor:
    _, heads, values = steps.v_THV.shape
    q_THE, k_THE = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in steps[:2])
    outputs = []
    for sample, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        state_HEV = states[sample] if states else torch.zeros(heads, q_THE.shape[2], values)
        for t in range(start, stop):
            state_HEV = state_HEV * steps.decay_TH[t, :, None, None]
            u_HV = steps.v_THV[t]
            if steps.beta_TH is not None:
                u_HV = steps.beta_TH[t, :, None] * (u_HV - (k_THE[t, :, :, None] * state_HEV).sum(1))
            state_HEV = state_HEV + k_THE[t, :, :, None] * u_HV[:, None]
            outputs.append((q_THE[t, :, :, None] * state_HEV).sum(1))
        if states:
            states[sample].copy_(state_HEV)
    return torch.stack(outputs)


def _sizes(steps: Steps, starts: Tensor) -> tuple[int, int, int, int, int]:
    tokens, groups, key_size = steps.q_TGE.shape
    _, heads, values = steps.v_THV.shape
    require_shape(steps.q_TGE.shape, steps.k_TGE)
    require_shape((tokens, heads, values), steps.v_THV)
    require_shape((tokens, heads), steps.decay_TH, steps.beta_TH)
    if heads % groups or starts[0] != 0 or starts[-1] != tokens or starts.diff().min() < 1:
        raise ValueError("the heads must divide into groups, and the tokens into samples")
    return len(starts) - 1, heads, groups, key_size, values


def scratch_floats(longest: int, key_size: int) -> int:
    return torch.get_num_threads() * size("recurrence_scratch", longest, key_size)


def recur(steps: Steps, starts: Tensor, states_SHEV: Tensor | None = None, slots_B: Tensor | None = None) -> Tensor:
    """`starts` has each sample's first token, and then T.

    The states begin at zero, or are given and updated. Each sample takes the one of its slot, or else of its number.
    """
    samples, heads, _, key_size, values = sizes = _sizes(steps, starts)
    slots_B = torch.arange(samples) if slots_B is None else slots_B
    require_shape((samples,), slots_B)
    if states_SHEV is not None:
        require_shape((len(states_SHEV), heads, key_size, values), states_SHEV)
        if not 0 <= slots_B.min() <= slots_B.max() < len(states_SHEV):
            raise ValueError("a sample has no state")
    if not is_native():
        return _reference(
            steps, starts, [] if states_SHEV is None else [states_SHEV[slot] for slot in slots_B.tolist()]
        )
    y_THV = empty(*steps.v_THV.shape)
    _FORWARD(*steps, starts, *sizes, states_SHEV, slots_B, y_THV, empty(scratch_floats(0, key_size)))
    return y_THV


def recur_backward(steps: Steps, starts: Tensor, dy_THV: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of those of the steps' tensors that are not None."""
    sizes = _sizes(steps, starts)
    require_shape(steps.v_THV.shape, dy_THV)
    given = [x for x in steps if x is not None]
    if not is_native():
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in given]
            y_THV = _reference(steps._replace(**dict(zip(steps._fields, leaves, strict=False))), starts, [])
            return torch.autograd.grad(y_THV, leaves, dy_THV)
    gradients = tuple(empty(*x.shape).zero_() for x in given)
    dbeta_TH = None if steps.beta_TH is None else gradients[-1]
    scratch = empty(scratch_floats(int(starts.diff().max()), steps.q_TGE.shape[2]))
    _BACKWARD(*steps, starts, dy_THV, *sizes, *gradients[:4], dbeta_TH, scratch)
    return gradients
