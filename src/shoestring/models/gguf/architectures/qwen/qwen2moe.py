"""Qwen2 with experts, and one that every token uses."""

from shoestring.models.gguf.table.architecture import Architecture, Fixed, Key, Place, Tensors
from shoestring.models.gguf.table.common import DECODER, ENDS, NORMS, attention, experts
from shoestring.models.gguf.table.rotary import Rotary

EXPERTS = (
    Key("expert_count", "num_experts"),
    Key("expert_used_count", "num_experts_per_tok"),
    Key("expert_feed_forward_length", "moe_intermediate_size"),
)
SHARED_EXPERT = Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
ALL_SPARSE = (Fixed("mlp_only_layers", []), Fixed("decoder_sparse_step", 1), Fixed("use_sliding_window", False))
EXPERT_TENSORS: Tensors = {
    **experts("mlp.experts"),
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": Place("ffn_gate_inp_shexp", reshaped=(-1,)),
}

QWEN2_MOE = Architecture(
    "qwen2moe",
    ("qwen2_moe",),
    (*DECODER, Rotary(), *EXPERTS, SHARED_EXPERT, *ALL_SPARSE, Fixed("norm_topk_prob", False), Fixed("qkv_bias", True)),
    lambda _: {**ENDS, **NORMS, **attention(), **EXPERT_TENSORS},
)
