"""What an adapter does to each of a model's weights, and readers of the result.

They use numpy, as a store reads beside torch's threads. Shapes: K = inputs, N = outputs, R = rank, E = experts.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shoestring.errors import InputError
from shoestring.models.config import ModelConfig
from shoestring.models.peft.adapter import MERGE_IT, Adapter
from shoestring.nn.lora import adapter_names
from shoestring.nn.weights import Weight
from shoestring.randomness import derive_seed
from shoestring.settings.run_config import Lora
from shoestring.store.tensor_files import Reader, Stored

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in)(\.weight)?$")
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")  # which differ between the classes of one model
_EXPERT = re.compile(r"(?P<module>.+)\.(?P<expert>\d+)\.(?P<matrix>\w+)\.weight")
_OF_MEDIA = re.compile(r"vision|visual|audio|multi_?modal")
_BLOCK_VALUES = 2**19  # of a product, held at once


@dataclass(frozen=True)
class Delta:
    """It adds `scale` B A to a matrix."""

    read_down_RK: Callable[[], np.ndarray]
    read_up_NR: Callable[[], np.ndarray]
    rank: int
    scale: float
    is_transposed: bool = False  # the weight is held as [inputs, outputs]
    magnitude_N: Stored | None = None  # DoRA (Liu et al. 2024) then scales each output's weights to this norm


@dataclass(frozen=True)
class Changes:
    """By the names of our weights."""

    deltas: dict[str, Delta] = field(default_factory=dict)
    replaced: dict[str, Stored] = field(default_factory=dict)
    of_media: list[str] = field(default_factory=list)  # the adapter's tensors for parts that text does not use


def _values(stored: Stored) -> np.ndarray:
    stored.read(stored.spec.rows, values := torch.empty(stored.spec.shape, device="cpu"))
    return values.numpy()


def _key(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _by_key(weights: Sequence[Weight]) -> dict[str, Weight]:
    """An adapter on a model without its head lacks the first part of each name, such as "bert"."""
    bare = {_key(weight.spec.name.partition(".")[2]): weight for weight in weights}
    return bare | {_key(weight.spec.name): weight for weight in weights}


def _stacks(weights: Sequence[Weight]) -> dict[str, dict[str, list[Weight]]]:
    """The experts' matrices in their order, by their module and then by their name."""
    stacks: dict[str, dict[str, list[Weight]]] = {}
    for weight in sorted(weights, key=lambda weight: len(weight.spec.name)):
        if found := _EXPERT.fullmatch(weight.spec.name):
            stacks.setdefault(_key(found["module"]), {}).setdefault(found["matrix"], []).append(weight)
    return stacks


def _factors(parts: dict[str, Stored]) -> tuple[Stored, Stored] | None:
    kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    down = parts.get(f"{kind}_A")
    up = parts.get(f"{kind}_B")
    if down and up and len(down.spec.shape) == 2 and up.spec.shape[1:] == down.spec.shape[:1]:
        return down, up
    return None


def _delta(adapter: Adapter, module: str, weight: Weight, config: ModelConfig) -> Delta | None:
    """None if the adapter's tensors for that module do not fit the weight."""
    parts = adapter.factors[module]
    if not (factors := _factors(parts)):
        return None
    down, up = factors
    rank, inputs = down.spec.shape
    outputs = up.spec.shape[0]
    if "lora_embedding_A" in parts:
        is_transposed = True
    elif inputs != outputs:
        is_transposed = weight.shape != (outputs, inputs)
    else:  # PEFT goes by the module's class, and corrects its config where that is wrong
        is_transposed = config.stores_transposed if weight.role == "matrix" else adapter.options.fan_in_fan_out
    magnitude = parts.get("lora_magnitude_vector")
    if magnitude and (magnitude.spec.shape != (outputs,) or "lora_embedding_A" in parts):
        return None
    if weight.shape != ((inputs, outputs) if is_transposed else (outputs, inputs)):
        return None
    return Delta(
        lambda: _values(down), lambda: _values(up), rank, adapter.scale(module, rank), is_transposed, magnitude
    )


