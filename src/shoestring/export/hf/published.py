"""The tensors of a model that runs in transformers' code, as its publisher and PEFT lay them out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shoestring.export.tensors import Contents, Tensors, rounded
from shoestring.models.hf_config import to_hf_config
from shoestring.models.loading import published_files, tensors_in
from shoestring.models.saved import ModelFiles
from shoestring.nn.lora import adapter_names
from shoestring.nn.weights import Weight
from shoestring.store.tensor_files import Spec, Stored

if TYPE_CHECKING:
    from shoestring.models.hf.checkpoint import Slice

_COPIED_BYTES = 2**22  # at once


def _unchanged(stored: Stored) -> Iterator[Tensor]:
    as_bytes = replace(stored, spec=Spec(stored.spec.name, (stored.spec.nbytes,), torch.uint8))
    for start in range(0, stored.spec.nbytes, _COPIED_BYTES):
        part = as_bytes.spec.rows[start : start + _COPIED_BYTES]
        as_bytes.read(part, block := torch.empty(len(part), dtype=torch.uint8))
        yield block


def _values(
    tensors: Tensors, weight: Weight, wanted: range, dtype: torch.dtype, *, is_transposed: bool
) -> Iterator[Tensor]:
    blocks = tensors.blocks(weight)
    start = 0
    for block in [torch.cat(list(blocks)).T] if is_transposed else blocks:
        part = block.flatten()[max(0, wanted.start - start) : max(0, wanted.stop - start)]
        start += block.numel()
        if len(part):
            yield rounded(part, dtype, weight.spec.name)


def as_published(saved: ModelFiles, tensors: Tensors, dtype: torch.dtype) -> Iterator[Contents]:
    """The base's tensors under its names. Those that text does not use, such as a vision tower, are copied."""
    from shoestring.models.hf.checkpoint import runs_in
    from shoestring.models.hf.config import staging_of

    skeleton = staging_of(saved.config).skeleton
    weights = {weight.spec.name: weight for weight in tensors.weights}
    found = {} if saved.config.ggml_types else tensors_in(published_files(saved.files))
    runs: defaultdict[str, list[Slice]] = defaultdict(list)
    for run in runs_in(skeleton, found):
        runs[run.stored.spec.name].append(run)

    def joined(parts: Sequence[tuple[str, int, int]]) -> Iterator[Tensor]:
        for name, start, count in parts:
            is_transposed = skeleton.described[name].is_transposed
            yield from _values(tensors, weights[name], range(start, start + count), dtype, is_transposed=is_transposed)

    written = {run.weight for each in runs.values() for run in each}
    new = defaultdict(list)  # by the model's own names
    for name in (name for name in weights if name not in written):
        new[skeleton.described[name].owner].append((name, 0, math.prod(weights[name].shape)))
    is_for_other_work = to_hf_config(saved.config)["architectures"] != (saved.config.source or {}).get("architectures")
    for name, stored in found.items():
        if any(run.weight in weights for run in runs[name]):
            parts = [(run.weight, run.weight_start, run.length) for run in runs[name]]
            yield [Spec(name, skeleton.shapes.get(name, stored.spec.shape), dtype)], joined(parts)
        elif name not in new and (runs[name] or not is_for_other_work):
            yield [stored.spec], _unchanged(stored)
    for name, parts in new.items():
        yield [Spec(name, skeleton.shapes[name], dtype)], joined(parts)


def _stacked(tensors: Tensors, name: str, downs: list[Weight], ups: list[Weight]) -> Iterator[Contents]:
    """For E experts and rank R, PEFT has A as [E R, inputs], and B as [outputs, R E]."""
    down_name, up_name = adapter_names(name)
    rank, inputs = downs[0].shape

    def up() -> Iterator[Tensor]:
        yield torch.stack([torch.cat(list(tensors.blocks(each))) for each in ups], dim=2)

    yield [Spec(down_name, (len(downs) * rank, inputs))], (block for each in downs for block in tensors.blocks(each))
    yield [Spec(up_name, (ups[0].shape[0], rank * len(ups)))], up()


def adapter_of(saved: ModelFiles, tensors: Tensors) -> tuple[list[Contents], dict[str, Any]]:
    """Its tensors, and what its config says of their places. These are whole names, lest a vision tower match."""
    from shoestring.models.hf.config import staging_of

    described = staging_of(saved.config).skeleton.described
    factors = {weight.spec.name: weight for weight in tensors.adapters}
    contents: list[Contents] = []
    modules = []
    stacks: defaultdict[str, list[list[Weight]]] = defaultdict(list)
    for name in (weight.spec.name for weight in tensors.weights):
        pair = [factors[each] for each in adapter_names(name) if each in factors]
        if pair and described[name].kind == "expert":
            stacks[described[name].owner].append(pair)
        elif pair:
            modules.append(name.removesuffix(".weight"))
            contents += [([factor.spec], tensors.blocks(factor)) for factor in pair]
    for owner, pairs in stacks.items():  # PEFT wraps the module once for each, and the first is the innermost
        module, _, matrix = owner.rpartition(".")
        wrapper = module if matrix == "down_proj" else f"{module}.base_layer"
        contents += _stacked(tensors, wrapper, [down for down, _ in pairs], [up for _, up in pairs])
    return contents, {"target_modules": modules, "target_parameters": list(stacks) or None}
