"""The safetensors format, read and written in rows through our own buffers rather than memory maps."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoestring.errors import InputError
from shoestring.kernels.optimizer.fp8 import FLOAT8, FLOAT8_VALUES
from shoestring.system.uncached import ALIGNMENT, read_into, write_at

TILE_BYTES = 16 * 2**20
_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "I32": torch.int32,
    "I64": torch.int64,
    "F64": torch.float64,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_PIECE = 2**19  # values converted at once
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LONGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Spec:
    """A tensor's name, shape and type."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def rows(self) -> range:
        return range(self.shape[0])

    @functools.cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @functools.cached_property
    def tiles(self) -> tuple[range, ...]:
        """Even blocks of rows. They follow from the shape alone, so no plan can change a sum's order."""
        count = -(-4 * math.prod(self.shape) // TILE_BYTES)  # whatever the type, a tile is worked on as float32
        height = -(-self.shape[0] // (64 * count)) * 64  # whole pages of a file, for most widths
        return tuple(self.rows[start : start + height] for start in range(0, self.shape[0], height))

    @property
    def tile_bytes(self) -> int:
        return len(self.tiles[0]) * self.row_bytes


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


Reader = Callable[[range, Tensor], None]  # fills a tensor with those rows


class Source(NamedTuple):
    spec: Spec
    read: Reader


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    spec: Spec
    path: Path
    offset: int

    def read(self, rows: range, into: Tensor) -> None:
        """Any float may be read into float32. It uses no torch operation, as it runs beside torch's threads."""
        start = self.offset + rows.start * self.spec.row_bytes
        if into.dtype == self.spec.dtype:
            read_into(self.path, start, bytes_of(into))
            return
        values = np.frombuffer(bytes_of(into), np.float32)
        size = self.spec.dtype.itemsize
        narrow = np.empty(min(len(values), _PIECE), f"u{size}")
        for at in range(0, len(values), _PIECE):
            target = values[at : at + _PIECE]
            read_into(self.path, start + size * at, (source := narrow[: len(target)]).view(np.uint8).data)
            if self.spec.dtype == torch.bfloat16:
                np.left_shift(source, 16, out=target.view(np.uint32), dtype=np.uint32)
            elif self.spec.dtype == FLOAT8:
                FLOAT8_VALUES.take(source, out=target, mode="clip")  # any other mode works on a copy
            else:
                target[:] = source.view(np.float16)


class TensorWriter:
    """Writes a file from its first byte to its last, and checksums it. It may overwrite one of the same size."""

    def __init__(self, specs: Sequence[Spec], path_for_size: Callable[[int], Path]) -> None:
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for spec in specs:
            offsets = [end, end := end + spec.nbytes]
            entries[spec.name] = {
                "dtype": _TYPE_NAMES[spec.dtype],
                "shape": spec.shape,
                "data_offsets": offsets,
            }
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)  # lets the data be moved by direct I/O
        self.data_offset = 8 + len(text)
        self.size = 8 + len(text) + end
        self.path = path_for_size(self.size)
        self._header = len(text).to_bytes(8, "little") + text
        self._digest = xxhash.xxh3_64(self._header)
        self._offset = self.data_offset

    def append(self, tensor: Tensor) -> None:
        if self._offset == self.data_offset:
            self.path.touch()
            write_at(self.path, 0, memoryview(self._header))
        view = bytes_of(tensor)
        self._digest.update(view)
        write_at(self.path, self._offset, view)
        self._offset += len(view)

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()


def read_header(path: Path) -> list[Stored]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(min(length, _LONGEST_HEADER)))
        entries.pop("__metadata__", None)
        if unknown := {entry["dtype"] for entry in entries.values()} - _TYPES.keys():
            raise InputError(f"{path} holds tensors of type {min(unknown)}.\nGive the model in 16 or 32 bits.")
        found = [
            Stored(
                Spec(name, tuple(entry["shape"]) or (1,), _TYPES[entry["dtype"]]),
                path,
                8 + length + entry["data_offsets"][0],
            )
            for name, entry in entries.items()
        ]
        if max(stored.offset + stored.spec.nbytes for stored in found) > path.stat().st_size:
            raise ValueError("it is cut short")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read as safetensors ({error}).\nCopy the model again.") from None
    return found
