"""Tensors by name. Callers work the same way wherever a tensor lives."""

from collections.abc import Collection, Iterable
from pathlib import Path

from torch import Tensor

from shoestring.kernels.buffers import empty
from shoestring.store.disk import Disk, Part, family
from shoestring.store.tensor_files import Reader, Spec


class Store:
    """To change rows, `read` them or take a `blank`, fill it, and `write` it; all rows, in order."""

    def __init__(self, folder: Path | None = None) -> None:
        self.disk = Disk(folder)
        self.specs: dict[str, Spec] = {}
        self._ram: dict[str, Tensor] = {}
        self._on_disk: Collection[str] = ()

    def __contains__(self, spec: Spec) -> bool:
        return spec.name in self.specs

    def _is_away(self, name: str) -> bool:
        return family(name) in self._on_disk

    def adopt(self, spec: Spec, read: Reader) -> None:
        """Take in a tensor from a file that stays as it is. `place` loads it, if it belongs in RAM."""
        self.specs[spec.name] = spec
        self.disk.adopt(spec, read)

    def place(self, on_disk: Collection[str], window: int) -> None:
        """Keep these families on disk and all others in RAM, and move what is in the wrong place."""
        self.disk.expect([])
        self._on_disk, self.disk.window = on_disk, window
        for name in [name for name in self._ram if self._is_away(name)]:
            tensor = self._ram.pop(name)
            if not self.disk.is_adopted(name):  # else it has not changed, and can be read from there again
                self.disk.write(self.specs[name], self.specs[name].rows, tensor)
            del tensor
        self.disk.drain()
        for name, spec in self.specs.items():
            if not self._is_away(name) and name not in self._ram:
                self._ram[name] = self.disk.read(spec, spec.rows)
                if not self.disk.is_adopted(name):
                    self.disk.delete(name)

    def expect(self, parts: Iterable[Part]) -> None:
        """Say what will be read next, so that it can be read ahead."""
        if self._on_disk:
            self.disk.expect(part for part in parts if self._is_away(part[0].name))

    def read(self, spec: Spec, rows: range) -> Tensor:
        if self._is_away(spec.name):
            return self.disk.read(spec, rows)
        return self._ram[spec.name][rows.start : rows.stop]

    def blank(self, spec: Spec, rows: range) -> Tensor:
        if self._is_away(spec.name):
            return empty(len(rows), *spec.shape[1:], dtype=spec.dtype)
        if spec.name not in self._ram:
            self._ram[spec.name] = empty(*spec.shape, dtype=spec.dtype)
        return self.read(spec, rows)

    def write(self, spec: Spec, rows: range, tensor: Tensor) -> None:
        if self._is_away(spec.name):
            self.disk.write(spec, rows, tensor)
        else:
            if spec.name in self.disk:
                self.disk.delete(spec.name)
            if rows == spec.rows:
                self._ram[spec.name] = tensor
            elif (target := self.blank(spec, rows)).data_ptr() != tensor.data_ptr():
                target.copy_(tensor)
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
        self._ram.pop(name, None)
        self.disk.delete(name)

    def close(self) -> None:
        self.disk.close()
        self._ram.clear()
