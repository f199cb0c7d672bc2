"""The stages of a transformers model. Shapes: T = tokens, K = a matrix's inputs."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shoestring.kernels.library import is_native
from shoestring.kernels.mixers.attention import scratch_floats
from shoestring.models.hf.call import HEAD, TOKENS
from shoestring.models.hf.rows import BatchLayout
from shoestring.models.hf.skeleton import Skeleton, without_numbers
from shoestring.models.hf.spans import Span, Tokens, run_span
from shoestring.models.hf.trial import measuring
from shoestring.models.hf.trial.staging import Staging
from shoestring.models.stage import Context, Cost, Stage
from shoestring.nn.layers import Tape, lookup
from shoestring.nn.linear import Linear, PrequantizedInput, SavedInput
from shoestring.nn.weights import Weight, WeightCache

_HEAP_BYTES = 48_000_000  # for the code of its operations, and what its small tensors leave in the heap


@dataclass(frozen=True)
class Components:
    """What we hold in place of a model's tensors, by their names."""

    weights: Mapping[str, Weight]
    linears: Mapping[str, Linear]

    def weights_of(self, name: str) -> tuple[Weight, ...]:
        return self.linears[name].weights if name in self.linears else (self.weights[name],)


@dataclass
class StoredValues:
    skeleton: Skeleton
    components: Components
    weight_cache: WeightCache
    leaves: dict[str, Tensor] = field(default_factory=dict)  # the weights that were handed over whole
    _rounded: tuple[Tensor, SavedInput] | None = None  # the last input of a packed matrix

    def parameter(self, name: str) -> Tensor:
        if name not in self.leaves:
            weight = self.components.weights[name]
            value = self.weight_cache.whole(weight).view(self.skeleton.described[name].shape)
            self.leaves[name] = value.detach().requires_grad_(not weight.frozen)
        return self.leaves[name]

    def linear(self, name: str, x_TK: Tensor) -> Tensor:
        linear = self.components.linears[name]
        prepared = None
        if linear.matrices[0].packing:
            if self._rounded is None or self._rounded[0] is not x_TK:
                self._rounded = x_TK, linear.prepare(x_TK.detach())
            prepared = PrequantizedInput(0.0, self._rounded[1])
        if not x_TK.requires_grad:  # autograd would not visit the product, and its matrix would have no gradient
            x_TK = x_TK.detach().requires_grad_(torch.is_grad_enabled())
        return linear(x_TK, self.weight_cache, prepared)

    def lookup(self, name: str, ids_T: Tensor) -> Tensor:
        return lookup(ids_T, self.components.weights[name], self.weight_cache)

    def forget_input(self) -> None:
        self._rounded = None


class _Differentiated(torch.autograd.Function):
    """The model's graph is inside this one node, so that its backward pass reaches every weight."""

    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, x: Tensor, stage: "HFStage", context: Context) -> Tensor:
        ctx.leaf = x.detach().requires_grad_(x.is_floating_point())
        ctx.values = stage.values(context)
        with torch.enable_grad():
            y, ctx.router_logits = stage.run(ctx.leaf, ctx.values, context)
            ctx.tape = Tape(context.positions_T, y) if y.requires_grad else None
        ctx.stage = stage
        ctx.balance = context.balance
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            terms = [ctx.balance.term(logits) for logits in ctx.router_logits] if ctx.balance else []
        if ctx.tape:  # a model may run some layers without gradients
            ctx.tape.backward(dy, terms)
        values: StoredValues = ctx.values
        for name, leaf in values.leaves.items():
            if leaf.grad is not None:
                weight = values.components.weights[name]
                values.weight_cache.add_gradient(weight, leaf.grad.reshape(weight.shape))
        for weight in ctx.stage.weights:
            values.weight_cache.require_gradient(weight)  # an expert may have had no token
        dx = torch.zeros_like(ctx.leaf) if ctx.leaf.requires_grad and ctx.leaf.grad is None else ctx.leaf.grad
        del ctx.leaf, ctx.values, ctx.tape, ctx.router_logits
        return None, None if dx is None else dx.contiguous(), None, None


@functools.lru_cache(maxsize=256)
def _measured(skeleton: Skeleton, span: Span, length: int, trains_all: bool, drops: bool) -> measuring.Measured:
    return measuring.measure(skeleton, span, length, trains_all=trains_all, drops=drops)


