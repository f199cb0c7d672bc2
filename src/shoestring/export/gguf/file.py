"""Writing a GGUF file's tensors, a block of rows at a time."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from shoestring.export.tensors import rounded
from shoestring.kernels.frozen import ggml_quantize
from shoestring.system.files import sync
from shoestring.system.uncached import write_at


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str
    blocks: Iterable[np.ndarray]  # of rows, already in that type


def encoded(block: Tensor, kind: str, name: str) -> np.ndarray:
    if kind == "F32":
        return rounded(block, torch.float32, name).numpy()
    halves = rounded(block, torch.float16, name)  # every other type has its scales in 16 bits
    if kind == "F16":
        return halves.numpy()
    if kind in ggml_quantize.BLOCK_TYPES:
        return ggml_quantize.quantize(kind, block).numpy()
    return np.asarray(gguf.quantize(block.numpy(), gguf.GGMLQuantizationType[kind]))


def write_file(writer: gguf.GGUFWriter, path: Path, entries: Sequence[Entry]) -> None:
    """`writer` has the metadata. It would take each tensor only whole, so it gets none."""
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
        end += -end % writer.data_alignment
        for block in entry.blocks:
            data = block.reshape(-1).view(np.uint8)
            write_at(path, end, data.data)
            end += len(data)
    write_at(path, end, memoryview(bytes(-end % writer.data_alignment)))
    sync(path)
