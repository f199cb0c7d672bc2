"""A model's tensors, as llama.cpp names and orders them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoestring.export.gguf.metadata import NotInLlamaCpp, head_size_of, text_config
from shoestring.export.tensors import Tensors
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.names import architecture, gguf_name, interleaved, is_interleaved
from shoestring.nn.weights import Weight

# Where the gguf package has no name, as llama.cpp's converter renames or splits the tensor. A gate is the first half.
_RENAMED = {
    "lm_head.weight": ["output.weight"],
    "shared_mlp.input_linear.weight": ["ffn_gate.weight", "ffn_up.weight"],
    "shared_mlp.output_linear.weight": ["ffn_down.weight"],
    "mlp.experts.gate_up_proj.weight": ["ffn_gate_exps.weight", "ffn_up_exps.weight"],
    "linear_attn.dt_bias": ["ssm_dt.bias"],
}
_NAME = re.compile(r"(?:language_model\.)?(?:model\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.+)")


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor of the file."""

    name: str
    weights: tuple[Weight, ...]  # one, or each expert's
    rows: Tensor | None = None  # which of a weight's, in the file's order
    columns: Tensor | None = None
    change: Callable[[Tensor], Tensor] | None = None
    head_size: int | None = None  # if the rows of each head are interleaved
    is_transposed: bool = False

    @property
    def is_stack(self) -> bool:
        return "_exps" in self.name

    @property
    def shape(self) -> tuple[int, ...]:
        height, *rest = self.weights[0].shape[::-1] if self.is_transposed else self.weights[0].shape
        shape = (height if self.rows is None else len(self.rows), *rest)
        if self.name.endswith("inp_shexp.weight"):
            return shape[1:]
        return (len(self.weights), *shape) if self.is_stack else shape

    @property
    def row_order(self) -> Tensor:
        """For each row that the file has of a weight, which of the weight's rows it is."""
        height = self.weights[0].shape[-1 if self.is_transposed else 0]
        rows = torch.arange(height) if self.rows is None else self.rows
        return interleaved(rows, self.head_size) if self.head_size else rows

    def blocks(self, tensors: Tensors) -> Iterator[Tensor]:
        for weight in self.weights:
            blocks: Iterable[Tensor] = tensors.effective_blocks(weight, self.head_size or 1)
            if self.is_transposed:
                blocks = (block.contiguous() for block in torch.cat(list(blocks)).T.split(256))
            if self.rows is not None:
                blocks = torch.cat(list(blocks))[self.rows].split(256)
            for block in blocks:
                block = interleaved(block, self.head_size) if self.head_size else block
                block = block if self.columns is None else block[:, self.columns]
                yield self.change(block) if self.change else block


def _by_key_head(text: Any, size: int) -> Tensor:
    """transformers has the value heads of each key head together; llama.cpp takes the key heads in turn."""
    indices = torch.arange(text.linear_num_value_heads * size)
    return indices.view(text.linear_num_key_heads, -1, size).transpose(0, 1).flatten()


def _for_qwen35(placed: PlacedTensor, text: Any) -> PlacedTensor:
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


def _hf_tensors(weight: Weight, config: ModelConfig) -> Iterator[PlacedTensor]:
    """The one or two tensors that a weight of a transformers model becomes."""
    arch = architecture(config)
    found = _NAME.fullmatch(re.sub(r"experts\.\d+\.", "experts.", weight.spec.name))
    assert found
    block, rest = found.groups()
    if rest in _RENAMED:
        names = [f"blk.{block}.{name}" if block else name for name in _RENAMED[rest]]
    else:
        names = [gguf_name(f"model.layers.{block}.{rest}" if block else f"model.{rest}", arch) or ""]
    if not names[0] or (rest.endswith(".bias") and not rest.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))):
        raise NotInLlamaCpp(f"the weight {weight.spec.name}")
    for name, rows in zip(names, torch.arange(weight.shape[0]).chunk(len(names)), strict=True):
        placed = PlacedTensor(name, (weight,), rows if names[1:] else None)
        if arch.startswith(("gemma", "qwen35")) and name.endswith("norm.weight") and "ssm_norm" not in name:
            placed = replace(placed, change=lambda x: x + 1)  # transformers stores these norms less one
        yield _for_qwen35(placed, text_config(config)) if arch.startswith("qwen35") else placed


def _native_tensors(weight: Weight, config: ModelConfig) -> Iterator[PlacedTensor]:
    name = gguf_name(weight.spec.name, architecture(config))
    assert name
    yield PlacedTensor(name, (weight,), is_transposed=config.stores_transposed and weight.role == "matrix")


def placed_tensors(config: ModelConfig, weights: Iterable[Weight]) -> list[PlacedTensor]:
    head_size = head_size_of(text_config(config)) if config.uses_transformers else config.shape.head_size
    found: dict[str, PlacedTensor] = {}
    for weight in weights:
        for placed in (_hf_tensors if config.uses_transformers else _native_tensors)(weight, config):
            if is_interleaved(placed.name, architecture(config)):
                placed = replace(placed, head_size=head_size)
            earlier = found[placed.name].weights if placed.name in found else ()
            found[placed.name] = replace(placed, weights=(*earlier, weight))
    return list(found.values())


def rope_factors(config: ModelConfig) -> dict[str, Tensor]:
    rope = text_config(config).rope_parameters
    if rope.get("rope_type") != "longrope":
        return {}
    return {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]).float() for kind in ("long", "short")}
