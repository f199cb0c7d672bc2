"""Qwen3.5: layers of the gated delta rule between layers of gated attention."""

import re

import numpy as np

from shoestring.models.gguf.table.architecture import (
    Architecture,
    Derived,
    Either,
    Fixed,
    Key,
    Metadata,
    Options,
    Order,
    Place,
    Tensors,
    require,
)
from shoestring.models.gguf.table.common import (
    DECAY,
    ENDS,
    EPSILON,
    FEED_FORWARD,
    FULL,
    HEADS,
    MLP,
    PLUS_ONE,
    SILU,
    SIZES,
    at_end,
    at_start,
    attention,
    layers_with,
    period_of,
)
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary

_ROTARY = Rotary((), is_partial=True)
_SECTIONS = [11, 11, 10]  # transformers' default; they make no difference to text


def _write_layers(options: Options) -> Metadata:
    require(options["linear_key_head_dim"] == options["linear_value_head_dim"], "keys and values of different sizes")
    return _ROTARY.write(options) | {
        "rope.dimension_sections": [*options["rope_parameters"].get("mrope_section", _SECTIONS)[:3], 0],
        "full_attention_interval": period_of(options["layer_types"]),
        "ssm.inner_size": options["linear_value_head_dim"] * options["linear_num_value_heads"],
    }


def _read_layers(header: Header, options: Options) -> Options:
    if not header.typed("ssm.v_head_reordered", bool, True):
        raise header.unsupported("ssm.v_head_reordered = false")
    if options["linear_num_value_heads"] % options["linear_num_key_heads"]:
        raise header.damaged("ssm.group_count does not divide ssm.time_step_rank")
    sections = {"mrope_section": header.sizes("rope.dimension_sections", 3), "mrope_interleaved": True}
    return {
        "rope_parameters": _ROTARY.parameters(header, options) | sections,
        "layer_types": ["linear_attention" if each else FULL for each in layers_with(header, options, "ssm_a")],
        "linear_value_head_dim": options["linear_key_head_dim"],
    }


def _by_key_head(options: Options, size: int) -> Order:
    """transformers has the value heads of each key head together, and llama.cpp takes the key heads in turn.

    Each head has `size` rows. Any rows before the values', which are those of Q and K, stay in place.
    """
    values = np.arange(options["linear_num_value_heads"] * size)
    values = values.reshape(options["linear_num_key_heads"], -1, size).swapaxes(0, 1).ravel()
    return lambda count: np.concatenate([np.arange(count - len(values)), count - len(values) + values])


def mixer_tensors(options: Options) -> Tensors:
    values = _by_key_head(options, options["linear_value_head_dim"])
    heads = _by_key_head(options, 1)
    return {
        **ENDS,
        **attention(),
        "norm": Place("output_norm", change=PLUS_ONE),
        "input_layernorm": Place("attn_norm", change=PLUS_ONE),
        "post_attention_layernorm": Place("post_attention_norm", change=PLUS_ONE),
        "self_attn.q_norm": Place("attn_q_norm", change=PLUS_ONE),
        "self_attn.k_norm": Place("attn_k_norm", change=PLUS_ONE),
        "linear_attn.in_proj_qkv": Either(Place("attn_qkv", values), Place("attn_qkv_gate", values, start=at_start)),
        "linear_attn.in_proj_z": Either(Place("attn_gate", values), Place("attn_qkv_gate", values, start=at_end)),
        "linear_attn.in_proj_b": Either(Place("ssm_beta", heads), Place("ssm_beta_alpha", heads, start=at_start)),
        "linear_attn.in_proj_a": Either(Place("ssm_alpha", heads), Place("ssm_beta_alpha", heads, start=at_end)),
        "linear_attn.conv1d": Place("ssm_conv1d", values),
        "linear_attn.dt_bias": Either(Place("ssm_dt.bias", heads), Place("ssm_dt", heads)),
        "linear_attn.A_log": Place("ssm_a", heads, change=DECAY),
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": Place("ssm_out", columns=values),
    }


def is_of_draft_block(tensor: str, options: Options) -> bool:
    """The blocks that draft further tokens follow the model's own."""
    block = re.match(r"blk\.(\d+)\.", tensor)
    return block is not None and int(block[1]) >= options["num_hidden_layers"]


MIXERS = (
    *SIZES,
    HEADS,
    EPSILON,
    SILU,
    Fixed("attention_bias", False),
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
    Derived(_write_layers, _read_layers),
)

QWEN35 = Architecture(
    "qwen35",
    ("qwen3_5_text",),
    (*MIXERS, FEED_FORWARD),
    lambda options: {**mixer_tensors(options), **MLP},
    ignores=is_of_draft_block,
)
