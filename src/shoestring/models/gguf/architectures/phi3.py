"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: fused matrices, and LongRoPE."""

import math

import numpy as np

from shoestring.models.gguf.table.architecture import Architecture, Derived, Metadata, Options, Tensors
from shoestring.models.gguf.table.common import DECODER, ENDS, NORMS, UNWINDOWED
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary

_ROTARY = Rotary(("longrope",), is_partial=True)
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
_ORIGINAL = "original_max_position_embeddings"


def _write_rope(options: Options) -> Metadata:
    rope = options["rope_parameters"]
    metadata = _ROTARY.write(options)
    if rope["rope_type"] != "longrope":
        return metadata
    stretch = max(1, rope.get("factor") or options["max_position_embeddings"] / rope[_ORIGINAL])
    amplitude = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, rope[_ORIGINAL]))
    metadata |= {tensor: np.array(rope[option], np.float32) for option, tensor in _FACTORS.items()}
    return metadata | {
        "rope.scaling.original_context_length": rope[_ORIGINAL],
        "rope.scaling.attn_factor": float(amplitude),
    }


def _read_rope(header: Header, options: Options) -> Options:
    rope = _ROTARY.parameters(header, options)
    context = options["max_position_embeddings"]
    long = _FACTORS["long_factor"]
    if not header.has(long) or header.shape(long) == (0,):  # Ollama's converter writes empty ones
        return {"rope_parameters": rope, _ORIGINAL: context}
    original = header.size("rope.scaling.original_context_length")
    pairs = round(options["head_dim"] * rope["partial_rotary_factor"]) // 2
    rope |= {option: header.vector(tensor, pairs).tolist() for option, tensor in _FACTORS.items()}
    rope |= {"rope_type": "longrope", "factor": context / original, _ORIGINAL: original}
    rope["attention_factor"] = header.positive("rope.scaling.attn_factor", 1.0)
    return {"rope_parameters": rope, _ORIGINAL: original}


def _read_window(header: Header, _options: Options) -> Options:
    return {"sliding_window": max(0, header.typed("attention.sliding_window", int, 0)) or None}


def _tensors(_options: Options) -> Tensors:
    return {
        **ENDS,
        **NORMS,
        "self_attn.qkv_proj": "attn_qkv",
        "self_attn.o_proj": "attn_output",
        "mlp.gate_up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }


PHI3 = Architecture(
    "phi3",
    ("phi3",),
    (
        *DECODER,
        UNWINDOWED,  # llama.cpp reads the window, and does not use it
        Derived(lambda _: {"attention.sliding_window": 0}, _read_window),
        Derived(_write_rope, _read_rope),
    ),
    _tensors,
    ignores=lambda tensor, _: tensor in _FACTORS.values(),
)
