"""A whole model as one GGUF file for llama.cpp. Shapes: R = rows, K = columns, Y = bytes in a row."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from shoestring.export.gguf.encoder_vocabulary import add_encoder_vocabulary
from shoestring.export.gguf.file import Entry, encoded, write_file
from shoestring.export.gguf.quants import LOSSY, QUANTS, choose_type
from shoestring.export.gguf.vocabulary import add_sampling, add_vocabulary, carry_vocabulary, general_name
from shoestring.export.tensors import RowReader, Tensors, block_rows, rounded
from shoestring.kernels.frozen import ggml, ggml_quantize
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import GgufFile, GgufTensor, read_gguf
from shoestring.models.gguf.layout import Layout, Part, PlacedTensor, spans
from shoestring.models.gguf.vocabulary import SAMPLING_KEYS
from shoestring.models.saved import ModelFiles
from shoestring.nn.lora import adapter_names
from shoestring.randomness import derive_seed
from shoestring.settings.units import counted

# Of a GGUF base's general metadata, these describe the old file and not the model.
_NOT_CARRIED = (
    "general.alignment",
    "general.architecture",
    "general.file_type",
    "general.name",
    "general.parameter_count",
    "general.quantization_version",
    *SAMPLING_KEYS,  # the model's own are written
)
log = logging.getLogger(__name__)


def add_metadata(writer: gguf.GGUFWriter, layout: Layout) -> list[Entry]:
    """Return the tensors that belong with it, such as the divisors of the rotary frequencies."""
    entries = []
    for key, value in layout.architecture.metadata(layout.options).items():
        if isinstance(value, np.ndarray):
            entries.append(Entry(key, value.shape, "F32", [value]))
        else:
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{writer.arch}.{key}", value, value_type)
    return entries


def _carry_description(writer: gguf.GGUFWriter, base: GgufFile) -> None:
    """Such as its licence."""
    for key in base.metadata:
        if key.startswith("general.") and not key.startswith(_NOT_CARRIED) and base.metadata[key] != []:
            writer.add_key_value(key, base.metadata[key], *base.metadata.types(key))


def _row_blocks(part: Part, read: RowReader) -> Iterator[Tensor]:
    """The part's rows in the file's order, with all of the weight's columns."""
    weight = part.weight
    height = block_rows(weight)
    if part.is_transposed:
        yield from (block.contiguous() for block in read(weight.spec.rows).T.split(256))
        return
    for start in range(0, part.height, height):
        if part.rows is None:
            yield read(weight.spec.rows[start : start + height])
            continue
        rows = part.rows[start : start + height]
        block = torch.empty(len(rows), *weight.shape[1:])
        for span, positions in spans(rows, height):
            block.numpy()[positions] = read(span).numpy()[rows[positions] - span.start]
        yield block


def _blocks(placed: PlacedTensor, tensors: Tensors) -> Iterator[Tensor]:
    for part in placed.parts:
        for block in _row_blocks(part, tensors.effective_reader(part.weight)):
            if part.columns is not None:
                block = block[:, torch.from_numpy(part.columns)]
            yield torch.from_numpy(part.place.change.to_file(block.numpy())) if part.place.change else block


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


def _copied(stored: GgufTensor) -> Iterator[np.ndarray]:
    rows = range(stored.nbytes // stored.row_bytes)
    for start in range(0, len(rows), 1024):
        chunk = rows[start : start + 1024]
        stored.read_bytes(chunk, rows_RY := np.empty((len(chunk), stored.row_bytes), np.uint8))
        yield rows_RY


def _is_adapted(placed: PlacedTensor, tensors: Tensors) -> bool:
    down, _ = adapter_names(placed.parts[0].weight.spec.name)
    return any(factor.spec.name == down for factor in tensors.adapters)


def _entry(placed: PlacedTensor, tensors: Tensors, quant: str, config: ModelConfig, base: GgufFile | None) -> Entry:
    name = placed.name
    blocks = _blocks(placed, tensors)
    kind = choose_type(name, placed.shape, quant, config).kind
    stored = base.tensors.get(name) if base else None
    if stored and stored.shape == placed.shape:
        if stored.kind == "MXFP4" and quant in LOSSY and not _is_adapted(placed, tensors):
            return Entry(name, placed.shape, stored.kind, _copied(stored))  # gpt-oss's experts were trained in it
        if stored.kind == kind and kind in ggml_quantize.BLOCK_TYPES:
            return Entry(name, placed.shape, kind, _on_the_same_grid(blocks, stored))
    return Entry(name, placed.shape, kind, (encoded(block, kind, name) for block in blocks))


def _report_fallbacks(entries: list[Entry], quant: str, config: ModelConfig) -> None:
    matrices = [entry for entry in entries if entry.name.startswith("blk.") and entry.kind != "MXFP4"]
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


def _base_file(saved: ModelFiles) -> GgufFile | None:
    return read_gguf(saved.files[0]) if saved.config.ggml_types else None


def write_gguf(path: Path, saved: ModelFiles, quant: str, name: str) -> None:
    config = saved.config
    layout = Layout(config)
    writer = gguf.GGUFWriter(path, layout.architecture.name)
    writer.add_name(general_name(name, saved.tokenizer))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    entries = add_metadata(writer, layout)
    if base := _base_file(saved):
        _carry_description(writer, base)
        carry_vocabulary(writer, base, saved.tokenizer)
    elif config.is_encoder:
        add_encoder_vocabulary(writer, saved.tokenizer, config.shape.vocab, layout.options["type_vocab_size"])
    else:
        add_vocabulary(writer, saved.tokenizer, config.shape.vocab)
    add_sampling(writer, saved.tokenizer)
    with contextlib.closing(Tensors(saved)) as tensors:
        entries += [_entry(placed, tensors, quant, config, base) for placed in layout.placed(tensors.weights)]
        _report_fallbacks(entries, quant, config)
        write_file(writer, path, entries)


def write_weights_only(path: Path, saved: ModelFiles, quant: str) -> None:
    """The same tensors as `write_gguf` writes, to try a type out."""
    layout = Layout(saved.config)
    base = _base_file(saved)
    with contextlib.closing(Tensors(saved)) as tensors:
        entries = [_entry(placed, tensors, quant, saved.config, base) for placed in layout.placed(tensors.weights)]
        write_file(gguf.GGUFWriter(path, layout.architecture.name), path, entries)
