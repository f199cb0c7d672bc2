"""The tensors of a model outside our own families, as llama.cpp names and orders them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoestring.export.gguf_families import FAMILIES, NotInLlamaCpp, head_size_of, text_config
from shoestring.export.gguf_file import interleaved
from shoestring.export.tensors import Tensors
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.weights import BLOCK_MODULES, OUTER_MODULES
from shoestring.nn.weights import Weight

_OUTER = {name.removeprefix("model."): theirs for name, theirs in OUTER_MODULES.items()}
_OUTER["embedding_norm"] = "token_embd_norm"
# Two names stand for a matrix whose first half is a gate.
_IN_BLOCK = BLOCK_MODULES | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "shared_mlp.input_linear": "ffn_gate ffn_up",
    "shared_mlp.output_linear": "ffn_down",
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_BARE = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
_NAME = re.compile(r"(?:language_model\.)?(?:model\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.+)")


@dataclass(frozen=True)
class Placed:
    """A tensor of the file."""

    name: str
    weights: tuple[Weight, ...]  # one, or each expert's
    rows: Tensor | None = None  # which of a weight's, in the file's order
    columns: Tensor | None = None
    change: Callable[[Tensor], Tensor] | None = None

    @property
    def is_stack(self) -> bool:
        return "_exps" in self.name

    @property
    def shape(self) -> tuple[int, ...]:
        height, *rest = self.weights[0].shape
        shape = (height if self.rows is None else len(self.rows), *rest)
        if self.name.endswith("inp_shexp.weight"):
            return shape[1:]
        return (len(self.weights), *shape) if self.is_stack else shape

    def blocks(self, tensors: Tensors) -> Iterator[Tensor]:
        for weight in self.weights:
            blocks = tensors.blocks(weight)
            for block in blocks if self.rows is None else torch.cat(list(blocks))[self.rows].split(256):
                block = block if self.columns is None else block[:, self.columns]
                yield self.change(block) if self.change else block


def _by_key_head(text: Any, size: int) -> Tensor:
    """transformers has the value heads of each key head together; llama.cpp takes the key heads in turn."""
    indices = torch.arange(text.linear_num_value_heads * size)
    return indices.view(text.linear_num_key_heads, -1, size).transpose(0, 1).flatten()


def _for_qwen35(placed: Placed, text: Any) -> Placed:
    kind = placed.name.split(".")[2] if placed.name.startswith("blk.") else ""
    values = _by_key_head(text, text.linear_value_head_dim)
    if kind in ("attn_qkv", "ssm_conv1d"):
        before = 2 * text.linear_num_key_heads * text.linear_key_head_dim
        return replace(placed, rows=torch.cat([torch.arange(before), before + values]))
    if kind in ("ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
        return replace(placed, rows=_by_key_head(text, 1), change=(lambda a: -a.exp()) if kind == "ssm_a" else None)
    if kind == "ssm_out":
        return replace(placed, columns=values)
    return replace(placed, rows=values) if kind == "attn_gate" else placed


def _named(weight: Weight, *, has_offset_norms: bool) -> Iterator[Placed]:
    found = _NAME.fullmatch(re.sub(r"experts\.\d+\.", "experts.", weight.spec.name))
    assert found
    block, rest = found.groups()
    if rest in _BARE:
        yield Placed(f"blk.{block}.{_BARE[rest]}", (weight,))
        return
    module, _, suffix = rest.rpartition(".")
    names = (_IN_BLOCK if block else _OUTER).get(module, "").split()
    if not names or (suffix == "bias" and not module.endswith(("q_proj", "k_proj", "v_proj"))):
        raise NotInLlamaCpp(f"the weight {weight.spec.name}")
    if module == "post_attention_layernorm" and has_offset_norms:
        names = ["post_attention_norm"]
    for name, rows in zip(names, torch.arange(weight.shape[0]).chunk(len(names)), strict=True):
        adds_one = has_offset_norms and name.endswith("norm") and name != "ssm_norm"
        whole_name = f"blk.{block}.{name}.{suffix}" if block else f"{name}.{suffix}"
        yield Placed(whole_name, (weight,), rows if names[1:] else None, change=(lambda x: x + 1) if adds_one else None)


def placed_tensors(config: ModelConfig, weights: Iterable[Weight]) -> list[Placed]:
    architecture = FAMILIES[config.family][0]
    text = text_config(config)
    found: dict[str, Placed] = {}
    for weight in weights:
        for placed in _named(weight, has_offset_norms=architecture.startswith(("gemma", "qwen35"))):
            if architecture == "granite" and placed.name.split(".")[-2] in ("attn_q", "attn_k"):
                placed = replace(placed, rows=interleaved(torch.arange(weight.shape[0]), head_size_of(text)))
            elif architecture.startswith("qwen35"):
                placed = _for_qwen35(placed, text)
            earlier = found[placed.name].weights if placed.name in found else ()
            found[placed.name] = replace(placed, weights=(*earlier, weight))
    return list(found.values())


def rope_factors(config: ModelConfig) -> dict[str, Tensor]:
    rope = text_config(config).rope_parameters
    if rope.get("rope_type") != "longrope":
        return {}
    return {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]).float() for kind in ("long", "short")}
