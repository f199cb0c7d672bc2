"""GPT-2, with the tensor names and the transposed matrices that transformers uses."""

import functools

from shoestring.errors import InputError
from shoestring.kernels.mixers.attention import Heads
from shoestring.models.head import decoder_head
from shoestring.models.layer_factory import LayerFactory
from shoestring.models.native.blocks import MLP, Attention, Embedding, with_dropouts
from shoestring.models.stage import Head, Stage
from shoestring.nn.layers import gelu


def gpt2_stages(parts: LayerFactory) -> tuple[list[Stage], Head]:
    config = parts.config
    shape = parts.config.shape
    width = parts.config.shape.width
    if config.ternary:
        raise InputError("no other program could run a ternary GPT-2.\nLeave out --ternary, or choose a Llama model.")
    norm = functools.partial(parts.norm, size=width, centred=True)
    linear = functools.partial(parts.linear, transposed=True)
    embedding = parts.vocabulary("transformer.wte")
    positions = parts.table("transformer.wpe", config.context)
    body: list[Stage] = [Embedding(embedding, positions, dropout=parts.dropouts.embedding)]
    for layer in (f"transformer.h.{index}" for index in range(shape.layers)):
        body += [
            Attention(
                norm(f"{layer}.ln_1"),
                linear(f"{layer}.attn", width, {"c_attn": 3 * width}),
                linear(f"{layer}.attn", width, {"c_proj": width}, is_out_proj=True),
                Heads(shape.heads, shape.heads, shape.head_size),
                config.rope,
            ),
            MLP(
                norm(f"{layer}.ln_2"),
                linear(f"{layer}.mlp", width, {"c_fc": shape.ff}),
                linear(f"{layer}.mlp", shape.ff, {"c_proj": width}, is_out_proj=True),
                functools.partial(gelu, approximate=config.gelu),
            ),
        ]
    return with_dropouts(body, parts.dropouts), decoder_head(parts, norm("transformer.ln_f"), embedding)
