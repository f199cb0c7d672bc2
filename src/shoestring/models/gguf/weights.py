"""Reading a GGUF file's tensors as the weights of our models, which have transformers' names and order of rows."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoestring.kernels.frozen import ggml
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import GgufFile, GgufTensor, damaged
from shoestring.nn.weights import Weight
from shoestring.store.tensor_files import Reader, Source

ByteReader = Callable[[range, NDArray[np.uint8]], None]

_CHUNK_BYTES = 2 * 2**20  # read at once, where rows must be reordered or converted
OUTER_MODULES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
BLOCK_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def gguf_name(name: str) -> str | None:
    """From "model.layers.0.self_attn.q_proj.weight" to "blk.0.attn_q.weight". None for a weight that no file has."""
    module, _, parameter = name.rpartition(".")
    if module in OUTER_MODULES:
        return f"{OUTER_MODULES[module]}.{parameter}"
    in_block = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module)
    if in_block and in_block[2] in BLOCK_MODULES:
        return f"blk.{in_block[1]}.{BLOCK_MODULES[in_block[2]]}.{parameter}"
    return None


def _file_rows(rows: range, head_size: int) -> NDArray[np.intp]:
    """Where llama.cpp keeps those rows of Q or K.

    It rotates neighbouring rows of a head together, where transformers pairs the head's first half with its second.
    """
    head, within = np.divmod(np.arange(rows.start, rows.stop), head_size)
    half, pair = np.divmod(within, head_size // 2)
    return np.asarray(head * head_size + 2 * pair + half, np.intp)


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


def tensor_for(file: GgufFile, name: str) -> GgufTensor | None:
    return file.tensors.get(gguf_name(name) or "")


def is_permuted(name: str, config: ModelConfig) -> bool:
    """Whether llama.cpp keeps the rows of this weight, given by its own name, in another order."""
    return config.family in ("llama", "mistral") and name.split(".")[-2] in ("attn_q", "attn_k")


def _reader(tensor: GgufTensor, weight: Weight, config: ModelConfig) -> Reader:
    head_size = config.shape.head_size if is_permuted(tensor.name, config) else None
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
