"""Gemma 2: norms around each part of a block, a window in every other layer, and soft caps."""

from dataclasses import dataclass

from shoestring.models.gguf.table.architecture import Architecture, Fixed, Metadata, Options, Place, Tensors, require
from shoestring.models.gguf.table.common import (
    ENDS,
    EPSILON,
    FEED_FORWARD,
    HEADS,
    MLP,
    PLUS_ONE,
    SIZES,
    SlidingLayers,
    attention,
)
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary


@dataclass(frozen=True)
class SoftCap:
    key: str  # and the option's name
    default: float = 0.0  # if the file has none; 0 is no cap

    def write(self, options: Options) -> Metadata:
        require(options[self.key] or not self.default, f"no {self.key}")
        return {self.key: float(options[self.key] or 0)}

    def read(self, header: Header, _options: Options) -> Options:
        return {self.key: header.typed(self.key, float, self.default) or None}


@dataclass(frozen=True)
class QueryScale:
    """llama.cpp scales by the size of a head. It knows the 27B model, which does not, by its depth."""

    layers_of_27b: int

    def _scalar(self, options: Options) -> int:
        if options["num_hidden_layers"] == self.layers_of_27b:
            return int(options["hidden_size"] // options["num_attention_heads"])
        return int(options["head_dim"])

    def write(self, options: Options) -> Metadata:
        require(options["query_pre_attn_scalar"] == self._scalar(options), "that query_pre_attn_scalar")
        return {}

    def read(self, _header: Header, options: Options) -> Options:
        return {"query_pre_attn_scalar": self._scalar(options)}


GEMMA = (*SIZES, EPSILON, Fixed("hidden_activation", "gelu_pytorch_tanh"), Fixed("attention_bias", False))
GEMMA_NORMS = {
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}


def gemma_tensors(_options: Options) -> Tensors:
    norms = {name: Place(tensor, change=PLUS_ONE) for name, tensor in GEMMA_NORMS.items()}
    return {**ENDS, **attention(), **MLP, **norms}


GEMMA2 = Architecture(
    "gemma2",
    ("gemma2",),
    (
        *GEMMA,
        HEADS,
        FEED_FORWARD,
        Rotary(()),
        SlidingLayers(period=2, window=4096),
        QueryScale(layers_of_27b=46),
        SoftCap("attn_logit_softcapping", 50.0),
        SoftCap("final_logit_softcapping", 30.0),
        Fixed("tie_word_embeddings", True),
        Fixed("use_bidirectional_attention", False),
    ),
    gemma_tensors,
)
