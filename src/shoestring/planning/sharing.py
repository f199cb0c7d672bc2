"""Which process keeps what, when several share a job."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shoestring.nn.weights import Weight
from shoestring.store.tensor_files import Spec

if TYPE_CHECKING:
    from shoestring.distributed.compression import Compressor

RESIDUAL_MARK = "@process-"


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1


class Sharing:
    """Each weight has an owner, which keeps its optimizer state, updates it and sends it to the others.

    With compression, sending weights back would undo the saving, so every process updates them all.
    With `sync_every`, which is always compressed, each also has weights and optimizer state of its own.
    """

    def __init__(
        self, weights: Sequence[Weight], world: World, compressor: "Compressor | None", sync_every: int = 0
    ) -> None:
        self.sync_every = sync_every if world.size > 1 else 0
        self.world = world
        self.compressor = compressor if world.size > 1 else None
        self._weights = weights

    @functools.cached_property
    def owners(self) -> dict[Weight, int]:
        """The largest first, each to whoever has least. Empty if everyone updates everything."""
        owners = {}
        loads = [0] * self.world.size
        for weight in sorted(self._weights, key=lambda w: -w.spec.nbytes) if not self.compressor else ():
            owners[weight] = rank = loads.index(min(loads))
            loads[rank] += weight.spec.nbytes
        return owners

    def updates(self, weight: Weight) -> bool:
        return self.owners.get(weight, self.world.rank) == self.world.rank

    def compresses(self, weight: Weight) -> bool:
        return bool(self.compressor) and not weight.is_vector

    def residuals(self, weight: Weight, rank: int | None = None) -> list[Spec]:
        """The compressor's state at that place. It means nothing to another number of processes."""
        if not (self.compressor and self.compresses(weight)):
            return []
        (rows, columns) = weight.spec.shape
        rank = self.world.rank if rank is None else rank
        return [
            Spec(f"{weight.spec.name}{RESIDUAL_MARK}{rank}-of-{self.world.size}-{name}", (rows, width))
            for name, width in self.compressor.slots(rows, columns).items()
        ]

    def outer_state(self, weight: Weight) -> list[Spec]:
        """With `sync_every`: its values at the last exchange, and the outer momentum. All have the same."""
        names = ("synced", "outer-momentum") if self.sync_every else ()
        prefix = f"{weight.spec.name}{RESIDUAL_MARK}all-of-{self.world.size}"
        return [Spec(f"{prefix}-{name}", weight.spec.shape) for name in names]

    def copy_at(self, spec: Spec, rank: int) -> Spec:
        """The name in a checkpoint of that process's own values of a weight, or of optimizer state."""
        return replace(spec, name=f"{spec.name}{RESIDUAL_MARK}{rank}-of-{self.world.size}")

    @staticmethod
    def pending(residual: Spec) -> Spec:
        """Its next value, which takes its place only if the step is applied."""
        return Spec(f"{residual.name}-next", residual.shape)

    @property
    def sent_bytes(self) -> int:
        """As if each step were one sum over all."""
        compressor = self.compressor
        sizes = (
            compressor.sent_bytes(*w.spec.shape) if compressor and self.compresses(w) else w.spec.nbytes
            for w in self._weights
        )
        return sum(sizes) * (self.world.size > 1) // (self.sync_every or 1)

    @property
    def work_bytes(self) -> int:
        """For the tiles on their way, the transport's copies of them, and a compressor's arithmetic."""
        tile = max(4 * w.spec.tile_bytes // w.spec.dtype.itemsize for w in self._weights)
        tiles = (9 if self.compressor else 4) + (3 if self.sync_every else 0)
        return (self.world.size > 1) * (tiles * tile + 12_000_000)
