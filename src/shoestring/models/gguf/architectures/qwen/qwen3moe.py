"""Qwen3 with experts."""

from shoestring.models.gguf.architectures.qwen.qwen2moe import ALL_SPARSE, EXPERT_TENSORS, EXPERTS
from shoestring.models.gguf.table.architecture import Architecture, Fixed
from shoestring.models.gguf.table.common import DECODER, ENDS, NORMS, QK_NORMS, attention
from shoestring.models.gguf.table.rotary import Rotary

QWEN3_MOE = Architecture(
    "qwen3moe",
    ("qwen3_moe",),
    (*DECODER, Rotary(), *EXPERTS, *ALL_SPARSE, Fixed("norm_topk_prob", True), Fixed("attention_bias", False)),
    lambda _: {**ENDS, **NORMS, **attention(), **QK_NORMS, **EXPERT_TENSORS},
)
