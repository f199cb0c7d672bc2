"""A whole model as one GGUF file for llama.cpp. Shapes: R = rows, K = columns, Y = bytes in a row."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoestring.errors import InputError
from shoestring.export import gguf_families, gguf_layout
from shoestring.export.gguf_file import Entry, architecture, encoded, interleaved, library, their_name, write_file
from shoestring.export.gguf_types import BLOCKS, QUANTS, choose_type
from shoestring.export.gguf_vocab import add_vocabulary
from shoestring.export.tensors import Tensors, rounded
from shoestring.kernels.frozen import ggml_quantize
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import GgufFile, GgufTensor, read_gguf
from shoestring.models.gguf.weights import is_permuted, read_vector
from shoestring.models.native.rope import Rope
from shoestring.models.saved import ModelFiles
from shoestring.nn.ternary import round_groups
from shoestring.nn.weights import Weight
from shoestring.randomness import derive_seed
from shoestring.settings.units import counted

# Of a GGUF base's metadata, these describe the old file and not the model.
_NOT_CARRIED = (
    "split.",
    "quantize.",
    "general.alignment",
    "general.architecture",
    "general.file_type",
    "general.name",
    "general.quantization_version",
)
_ROPE_FACTORS = "rope_freqs.weight"
log = logging.getLogger(__name__)


def _add_rope(writer: Any, config: ModelConfig) -> Tensor | None:
    """Return what each frequency is divided by, if that must be a tensor."""
    rope = config.rope
    size = config.shape.head_size
    writer.add_rope_freq_base(rope.theta)
    writer.add_rope_dimension_count(size)
    if rope.kind == "default":
        return None
    if rope.kind == "llama3" and architecture(config) == "llama":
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
    writer.add_context_length(config.unwindowed_seq_len)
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


def _carry_metadata(writer: Any, base: GgufFile) -> Tensor | None:
    """So the tokenizer and the template stay exactly the base's. Return what `_add_sizes` does."""
    types = library().GGUFValueType
    for key in base.metadata:
        value = base.metadata[key]
        if not key.startswith(_NOT_CARRIED) and value != []:
            value_type, item_type = base.metadata.types(key)
            writer.add_key_value(key, value, types(value_type), None if item_type is None else types(item_type))
    return torch.from_numpy(read_vector(base.tensors[_ROPE_FACTORS])) if _ROPE_FACTORS in base.tensors else None


def _float_blocks(tensors: Tensors, weight: Weight, name: str, config: ModelConfig) -> Iterator[Tensor]:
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
    for block in blocks:
        yield interleaved(block, size) if is_permuted(name, config) else block


def _on_the_same_grid(blocks: Iterator[Tensor], stored: GgufTensor) -> Iterator[np.ndarray]:
    """Round to the levels that the base has, up or down at random, so that the mean is the exact value.

    The base's weights lie on those levels, and an adapter moves most of them by a small part of a step.
    Rounding to the nearest level would take them all back, and so erase the tuning.
    """
    generator = torch.Generator().manual_seed(derive_seed(0, "merge", stored.name) % 2**63)
    start = 0
    for values_RK in blocks:
        rows_RY = np.empty((len(values_RK), stored.row_bytes), np.uint8)
        stored.read_bytes(range(start, start + len(values_RK)), rows_RY)
        start += len(values_RK)
        values_RK = rounded(values_RK, torch.float32, stored.name)
        yield ggml_quantize.round_onto(
            stored.kind, torch.from_numpy(rows_RY.view(np.int8)), values_RK, generator
        ).numpy()


def _own_tensors(tensors: Tensors, config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...], Iterator[Tensor]]]:
    """Their names and shapes in the file, and their rows."""
    if config.uses_transformers:
        for placed in gguf_layout.placed_tensors(config, tensors.weights):
            yield placed.name, placed.shape, placed.blocks(tensors)
        return
    for weight in tensors.weights:
        name = their_name(weight.spec.name, config)
        shape = weight.shape[::-1] if tensors.is_transposed(weight) else weight.shape
        yield name, shape, _float_blocks(tensors, weight, name, config)


def _entry(
    name: str, shape: tuple[int, ...], blocks: Iterator[Tensor], quant: str, config: ModelConfig, base: GgufFile | None
) -> Entry:
    kind = choose_type(name, shape, quant, config).kind
    if base and base.tensors[name].kind == kind and kind in ggml_quantize.BLOCK_TYPES:
        return Entry(name, shape, kind, _on_the_same_grid(blocks, base.tensors[name]))
    return Entry(name, shape, kind, (encoded(block, kind, name) for block in blocks))


def _add_hf_sizes(writer: Any, config: ModelConfig, tensors: Tensors) -> None:
    metadata = gguf_families.metadata_of(config)
    for placed in gguf_layout.placed_tensors(config, tensors.weights):
        if placed.name == "blk.0.ffn_down.weight":  # LFM2 derives its width from that in its config
            metadata["feed_forward_length"] = placed.shape[1]
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
    for key, value in metadata.items():
        adders[type(value)](f"{writer.arch}.{key}", value)


def _report_fallbacks(entries: list[Entry], quant: str, config: ModelConfig) -> None:
    matrices = [entry for entry in entries if entry.name.startswith("blk.")]
    fallen = [each for each in matrices if each.kind != choose_type(each.name, each.shape, quant, config).wanted]
    if fallen:
        log.warning(
            "%s needs rows that divide by %d, so %s with rows of %s stay %s.",
            quant,
            BLOCKS[QUANTS[quant]],
            counted(len(fallen), "tensor"),
            " or ".join(map(str, sorted({entry.shape[-1] for entry in fallen}))),
            " or ".join(sorted({entry.kind.lower() for entry in fallen})),
        )


def write_gguf(path: Path, saved: ModelFiles, quant: str, name: str) -> None:
    gguf = library()
    config = saved.config
    writer = gguf.GGUFWriter(path, architecture(config))
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    base = read_gguf(saved.files[0]) if config.ggml_types else None
    with contextlib.closing(Tensors(saved)) as tensors:
        if base:
            vectors = {_ROPE_FACTORS: _carry_metadata(writer, base)}
        elif config.uses_transformers:
            _add_hf_sizes(writer, config, tensors)
            vectors = {**gguf_layout.rope_factors(config)}
        else:
            vectors = {_ROPE_FACTORS: _add_sizes(writer, config)}
        if not base:
            add_vocabulary(writer, saved.tokenizer, config.shape.vocab)
        entries = [Entry(key, tuple(x.shape), "F32", [x.numpy()]) for key, x in vectors.items() if x is not None]
        entries += [_entry(*each, quant, config, base) for each in _own_tensors(tensors, config)]
        _report_fallbacks(entries, quant, config)
        write_file(writer, path, entries)
