"""Llama as stages, with the tensor names that transformers uses. Shapes: T = tokens, D = width."""

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from shoestring.kernels.attention import Heads, rotation_table, scratch_floats, split_and_rotate
from shoestring.kernels.library import is_native
from shoestring.models.head import LanguageHead
from shoestring.models.stage import Context, Cost, Model, Stage
from shoestring.nn.layers import attention, lookup, rms_norm, swiglu
from shoestring.nn.linear import DenseLinear, Linear, LinearKind
from shoestring.nn.ternary import TernaryLinear
from shoestring.nn.weights import Weight
from shoestring.settings.presets import Shape
from shoestring.store.tensor_files import Spec

_STD = 0.02
_rotation = functools.lru_cache(maxsize=2)(rotation_table)


@dataclass(frozen=True)
class LlamaConfig:
    shape: Shape
    seq: int
    ternary: bool = False
    eps: float = 1e-5
    theta: float = 10000.0


class Embedding(Stage):
    def __init__(self, table: Weight) -> None:
        super().__init__()
        self.weights = (table,)

    def cost(self, sequences: int, seq: int) -> Cost:
        size = 4 * sequences * seq * self.weights[0].spec.shape[1]
        return Cost(work=2 * size, row_bytes=3 * size)

    def forward(self, ids_T: Tensor, context: Context) -> Tensor:
        return lookup(ids_T, self.weights[0], context.bench)


class _HalfBlock(Stage):
    """x + closing(mix(opening(norm(x))))"""

    def __init__(self, config: LlamaConfig, gain: Weight, opening: Linear, closing: Linear) -> None:
        super().__init__()
        self.config, self.gain, self.opening, self.closing = config, gain, opening, closing
        self.weights = (gain, *opening.weights, *closing.weights)

    def mix(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def forward(self, x_TD: Tensor, context: Context) -> Tensor:
        h, skip_TD = rms_norm(x_TD, self.gain, self.config.eps, context.bench)
        h = self.opening.forward(h, context.bench)
        h = self.mix(h, context)
        return self.closing.forward(h, context.bench, onto=skip_TD)

    def _cost(self, tokens: int, *, mixing: int, unpooled: int = 0, attention_flops: int = 0) -> Cost:
        """`mixing` is what the backward pass of `mix` needs beside its input and that of `closing`."""
        opening, closing = self.opening.memory(tokens), self.closing.memory(tokens)
        x, wide, mixed = (4 * tokens * n for n in (self.opening.inputs, self.opening.outputs, self.closing.inputs))
        return Cost(
            kept=x + opening.saved + wide + closing.saved,
            work=x + max(mixed + mixing, max(mixed, closing.work) + x, opening.work + 2 * x),
            derived=opening.derived + closing.derived,
            packed=opening.packed + closing.packed,
            unpooled=unpooled,
            linear_flops=self.opening.flops(tokens) + self.closing.flops(tokens),
            closing_flops=self.closing.flops(tokens),
            attention_flops=attention_flops,
            row_bytes=5 * x + wide + mixed,
        )


class Attention(_HalfBlock):
    @property
    def heads(self) -> Heads:
        return Heads(self.config.shape.heads, self.config.shape.kv_heads, self.config.shape.head_size)

    def mix(self, qkv: Tensor, context: Context) -> Tensor:
        rotation = _rotation(self.config.seq, self.heads.size, self.config.theta)
        if context.cache is None:
            return attention(qkv, context.positions_BS, rotation, self.heads)
        q, k, v = split_and_rotate(qkv, context.positions_BS, rotation, self.heads)
        return context.cache.attend(self, q, k, v, int(context.positions_BS[0, 0]))

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens, width = sequences * seq, self.config.shape.width
        flops, joined = 4 * tokens * seq * width, 4 * tokens * self.opening.outputs
        if not is_native():
            return self._cost(tokens, mixing=0, unpooled=4 * joined + 16 * tokens * width, attention_flops=flops)
        folded = joined if self.heads.kv < self.heads.queries else 0
        mixing = 12 * tokens * width + folded + 4 * scratch_floats(seq, self.heads)
        return self._cost(tokens, mixing=mixing, attention_flops=flops)


class MLP(_HalfBlock):
    def mix(self, x: Tensor, context: Context) -> Tensor:
        return swiglu(x)

    def cost(self, sequences: int, seq: int) -> Cost:
        tokens = sequences * seq
        return self._cost(tokens, mixing=0 if is_native() else 8 * tokens * self.closing.inputs)


def linear_kind(*, ternary: bool, precision: str) -> LinearKind:
    return functools.partial(TernaryLinear, integer_gradients=precision == "int") if ternary else DenseLinear


def build_llama(config: LlamaConfig, precision: str = "fp32") -> Model:
    shape, linear = config.shape, linear_kind(ternary=config.ternary, precision=precision)
    width, shared = shape.width, shape.kv_heads * shape.head_size

    def gain(name: str) -> Weight:
        return Weight(Spec(f"{name}.weight", (width,)), "gain")

    def table(name: str) -> Weight:
        return Weight(Spec(f"{name}.weight", (shape.vocab, width)), "embedding", _STD)

    def opening(prefix: str, **rows: int) -> Linear:
        specs = [Spec(f"{prefix}.{name}.weight", (count, width)) for name, count in rows.items()]
        return linear([Weight(spec, "matrix", _STD) for spec in specs])

    def closing(name: str, inputs: int) -> Linear:
        # Smaller, so that the residual stream starts at the same size whatever the depth.
        return linear([Weight(Spec(f"{name}.weight", (width, inputs)), "matrix", _STD / math.sqrt(2 * shape.layers))])

    embedding = table("model.embed_tokens")
    body: list[Stage] = [Embedding(embedding)]
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        qkv = opening(f"{layer}.self_attn", q_proj=width, k_proj=shared, v_proj=shared)
        gate_up = opening(f"{layer}.mlp", gate_proj=shape.ff, up_proj=shape.ff)
        body += [
            Attention(config, gain(f"{layer}.input_layernorm"), qkv, closing(f"{layer}.self_attn.o_proj", width)),
            MLP(
                config,
                gain(f"{layer}.post_attention_layernorm"),
                gate_up,
                closing(f"{layer}.mlp.down_proj", shape.ff),
            ),
        ]
    head = LanguageHead(gain("model.norm"), config.eps, DenseLinear([embedding if shape.tied else table("lm_head")]))
    return Model(body, head, width, cache_bytes_per_token=8 * shape.layers * shared)
