"""The models outside our own families that can be written as GGUF: llama.cpp's metadata for each.

An option that llama.cpp's code for the architecture does not have is refused, as the file would compute something else.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from shoestring.models.config import ModelConfig
from shoestring.models.gguf.names import architecture

Metadata = dict[str, Any]  # by their keys after the architecture's name


class NotInLlamaCpp(Exception):
    """Its message names the option."""


def _require(holds: object, option: str) -> None:
    if not holds:
        raise NotInLlamaCpp(option)


def text_config(config: ModelConfig) -> Any:
    from shoestring.models.hf.config import staging_of

    return staging_of(config).skeleton.model.config.get_text_config()


def _rope(rope: Mapping[str, Any], head_size: int, *kinds: str) -> Metadata:
    kind = rope.get("rope_type", "default")
    _require(kind in ("default", *kinds), f"the rope_type {kind}")
    metadata = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
    }
    if kind == "linear":
        return metadata | {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    return metadata


def _period(layer_types: list[str]) -> int:
    """Every so many layers, the last has full attention."""
    is_full = [kind == "full_attention" for kind in layer_types]
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    _require(is_full == [(index + 1) % period == 0 for index in range(len(is_full))], "irregular layer_types")
    return period


def _gemma(text: Any, head_size: int) -> Metadata:
    is_second = text.model_type == "gemma2"
    is_27b = text.num_hidden_layers == (46 if is_second else 62)
    scalar = text.hidden_size // text.num_attention_heads if is_27b else head_size
    _require(text.query_pre_attn_scalar == scalar, "that query_pre_attn_scalar")
    metadata = {
        "attention.sliding_window": text.sliding_window,
        "attention.sliding_window_pattern": _period(text.layer_types),
        "final_logit_softcapping": float(text.final_logit_softcapping or 0),
    }
    if is_second:
        capped = {"attn_logit_softcapping": float(text.attn_logit_softcapping)}
        return metadata | capped | _rope(text.rope_parameters, head_size)
    local = {"rope.freq_base_swa": float(text.rope_parameters["sliding_attention"]["rope_theta"])}
    return metadata | local | _rope(text.rope_parameters["full_attention"], head_size, "linear")


def _granite(text: Any, head_size: int) -> Metadata:
    if text.model_type == "granitemoehybrid":
        _require("linear_attention" not in text.layers_block_type, "Mamba layers")
        _require(not text.num_local_experts, "experts")
        _require(text.position_embedding_type == "rope", "no rotary positions")
    return _rope(text.rope_parameters, head_size) | {
        "feed_forward_length": getattr(text, "shared_intermediate_size", text.intermediate_size),
        "attention.scale": float(text.attention_multiplier),
        "embedding_scale": float(text.embedding_multiplier),
        "residual_scale": float(text.residual_multiplier),
        "logit_scale": float(text.logits_scaling),
    }


def _phi3(text: Any, head_size: int) -> Metadata:
    rope = text.rope_parameters
    metadata = _rope(rope, head_size, "longrope") | {"attention.sliding_window": 0}
    metadata["context_length"] = min(text.max_position_embeddings, text.sliding_window or math.inf)
    if rope.get("rope_type") != "longrope":
        return metadata
    original = rope["original_max_position_embeddings"]
    stretch = max(1, rope.get("factor") or text.max_position_embeddings / original)
    amplitude = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, original))
    return metadata | {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": float(amplitude)}


def _lfm2(text: Any, head_size: int) -> Metadata:
    _require(not text.conv_bias, "conv_bias")
    return _rope(text.rope_parameters, head_size) | {
        "attention.head_count_kv": [text.num_key_value_heads * (kind == "full_attention") for kind in text.layer_types],
        "shortconv.l_cache": text.conv_L_cache,
    }


def _experts(text: Any) -> Metadata:
    _require(
        not getattr(text, "mlp_only_layers", None) and getattr(text, "decoder_sparse_step", 1) == 1, "dense layers"
    )
    _require(getattr(text, "norm_topk_prob", True) == (text.model_type != "qwen2_moe"), "that norm_topk_prob")
    return {
        "expert_count": text.num_experts,
        "expert_used_count": text.num_experts_per_tok,
        "expert_feed_forward_length": text.moe_intermediate_size,
        "expert_shared_feed_forward_length": getattr(text, "shared_expert_intermediate_size", 0),
    }


def _qwen_moe(text: Any, head_size: int) -> Metadata:
    _require(not text.use_sliding_window, "use_sliding_window")
    return _rope(text.rope_parameters, head_size, "linear") | _experts(text)


def _qwen35(text: Any, head_size: int) -> Metadata:
    _require(text.linear_key_head_dim == text.linear_value_head_dim, "keys and values of different sizes")
    metadata = _rope(text.rope_parameters, head_size) | (_experts(text) if "moe" in text.model_type else {})
    return metadata | {
        "rope.dimension_sections": [*text.rope_parameters.get("mrope_section", (11, 11, 10)), 0],
        "full_attention_interval": _period(text.layer_types),
        "ssm.conv_kernel": text.linear_conv_kernel_dim,
        "ssm.state_size": text.linear_key_head_dim,
        "ssm.group_count": text.linear_num_key_heads,
        "ssm.time_step_rank": text.linear_num_value_heads,
        "ssm.inner_size": text.linear_value_head_dim * text.linear_num_value_heads,
    }


# What is particular to each of llama.cpp's architectures.
_ARCHITECTURES: dict[str, Callable[[Any, int], Metadata]] = {
    "gemma2": _gemma,
    "gemma3": _gemma,
    "granite": _granite,
    "phi3": _phi3,
    "lfm2": _lfm2,
    "qwen2moe": _qwen_moe,
    "qwen3moe": _qwen_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}


def head_size_of(text: Any) -> int:
    return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)


def metadata_of(config: ModelConfig) -> Metadata:
    _require(architecture(config) in _ARCHITECTURES, f"the type {config.family}")
    text = text_config(config)
    head_size = head_size_of(text)
    activation = getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", "silu")
    _require(
        activation == ("gelu_pytorch_tanh" if "gemma" in config.family else "silu"), f"the activation {activation}"
    )
    common = {
        "context_length": text.max_position_embeddings,
        "embedding_length": text.hidden_size,
        "block_count": text.num_hidden_layers,
        "feed_forward_length": config.shape.ff,
        "vocab_size": text.vocab_size,
        "attention.head_count": text.num_attention_heads,
        "attention.head_count_kv": text.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(getattr(text, "rms_norm_eps", None) or text.norm_eps),
    }
    return common | _ARCHITECTURES[architecture(config)](text, head_size)
