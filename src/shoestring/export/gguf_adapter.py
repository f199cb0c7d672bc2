"""A LoRA adapter by itself, for llama.cpp's `--lora` and Ollama's `ADAPTER`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from shoestring.export.gguf_file import Entry, architecture, encoded, interleaved, library, their_name, write_file
from shoestring.export.gguf_types import QUANTS
from shoestring.export.tensors import Tensors
from shoestring.models.gguf.weights import is_permuted
from shoestring.models.saved import Saved
from shoestring.nn.lora import adapter_names
from shoestring.nn.weights import Weight

ADAPTER_QUANTS = ("f32", "f16")


def _values(tensors: Tensors, factor: Weight, kind: str, head_size: int | None) -> Iterator[np.ndarray]:
    values = torch.cat(list(tensors.blocks(factor)))
    yield encoded(interleaved(values, head_size) if head_size else values, kind, factor.spec.name)


def write_adapter(path: Path, saved: Saved, quant: str, name: str) -> None:
    config = saved.config
    assert config.lora
    kind = QUANTS[quant]
    writer = library().GGUFWriter(path, architecture(config))
    writer.add_name(name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", config.lora.alpha)
    with contextlib.closing(Tensors(saved)) as tensors:
        factors = {weight.spec.name: weight for weight in tensors.adapters}
        entries = []
        for matrix in tensors.weights:
            down_name, up_name = adapter_names(matrix.spec.name)
            if down_name not in factors:
                continue
            down = factors[down_name]
            up = factors[up_name]
            theirs = their_name(matrix.spec.name, config)
            head_size = config.shape.head_size if is_permuted(theirs, config) else None
            entries.append(Entry(f"{theirs}.lora_a", down.shape, kind, _values(tensors, down, kind, None)))
            entries.append(Entry(f"{theirs}.lora_b", up.shape, kind, _values(tensors, up, kind, head_size)))
        write_file(writer, path, entries)
