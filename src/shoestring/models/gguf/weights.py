"""Reading a GGUF file's tensors as the weights of our models, which have transformers' names and order of rows."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoestring.errors import InputError
from shoestring.kernels.frozen import ggml
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import GgufFile, GgufTensor, damaged
from shoestring.models.gguf.names import architecture, gguf_name, interleaved, is_interleaved
from shoestring.nn.weights import Weight
from shoestring.store.tensor_files import Reader, Source

ByteReader = Callable[[range, NDArray[np.uint8]], None]

_CHUNK_BYTES = 2 * 2**20  # read at once, where rows must be reordered or converted


def _file_rows(rows: range, head_size: int) -> NDArray[np.intp]:
    """Where llama.cpp keeps those rows of Q or K."""
    whole_heads = torch.arange(rows.stop + -rows.stop % head_size)
    return interleaved(whole_heads, head_size).argsort()[rows.start : rows.stop].numpy()


def _unpermuting(tensor: GgufTensor, head_size: int) -> ByteReader:
    height = head_size * max(1, _CHUNK_BYTES // (head_size * tensor.row_bytes))

    def read(rows: range, into: NDArray[np.uint8]) -> None:
        heads = range(rows.start - rows.start % head_size, rows.stop + -rows.stop % head_size)
        buffer = np.empty((min(height, len(heads)), tensor.row_bytes), np.uint8)
        for start in range(0, len(heads), height):
            stored = heads[start : start + height]
            tensor.read_bytes(stored, buffer[: len(stored)])
            wanted = range(max(stored.start, rows.start), min(stored.stop, rows.stop))
            target = into[wanted.start - rows.start : wanted.stop - rows.start]
            # The default mode would fill a copy of the target first.
            np.take(buffer, _file_rows(wanted, head_size) - stored.start, axis=0, out=target, mode="clip")

    return read


def _packed_reader(read_bytes: ByteReader) -> Reader:
    def read(rows: range, into: Tensor) -> None:
        read_bytes(rows, into.numpy().view(np.uint8))

    return read


def _float_reader(tensor: GgufTensor, read_bytes: ByteReader) -> Reader:
    height = max(1, _CHUNK_BYTES // tensor.row_bytes)

    def read(rows: range, into: Tensor) -> None:
        buffer = np.empty((min(height, len(rows)), tensor.row_bytes), np.uint8)
        for start in range(0, len(rows), height):
            part = rows[start : start + height]
            blocks = buffer[: len(part)]
            read_bytes(part, blocks)
            target = into[start : start + height]
            ggml.dequantize(tensor.kind, torch.from_numpy(blocks.view(np.int8)), tensor.shape[-1], target)

    return read


def read_vector(tensor: GgufTensor) -> NDArray[np.float32]:
    values = torch.empty(1, tensor.shape[0])
    _float_reader(tensor, tensor.read_bytes)(range(1), values)
    return values.numpy().reshape(-1)


def _vector_reader(tensor: GgufTensor, head_size: int | None) -> Reader:
    def read(rows: range, into: Tensor) -> None:
        into.numpy()[:] = read_vector(tensor)[_file_rows(rows, head_size) if head_size else rows]

    return read


@dataclass(frozen=True)
class _GateAndUp(GgufTensor):
    """Two tensors of one shape and type, as one with the rows of both. Its offset is that of the first."""

    second_offset: int

    def read_bytes(self, rows: range, into: NDArray[np.uint8]) -> None:
        half = self.shape[0] // 2
        count = len(range(rows.start, min(rows.stop, half)))
        second = GgufTensor(self.name, self.kind, self.shape, self.path, self.second_offset - half * self.row_bytes)
        if count:
            super().read_bytes(rows[:count], into[:count])
        if rows[count:]:
            second.read_bytes(rows[count:], into[count:])


def _expert(file: GgufFile, block: str, expert: int, matrix: str) -> GgufTensor | None:
    stacks = [file.tensors.get(f"blk.{block}.ffn_{part}_exps.weight") for part in matrix.split("_")]
    found = [each for each in stacks if each and len(each.shape) == 3 and expert < each.shape[0]]
    if len(found) < len(stacks):
        return None
    first, *others = (
        replace(each, shape=each.shape[1:], offset=each.offset + expert * each.nbytes // each.shape[0])
        for each in found
    )
    if not others:
        return first
    if (others[0].kind, others[0].shape, others[0].path) != (first.kind, first.shape, first.path):
        raise InputError(
            f"{file.path} has {first.name} and {others[0].name} in different types or parts.\n"
            "Give the model as one file in Q4_K_M, or in another plain mix."
        )
    shape = 2 * first.shape[0], first.shape[1]
    return _GateAndUp(first.name, first.kind, shape, first.path, first.offset, others[0].offset)


def tensor_for(file: GgufFile, name: str) -> GgufTensor | None:
    if found := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(gate_up|down)_proj\.weight", name):
        return _expert(file, found[1], int(found[2]), found[3])
    return file.tensors.get(gguf_name(name, file.architecture) or "")


def _reader(tensor: GgufTensor, weight: Weight, config: ModelConfig) -> Reader:
    head_size = config.shape.head_size if is_interleaved(tensor.name, architecture(config)) else None
    if weight.is_vector:
        return _vector_reader(tensor, head_size)
    read_bytes = _unpermuting(tensor, head_size) if head_size else tensor.read_bytes
    return _packed_reader(read_bytes) if weight.packing else _float_reader(tensor, read_bytes)


def gguf_sources(weights: Iterable[Weight], file: GgufFile, config: ModelConfig) -> dict[str, Source]:
    """For those of the weights that the file has. A packed one gets the file's blocks, and any other gets float32."""
    sources = {}
    for weight in weights:
        tensor = tensor_for(file, weight.spec.name)
        if tensor is None:
            continue
        if tensor.shape != weight.shape or (weight.packing and weight.packing.kind != tensor.kind):
            raise damaged(file.path, f"{tensor.name} is not the tensor that the run began with")
        sources[weight.spec.name] = Source(weight.spec, _reader(tensor, weight, config))
    return sources
