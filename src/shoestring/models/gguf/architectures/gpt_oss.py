"""gpt-oss: experts with biases, attention sinks, and a window in every other layer."""

import numpy as np

from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.table.architecture import (
    Architecture,
    Derived,
    Either,
    Fixed,
    Indices,
    Key,
    Metadata,
    Options,
    Place,
    Tensors,
)
from shoestring.models.gguf.table.common import (
    ENDS,
    EPSILON,
    HEADS,
    SIZES,
    SlidingLayers,
    attention,
    split_rule_if_unnamed,
)
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary

_ROTARY = Rotary(("yarn",))
_TRUNCATE = "rope.scaling.yarn_truncate"


def _write_rope(options: Options) -> Metadata:
    """llama.cpp truncates YaRN's bounds, whatever the file says. So it does with the published models."""
    rope = options["rope_parameters"]
    return _ROTARY.metadata(rope | {"truncate": True}, options["head_dim"]) | {_TRUNCATE: rope.get("truncate", True)}


def _read_rope(header: Header, options: Options) -> Options:
    rope = _ROTARY.parameters(header, options)
    if rope["rope_type"] == "yarn":
        rope["truncate"] = header.typed(_TRUNCATE, bool, False)
    return {"rope_parameters": rope}


def _write_width(options: Options) -> Metadata:
    return dict.fromkeys(("feed_forward_length", "expert_feed_forward_length"), options["intermediate_size"])


def _read_width(header: Header, _options: Options) -> Options:
    return {"intermediate_size": header.shape("blk.0.ffn_down_exps.weight")[-1]}


def _even(count: int) -> Indices:
    return np.arange(0, count, 2)


def _odd(count: int) -> Indices:
    return np.arange(1, count, 2)


def _tensors(_options: Options) -> Tensors:
    matrices = Place("ffn_gate_exps", rows=_even), Place("ffn_up_exps", rows=_odd)
    biases = Place("ffn_gate_exps.bias", columns=_even), Place("ffn_up_exps.bias", columns=_odd)
    return {
        **ENDS,
        **attention(),
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": Either("post_attention_norm", "ffn_norm"),
        "self_attn.o_proj": Either("attn_output", "attn_out"),
        "self_attn.sinks": Either("attn_sinks.weight", "attn_sinks"),
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": Either(matrices, "ffn_gate_up_exps"),
        "mlp.experts.gate_up_proj_bias": Either(biases, "ffn_gate_up_exps.bias"),
        "mlp.experts.down_proj": "ffn_down_exps",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }


def _from_ollama(file: GgufFile) -> Metadata:
    if file.architecture != "gptoss":
        return {}
    original = "gptoss.rope.scaling.original_context_length"
    metadata = {"gptoss.rope.scaling.type": "yarn", original: file.metadata.get(original) or 4096}
    return metadata | split_rule_if_unnamed(file, "gpt-4o")


GPT_OSS = Architecture(
    "gpt-oss",
    ("gpt_oss",),
    (
        *SIZES,
        HEADS,
        EPSILON,
        SlidingLayers(period=2, window=128),
        Key("expert_count", "num_local_experts"),
        Key("expert_used_count", "num_experts_per_tok"),
        Fixed("tie_word_embeddings", False),
        Fixed("attention_bias", True),
        Fixed("swiglu_limit", 7.0),
        Fixed("swiglu_alpha", 1.702),
        Derived(_write_width, _read_width),
        Derived(_write_rope, _read_rope),
    ),
    _tensors,
    name_in_ollama="gptoss",
    from_ollama=_from_ollama,
)
