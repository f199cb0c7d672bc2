"""Llama and its kin (SmolLM2, Mistral, Qwen2, Qwen3), with the tensor names that transformers uses."""

from shoestring.kernels.mixers.attention import Heads
from shoestring.models.head import decoder_head
from shoestring.models.layer_factory import LayerFactory
from shoestring.models.native.blocks import Attention, Embedding, GatedMLP, with_dropouts
from shoestring.models.stage import Head, Stage


def llama_stages(parts: LayerFactory) -> tuple[list[Stage], Head]:
    config = parts.config
    shape = parts.config.shape
    heads = Heads(shape.heads, shape.kv_heads, shape.head_size)
    width = shape.width
    queries = heads.queries * heads.size
    shared = heads.kv * heads.size
    embedding = parts.vocabulary("model.embed_tokens")
    body: list[Stage] = [Embedding(embedding, ternary=config.fully_ternary)]
    for index in range(shape.layers):
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"
        mlp = f"{layer}.mlp"
        head_norms = parts.norm(f"{attention}.q_norm", heads.size), parts.norm(f"{attention}.k_norm", heads.size)
        body += [
            Attention(
                parts.norm(f"{layer}.input_layernorm", width),
                parts.linear(attention, width, {"q_proj": queries, "k_proj": shared, "v_proj": shared}),
                parts.linear(attention, queries, {"o_proj": width}, is_out_proj=True),
                heads._replace(window=0 if index in config.full_layers else config.window),
                config.rope,
                head_norms if config.family == "qwen3" else None,
            ),
            GatedMLP(
                parts.norm(f"{layer}.post_attention_layernorm", width),
                parts.linear(mlp, width, {"gate_proj": shape.ff, "up_proj": shape.ff}),
                parts.linear(mlp, shape.ff, {"down_proj": width}, is_out_proj=True),
            ),
        ]
    return with_dropouts(body, parts.dropouts), decoder_head(parts, parts.norm("model.norm", width), embedding)
