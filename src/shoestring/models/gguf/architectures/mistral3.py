"""Ministral 3 and Mistral Small 3: Llama, with YaRN and with queries that grow past the original context."""

from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.table.architecture import Architecture, Derived, Metadata, Options, require
from shoestring.models.gguf.table.common import DECODER, UNWINDOWED, llama_tensors, renamed, split_rule_if_unnamed
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary

_ROTARY = Rotary(("yarn",))
_OWN = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # parameters of YaRN that other architectures lack


def _write_rope(options: Options) -> Metadata:
    rope = options["rope_parameters"]
    require(rope["rope_type"] == "yarn", f"the rope_type {rope['rope_type']}")
    is_scaled = rope.get("mscale") and rope.get("mscale_all_dim")
    require(not is_scaled or (rope["mscale"] == 1 and not rope.get("attention_factor")), "that mscale")
    return _ROTARY.metadata({key: rope[key] for key in rope if key not in _OWN}, options["head_dim"]) | {
        "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
        "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
        "rope.scaling.yarn_log_multiplier": float(rope["mscale_all_dim"] if is_scaled else 0),
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
    }


def _read_rope(header: Header, options: Options) -> Options:
    rope = _ROTARY.parameters(header, options)
    growth = header.typed("attention.temperature_scale", float, 0.0)
    if rope["rope_type"] == "default" and not growth:
        return {"model_type": "mistral", "rope_parameters": rope, "sliding_window": None}
    rope["llama_4_scaling_beta"] = growth
    context = options["max_position_embeddings"]
    rope["original_max_position_embeddings"] = header.size("rope.scaling.original_context_length", context)
    if multiplier := header.typed("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {"rope_parameters": rope}


def _from_ollama(file: GgufFile) -> Metadata:
    names = {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    }
    metadata = {key: value for key, value in renamed(file, names).items() if value}  # it writes 0 for "none"
    return metadata | split_rule_if_unnamed(file, "tekken")


MISTRAL3 = Architecture(
    "mistral3",
    ("ministral3",),
    (*DECODER, UNWINDOWED, Derived(_write_rope, _read_rope)),
    llama_tensors,
    from_ollama=_from_ollama,
)
