"""Granite 4 with Mamba-2 layers, dense or with experts."""

import math

from shoestring.models.gguf.architectures.granite.granite import GRANITE_SETTINGS, USES_ROPE, has_mamba, shared_mlp
from shoestring.models.gguf.table.architecture import (
    Architecture,
    Derived,
    Fixed,
    Key,
    Metadata,
    Options,
    Place,
    Tensors,
    require,
)
from shoestring.models.gguf.table.common import DECAY, experts, kv_heads_by_layer, layers_with, llama_tensors
from shoestring.models.gguf.table.header import Header


def _write_layers(options: Options) -> Metadata:
    require(tuple(options.get("time_step_limit") or (0, math.inf)) == (0, math.inf), "a time_step_limit")
    return kv_heads_by_layer(options) | {
        USES_ROPE: options["position_embedding_type"] == "rope",
        "ssm.inner_size": options["mamba_expand"] * options["hidden_size"],
    }


def _read_layers(header: Header, options: Options) -> Options:
    is_mamba = layers_with(header, options, "ssm_a")
    return {
        "layer_types": ["mamba" if each else "attention" for each in is_mamba],
        "position_embedding_type": "rope" if header.typed(USES_ROPE, bool, True) else "nope",
        "mamba_d_head": header.size("ssm.inner_size") // options["mamba_n_heads"],
        "mamba_conv_bias": any(layers_with(header, options, "ssm_conv1d.bias")),
    }


def _write_experts(options: Options) -> Metadata:
    if not options["num_local_experts"]:
        return {"feed_forward_length": options["shared_intermediate_size"]}
    return {
        "feed_forward_length": options["intermediate_size"],
        "expert_shared_feed_forward_length": options["shared_intermediate_size"],
        "expert_count": options["num_local_experts"],
        "expert_used_count": options["num_experts_per_tok"],
    }


def _read_experts(header: Header, _options: Options) -> Options:
    width = header.size("feed_forward_length")
    count = header.typed("expert_count", int, 0)
    return {
        "intermediate_size": width,
        "shared_intermediate_size": header.size("expert_shared_feed_forward_length") if count else width,
        "num_local_experts": count,
        "num_experts_per_tok": header.size("expert_used_count") if count else 0,
    }


def _tensors(options: Options) -> Tensors:
    return {
        **llama_tensors(options),
        **shared_mlp("_shexp" if options["num_local_experts"] else ""),
        **experts("block_sparse_moe.experts"),
        "block_sparse_moe.router": "ffn_gate_inp",
        "mamba.in_proj": "ssm_in",
        "mamba.conv1d": "ssm_conv1d",
        "mamba.dt_bias": "ssm_dt.bias",
        "mamba.A_log": Place("ssm_a", change=DECAY, reshaped=(-1, 1)),
        "mamba.D": Place("ssm_d", reshaped=(-1, 1)),
        "mamba.norm": Place("ssm_norm", reshaped=(options["mamba_n_groups"], -1)),
        "mamba.out_proj": "ssm_out",
    }


GRANITE_HYBRID = Architecture(
    "granitehybrid",
    ("granitemoehybrid",),
    (
        *GRANITE_SETTINGS,
        Key("ssm.conv_kernel", "mamba_d_conv"),
        Key("ssm.state_size", "mamba_d_state"),
        Key("ssm.group_count", "mamba_n_groups"),
        Key("ssm.time_step_rank", "mamba_n_heads"),
        Fixed("mamba_expand", 2),
        Fixed("mamba_proj_bias", False),
        Derived(_write_layers, _read_layers),
        Derived(_write_experts, _read_experts),
    ),
    _tensors,
    applies=has_mamba,
)
