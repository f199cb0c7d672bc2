"""Giving a `torch.optim.Optimizer` other parameters in the middle of training."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square", "square_avg", "sum")
Move = Callable[[Tensor, bool], Tensor]  # from a moment and whether it is a second one, to the new moment


def require_plain_state(optimizer: Optimizer | None, parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        for key, value in optimizer.state.get(parameter, {}).items() if optimizer else ():
            if (
                isinstance(value, Tensor)
                and value.ndim
                and (value.shape != parameter.shape or not value.is_floating_point())
            ):
                raise ValueError(
                    f"the optimizer's {key!r} does not lie as its parameter does; use 32-bit AdamW or Muon"
                )


def filler(optimizer: Optimizer | None, moment: Tensor, is_square: bool) -> float:
    """For a moment's new entries. In a slow second moment, a zero would make their first steps far too long."""
    is_quick = optimizer is not None and optimizer.defaults.get("betas", (0, 1))[1] <= 0.96
    return float(moment.mean()) if is_square and not is_quick else 0.0


def _group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if any(p is parameter for p in group["params"])), None)


def enrol(optimizer: Optimizer | None, like: Tensor, new: Sequence[tuple[str, Tensor]]) -> None:
    """Add named parameters to the group that `like` is in, if it is in one."""
    if optimizer and (group := _group_of(optimizer, like)):
        group["params"] += [parameter for _, parameter in new]
        if "param_names" in group:
            group["param_names"] += [name for name, _ in new]


def retire(optimizer: Optimizer | None, old: Tensor) -> None:
    if optimizer and (group := _group_of(optimizer, old)):
        index = next(i for i, parameter in enumerate(group["params"]) if parameter is old)
        for key in {"params", "param_names"} & group.keys():
            del group[key][index]
        optimizer.state.pop(old, None)


def succeed(optimizer: Optimizer | None, old: Tensor, new: Tensor, move: Move, name: str | None = None) -> None:
    """`new` takes the place, the hyper-parameters and the step count of `old`."""
    if optimizer and (group := _group_of(optimizer, old)):
        index = next(i for i, parameter in enumerate(group["params"]) if parameter is old)
        group["params"][index] = new
        if name and "param_names" in group:
            group["param_names"][index] = name
        if state := optimizer.state.pop(old, None):
            optimizer.state[new] = {
                key: move(value, key in _SQUARES) if isinstance(value, Tensor) and value.ndim else value
                for key, value in state.items()
            }
