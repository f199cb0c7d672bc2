"""Where a model's weights lie in a GGUF file, by its architecture's table. Reading and writing both go by it.

A vector counts as a matrix with one column.
"""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shoestring.models.config import ModelConfig
from shoestring.models.gguf.architectures import architecture_for
from shoestring.models.gguf.options import options_of
from shoestring.models.gguf.table.architecture import Architecture, Either, Indices, NotInLlamaCpp, Order, Place, Places
from shoestring.nn.weights import Weight

_NAME = re.compile(
    r"(?:(?:language_model|model|transformer|bert|roberta)\.)*"
    r"(?:(?:layers|h|encoder\.layer)\.(?P<block>\d+)\.)?(?P<rest>.+)"
)
_EXPERT = re.compile(r"(?<=experts)\.(\d+)(?=\.)")


@functools.lru_cache(maxsize=64)
def _indices(order: Order | None, count: int) -> Indices | None:
    """None if they are all, in their own order."""
    if order is None:
        return None
    indices = order(count)
    return None if np.array_equal(indices, np.arange(count)) else indices


@dataclass(frozen=True)
class Part:
    """What one tensor holds of one weight."""

    name: str  # of the tensor
    place: Place
    weight: Weight
    expert: int | None  # its index, if the tensor is a stack of experts
    is_transposed: bool  # whether the weight is held as [inputs, outputs]

    @property
    def _sides(self) -> tuple[int, int]:
        height, width = (*self.weight.shape, 1)[:2]
        return (width, height) if self.is_transposed else (height, width)

    @property
    def rows(self) -> Indices | None:
        """Which of the weight's, in the file's order. None for all, as they are."""
        return _indices(self.place.rows, self._sides[0])

    @property
    def columns(self) -> Indices | None:
        return _indices(self.place.columns, self._sides[1])

    @property
    def height(self) -> int:
        return self._sides[0] if self.rows is None else len(self.rows)

    @property
    def width(self) -> int:
        return self._sides[1] if self.columns is None else len(self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """In the file."""
        if reshaped := self.place.reshaped:
            rest = self.height * self.width // -math.prod(reshaped)
            return tuple(rest if side == -1 else side for side in reshaped)
        return (self.height,) if self.weight.is_vector else (self.height, self.width)


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor to write."""

    parts: tuple[Part, ...]  # one, or each expert's

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def is_stack(self) -> bool:
        return self.parts[0].expert is not None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.parts[0].shape
        return (len(self.parts), *shape) if self.is_stack else shape


def _as_places(places: Places) -> tuple[Place, ...]:
    if isinstance(places, str):
        return (Place(places),)
    return places if isinstance(places, tuple) else (places,)


class Layout:
    def __init__(self, config: ModelConfig, architecture: Architecture | None = None) -> None:
        """`architecture` is that of a file. Without it, it is the one that the model is written in."""
        self.options = options_of(config)
        self.architecture = architecture or architecture_for(self.options)
        self._table = self.architecture.tensors(self.options)
        self._stores_transposed = config.stores_transposed

    def choices(self, weight: Weight) -> list[list[Part]]:
        """The ways in which a file may hold the weight. The first is the one that is written."""
        name = _NAME.fullmatch(weight.spec.name)
        assert name
        expert = _EXPERT.search(name["rest"])
        key = _EXPERT.sub("", name["rest"])
        suffix = ""
        if key not in self._table and key.endswith((".weight", ".bias")):
            key, _, kind = key.rpartition(".")
            suffix = f".{kind}"
        if (entry := self._table.get(key)) is None:
            return []
        prefix = f"blk.{name['block']}." if name["block"] else ""
        is_transposed = self._stores_transposed and weight.role == "matrix" and not weight.packing
        index = int(expert[1]) if expert else None
        return [
            [Part(prefix + place.tensor + suffix, place, weight, index, is_transposed) for place in _as_places(places)]
            for places in (entry.choices if isinstance(entry, Either) else [entry])
        ]

    def placed(self, weights: Iterable[Weight]) -> list[PlacedTensor]:
        by_tensor: dict[str, list[Part]] = {}
        for weight in weights:
            if not (choices := self.choices(weight)):
                raise NotInLlamaCpp(f"the weight {weight.spec.name}")
            for part in choices[0]:
                by_tensor.setdefault(part.name, []).append(part)
        return [PlacedTensor(tuple(sorted(parts, key=lambda part: part.expert or 0))) for parts in by_tensor.values()]


def spans(rows: Indices, longest: int) -> Iterator[tuple[range, Indices]]:
    """Ranges of at most that many rows that cover the given ones, each with the positions in `rows` that it serves."""
    order = np.argsort(rows)
    windows = rows[order] // longest
    for positions in np.split(order, np.flatnonzero(np.diff(windows)) + 1):
        if len(positions):
            yield range(rows[positions[0]], rows[positions[-1]] + 1), positions
