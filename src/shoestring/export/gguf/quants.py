"""Which ggml type each tensor gets for a `--quant`. The mixes are those of llama-quantize."""

import logging
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from shoestring.errors import InputError
from shoestring.kernels.frozen.ggml import block_size, row_bytes
from shoestring.models.config import ModelConfig

QUANTS = {  # and the type that most of their matrices have
    "f32": "F32",
    "f16": "F16",
    "q8_0": "Q8_0",
    "q6_k": "Q6_K",
    "q5_k_m": "Q5_K",
    "q4_k_m": "Q4_K",
    "q4_0": "Q4_0",
    "tq1_0": "TQ1_0",
    "tq2_0": "TQ2_0",
}
LOSSY = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
_FOR_SHORTER_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# llama.cpp takes these matrices only as floats, and so it does with all whose names do not end in ".weight".
_ALWAYS_FLOAT = ("position_embd", "token_types", "ffn_gate_inp", "conv", "ssm_conv1d", "ssm_norm", "cls", "cls.output")
log = logging.getLogger(__name__)


class TypeChoice(NamedTuple):
    wanted: str
    kind: str  # the nearest type whose blocks divide the rows


def _fitting(kind: str, columns: int) -> str:
    for candidate in (kind, _FOR_SHORTER_ROWS.get(kind, kind)):
        if columns % block_size(candidate) == 0:
            return candidate
    return "F16"


def choose_quant(config: ModelConfig, quant: str | None) -> str:
    shape = config.shape
    widths = sorted({shape.width, shape.heads * shape.head_size, shape.ff})
    if quant is None:
        if set(config.ggml_types.values()) - {"F32", "F16", "BF16"}:
            return "q8_0"  # more bits would add nothing to a base that has fewer
        fits = config.ternary and any(width % 256 == 0 for width in widths)
        if config.ternary and not fits:
            log.info("The ternary types need widths that divide by 256, and this model's are %s: using f16.", widths)
        return "tq2_0" if fits else "f16"
    if quant.startswith("tq") and not config.ternary:
        raise InputError(f"--quant {quant} holds ternary weights, and this model is dense.\nUse f16 or q8_0.")
    kind = QUANTS[quant]
    block = block_size(_FOR_SHORTER_ROWS.get(kind, kind))
    if all(width % block for width in widths):
        others = "q8_0 or f16" if widths[0] % block_size("Q8_0") == 0 else "f16"
        raise InputError(
            f"--quant {quant} needs widths that divide by {block}, and this model's are "
            f"{' and '.join(map(str, widths))}.\nUse {others}."
        )
    return quant


def _gets_more_bits(block: int, layers: int) -> bool:
    """The first eighth of the blocks, the last eighth, and every third between."""
    eighth = layers // 8
    return block < eighth or block >= 7 * layers // 8 or (block - eighth) % 3 == 2


def _wanted(name: str, quant: str, config: ModelConfig) -> str:
    kind = QUANTS[quant]
    in_block = re.fullmatch(r"blk\.(\d+)\.([\w.]+)\.weight", name)
    if not in_block:
        is_head = name == "output.weight" or config.shape.tied
        if quant.startswith("tq") and not config.fully_ternary:
            return "Q8_0"
        return "Q6_K" if is_head and quant in LOSSY and quant != "q8_0" else kind
    is_sensitive = in_block[2] in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
    if quant.endswith("_k_m") and is_sensitive and _gets_more_bits(int(in_block[1]), config.shape.layers):
        return "Q6_K"
    return kind


def choose_type(name: str, shape: tuple[int, ...], quant: str, config: ModelConfig) -> TypeChoice:
    """`name` is llama.cpp's."""
    module, _, suffix = name.rpartition(".")
    if len(shape) == 1 or suffix != "weight" or module.endswith(_ALWAYS_FLOAT):
        return TypeChoice("F32", "F32")
    wanted = _wanted(name, quant, config)
    return TypeChoice(wanted, _fitting(wanted, shape[-1]))


def larger_quants(quant: str, shapes: Mapping[str, tuple[int, ...]], config: ModelConfig) -> list[str]:
    """The lossy types that give a larger file than `quant`, smallest first. `shapes` are the file's tensors."""

    def size(each: str) -> int:
        kinds = ((choose_type(name, shape, each, config).kind, shape) for name, shape in shapes.items())
        return sum(math.prod(shape[:-1]) * row_bytes(kind, shape[-1]) for kind, shape in kinds)

    candidates = ("tq1_0", "tq2_0") if config.ternary else LOSSY  # the other block types cannot hold ternary weights
    by_size = {size(each): each for each in ("f16", *candidates)[::-1]}  # of equal sizes, the plainest name
    return [by_size[each] for each in sorted(by_size) if each > size(quant)]
