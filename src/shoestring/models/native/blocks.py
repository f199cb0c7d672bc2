"""The stages that every family is made of. Shapes: T = tokens, D = width."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from shoestring.kernels.activations import Activation
from shoestring.kernels.library import is_native
from shoestring.kernels.mixers.attention import Heads, scratch_floats
from shoestring.models.config import Dropouts
from shoestring.models.native.rope import GivenRope, Rope, rotation
from shoestring.models.stage import Context, Cost, Stage
from shoestring.nn.layers import add_dropped, attention, dropped, glu, lean_glu, lookup, swiglu
from shoestring.nn.linear import Linear, PrequantizedInput
from shoestring.nn.norms import Norm, norm_heads
from shoestring.nn.ternary import round_groups
from shoestring.nn.weights import Weight


class Embedding(Stage):
    """With a second table, each position has a vector too, and with a third each token type."""

    def __init__(self, *tables: Weight, first_position: int = 0, ternary: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        self.weights = tables
        self._first_position = first_position
        self._ternary = ternary
        self._dropout = dropout

    def cost(self, sequences: int, seq: int) -> Cost:
        size = 4 * sequences * seq * self.weights[0].shape[1]
        unpacking = 2 if self.weights[0].packing else 0
        return Cost(
            work=(1 + len(self.weights) + self._ternary + unpacking + bool(self._dropout)) * size, row_bytes=3 * size
        )

    def forward(self, ids_T: Tensor, context: Context) -> Tensor:
        x_TD = lookup(ids_T, self.weights[0], context.weight_cache)
        if self._ternary:  # behind autograd's back, so the gradient passes straight through
            round_groups(x_TD.detach())
        types_T = torch.zeros_like(ids_T) if context.token_types_T is None else context.token_types_T
        indices = context.positions_T + self._first_position, types_T
        for table, index_T in zip(self.weights[1:], indices, strict=False):
            x_TD = x_TD.add_(lookup(index_T, table, context.weight_cache))
        return dropped(x_TD, context.dropout(self._dropout, "embedding"))


class HalfBlock(Stage):
    """x + out_proj(mix(in_proj(norm(x))))

    BERT norms after each sum. Here that norm opens the next stage, whose residual then `is_normed` too.
    """

    is_normed = False
    dropout = 0.0  # of what it adds
    input_dropout = 0.0  # after its norm: that of BERT's embeddings
    post_norm: Norm | None = None  # of what it adds

    def __init__(self, norm: Norm, in_proj: Linear, out_proj: Linear, between: Sequence[Weight] = ()) -> None:
        super().__init__()
        self.norm = norm
        self.in_proj = in_proj
        self.out_proj = out_proj
        self.weights = (*norm.weights, *in_proj.weights, *between, *out_proj.weights)

    def with_post_norm(self, norm: Norm) -> Self:
        self.post_norm = norm
        self.weights = (*self.weights, *norm.weights)
        return self

    def mix(self, x: Tensor, context: Context, prequantized: PrequantizedInput | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        input_dropout = context.dropout(self.input_dropout, "embedding")
        prequantized = self.in_proj.prequantized()
        is_residual = self.is_normed and not input_dropout
        h, skip_TD = self.norm(x_TD, context.weight_cache, prequantized, is_residual=is_residual)
        if input_dropout:
            h = skip_TD = dropped(h, input_dropout)
        h = self.in_proj(h, context.weight_cache, prequantized)
        h = self.mix(h, context, prequantized := self.out_proj.prequantized())
        if self.post_norm:
            h, _ = self.post_norm(self.out_proj(h, context.weight_cache, prequantized), context.weight_cache)
            return h.add_(skip_TD)
        if dropout := context.dropout(self.dropout, self.site("residual")):
            return add_dropped(skip_TD, self.out_proj(h, context.weight_cache, prequantized), dropout)
        return self.out_proj(h, context.weight_cache, prequantized, onto=skip_TD)

    def site(self, kind: str) -> tuple[str, str]:
        return kind, self.norm.gain.spec.name

    def _cost(
        self, tokens: int, *, mixing: int, kept: int = 0, spared: int = 0, unpooled: int = 0, attention_flops: int = 0
    ) -> Cost:
        """`mixing` is what the backward pass of `mix` needs beside its input and that of `out_proj`.

        `spared` is the part of its input's bytes that `mix` does not keep.
        """
        in_proj = self.in_proj.memory(tokens)
        out_proj = self.out_proj.memory(tokens)
        x, wide, mixed = (4 * tokens * n for n in (self.in_proj.inputs, self.in_proj.outputs, self.out_proj.inputs))
        out_proj_work = max(mixed, out_proj.work) if out_proj.saved < mixed else mixed + out_proj.work
        return Cost(
            kept=x + in_proj.saved + wide - spared + out_proj.saved + kept + (x if self.post_norm else 0),
            work=x * (3 if self.dropout or self.input_dropout or self.post_norm else 1)
            + max(mixed + mixing, out_proj_work + x, in_proj.work + spared + (1 + len(self.norm.weights)) * x),
            derived=in_proj.derived + out_proj.derived,
            packed=in_proj.packed + out_proj.packed,
            cached=in_proj.cached + out_proj.cached,
            unpooled=unpooled + x * self.is_normed + in_proj.unpooled + out_proj.unpooled,
            linear_flops=self.in_proj.flops(tokens) + self.out_proj.flops(tokens),
            out_proj_flops=0 if self.dropout or self.post_norm else self.out_proj.flops(tokens),
            attention_flops=attention_flops,
            row_bytes=5 * x + wide + mixed,
        )


class Attention(HalfBlock):
    attention_dropout = 0.0

    def __init__(
        self,
        norm: Norm,
        in_proj: Linear,
        out_proj: Linear,
        heads: Heads,
        rope: Rope | GivenRope,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        super().__init__(norm, in_proj, out_proj, [each.gain for each in head_norms or ()])
        self.heads = heads
        self.rope = rope
        self.head_norms = head_norms

    def mix(self, qkv: Tensor, context: Context, prequantized: PrequantizedInput | None) -> Tensor:
        table = rotation(self.rope, context.seq, self.heads.size, qkv.device)
        if self.head_norms:
            qkv = norm_heads(qkv, self.heads, self.head_norms, context.weight_cache)
        if context.cache is None:
            dropout = context.dropout(self.attention_dropout, self.site("attention"))
            return attention(qkv, context.positions_T, table, self.heads, context.dtype, dropout)
        return context.cache.attend(self, qkv, context.positions_T, table, self.heads)

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens = sequences * seq
        width = self.out_proj.inputs
        flops = 4 * tokens * seq * width
        joined = 4 * tokens * self.in_proj.outputs
        kept, norming = (joined, 12 * tokens * width) if self.head_norms else (0, 0)
        if not is_native():
            scores = 40 * tokens * seq * self.heads.queries if self.attention_dropout else 0
            unpooled = 4 * joined + 16 * tokens * width + scores + (8 * seq * seq if self.heads.window else 0)
            return self._cost(tokens, mixing=norming, kept=kept, unpooled=unpooled, attention_flops=flops)
        folded = joined if self.heads.kv < self.heads.queries else 0
        mixing = 12 * tokens * width + folded + 4 * scratch_floats(seq, self.heads)
        return self._cost(tokens, mixing=mixing, kept=kept, attention_flops=flops)


class MLP(HalfBlock):
    def __init__(self, norm: Norm, in_proj: Linear, out_proj: Linear, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__(norm, in_proj, out_proj)
        self.activation = activation

    def mix(self, x: Tensor, context: Context, prequantized: PrequantizedInput | None) -> Tensor:
        return self.activation(x)

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens = sequences * seq
        return self._cost(tokens, mixing=0 if is_native() else 8 * tokens * self.out_proj.inputs)


class GatedMLP(HalfBlock):
    is_lean = False  # it keeps its gates and values in 16 bits for the backward pass

    def __init__(self, norm: Norm, in_proj: Linear, out_proj: Linear, kind: Activation = "silu") -> None:
        super().__init__(norm, in_proj, out_proj)
        self.kind = kind

    def mix(self, x: Tensor, context: Context, prequantized: PrequantizedInput | None) -> Tensor:
        if self.is_lean:
            return lean_glu(x, self.kind) if x.requires_grad else glu(x, self.kind)
        return swiglu(x, prequantized) if self.kind == "silu" else glu(x, self.kind)

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens = sequences * seq
        wide = 4 * tokens * self.in_proj.outputs
        mixing = 0 if is_native() else wide
        if self.is_lean:
            return self._cost(tokens, mixing=mixing + wide, spared=wide // 2)
        return self._cost(tokens, mixing=mixing)


class FinalNorm(Stage):
    """For a head that has no norm of its own."""

    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.norm = norm
        self.weights = norm.weights

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        return self.norm(x_TD, context.weight_cache)[0]

    def cost(self, sequences: int, seq: int) -> Cost:
        x = 4 * sequences * seq * self.norm.gain.shape[0]
        return Cost(kept=x, work=4 * x, row_bytes=2 * x)


def with_dropouts(body: list[Stage], dropouts: Dropouts) -> list[Stage]:
    for stage in body:
        if isinstance(stage, HalfBlock):
            stage.dropout = dropouts.residual
        if isinstance(stage, Attention):
            stage.attention_dropout = dropouts.attention
    return body