def _likeness(skeleton: Skeleton, span: Span) -> object:
    """The same for stages that cost the same."""
    weights = [(without_numbers(name), skeleton.described[name].shape) for name in span.weights]
    return span.layout, span.stop - span.start, span.input_shape, weights


class HFStage(Stage):
    def __init__(self, staging: Staging, span: Span, components: Components, *, drops: bool) -> None:
        super().__init__()
        self._staging = staging
        self._span = span
        self._components = components
        self._drops = drops
        self.weights = tuple(weight for name in span.weights for weight in components.weights_of(name))
        self.pads = span.layout is not BatchLayout.PACKED
        self.shares_prefixes = span.attends_only

    def values(self, context: Context) -> StoredValues:
        return StoredValues(self._staging.skeleton, self._components, context.weight_cache)

    def run(self, x: Tensor, values: StoredValues, context: Context) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the routers' logits."""
        seeds_T = context.dropout_seeds_T if self._drops else None
        ids_T = x if self._span.start == TOKENS else context.ids_T
        assert ids_T is not None
        drops = seeds_T is not None
        tokens = Tokens(ids_T, context.positions_T, context.seq, context.cache, drops, seeds_T, context.token_types_T)
        result = run_span(self._staging.skeleton, self._span, values, x, tokens)
        values.forget_input()
        if context.balance and not context.weight_cache.recomputing:
            for logits in result.router_logits:
                context.balance.add(logits)
        scale = self._staging.head.scale if self._span.stop == HEAD else 1
        return result.y if scale == 1 else result.y * scale, result.router_logits

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not torch.is_grad_enabled():
            return self.run(x, self.values(context), context)[0]
        y: Tensor = _Differentiated.apply(torch.zeros((), requires_grad=True), x, self, context)
        return y

    @functools.cached_property
    def _alike(self) -> Span:
        skeleton = self._staging.skeleton
        own = _likeness(skeleton, self._span)
        return next(span for span in self._staging.spans if _likeness(skeleton, span) == own)

    def cost(self, sequences: int, seq: int) -> Cost:
        skeleton = self._staging.skeleton
        whole = [self._components.weights[n] for n in self._span.weights if skeleton.described[n].kind == "whole"]
        length = min(seq, measuring.LONGEST)
        found = _measured(skeleton, self._alike, length, not all(weight.frozen for weight in whole), self._drops)
        stretch = seq / length
        scale = sequences * stretch
        tokens = sequences * seq
        own_names = dict(zip(self._alike.weights, self._span.weights, strict=True))
        saved = work = unpooled = flops = 0
        for name, rows, shares_input in found.products:
            linear = self._components.linears[own_names[name]]
            memory = linear.memory(math.ceil(rows * scale))
            saved += 0 if shares_input else memory.saved
            work = max(work, memory.work)
            unpooled = max(unpooled, memory.unpooled)
            flops += linear.flops(math.ceil(rows * scale))
        linears = (self._components.linears.get(name) for name in self._span.weights)
        copies = [linear.memory(1) for linear in linears if linear]
        # Those that are handed over whole, if that takes a copy; the input; and the rows of a look-up.
        assembled = sum(4 * math.prod(w.shape) for w in whole if len(w.spec.tiles) > 1 or w.spec.dtype.itemsize < 4)
        x = 4 * tokens * max(self._staging.widths)
        work += 3 * x if any(skeleton.described[name].kind == "table" for name in self._span.weights) else 0
        work += 4 * max((scratch_floats(seq, heads) for heads in found.attention if is_native()), default=0)
        outside = found.outside_kept.scaled(sequences, stretch)
        # A dense linear keeps its input, and that may be either the pool's or torch's.
        is_dense = not any(weight.packing for weight in self.weights)
        return Cost(
            kept=int(scale * found.pooled_kept) + outside + saved + assembled + x,
            outside=outside + (saved if is_dense else 0),
            work=int(scale * (found.pooled_peak - found.pooled_kept)) + work,
            derived=sum(copy.derived for copy in copies),
            packed=sum(copy.packed for copy in copies),
            cached=sum(copy.cached for copy in copies),
            unpooled=_HEAP_BYTES
            + found.outside_peak.scaled(sequences, stretch)
            + unpooled
            + (saved if is_dense else 0),
            linear_flops=flops,
            float_flops=int(scale * found.flops),
            attention_flops=sum(4 * tokens * seq * heads.queries * heads.size for heads in found.attention),
            row_bytes=2 * found.written.scaled(sequences, stretch) + int(scale * found.pooled_kept),
        )
