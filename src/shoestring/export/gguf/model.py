"""A whole model as one GGUF file for llama.cpp. Shapes: R = rows, K = columns, Y = bytes in a row."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from shoestring.errors import InputError
from shoestring.export.gguf.file import Entry, encoded, write_file
from shoestring.export.gguf.layout import PlacedTensor, placed_tensors, rope_factors
from shoestring.export.gguf.metadata import metadata_of
from shoestring.export.gguf.quants import QUANTS, choose_type
from shoestring.export.gguf.vocabulary import add_sampling, add_vocabulary
from shoestring.export.tensors import Tensors, rounded
from shoestring.kernels.frozen import ggml, ggml_quantize
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import GgufFile, GgufTensor, read_gguf
from shoestring.models.gguf.names import ROPE_FACTORS, architecture
from shoestring.models.gguf.vocabulary import SAMPLING_KEYS, START_OF_TEMPLATE
from shoestring.models.gguf.weights import read_vector
from shoestring.models.native.rope import Rope
from shoestring.models.saved import ModelFiles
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
    *SAMPLING_KEYS,  # the model's own are written
)
_TEMPLATE = "tokenizer.chat_template"
log = logging.getLogger(__name__)


def _add_rope(writer: gguf.GGUFWriter, config: ModelConfig) -> Tensor | None:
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
    writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
    writer.add_rope_scaling_factor(rope.factor)
    writer.add_rope_scaling_orig_ctx_len(rope.original)
    return None


def _add_sizes(writer: gguf.GGUFWriter, config: ModelConfig) -> Tensor | None:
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


def _carry_metadata(writer: gguf.GGUFWriter, base: GgufFile, template: str | None) -> Tensor | None:
    """The tokenizer stays exactly the base's, and so does the template unless the run changed it, as --system does.

    Return what `_add_sizes` does.
    """
    own = base.metadata.get(_TEMPLATE, "")
    is_changed = template and template not in (own, START_OF_TEMPLATE + own)
    for key in base.metadata:
        value = base.metadata[key]
        if not key.startswith(_NOT_CARRIED) and value != [] and not (is_changed and key == _TEMPLATE):
            writer.add_key_value(key, value, *base.metadata.types(key))
    if template and is_changed:
        writer.add_chat_template(template)
    return torch.from_numpy(read_vector(base.tensors[ROPE_FACTORS])) if ROPE_FACTORS in base.tensors else None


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


def _entry(placed: PlacedTensor, tensors: Tensors, quant: str, config: ModelConfig, base: GgufFile | None) -> Entry:
    name = placed.name
    blocks = placed.blocks(tensors)
    kind = choose_type(name, placed.shape, quant, config).kind
    if base and base.tensors[name].kind == kind and kind in ggml_quantize.BLOCK_TYPES:
        return Entry(name, placed.shape, kind, _on_the_same_grid(blocks, base.tensors[name]))
    return Entry(name, placed.shape, kind, (encoded(block, kind, name) for block in blocks))


def _add_hf_sizes(writer: gguf.GGUFWriter, config: ModelConfig, layout: list[PlacedTensor]) -> None:
    metadata = metadata_of(config)
    for placed in layout:
        if placed.name == "blk.0.ffn_down.weight":  # LFM2 derives its width from that in its config
            metadata["feed_forward_length"] = placed.shape[1]
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, value_type)


def _report_fallbacks(entries: list[Entry], quant: str, config: ModelConfig) -> None:
    matrices = [entry for entry in entries if entry.name.startswith("blk.")]
    fallen = [each for each in matrices if each.kind != choose_type(each.name, each.shape, quant, config).wanted]
    if fallen:
        log.warning(
            "%s needs rows that divide by %d, so %s with rows of %s stay %s.",
            quant,
            ggml.block_size(QUANTS[quant]),
            counted(len(fallen), "tensor"),
            " or ".join(map(str, sorted({entry.shape[-1] for entry in fallen}))),
            " or ".join(sorted({entry.kind.lower() for entry in fallen})),
        )


def write_gguf(path: Path, saved: ModelFiles, quant: str, name: str) -> None:
    config = saved.config
    writer = gguf.GGUFWriter(path, architecture(config))
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    base = read_gguf(saved.files[0]) if config.ggml_types else None
    with contextlib.closing(Tensors(saved)) as tensors:
        layout = placed_tensors(config, tensors.weights)
        if base:
            vectors = {ROPE_FACTORS: _carry_metadata(writer, base, saved.tokenizer.config.get("chat_template"))}
        elif config.uses_transformers:
            _add_hf_sizes(writer, config, layout)
            vectors = {**rope_factors(config)}
        else:
            vectors = {ROPE_FACTORS: _add_sizes(writer, config)}
        if not base:
            add_vocabulary(writer, saved.tokenizer, config.shape.vocab)
        add_sampling(writer, saved.tokenizer)
        entries = [Entry(key, tuple(x.shape), "F32", [x.numpy()]) for key, x in vectors.items() if x is not None]
        entries += [_entry(placed, tensors, quant, config, base) for placed in layout]
        _report_fallbacks(entries, quant, config)
        write_file(writer, path, entries)


def write_weights_only(path: Path, saved: ModelFiles, quant: str) -> None:
    """The same tensors as `write_gguf` writes, to try a type out."""
    config = saved.config
    base = read_gguf(saved.files[0]) if config.ggml_types else None
    with contextlib.closing(Tensors(saved)) as tensors:
        entries = [_entry(placed, tensors, quant, config, base) for placed in placed_tensors(config, tensors.weights)]
        write_file(gguf.GGUFWriter(path, architecture(config)), path, entries)
