"""What may change about a model during its run. A checkpoint records it."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from shoestring.settings.growth.events import Growth
from shoestring.settings.presets import Shape

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Factors:
    """The block matrices are U diag(S) V, plus a sparse part with this share of the entries."""

    rank: int
    sparse: float = 0.0
    seed: int = 0  # of the sparse part's positions
    ranks: tuple[tuple[str, int], ...] = ()  # of the matrices that have gone their own way

    def rank_of(self, matrix: str, sides: tuple[int, ...]) -> int:
        return min(dict(self.ranks).get(matrix, self.rank), *sides)


def layer_places(old: int, new: int) -> list[int]:
    """Where the old blocks stand in a deeper model. The new ones are spread between them."""
    return [index * new // old for index in range(old)]


def moved(name: str, places: list[int]) -> str:
    """A tensor's name in the deeper model."""
    return _LAYER.sub(lambda match: str(places[int(match[0])]), name, count=1)


@dataclass(frozen=True)
class ModelShape:
    shape: Shape
    eps: float
    factors: Factors | None = None
    grew_at: int = 0  # the step after which the model last gained something new
    factored_at: int = 0

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "ModelShape":
        return TypeAdapter(cls).validate_python(values)

    def larger(self, growth: Growth) -> "ModelShape":
        """Heads keep their size and their grouping, and the MLP its proportion unless it is named. Nothing shrinks."""
        old = self.shape
        factors = self.factors
        width = max(old.width, growth.width)
        layers = max(old.layers, growth.layers)
        heads, kv_heads = (count * width // old.width for count in (old.heads, old.kv_heads))
        ff = max(old.ff, growth.ff or old.ff * width // old.width)
        if factors:
            places = layer_places(old.layers, layers)
            factors = replace(factors, ranks=tuple((moved(name, places), rank) for name, rank in factors.ranks))
        shape = replace(old, width=width, layers=layers, heads=heads, kv_heads=kv_heads, ff=ff)
        return replace(self, shape=shape, eps=self.eps * (old.width / width), factors=factors)

    def __str__(self) -> str:
        text = f"width {self.shape.width}, {self.shape.layers} layers, ff {self.shape.ff}"
        if self.factors is None:
            return text
        ranks = sorted({rank for _, rank in self.factors.ranks} or {self.factors.rank})
        return f"{text}, rank {ranks[0]}" + (f" to {ranks[-1]}" if len(ranks) > 1 else "")
