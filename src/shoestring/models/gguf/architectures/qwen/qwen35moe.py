"""Qwen3.5 with experts."""

from shoestring.models.gguf.architectures.qwen.qwen2moe import EXPERT_TENSORS, EXPERTS, SHARED_EXPERT
from shoestring.models.gguf.architectures.qwen.qwen35 import MIXERS, is_of_draft_block, mixer_tensors
from shoestring.models.gguf.table.architecture import Architecture

QWEN35_MOE = Architecture(
    "qwen35moe",
    ("qwen3_5_moe_text",),
    (*MIXERS, *EXPERTS, SHARED_EXPERT),
    lambda options: {**mixer_tensors(options), **EXPERT_TENSORS},
    ignores=is_of_draft_block,
)
