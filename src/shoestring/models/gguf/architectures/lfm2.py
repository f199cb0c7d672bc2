"""LFM2: short convolutions between layers of attention."""

from shoestring.models.gguf.table.architecture import (
    Architecture,
    Derived,
    Either,
    Fixed,
    Key,
    Metadata,
    Options,
    Tensors,
)
from shoestring.models.gguf.table.common import ENDS, FULL, HEADS, SIZES, attention, kv_heads_by_layer, layers_with
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary


def _write_layers(options: Options) -> Metadata:
    width = options["intermediate_size"]
    if options["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if options["block_ffn_dim_multiplier"] is not None:
            width = int(options["block_ffn_dim_multiplier"] * width)
            width += -width % options["block_multiple_of"]
    return {"feed_forward_length": width} | kv_heads_by_layer(options)


def _read_layers(header: Header, options: Options) -> Options:
    convolves = layers_with(header, options, "shortconv.conv.weight")
    return {
        "intermediate_size": header.shape("blk.0.ffn_gate.weight")[0],  # Ollama's key has the width before adjusting
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv" if each else FULL for each in convolves],
    }


def _tensors(_options: Options) -> Tensors:
    return {
        **ENDS,
        **attention(),
        "embedding_norm": Either("token_embd_norm", "output_norm"),
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "conv.conv": "shortconv.conv",
        "conv.in_proj": "shortconv.in_proj",
        "conv.out_proj": "shortconv.out_proj",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    }


LFM2 = Architecture(
    "lfm2",
    ("lfm2",),
    (
        *SIZES,
        HEADS,
        Rotary(()),
        Key("attention.layer_norm_rms_epsilon", "norm_eps", float),
        Key("shortconv.l_cache", "conv_L_cache"),
        Fixed("conv_bias", False),
        Derived(_write_layers, _read_layers),
    ),
    _tensors,
)
