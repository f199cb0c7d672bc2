"""Qwen3: Qwen2, with norms on Q and K in place of the biases."""

from shoestring.models.gguf.table.architecture import Architecture, Fixed
from shoestring.models.gguf.table.common import DECODER, ENDS, MLP, NORMS, QK_NORMS, UNWINDOWED, attention
from shoestring.models.gguf.table.rotary import Rotary

QWEN3 = Architecture(
    "qwen3",
    ("qwen3",),
    (*DECODER, UNWINDOWED, Rotary(), Fixed("attention_bias", False)),
    lambda _: {**ENDS, **NORMS, **attention(), **QK_NORMS, **MLP},
)
