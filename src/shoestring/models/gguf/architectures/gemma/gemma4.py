"""Gemma 4: larger heads in the full layers, shared keys and values, an embedding for each layer, and experts."""

import math
import re

import numpy as np

from shoestring.models.gguf.architectures.gemma.gemma2 import GEMMA, GEMMA_NORMS, SoftCap
from shoestring.models.gguf.architectures.gemma.gemma3 import read_local_rope, write_local_rope
from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.table.architecture import (
    Architecture,
    Derived,
    Either,
    Fixed,
    Key,
    Metadata,
    Options,
    Tensors,
    require,
)
from shoestring.models.gguf.table.common import ENDS, FULL, MLP, PATTERN, SLIDING, SlidingLayers, attention, halves
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import ROPE_FACTORS

_UNTURNED = 1e30  # the divisor of a frequency that does not turn
_EXPERTS = (
    Key("expert_count", "num_experts"),
    Key("expert_used_count", "top_k_experts"),
    Key("expert_feed_forward_length", "moe_intermediate_size"),
)


def _by_layer(options: Options, option: str) -> list[int]:
    own = {int(index): values for index, values in (options.get("per_layer_config") or {}).items()}
    return [own.get(index, {}).get(option, options[option]) for index in range(options["num_hidden_layers"])]


def _first_sharing(options: Options) -> int:
    return int(options["num_hidden_layers"] - options["num_kv_shared_layers"])


def _widths(options: Options) -> list[int]:
    first_wide = _first_sharing(options) if options["use_double_wide_mlp"] else math.inf
    return [options["intermediate_size"] * (1 + (index >= first_wide)) for index in range(options["num_hidden_layers"])]


def _write_layers(options: Options) -> Metadata:
    kinds = options["layer_types"]
    first = _first_sharing(options)
    # llama.cpp takes the shared keys and values from the two layers before the first that shares.
    require(first == len(kinds) or kinds[:first][-2:] == [SLIDING, FULL], "that num_kv_shared_layers")
    return {
        "attention.sliding_window": options["sliding_window"],
        PATTERN: [kind == SLIDING for kind in kinds],
        "attention.shared_kv_layers": options["num_kv_shared_layers"],
        "feed_forward_length": _widths(options),
        "embedding_length_per_layer_input": options["hidden_size_per_layer_input"] or 0,
    }


def _read_layers(header: Header, options: Options) -> Options:
    layers = options["num_hidden_layers"]
    found = SlidingLayers(period=6).read(header, options)
    shared = header.typed("attention.shared_kv_layers", int, 0)
    if found["layer_types"][-1] != FULL or not 0 <= shared < layers:
        raise header.unsupported("that order of layers")
    widths = header.sizes("feed_forward_length", layers)
    return found | {
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": header.typed("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": options["vocab_size"],
    }


def _write_heads(options: Options) -> Metadata:
    sizes = _by_layer(options, "head_dim")
    by_kind = dict(zip(options["layer_types"], sizes, strict=True))
    require(sizes == [by_kind[kind] for kind in options["layer_types"]], "that per_layer_config")
    size = by_kind[FULL]
    rope = options["rope_parameters"][FULL]
    require(rope["rope_type"] == "proportional" and rope.get("factor", 1) == 1, f"the rope_type {rope['rope_type']}")
    turning = int(size * rope.get("partial_rotary_factor", 1) // 2)
    metadata = write_local_rope(options) | {
        "attention.head_count": options["num_attention_heads"],
        "attention.head_count_kv": _by_layer(options, "num_key_value_heads"),
        "rope.freq_base": float(rope["rope_theta"]),
        ROPE_FACTORS: np.where(np.arange(size // 2) < turning, 1, _UNTURNED).astype(np.float32),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: size, f"{key}_swa": by_kind.get(SLIDING, size)}
    return metadata


def _read_heads(header: Header, options: Options) -> Options:
    kinds = options["layer_types"]
    kv_heads = dict(zip(kinds, header.sizes("attention.head_count_kv", len(kinds)), strict=True))
    size = header.size("attention.key_length")
    divisors = header.vector(ROPE_FACTORS, size // 2)
    turning = int((divisors == 1).sum())
    if (divisors[turning:] < _UNTURNED / 2).any():
        raise header.unsupported(f"a {ROPE_FACTORS} that is not Gemma 4's")
    rope = {"rope_type": "proportional", "rope_theta": header.positive("rope.freq_base", 1e6)}
    first_full = f"blk.{kinds.index(FULL)}"
    return {
        "num_attention_heads": header.size("attention.head_count"),
        "num_key_value_heads": kv_heads.get(SLIDING, kv_heads[FULL]),
        "num_global_key_value_heads": kv_heads[FULL],
        "head_dim": header.size("attention.key_length_swa"),
        "global_head_dim": size,
        "attention_k_eq_v": not any(header.has(f"{first_full}.{name}.weight") for name in ("attn_v", "attn_qkv")),
        "rope_parameters": {
            FULL: rope | {"partial_rotary_factor": 2 * turning / size},
            SLIDING: read_local_rope(header),
        },
    }


def _write_experts(options: Options) -> Metadata:
    keys = _EXPERTS if options["enable_moe_block"] else ()
    return {name: value for key in keys for name, value in key.write(options).items()}


def _read_experts(header: Header, options: Options) -> Options:
    keys = _EXPERTS if header.has("blk.0.ffn_gate_inp.weight") else ()
    found = {name: value for key in keys for name, value in key.read(header, options).items()}
    return found | {"enable_moe_block": bool(keys)}


def _tensors(_options: Options) -> Tensors:
    return {
        **ENDS,
        **attention(),
        **MLP,
        **GEMMA_NORMS,
        "layer_scalar": "layer_output_scale.weight",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": Either("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
        "experts.gate_up_proj": Either("ffn_gate_up_exps", halves("ffn_gate_exps", "ffn_up_exps")),
        "experts.down_proj": "ffn_down_exps",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }


def _is_replaced_by_sharing(tensor: str, options: Options) -> bool:
    block = re.fullmatch(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight", tensor)
    return block is not None and int(block[1]) >= _first_sharing(options)


def _from_ollama(file: GgufFile) -> Metadata:
    """It calls the tokenizer SentencePiece, and has the merges of the BPE that it is.

    llama.cpp begins every text with the start token, whatever the file says.
    """
    if "gemma4" not in (file.metadata.get("tokenizer.ggml.pre"), file.metadata.get("tokenizer.ggml.model")):
        return {}
    return {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": True}


GEMMA4 = Architecture(
    "gemma4",
    ("gemma4_text",),
    (
        *GEMMA,
        SoftCap("final_logit_softcapping"),
        Fixed("use_bidirectional_attention", None, same=("vision",)),
        Derived(_write_layers, _read_layers),
        Derived(_write_heads, _read_heads),
        Derived(_write_experts, _read_experts),
    ),
    _tensors,
    ignores=_is_replaced_by_sharing,
    from_ollama=_from_ollama,
)
