"""Tensors by name. Callers work the same way wherever a tensor lives."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.kernels.device import HERE, here
from shoestring.store.disk import Disk, Part, family
from shoestring.store.tensor_files import Reader, Spec


def _pinned_like(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, pin_memory=HERE.device.type == "cuda")


class Store:
    """To change rows, `read` them or take a `blank`, fill it, and `write` it; all rows, in order.

    It has three tiers: at hand, on disk, and between them, for a GPU, pinned RAM. Callers get tensors on the device.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.disk = Disk(folder)
        self.specs: dict[str, Spec] = {}
        self._held: dict[str, Tensor] = {}
        self._on_disk: Collection[str] = ()
        self._pinned: Collection[str] = ()

    def __contains__(self, spec: Spec) -> bool:
        return spec.name in self.specs

    def _is_away(self, name: str) -> bool:
        return family(name) in self._on_disk

    def adopt(self, spec: Spec, read: Reader) -> None:
        """Take in a tensor from a file that stays as it is. `place` loads it, if it belongs in RAM."""
        self.specs[spec.name] = spec
        self.disk.adopt(spec, read)

    def place(self, on_disk: Collection[str], window: int, pinned: Collection[str] = ()) -> None:
        """Keep these families on disk, those pinned, and all others at hand. Move what is in the wrong place."""
        self.disk.expect([])
        self._on_disk = on_disk
        self._pinned = pinned
        self.disk.window = window
        for name in [name for name in self._held if self._is_away(name)]:
            tensor = self._held.pop(name)
            if not self.disk.is_adopted(name):  # else it has not changed, and can be read from there again
                self.disk.write(self.specs[name], self.specs[name].rows, tensor.cpu())
            del tensor
        self.disk.drain()
        for name in sorted(self._held, key=lambda name: family(name) not in pinned):  # first make room on the device
            self._held[name] = self._in_place(name, self._held[name])
        for name, spec in self.specs.items():
            if not self._is_away(name) and name not in self._held:
                self._held[name] = self._in_place(name, self.disk.read(spec, spec.rows))
                if not self.disk.is_adopted(name):
                    self.disk.delete(name)

    def _in_place(self, name: str, tensor: Tensor) -> Tensor:
        if family(name) not in self._pinned:
            return here(tensor)
        return _pinned_like(tensor.shape, tensor.dtype).copy_(tensor)

    def expect(self, parts: Iterable[Part]) -> None:
        """Say what will be read next, so that it can be read ahead."""
        if self._on_disk:
            self.disk.expect(part for part in parts if self._is_away(part[0].name))

    def read(self, spec: Spec, rows: range) -> Tensor:
        return here(self.read_in_place(spec, rows))

    def read_in_place(self, spec: Spec, rows: range) -> Tensor:
        if self._is_away(spec.name):
            return self.disk.read(spec, rows)
        tensor = self._held[spec.name]
        return tensor if len(rows) == spec.shape[0] else tensor[rows.start : rows.stop]

    def _rows(self, spec: Spec, rows: range) -> Tensor:
        if spec.name not in self._held:
            is_pinned = family(spec.name) in self._pinned
            self._held[spec.name] = (
                _pinned_like(spec.shape, spec.dtype) if is_pinned else empty(*spec.shape, dtype=spec.dtype)
            )
        return self.read_in_place(spec, rows)

    def blank(self, spec: Spec, rows: range) -> Tensor:
        if self._is_away(spec.name) or family(spec.name) in self._pinned:
            return empty(len(rows), *spec.shape[1:], dtype=spec.dtype)
        return self._rows(spec, rows)

    def write(self, spec: Spec, rows: range, tensor: Tensor) -> None:
        if self._is_away(spec.name):
            self.disk.write(spec, rows, tensor.cpu())
        else:
            if spec.name in self.disk:
                self.disk.delete(spec.name)
            if rows == spec.rows:
                self._held[spec.name] = self._in_place(spec.name, tensor)
            else:
                self._rows(spec, rows).copy_(tensor)  # which torch skips, if they are the same memory
        if rows.stop == spec.shape[0]:
            self.specs[spec.name] = spec

    def put(self, name: str, tensor: Tensor) -> None:
        spec = Spec(name, tuple(tensor.shape), tensor.dtype)
        self.write(spec, spec.rows, tensor)

    def take(self, name: str) -> Tensor:
        """Read a whole tensor and delete it."""
        tensor = self.read(self.specs[name], self.specs[name].rows)
        self.delete(name)
        return tensor

    def delete(self, name: str) -> None:
        self.specs.pop(name, None)
        self._held.pop(name, None)
        self.disk.delete(name)

    def delete_activations(self) -> None:
        for name in [name for name in self.specs if family(name) != name]:
            self.delete(name)

    def close(self) -> None:
        self.disk.close()
        self._held.clear()
