"""A LoRA adapter by itself, for llama.cpp's `--lora` and Ollama's `ADAPTER`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from shoestring.errors import InputError
from shoestring.export.gguf.file import Entry, encoded, write_file
from shoestring.export.gguf.layout import placed_tensors
from shoestring.export.gguf.quants import QUANTS
from shoestring.export.tensors import Tensors
from shoestring.models.gguf.names import architecture
from shoestring.models.saved import ModelFiles
from shoestring.nn.lora import adapter_names
from shoestring.nn.weights import Weight

ADAPTER_QUANTS = ("f32", "f16")


def _values(tensors: Tensors, factor: Weight, kind: str, index: Any) -> Iterator[np.ndarray]:
    yield encoded(torch.cat(list(tensors.blocks(factor)))[index], kind, factor.spec.name)


def write_adapter(path: Path, saved: ModelFiles, quant: str, name: str) -> None:
    config = saved.config
    assert config.lora
    kind = QUANTS[quant]
    writer = gguf.GGUFWriter(path, architecture(config))
    writer.add_name(name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", config.lora.alpha)
    with contextlib.closing(Tensors(saved)) as tensors:
        factors = {weight.spec.name: weight for weight in tensors.adapters}
        entries = []
        for placed in placed_tensors(config, tensors.weights):
            down_name, up_name = adapter_names(placed.weights[0].spec.name)
            if down_name not in factors:
                continue
            if placed.is_stack:
                raise InputError("adapters on experts are not written as GGUF.\nLeave out --adapter to merge them.")
            down = factors[down_name]
            up = factors[up_name]
            rows = placed.row_order
            columns = slice(None), slice(None) if placed.columns is None else placed.columns
            entries.append(Entry(f"{placed.name}.lora_a", down.shape, kind, _values(tensors, down, kind, columns)))
            entries.append(
                Entry(f"{placed.name}.lora_b", (len(rows), up.shape[1]), kind, _values(tensors, up, kind, rows))
            )
        write_file(writer, path, entries)
