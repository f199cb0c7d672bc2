"""Where tensors are computed. It is one setting for the whole process, as autograd works on threads of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")
CPU = torch.device("cpu")


@dataclass
class _Here:
    device: torch.device = CPU
    is_cpu: bool = True
    compiles: bool = False


HERE = _Here()


@contextlib.contextmanager
def using(device: torch.device, *, compiles: bool = False) -> Iterator[None]:
    before = vars(HERE).copy()
    HERE.device = device
    HERE.is_cpu = device == CPU
    HERE.compiles = compiles
    try:
        yield
    finally:
        vars(HERE).update(before)


def here(x: Tensor) -> Tensor:
    return x if HERE.is_cpu else x.to(HERE.device)


def total(x: Tensor) -> float:
    """The sum, in float64, which Apple's GPU lacks."""
    return float(x.cpu().double().sum())


def fill_normal(x: Tensor, std: float, seed: int) -> Tensor:
    """With the CPU's generator, so that a seed means the same on every device."""
    drawn = (x if x.is_cpu else torch.empty(x.shape)).normal_(0.0, std, generator=torch.Generator().manual_seed(seed))
    return x if x.is_cpu else x.copy_(drawn)


def fusable(reference: Callable[P, T]) -> Callable[P, T]:
    """Under `--compile` it is compiled once, for every block and any number of tokens."""
    compiled = functools.cache(lambda: torch.compile(reference, dynamic=True, fullgraph=True))

    @functools.wraps(reference)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return compiled()(*args, **kwargs) if HERE.compiles else reference(*args, **kwargs)

    return run
