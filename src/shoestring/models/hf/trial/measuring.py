"""What a stage of a transformers model costs, found by running its own code without the products.

Shapes: T = tokens, K = a matrix's inputs.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from shoestring.kernels.buffers import Pool, allocating_from, empty
from shoestring.kernels.device import HERE
from shoestring.kernels.mixers.attention import Heads
from shoestring.models.hf.call import TOKENS
from shoestring.models.hf.skeleton import Skeleton
from shoestring.models.hf.spans import Span, Tokens, run_span
from shoestring.nn.layers import Tape

LONGEST = 251  # tokens that are measured. It is prime, so that no other side of a tensor has that size.


class Bytes(NamedTuple):
    """For one sample of the measured length."""

    fixed: int = 0  # of the size of a weight
    linear: int = 0
    quadratic: int = 0  # in the sample's length

    def scaled(self, sequences: int, stretch: float) -> int:
        return int(self.fixed + sequences * stretch * (self.linear + stretch * self.quadratic))


@dataclass
class Measured:
    length: int
    pooled_kept: int = 0
    pooled_peak: int = 0
    outside_kept: Bytes = field(default_factory=Bytes)  # that torch allocates itself
    outside_peak: Bytes = field(default_factory=Bytes)
    written: Bytes = field(default_factory=Bytes)  # in the forward pass
    flops: int = 0  # of the model's own products, forward
    products: list[tuple[str, int, bool]] = field(default_factory=list)  # matrix, rows, and if its input is the last's
    attention: list[Heads] = field(default_factory=list)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TK: Tensor, outputs: int) -> Tensor:
        ctx.shape = x_TK.shape
        return empty(len(x_TK), outputs).fill_(0.1)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return empty(*ctx.shape).fill_(0.1), None


class _Constants:
    def __init__(self, skeleton: Skeleton, measured: Measured, *, trains_all: bool) -> None:
        self._described = skeleton.described
        self._measured = measured
        self._trains_all = trains_all
        self._last_input: weakref.ref[Tensor] | None = None

    def parameter(self, name: str) -> Tensor:
        return torch.full(self._described[name].shape, 0.1, device=HERE.device, requires_grad=self._trains_all)

    def linear(self, name: str, x_TK: Tensor) -> Tensor:
        self._measured.products.append((name, len(x_TK), bool(self._last_input and self._last_input() is x_TK)))
        self._last_input = weakref.ref(x_TK)
        y: Tensor = _Product.apply(x_TK, self._described[name].shape[0])
        return y

    def lookup(self, name: str, ids_T: Tensor) -> Tensor:
        y: Tensor = _Product.apply(torch.zeros(len(ids_T), 1, requires_grad=True), self._described[name].shape[1])
        return y


class _Allocations(TorchDispatchMode):
    def __init__(self, length: int, weight_sizes: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._length = length
        self._weight_sizes = weight_sizes
        self.alive = Counter[str]()
        self.written = Counter[str]()
        self.peak = Bytes()
        self.flops = 0

    def _kind(self, tensor: Tensor) -> str:
        if self._length == LONGEST and tensor.shape.count(LONGEST) > 1:
            return "quadratic"
        return "fixed" if tensor.numel() in self._weight_sizes and self._length not in tensor.shape else "linear"

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {x.untyped_storage().data_ptr() for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for tensor in _pytree.tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()).data_ptr() not in given:
                size = {self._kind(tensor): storage.nbytes()}
                self.alive.update(size)
                self.written.update(size)
                weakref.finalize(storage, self.alive.subtract, size)
        self.peak = Bytes(*map(max, self.peak, Bytes(**self.alive)))
        count: Callable[..., int] | None = flop_registry.get(func.overloadpacket)
        if count:
            self.flops += count(*args, **kwargs or {}, out_val=result)
        elif "scaled_dot_product" in func.__name__:
            self.flops += 2 * args[0].numel() * args[1].shape[-2]
        return result


def measure(skeleton: Skeleton, span: Span, length: int, *, trains_all: bool, drops: bool) -> Measured:
    measured = Measured(length)
    seeds_T = torch.arange(length, dtype=torch.int32) if drops else None
    ids_T = torch.full((length,), 3 + (skeleton.pad_id == 3))
    tokens = Tokens(ids_T, torch.arange(length), length, drops=drops, dropout_seeds_T=seeds_T)
    x = ids_T
    if span.start != TOKENS:
        x = torch.full((length, math.prod(span.input_shape)), 0.1, device=HERE.device, requires_grad=True)
    shapes = (skeleton.described[name].shape for name in span.weights if skeleton.described[name].kind == "whole")
    allocations = _Allocations(length, set(map(math.prod, shapes)))
    pool = Pool()
    with allocating_from(pool), torch.enable_grad(), allocations:
        result = run_span(skeleton, span, _Constants(skeleton, measured, trains_all=trains_all), x, tokens)
        measured.attention = result.attention
        measured.pooled_kept = pool.in_use
        measured.outside_kept = Bytes(**allocations.alive)
        measured.written = Bytes(**allocations.written)
        measured.flops = allocations.flops
        if result.y.requires_grad:
            Tape(ids_T, result.y).backward(empty(*result.y.shape).fill_(0.1))
    measured.pooled_peak = pool.most_in_use
    measured.outside_peak = allocations.peak
    return measured
