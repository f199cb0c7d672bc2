"""A GGUF file's metadata as the config.json and generation_config.json that transformers would have."""

from typing import Any

import numpy as np

from shoestring.errors import InputError
from shoestring.kernels.frozen import ggml
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import GgufFile, damaged
from shoestring.models.gguf.names import ROPE_FACTORS, gguf_name
from shoestring.models.gguf.weights import read_vector, tensor_for
from shoestring.models.hf_config import GGML_TYPES, from_hf_config
from shoestring.models.native.rope import Rope

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe")  # Mistral and SmolLM2 are "llama" in a GGUF file
_KEYS_AS_IN = "4.45.0"  # the version of transformers whose names for the keys are used here
# Keys that change what llama.cpp computes and that have no counterpart here, with the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "expert_count": (0,),
    "attention.causal": (True,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def _unsupported(file: GgufFile, what: str) -> InputError:
    return InputError(
        f"{file.path} has {what}, which Shoestring cannot run.\n"
        "Give a Llama, Mistral, SmolLM2, Qwen2 or Qwen3 file, or any other model by its Hub name."
    )


def _architecture(file: GgufFile) -> str:
    kind = file.metadata.typed("general.type", str, "model")
    if kind == "adapter":
        raise InputError(f"{file.path} is an adapter without its model.\nGive the run, or a merged export.")
    if kind in ("mmproj", "projector", "imatrix"):
        raise InputError(f"{file.path} holds no language model: its type is {kind}.\nGive the model's main GGUF file.")
    architecture = file.architecture
    if architecture not in ARCHITECTURES:
        raise _unsupported(file, f"the architecture {architecture!r}")
    for key, neutral in _NEUTRAL.items():
        value = file.metadata.get(f"{architecture}.{key}", neutral[0])
        if value not in neutral and (architecture, key) != ("qwen3moe", "expert_count"):
            raise _unsupported(file, f"{architecture}.{key} = {value!r:.40}")
    return architecture


def _check_types(file: GgufFile) -> None:
    for tensor in file.tensors.values():
        if tensor.kind not in ggml.TYPES:
            raise InputError(
                f"{file.path} holds {tensor.name} in the type {tensor.kind}, which Shoestring cannot read.\n"
                f"Give the model as Q4_K_M, or in any mix of {', '.join(ggml.TYPES)}."
            )


def _size(file: GgufFile, key: str, default: int | None = None) -> int:
    if isinstance(file.metadata.get(key), list):
        raise _unsupported(file, f"a {key} for each block")
    size = file.metadata.typed(key, int, default)
    if size <= 0:
        raise damaged(file.path, f"{key} is {size}")
    return size


def _positive(file: GgufFile, key: str, default: float | None = None) -> float:
    value = file.metadata.typed(key, float, default)
    if value <= 0:
        raise damaged(file.path, f"{key} is {value}")
    return value


def _llama3_scaling(file: GgufFile, theta: float, head_size: int) -> dict[str, Any]:
    """The file holds what each frequency is divided by. This finds the parameters that give those divisors."""
    tensor = file.tensors[ROPE_FACTORS]
    if tensor.shape != (head_size // 2,):
        raise damaged(file.path, f"{ROPE_FACTORS} has the shape {tensor.shape}")
    divisors = read_vector(tensor)
    factor = float(divisors.max())
    plain = Rope(theta).frequencies(head_size)
    for original in (2**power for power in range(4, 24)):
        rope = Rope(theta, "llama3", factor, original)
        if np.allclose((plain / rope.frequencies(head_size)).numpy(), divisors, rtol=1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "original_max_position_embeddings": original,
                "low_freq_factor": rope.turns[0],
                "high_freq_factor": rope.turns[1],
            }
    raise _unsupported(file, f"a {ROPE_FACTORS} that is not Llama 3's")


def _rope_scaling(file: GgufFile, prefix: str, context: int) -> dict[str, Any] | None:
    metadata = file.metadata
    kind = metadata.typed(f"{prefix}.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise _unsupported(file, f"{prefix}.scaling.type = {kind!r}")
    key = f"{prefix}.scaling.factor" if f"{prefix}.scaling.factor" in metadata else f"{prefix}.scale_linear"
    if kind == "none" or metadata.typed(key, float, 1.0) in (0, 1):
        return None
    scaling = {"rope_type": kind, "factor": _positive(file, key)}
    if kind == "linear":
        return scaling
    return scaling | {
        "original_max_position_embeddings": _size(file, f"{prefix}.scaling.original_context_length", context),
        "beta_fast": _positive(file, f"{prefix}.scaling.yarn_beta_fast", 32.0),
        "beta_slow": _positive(file, f"{prefix}.scaling.yarn_beta_slow", 1.0),
    }


def _hf_values(file: GgufFile, architecture: str) -> dict[str, Any]:
    if "token_embd.weight" not in file.tensors:
        raise InputError(f"{file.path} has no token_embd.weight.\nGive a GGUF file that holds a whole model.")
    width = _size(file, f"{architecture}.embedding_length")
    heads = _size(file, f"{architecture}.attention.head_count")
    head_size = _size(file, f"{architecture}.attention.key_length", width // heads)
    for key in (f"{architecture}.attention.value_length", f"{architecture}.rope.dimension_count"):
        if _size(file, key, head_size) != head_size:
            raise _unsupported(file, f"{key} = {file.metadata[key]} with heads of {head_size}")
    context = _size(file, f"{architecture}.context_length")
    theta = _positive(file, f"{architecture}.rope.freq_base", 10000.0)
    values: dict[str, Any] = {
        "model_type": architecture,
        "transformers_version": _KEYS_AS_IN,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": _size(file, f"{architecture}.feed_forward_length"),
        "num_hidden_layers": _size(file, f"{architecture}.block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": _size(file, f"{architecture}.attention.head_count_kv", heads),
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": _positive(file, f"{architecture}.attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": context,
        "rope_theta": theta,
        "rope_scaling": _rope_scaling(file, f"{architecture}.rope", context),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    if values["num_hidden_layers"] > len(file.tensors):
        raise damaged(
            file.path, f"it claims {values['num_hidden_layers']:,} blocks, and has {len(file.tensors)} tensors"
        )
    if heads % values["num_key_value_heads"]:
        raise damaged(file.path, f"its {heads} heads cannot share {values['num_key_value_heads']} key heads")
    if architecture != "qwen2":
        values["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
    if architecture == "llama":
        values["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors
    if architecture == "qwen3moe":
        values |= {
            "model_type": "qwen3_moe",
            "num_experts": _size(file, "qwen3moe.expert_count"),
            "num_experts_per_tok": _size(file, "qwen3moe.expert_used_count"),
            "moe_intermediate_size": _size(file, "qwen3moe.expert_feed_forward_length"),
            "norm_topk_prob": True,
        }
        stack = file.tensors.get("blk.0.ffn_down_exps.weight")
        if stack is None or stack.shape != (values["num_experts"], width, values["moe_intermediate_size"]):
            raise damaged(file.path, "its experts are not those that its metadata calls for")
    return values


def _matrix_types(file: GgufFile, config: ModelConfig) -> dict[str, str]:
    """Also checks that the file has exactly the tensors that the config calls for."""
    types = {}
    unused = set(file.tensors) - {ROPE_FACTORS}
    for weight in build_model(config).weights:
        name = weight.spec.name
        shape = weight.shape
        tensor = tensor_for(file, name)
        if tensor is None:
            missing = gguf_name(name, file.architecture) or name
            raise InputError(f"{file.path} has no {missing}.\nGive a GGUF file that holds a whole model.")
        if tensor.shape != shape:
            raise damaged(file.path, f"{tensor.name} has the shape {tensor.shape}, and its metadata calls for {shape}")
        unused -= {tensor.name, tensor.name.replace("gate_exps", "up_exps")}
        if len(shape) == 2:
            types[name] = tensor.kind
    if unused:
        raise _unsupported(file, f"the tensor {min(unused)}")
    return types


def model_config(file: GgufFile) -> ModelConfig:
    architecture = _architecture(file)
    _check_types(file)
    values = _hf_values(file, architecture)
    float_config = from_hf_config(values, file.path)
    values[GGML_TYPES] = _matrix_types(file, float_config)
    if ROPE_FACTORS in file.tensors:
        if values["rope_scaling"]:
            raise _unsupported(file, f"both {ROPE_FACTORS} and a rope scaling factor")
        values["rope_scaling"] = _llama3_scaling(file, values["rope_theta"], values["head_dim"])
    return from_hf_config(values, file.path)
