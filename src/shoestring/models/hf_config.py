"""A model's config.json, as transformers reads and writes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoestring.errors import InputError
from shoestring.models.llama import LlamaConfig
from shoestring.settings.presets import Shape

# transformers rounds the float weights as it runs, exactly as training did.
_TERNARY = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
_FIXED = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_SHAPE_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ff": "intermediate_size",
    "vocab": "vocab_size",
    "tied": "tie_word_embeddings",
}


def to_hf_config(config: LlamaConfig) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        **_FIXED,
        **{key: getattr(config.shape, name) for name, key in _SHAPE_KEYS.items()},
        "head_dim": config.shape.head_size,
        "max_position_embeddings": config.seq,
        "rms_norm_eps": config.eps,
        "rope_theta": config.theta,
        "dtype": "float32",
        **({"quantization_config": _TERNARY} if config.ternary else {}),
    }


def from_hf_config(values: Mapping[str, Any], path: Path) -> LlamaConfig:
    """Refuses by name whatever would change the result and is not implemented."""

    def require(key: str, found: object, expected: object) -> None:
        if found != expected:
            raise InputError(
                f"{path} has {key} = {found!r}, which Shoestring cannot run.\n"
                "Give a run folder, or the model folder that a run wrote."
            )

    for key, expected in _FIXED.items():
        require(key, values.get(key, expected), expected)
    rope = {"rope_theta": values.get("rope_theta", 10000.0), **(values.get("rope_parameters") or {})}
    require("rope_type", rope.get("rope_type", "default"), "default")
    require("rope_scaling", values.get("rope_scaling"), None)
    if quantization := values.get("quantization_config"):
        for key, wanted in _TERNARY.items():
            require(key, quantization.get(key), wanted)
        require("use_rms_norm", bool(quantization.get("use_rms_norm")), False)
        require("modules_to_not_convert", quantization.get("modules_to_not_convert"), None)
    try:
        shape = Shape(**{name: values[key] for name, key in _SHAPE_KEYS.items()})
        require("head_dim", values.get("head_dim") or shape.head_size, shape.head_size)
        seq, eps = values["max_position_embeddings"], values["rms_norm_eps"]
    except KeyError as error:
        raise InputError(f"{path} lacks {error}.\nGive the model folder that a run wrote.") from None
    return LlamaConfig(shape, seq, bool(quantization), eps, rope["rope_theta"])
