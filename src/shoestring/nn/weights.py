"""Weights as descriptions, and the cache through which a stage works with their values."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import HERE, fill_normal
from shoestring.kernels.frozen import packed
from shoestring.kernels.optimizer.fp8 import FLOAT8, encode_int4, int4_row_bytes, round_into, widened
from shoestring.kernels.optimizer.update import square_sum
from shoestring.randomness import derive_seed
from shoestring.store.store import Store
from shoestring.store.tensor_files import Spec

T = TypeVar("T")
Role = Literal["matrix", "embedding", "gain", "bias", "sparse"]  # "matrix" is one inside a block, or its factor


@dataclass(frozen=True)
class Packing:
    """How a frozen matrix is held when it is not floats. Its spec is then int8, of shape [rows, bytes in a row]."""

    kind: str  # "i8" for our rotated 8-bit rows, or a ggml type such as "Q4_K"
    columns: int


@dataclass(frozen=True)
class Weight:
    spec: Spec
    role: Role
    std: float = 0.0  # of the initial values
    frozen: bool = False
    start: float = 1.0  # the initial value of a gain
    packing: Packing | None = None

    def __hash__(self) -> int:
        """Its name alone, as a step looks weights up thousands of times."""
        return hash(self.spec.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """In values, however they are stored."""
        return (self.spec.shape[0], self.packing.columns) if self.packing else self.spec.shape

    @property
    def is_vector(self) -> bool:
        return len(self.spec.shape) == 1

    @functools.cached_property
    def gradient(self) -> Spec:
        """That of an 8-bit weight is stored in 4 bits, as rows of bytes."""
        name = f"{self.spec.name}@gradient"
        if self.spec.dtype == FLOAT8:
            return Spec(name, (self.spec.shape[0], int4_row_bytes(self.spec.shape[1])), torch.int8)
        return replace(self.spec, name=name)

    def fill(self, tile: Tensor, rows: range, seed: int) -> Tensor:
        """With the initial values of those rows."""
        if self.role == "gain":
            return tile.fill_(self.start)
        seed = derive_seed(seed, "initial", self.spec.name, rows.start)
        if self.packing:  # only trial steps take made-up ones. Zeros are valid blocks of every ggml type.
            if self.packing.kind != packed.KIND:
                return tile.zero_()
            return tile.copy_(packed.pack_floats(fill_normal(empty(len(rows), self.shape[1]), self.std, seed)))
        if tile.dtype == FLOAT8:
            round_into(tile, fill_normal(empty(*tile.shape), self.std, seed), seed)
            return tile
        with _as_floats(tile, keep=False) as values:
            fill_normal(values, self.std, seed)
        return tile

    def initialise(self, store: Store, seed: int) -> None:
        for rows in self.spec.tiles:
            store.write(self.spec, rows, self.fill(store.blank(self.spec, rows), rows, seed))


def _is_int4(gradient: Spec) -> bool:
    return gradient.dtype == torch.int8


@contextlib.contextmanager
def _as_floats(tile: Tensor, *, keep: bool) -> Iterator[Tensor]:
    """A 16-bit tile is changed through a copy, which has its values if they are to be kept."""
    if tile.dtype == torch.float32:
        yield tile
        return
    yield (values := widened(tile) if keep else empty(*tile.shape))
    tile.copy_(values)


class WeightCache:
    """What one stage has at hand during its turn.

    With `hold`, tiles of weights and gradients stay until `release`, so all micro-batches share one read
    and one write. Without it, each use goes to the store. The arithmetic is the same either way.
    Tiles are handed out as float32, and held as they are stored. A gradient that is stored in 4 bits is always
    held, in 16, so that it is rounded only once.
    """

    def __init__(self, store: Store, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called for every tile, and may raise to abandon the work."""
        self.store = store
        self._check = check
        self.hold = True
        self.recomputing = False
        self.keeps_derived = False  # for weights that never change
        self.is_batch_invariant = False  # few tokens must then be multiplied as many are
        self.step: int | None = None  # of the run; None for the model as it is shipped
        self._values: dict[tuple[str, range], Tensor] = {}
        self._gradients: dict[tuple[Spec, range], Tensor] = {}
        self._derived: dict[Hashable, Any] = {}
        self._squares: dict[tuple[Spec, range], Any] = {}  # of each gradient tile in the store; on a GPU, their roots

    def value(self, weight: Weight, rows: range) -> Tensor:
        """A tile of a float weight, as float32."""
        return widened(self.stored(weight, rows))

    def whole(self, weight: Weight) -> Tensor:
        """All of a small float weight."""
        tiles = [self.value(weight, rows) for rows in weight.spec.tiles]
        return tiles[0] if len(tiles) == 1 else torch.cat(tiles)

    def stored(self, weight: Weight, rows: range) -> Tensor:
        """A tile as the store holds it."""
        self._check()
        tile = self._values.get((weight.spec.name, rows))
        if tile is None:
            self.offer(weight, rows, tile := self.store.read(weight.spec, rows))
        return tile

    def offer(self, weight: Weight, rows: range, tile: Tensor) -> None:
        """Spare a read of rows that the caller has anyway."""
        if self.hold and rows in weight.spec.tiles:
            self._values[weight.spec.name, rows] = tile

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something computed from weights, such as a packed copy, made once a turn."""
        if key not in self._derived:
            self._derived[key] = make()
        result: T = self._derived[key]
        return result

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """The same for a copy of one tile, which is kept only as long as the tile itself."""
        self._check()
        return self.derived(key, make) if self.hold else make()

    @contextlib.contextmanager
    def gradient(self, weight: Weight, rows: range) -> Iterator[tuple[Tensor, bool]]:
        """Yield a tile of the gradient, and whether it holds a sum to add to; if not, overwrite it."""
        key = (weight.gradient, rows)
        begun = key in self._gradients or key in self._squares
        if key not in self._gradients and _is_int4(weight.gradient):
            assert not begun, "such a weight is used in one turn"
            self._gradients[key] = empty(len(rows), weight.spec.shape[1], dtype=torch.bfloat16)
        elif key not in self._gradients:
            self._gradients[key] = self.store.read(*key) if begun else self.store.blank(*key)
        with _as_floats(self._gradients[key], keep=begun) as tile:
            yield tile, begun
        if not self.hold and not _is_int4(weight.gradient):
            self._hand_over(*key)

    def add_gradient(self, weight: Weight, part: Tensor) -> None:
        """`part` has the shape of the whole weight."""
        if weight.frozen:
            return
        for rows in weight.spec.tiles:
            with self.gradient(weight, rows) as (total, begun):
                (total.add_ if begun else total.copy_)(
                    part if rows == weight.spec.rows else part[rows.start : rows.stop]
                )

    def require_gradient(self, weight: Weight) -> None:
        """Make it zero, if nothing has been added to it."""
        for rows in () if weight.frozen else weight.spec.tiles:
            if (weight.gradient, rows) not in self._gradients and (weight.gradient, rows) not in self._squares:
                with self.gradient(weight, rows) as (tile, _):
                    tile.zero_()

    @contextlib.contextmanager
    def recompute(self) -> Iterator[None]:
        """Meanwhile, a stage is run only to be differentiated, and need not compute its output."""
        self.recomputing = True
        try:
            yield
        finally:
            self.recomputing = False

    def _hand_over(self, spec: Spec, rows: range) -> None:
        tile = self._gradients.pop((spec, rows))
        floats = widened(tile)
        # A tied weight's later use replaces this. On a GPU it stays a tensor, as reading it would wait for the GPU.
        self._squares[spec, rows] = square_sum(floats) if HERE.is_cpu else torch.linalg.vector_norm(floats)
        tile = encode_int4(floats) if _is_int4(spec) else tile
        del floats  # before the write may wait
        self.store.write(spec, rows, tile)

    def release(self) -> None:
        """End the stage's turn."""
        self._values.clear()
        if not self.keeps_derived:
            self._derived.clear()
        for key in list(self._gradients):
            self._hand_over(*key)

    def take_gradient_norm(self) -> float:
        """The norm of all gradients handed over since the last call. They now belong to the caller."""
        squares = list(self._squares.values())
        self._squares = {}
        if squares and not HERE.is_cpu:
            squares = torch.stack(squares).cpu().double().square().tolist()
        return math.sqrt(math.fsum(squares))

    def discard(self) -> None:
        """Drop all that an unfinished step has gathered."""
        for spec, _ in (*self._gradients, *self._squares):
            self.store.delete(spec.name)
        self._gradients.clear()
        self._squares.clear()
        self.release()
