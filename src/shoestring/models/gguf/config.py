"""A GGUF file's metadata as the config.json that transformers would have."""

import math
from collections import Counter

from shoestring.errors import InputError
from shoestring.kernels.frozen import ggml
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.architectures import architecture_of, in_llama_cpps_terms
from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.layout import Layout
from shoestring.models.gguf.table.architecture import Options
from shoestring.models.gguf.table.common import OTHER_MODELS
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.weights import find_parts, packed_kind
from shoestring.models.hf_config import GGML_TYPES, from_hf_config

# Keys that change what llama.cpp computes, with the values that change nothing. Only a table may give them a meaning.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "expert_count": (0,),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_IN_TRANSFORMERS_4 = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def _require_model(file: GgufFile) -> None:
    kind = file.metadata.typed("general.type", str, "model")
    if kind == "adapter":
        raise InputError(f"{file.path} is an adapter without its model.\nGive the run, or a merged export.")
    if kind in ("mmproj", "projector", "imatrix"):
        raise InputError(f"{file.path} holds no language model: its type is {kind}.\nGive the model's main GGUF file.")


def _require_known_types(file: GgufFile) -> None:
    for tensor in file.tensors.values():
        if tensor.kind not in ggml.TYPES and not tensor.name.startswith(OTHER_MODELS):
            raise InputError(
                f"{file.path} holds {tensor.name} in the type {tensor.kind}, which Shoestring cannot read.\n"
                f"Give the model as Q4_K_M, or in any mix of {', '.join(ggml.TYPES)}."
            )


def _require_neutral(header: Header) -> None:
    for key, neutral in _NEUTRAL.items():
        if key not in header.used and (value := header.get(key)) not in (None, *neutral):
            raise header.unsupported(f"{header.file.architecture}.{key} = {value!r:.40}")
    if any(key.startswith("prism.hadamard") for key in header.file.metadata):
        raise header.unsupported("weights with a Hadamard transform folded in")


def _as_published(options: Options) -> Options:
    """The older families get the keys that transformers 4 and mlx-lm read too."""
    if options["model_type"] not in _IN_TRANSFORMERS_4:
        # The classes' own ids are those of one published vocabulary, and may lie outside this one.
        ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        return options | ids | {"transformers_version": "5.0.0"}
    options = dict(options)
    rope = dict(options.pop("rope_parameters"))
    options["rope_theta"] = rope.pop("rope_theta")
    options["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return options | {"transformers_version": "4.45.0"}


def _matrix_types(header: Header, config: ModelConfig) -> dict[str, str]:
    """Also checks that the file has exactly the tensors that the config calls for."""
    file = header.file
    architecture = architecture_of(file)
    layout = Layout(config, architecture)
    types = {}
    values_used = Counter[str]()
    for weight in build_model(config).weights:
        if not (parts := find_parts(layout, file, weight)):
            names = [part.name for choice in layout.choices(weight)[:1] for part in choice]
            missing = next((name for name in names if name not in file.tensors), weight.spec.name)
            raise InputError(f"{file.path} has no {missing}.\nGive a GGUF file that holds a whole model.")
        for stored in parts:
            tensor = stored.tensor
            if not stored.fits:
                raise header.damaged(
                    f"{tensor.name} has the shape {tensor.shape}, and its metadata calls for {stored.part.shape}"
                )
            values_used[tensor.name] += math.prod(stored.part.shape)
        if not weight.is_vector:
            is_transposed = parts[0].part.is_transposed  # only as floats: packed, it has the file's rows
            types[weight.spec.name] = parts[0].tensor.kind if is_transposed else packed_kind(parts)
    for name, tensor in file.tensors.items():
        if name in values_used:
            if values_used[name] != math.prod(tensor.shape):
                raise header.damaged(f"{name} has the shape {tensor.shape}, which is not what its metadata calls for")
        elif not (name in header.used or name.startswith(OTHER_MODELS) or architecture.ignores(name, layout.options)):
            raise header.unsupported(f"the tensor {name}")
    return types


def model_config(file: GgufFile) -> ModelConfig:
    _require_model(file)
    header = Header(in_llama_cpps_terms(file))
    _require_known_types(file)
    options = _as_published(architecture_of(file).options(header))
    _require_neutral(header)
    types = _matrix_types(header, from_hf_config(options, file.path))
    return from_hf_config(options | {GGML_TYPES: types}, file.path)