def _expert_deltas(
    adapter: Adapter, module: str, stacks: dict[str, list[Weight]], read: Callable[[Stored], np.ndarray]
) -> Iterator[tuple[str, Delta]]:
    """PEFT stacks A as [E R, K] and B as [N, R E]. Only their shapes say which of an expert's matrices they are for."""
    if not (factors := _factors(adapter.factors[module])):
        return
    down, up = factors

    def delta(expert: int, count: int, matrix: str) -> Delta:
        rank = down.spec.shape[0] // count
        return Delta(
            lambda: read(down)[expert * rank : (expert + 1) * rank],
            lambda: read(up)[:, expert::count],
            rank,
            adapter.scale(f"{module.removesuffix('.base_layer')}.{matrix}", rank),
        )

    for matrix, stack in stacks.items():
        if stack[0].shape == (up.spec.shape[0], down.spec.shape[1]) and down.spec.shape[0] % len(stack) == 0:
            yield from ((weight.spec.name, delta(expert, len(stack), matrix)) for expert, weight in enumerate(stack))


def find_changes(adapter: Adapter, weights: Sequence[Weight], config: ModelConfig, where: object) -> Changes:
    """`weights` are all that the model has."""
    changes = Changes()
    by_key = _by_key(weights)
    stacks = _stacks(weights)
    read_stack = functools.lru_cache(maxsize=4)(_values)
    unplaced = []
    for module in adapter.factors:
        weight = by_key.get(_key(f"{module}.weight"))
        stack = stacks.get(_key(module.removesuffix(".base_layer")), {})
        if weight and (delta := _delta(adapter, module, weight, config)):
            changes.deltas[weight.spec.name] = delta
        elif of_experts := dict(_expert_deltas(adapter, module, stack, read_stack)):
            changes.deltas.update(of_experts)
        else:
            unplaced.append(module)
    for name, stored in adapter.saved.items():
        weight = by_key.get(_key(name))
        if weight and weight.shape == stored.spec.shape:
            changes.replaced[weight.spec.name] = stored
        else:
            unplaced.append(name)
    for name in unplaced:
        if "pooler." in name and not config.labels:  # BERT's, which only a classifier uses
            continue
        if not _OF_MEDIA.search(name):
            raise InputError(
                f"{where} has weights for {name}, which do not fit its base.\n"
                f"Check that it names the model that it was trained on. If so: {MERGE_IT}"
            )
        changes.of_media.append(name)
    return changes


def _rows(read: Reader, rows: range, columns: int) -> np.ndarray:
    read(rows, values := torch.empty(len(rows), columns, device="cpu"))
    return values.numpy()


def merging(read: Reader, delta: Delta, weight: Weight) -> Reader:
    """From a reader of the base's float32 weight to one of the adapted weight."""
    height = max(1, _BLOCK_VALUES // weight.shape[1])

    def read_merged(rows: range, into: Tensor) -> None:
        down_RK = delta.read_down_RK()
        up_NR = delta.read_up_NR() * np.float32(delta.scale)
        left, right = (down_RK.T, up_NR.T) if delta.is_transposed else (up_NR, down_RK)
        read(rows, into)
        values = into.numpy()
        for start in range(0, len(rows), height):
            part = rows[start : start + height]
            values[start : start + height] += left[part.start : part.stop] @ right
        if delta.magnitude_N is None:
            return
        magnitude_N = _values(delta.magnitude_N)
        if not delta.is_transposed:
            values *= (magnitude_N[rows.start : rows.stop] / np.sqrt(np.einsum("nk,nk->n", values, values)))[:, None]
            return
        squares_N = np.zeros_like(magnitude_N)
        for start in range(0, weight.shape[0], height):
            part = weight.spec.rows[start : start + height]
            squares_N += np.square(_rows(read, part, weight.shape[1]) + left[part.start : part.stop] @ right).sum(0)
        values *= magnitude_N / np.sqrt(squares_N)

    return read_merged


def factor_reader(factor: Weight, changes: Changes, lora: Lora) -> Reader:
    """Of an A or B of `lora`, such that it adds what the adapter does. Further ranks and matrices start anew."""
    matrix = factor.spec.name.rsplit(".", 2)[0] + ".weight"
    delta = changes.deltas.get(matrix)
    is_down = factor.spec.name == adapter_names(matrix)[0]

    def read(rows: range, into: Tensor) -> None:
        values = np.zeros(factor.shape, np.float32)
        if is_down:
            values += factor.std * np.random.RandomState(derive_seed(factor.spec.name) % 2**32).randn(*factor.shape)
        if delta and is_down:
            values[: delta.rank] = delta.read_down_RK()
        elif delta:
            values[:, : delta.rank] = delta.read_up_NR() * np.float32(delta.scale * lora.rank / lora.alpha)
        into.numpy()[:] = values[rows.start : rows.stop]

    return read
