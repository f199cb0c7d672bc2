"""Llama, and the models that differ from it only in name: Mistral, SmolLM2, and those trained from scratch."""

from shoestring.models.gguf.table.architecture import Architecture, Derived, Options
from shoestring.models.gguf.table.common import DECODER, UNWINDOWED, llama_tensors
from shoestring.models.gguf.table.header import Header
from shoestring.models.gguf.table.rotary import Rotary


def _read_biases(header: Header, _options: Options) -> Options:
    return {"attention_bias": header.has("blk.0.attn_q.bias"), "mlp_bias": header.has("blk.0.ffn_up.bias")}


LLAMA = Architecture(
    "llama",
    ("llama", "mistral"),
    (*DECODER, UNWINDOWED, Rotary(("linear", "yarn", "llama3")), Derived(lambda _: {}, _read_biases)),
    llama_tensors,
)
