"""Qwen2 and Qwen2.5: Llama, with biases on Q, K and V, and with their rows in transformers' order."""

from shoestring.models.gguf.table.architecture import Architecture
from shoestring.models.gguf.table.common import DECODER, ENDS, MLP, NORMS, UNWINDOWED, attention
from shoestring.models.gguf.table.rotary import Rotary

QWEN2 = Architecture(
    "qwen2", ("qwen2",), (*DECODER, UNWINDOWED, Rotary()), lambda _: {**ENDS, **NORMS, **attention(), **MLP}
)
