"""A LoRA adapter by itself, for llama.cpp's `--lora`."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from shoestring.errors import InputError
from shoestring.export.gguf.file import Entry, encoded, write_file
from shoestring.export.gguf.quants import QUANTS
from shoestring.export.tensors import Tensors
from shoestring.models.gguf.architectures import architecture_of
from shoestring.models.gguf.file import read_gguf
from shoestring.models.gguf.layout import Layout, PlacedTensor
from shoestring.models.gguf.table.common import has_other_models
from shoestring.models.saved import ModelFiles
from shoestring.nn.lora import adapter_names
from shoestring.nn.weights import Weight

ADAPTER_QUANTS = ("f32", "f16")
_ALL = slice(None)


def _values(tensors: Tensors, factor: Weight, kind: str, index: Any) -> Iterator[np.ndarray]:
    yield encoded(torch.cat(list(tensors.blocks(factor)))[index], kind, factor.spec.name)


def _require_fit(saved: ModelFiles, adapted: Sequence[PlacedTensor]) -> None:
    """llama.cpp must be able to load the base, and to find each matrix in it."""
    merge = "Leave out --adapter to merge it."
    if any(placed.is_stack for placed in adapted):
        raise InputError(f"an adapter on experts is not written as GGUF.\n{merge}")
    if not saved.config.ggml_types:
        return
    base = read_gguf(saved.files[0])
    if has_other_models(base) or base.architecture != architecture_of(base).name:
        raise InputError(f"the base of {saved.name} is in Ollama's own layout, which llama.cpp cannot load.\n{merge}")
    if missing := [placed.name for placed in adapted if placed.name not in base.tensors]:
        raise InputError(f"the base of {saved.name} has {missing[0]} fused with another matrix.\n{merge}")


def write_adapter(path: Path, saved: ModelFiles, quant: str, name: str) -> None:
    config = saved.config
    assert config.lora
    kind = QUANTS[quant]
    layout = Layout(config, architecture_of(read_gguf(saved.files[0])) if config.ggml_types else None)
    writer = gguf.GGUFWriter(path, layout.architecture.name)
    writer.add_name(name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", config.lora.alpha)
    with contextlib.closing(Tensors(saved)) as tensors:
        factors = {weight.spec.name: weight for weight in tensors.adapters}
        adapted = layout.placed(weight for weight in tensors.weights if adapter_names(weight.spec.name)[0] in factors)
        _require_fit(saved, adapted)
        entries = []
        for placed in adapted:
            (part,) = placed.parts
            down, up = (factors[each] for each in adapter_names(part.weight.spec.name))
            rows = _ALL if part.rows is None else torch.from_numpy(part.rows)
            columns = _ALL if part.columns is None else torch.from_numpy(part.columns)
            down_values = _values(tensors, down, kind, (_ALL, columns))
            up_values = _values(tensors, up, kind, rows)
            entries.append(Entry(f"{placed.name}.lora_a", down.shape, kind, down_values))
            entries.append(Entry(f"{placed.name}.lora_b", (part.height, up.shape[1]), kind, up_values))
        write_file(writer, path, entries)
