"""Granite 3, and Granite 4 without Mamba layers: Llama, with four multipliers."""

from shoestring.models.gguf.table.architecture import Architecture, Derived, Metadata, Options, Tensors, require
from shoestring.models.gguf.table.common import EPSILON, HEADS, NO_BIASES, SILU, SIZES, halves, llama_tensors
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
USES_ROPE = "rope.scaling.finetuned"  # llama.cpp's Granite takes this key for its switch


def has_mamba(options: Options) -> bool:
    return "linear_attention" in (options.get("layer_types") or ())


def _read_multipliers(header: Header, options: Options) -> Options:
    """To llama.cpp, 0 means the usual value."""
    usual = {"attention.scale": options["head_dim"] ** -0.5}
    return {option: header.typed(key, float, 0.0) or usual.get(key, 1.0) for key, option in _MULTIPLIERS.items()}


def _write_layers(options: Options) -> Metadata:
    require(not options.get("num_local_experts"), "experts, and no Mamba layers")
    require(options.get("position_embedding_type", "rope") == "rope", "no rotary positions, and no Mamba layers")
    return {"feed_forward_length": options.get("shared_intermediate_size", options["intermediate_size"])}


def _read_layers(header: Header, _options: Options) -> Options:
    if not header.typed(USES_ROPE, bool, True):
        raise header.unsupported("no rotary positions")
    return {"intermediate_size": header.size("feed_forward_length")}


def shared_mlp(suffix: str) -> Tensors:
    """Granite 4's has its gate and its up matrix in one."""
    return {
        "shared_mlp.input_linear": halves(f"ffn_gate{suffix}", f"ffn_up{suffix}"),
        "shared_mlp.output_linear": f"ffn_down{suffix}",
    }


GRANITE_SETTINGS = (
    *SIZES,
    HEADS,
    EPSILON,
    SILU,
    *NO_BIASES,
    Rotary(),
    Derived(lambda options: {key: float(options[name]) for key, name in _MULTIPLIERS.items()}, _read_multipliers),
)

GRANITE = Architecture(
    "granite",
    ("granite", "granitemoehybrid"),
    (*GRANITE_SETTINGS, Derived(_write_layers, _read_layers)),
    lambda options: {**llama_tensors(options), **shared_mlp("")},
    applies=lambda options: not has_mamba(options),
)
