"""Writing a GGUF file's tensors, a block of rows at a time."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoestring.export.gguf_families import FAMILIES
from shoestring.export.tensors import rounded
from shoestring.extras import need
from shoestring.kernels.frozen import ggml_quantize
from shoestring.models.config import ModelConfig
from shoestring.system.files import sync
from shoestring.system.uncached import write_at

_ALIGNMENT = 32


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str
    blocks: Iterable[np.ndarray]  # of rows, already in that type


def library() -> Any:
    return need("gguf", "--format gguf")


def architecture(config: ModelConfig) -> str:
    if config.uses_transformers:
        return FAMILIES[config.family][0]
    return "llama" if config.family == "mistral" else config.family


@functools.cache
def _name_map(architecture: str, layers: int) -> Any:
    gguf = library()
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)


def their_name(name: str, config: ModelConfig) -> str:
    names = _name_map(architecture(config), config.shape.layers)
    return str(names.get_name(name, try_suffixes=(".weight", ".bias")))


def interleaved(rows: Tensor, head_size: int) -> Tensor:
    """llama.cpp's `llama` rotates neighbouring rows of Q and K together; transformers pairs the halves of a head."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)


def encoded(block: Tensor, kind: str, name: str) -> np.ndarray:
    if kind == "F32":
        return rounded(block, torch.float32, name).numpy()
    halves = rounded(block, torch.float16, name)  # every other type has its scales in 16 bits
    if kind == "F16":
        return halves.numpy()
    if kind in ggml_quantize.BLOCK_TYPES:
        return ggml_quantize.quantize(kind, block).numpy()
    gguf = library()
    return np.asarray(gguf.quantize(block.numpy(), gguf.GGMLQuantizationType[kind]))


def write_file(writer: Any, path: Path, entries: Sequence[Entry]) -> None:
    """`writer` is the library's, and has the metadata. It would take each tensor only whole, so it gets none."""
    gguf = library()
    for entry in entries:
        their_type = gguf.GGMLQuantizationType[entry.kind]
        size = math.prod(gguf.quant_shape_to_byte_shape(entry.shape, their_type))
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), size, raw_dtype=their_type)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    end = path.stat().st_size
    for entry in entries:
        end += -end % _ALIGNMENT
        for block in entry.blocks:
            data = block.reshape(-1).view(np.uint8)
            write_at(path, end, data.data)
            end += len(data)
    write_at(path, end, memoryview(bytes(-end % _ALIGNMENT)))
    sync(path)
