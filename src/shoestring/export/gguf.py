"""One GGUF file for llama.cpp, written a block of rows at a time."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoestring.data.readers.files import need
from shoestring.errors import InputError
from shoestring.export.gguf_vocab import add_vocabulary
from shoestring.export.hf import rounded
from shoestring.export.tensors import Tensors
from shoestring.models.config import ModelConfig
from shoestring.models.native.rope import Rope
from shoestring.models.saved import Saved
from shoestring.nn.ternary import round_groups
from shoestring.nn.weights import Weight
from shoestring.settings.units import counted
from shoestring.system.files import sync
from shoestring.system.uncached import write_at

BLOCKS = {"f32": 1, "f16": 1, "q8_0": 32, "tq1_0": 256, "tq2_0": 256}  # a row's length must be a multiple of this
_ALIGNMENT = 32
log = logging.getLogger(__name__)


def library() -> Any:
    return need("gguf", "--format gguf")


def _architecture(config: ModelConfig) -> str:
    return "llama" if config.family == "mistral" else config.family


def _input_widths(config: ModelConfig) -> list[int]:
    shape = config.shape
    return sorted({shape.width, shape.heads * shape.head_size, shape.ff})


def choose_quant(config: ModelConfig, quant: str | None) -> str:
    widths = _input_widths(config)
    if quant is None:
        fits = config.ternary and any(width % 256 == 0 for width in widths)
        if config.ternary and not fits:
            log.info("The ternary types need widths that divide by 256, and this model's are %s: using f16.", widths)
        return "tq2_0" if fits else "f16"
    if quant.startswith("tq") and not config.ternary:
        raise InputError(f"--quant {quant} holds ternary weights, and this model is dense.\nUse f16 or q8_0.")
    if all(width % BLOCKS[quant] for width in widths):
        raise InputError(
            f"--quant {quant} needs widths that divide by {BLOCKS[quant]}, and this model's are "
            f"{' and '.join(map(str, widths))}.\nUse {'q8_0 or ' * (widths[0] % 32 == 0)}f16."
        )
    return quant


def _add_rope(writer: Any, config: ModelConfig) -> Tensor | None:
    """Return what each frequency is divided by, if that must be a tensor."""
    rope, size = config.rope, config.shape.head_size
    writer.add_rope_freq_base(rope.theta)
    writer.add_rope_dimension_count(size)
    if rope.kind == "default":
        return None
    if rope.kind == "llama3" and _architecture(config) == "llama":
        return Rope(rope.theta).frequencies(size) / rope.frequencies(size)
    is_plain_yarn = rope.turns == (1, 32) and math.isclose(rope.amplitude, 1 + 0.1 * math.log(rope.factor))
    if rope.kind != "linear" and not is_plain_yarn:
        raise InputError(f"llama.cpp cannot stretch positions as this model's {rope.kind} does.\nUse --format hf.")
    writer.add_rope_scaling_type(library().RopeScalingType(rope.kind))
    writer.add_rope_scaling_factor(rope.factor)
    writer.add_rope_scaling_orig_ctx_len(rope.original)
    return None


def _add_sizes(writer: Any, config: ModelConfig) -> Tensor | None:
    shape = config.shape
    writer.add_context_length(config.reach)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ff)
    writer.add_head_count(shape.heads)
    writer.add_vocab_size(shape.vocab)
    if config.biased and config.family == "qwen3":
        raise InputError("llama.cpp cannot run a Qwen3 with attention_bias.\nUse --format hf.")
    if config.family == "gpt2":
        writer.add_layer_norm_eps(config.eps)
        return None
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(config.eps)
    return _add_rope(writer, config)


def _blocks(tensors: Tensors, weight: Weight, config: ModelConfig) -> Iterator[Tensor]:
    """Rows as llama.cpp wants them."""
    size = config.shape.head_size
    if tensors.is_transposed(weight):
        yield from (block.contiguous() for block in torch.cat([*tensors.blocks(weight)]).T.split(size))
        return
    blocks = tensors.blocks(weight, size)
    if config.fully_ternary and not weight.is_vector:
        blocks = map(round_groups, blocks)
    elif tensors.is_ternary(weight):
        scale = tensors.scale(weight)
        blocks = (codes.float().sub_(1).mul_(scale) for codes in tensors.codes(weight, scale, size))
    # Its `llama` turns neighbouring values together, where transformers pairs the two halves of a head.
    pairs_up = _architecture(config) == "llama" and weight.spec.name.split(".")[-2] in ("q_proj", "k_proj")
    for block in blocks:
        yield block.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).reshape(block.shape) if pairs_up else block


def _type_of(weight: Weight, inputs: int, quant: str, config: ModelConfig) -> str:
    if weight.is_vector or weight.spec.name.endswith("wpe.weight"):
        return "f32"
    if quant.startswith("tq") and weight.role != "matrix" and not config.fully_ternary:
        quant = "q8_0"
    return quant if inputs % BLOCKS[quant] == 0 else "f16"


def _encoded(block: Tensor, kind: str, name: str) -> np.ndarray:
    if kind == "f32":
        return rounded(block, torch.float32, name).numpy()
    halves = rounded(block, torch.float16, name)  # every other type has its scales in 16 bits
    gguf = library()
    return (
        halves.numpy()
        if kind == "f16"
        else np.asarray(gguf.quantize(block.numpy(), gguf.GGMLQuantizationType[kind.upper()]))
    )


def write_gguf(path: Path, saved: Saved, quant: str, name: str) -> None:
    gguf, config = library(), saved.config
    writer = gguf.GGUFWriter(path, _architecture(config))
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    divisors = _add_sizes(writer, config)
    add_vocabulary(writer, saved.tokenizer, config.shape.vocab)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[_architecture(config).upper()], config.shape.layers)
    with contextlib.closing(Tensors(saved)) as tensors:
        contents: list[tuple[str, tuple[int, ...], str, Iterator[Tensor]]] = []
        if divisors is not None:
            contents.append(("rope_freqs.weight", divisors.shape, "f32", iter([divisors])))
        narrow = list[int]()
        for weight in tensors.weights:
            shape = weight.spec.shape[:: -1 if tensors.is_transposed(weight) else 1]
            kind = _type_of(weight, shape[-1], quant, config)
            narrow += [shape[-1]] * (weight.role == "matrix" and kind != quant)
            theirs = names.get_name(weight.spec.name, try_suffixes=(".weight", ".bias"))
            contents.append((theirs, shape, kind, _blocks(tensors, weight, config)))
        if narrow:
            log.warning(
                "%s needs rows that divide by %d, so %s with rows of %s stay f16.",
                *(quant, BLOCKS[quant], counted(len(narrow), "tensor"), " or ".join(map(str, sorted(set(narrow))))),
            )
        for theirs, shape, kind, _ in contents:
            their_type = gguf.GGMLQuantizationType[kind.upper()]
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, their_type))
            writer.add_tensor_info(theirs, shape, np.dtype(np.float32), size, raw_dtype=their_type)
        with contextlib.closing(writer):  # it would take each tensor only whole
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        end = path.stat().st_size
        for theirs, _, kind, blocks in contents:
            end += -end % _ALIGNMENT
            for block in blocks:
                data = _encoded(block, kind, theirs).reshape(-1).view(np.uint8)
                write_at(path, end, data.data)
                end += len(data)
    write_at(path, end, memoryview(bytes(-end % _ALIGNMENT)))
    sync(path)
