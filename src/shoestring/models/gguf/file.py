"""The header of a GGUF file: its metadata, and where its tensors are.

Parsing keeps only positions, and a value is read when it is asked for. The file is never mapped.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoestring.errors import InputError
from shoestring.kernels.frozen import ggml
from shoestring.system.uncached import read_into

T = TypeVar("T")

MAGIC = b"GGUF"
LONGEST_HEADER = 64 * 2**20  # bytes; a vocabulary of 256,000 tokens takes about 15 MB
MOST_ENTRIES = 2**14  # of metadata, and of tensors
LONGEST_ARRAY = 2**21
_LONGEST_NAME = 1024  # bytes
_STRING = gguf.GGUFValueType.STRING
_ARRAY = gguf.GGUFValueType.ARRAY
_NUMBER_TYPES = {int(number): np.dtype(kind) for number, kind in gguf.GGUFReader.gguf_scalar_to_np.items()}
_TYPE_NAMES = {int(kind): kind.name for kind in gguf.GGMLQuantizationType}
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is a damaged GGUF file: {cause}.\nDownload or convert it again.")


def _cut_short(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is cut short: {cause}.\nDownload or copy it again.")


class _Cursor:
    """Reads a header's fields in order. No length is trusted before it is known to fit."""

    def __init__(self, file: BinaryIO, path: Path, position: int) -> None:
        self.path = path
        self.position = position
        self.size = path.stat().st_size
        self._file = file
        file.seek(position)

    def _advance(self, count: int) -> None:
        self.position += count
        if self.position > LONGEST_HEADER:
            raise damaged(self.path, f"its header would be longer than {LONGEST_HEADER // 2**20} MiB")
        if self.position > self.size:
            raise _cut_short(self.path, "it ends within its header")

    def read(self, count: int) -> bytes:
        self._advance(count)
        return self._file.read(count)

    def skip(self, count: int) -> None:
        self._advance(count)
        self._file.seek(self.position)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def count(self, size: int, most: int, what: str) -> int:
        count = self.integer(size)
        if count > most:
            raise damaged(self.path, f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def string(self) -> str:
        return self.read(self.integer(8)).decode(errors="backslashreplace")

    def name(self) -> str:
        return self.read(self.count(8, _LONGEST_NAME, "bytes for a name")).decode(errors="backslashreplace")

    def dtype(self, value_type: int) -> np.dtype[Any]:
        if value_type not in _NUMBER_TYPES:
            raise damaged(self.path, f"it has metadata of the unknown type {value_type}")
        return _NUMBER_TYPES[value_type]

    def array_header(self) -> tuple[int, int]:
        """The type of its items, and their number."""
        return self.integer(4), self.count(8, LONGEST_ARRAY, "items in an array")

    def skip_value(self) -> None:
        value_type = self.integer(4)
        count = 1
        if value_type == _ARRAY:
            value_type, count = self.array_header()
        if value_type == _STRING:
            for _ in range(count):
                self.skip(self.integer(8))
        else:
            self.skip(count * self.dtype(value_type).itemsize)

    def value(self) -> Any:
        value_type = self.integer(4)
        if value_type == _STRING:
            return self.string()
        if value_type != _ARRAY:
            number = self._numbers(value_type, 1)[0]
            if value_type == gguf.GGUFValueType.FLOAT32:
                return float(str(number))  # 1e-05 as it was written, rather than 9.999999747378752e-06
            return number.item()
        item_type, count = self.array_header()
        if item_type == _STRING:
            return [self.string() for _ in range(count)]
        return self._numbers(item_type, count).tolist()

    def _numbers(self, value_type: int, count: int) -> NDArray[Any]:
        dtype = self.dtype(value_type)
        return np.frombuffer(self.read(count * dtype.itemsize), dtype)


@contextlib.contextmanager
def _reading(path: Path, position: int = 0) -> Iterator[_Cursor]:
    try:
        with path.open("rb") as file:
            yield _Cursor(file, path, position)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.\nCheck the file and its permissions.") from None


class Metadata(Mapping[str, Any]):
    """Each look-up reads the file. An array is a list."""

    def __init__(self, path: Path, positions: Mapping[str, int], values: Mapping[str, Any] | None = None) -> None:
        self._path = path
        self._positions = positions  # of each value's type, which follows its key
        self._values = values or {}  # that stand in for the file's

    def with_values(self, values: Mapping[str, Any]) -> "Metadata":
        return Metadata(self._path, self._positions, {**self._values, **values})

    def __getitem__(self, key: str) -> Any:
        if key in self._values:
            return self._values[key]
        with _reading(self._path, self._positions[key]) as cursor:
            return cursor.value()

    def __contains__(self, key: object) -> bool:
        return key in self._positions or key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter({**self._positions, **self._values})

    def __len__(self) -> int:
        return len(self._positions.keys() | self._values.keys())

    def types(self, key: str) -> list[gguf.GGUFValueType]:
        """The value's type, and for an array that of its items."""
        if key in self._values:
            return [gguf.GGUFValueType.get_type(self._values[key])]
        with _reading(self._path, self._positions[key]) as cursor:
            value_type = gguf.GGUFValueType(cursor.integer(4))
            return [value_type, gguf.GGUFValueType(cursor.integer(4))] if value_type == _ARRAY else [value_type]

    def typed(self, key: str, expected: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        if key not in self:
            if default is None:
                raise damaged(self._path, f"it lacks {key}")
            return default
        value = self[key]
        if expected is float and type(value) is int:
            value = float(value)
        if not isinstance(value, expected):
            raise damaged(self._path, f"{key} is of type {type(value).__name__} instead of {expected.__name__}")
        if isinstance(value, float) and not math.isfinite(value):
            raise damaged(self._path, f"{key} is {value}")
        return value

    def strings(self, key: str) -> Iterator[str]:
        """The items of a required array, one at a time."""
        if key not in self:
            raise damaged(self._path, f"it lacks {key}")
        with _reading(self._path, self._positions[key]) as cursor:
            if cursor.integer(4) != _ARRAY or cursor.integer(4) != _STRING:
                raise damaged(self._path, f"{key} is not an array of strings")
            for _ in range(cursor.integer(8)):
                yield cursor.string()


@dataclass(frozen=True)
class GgufTensor:
    name: str
    kind: str  # such as "Q4_K"; only those in `ggml.TYPES` have a known size
    shape: tuple[int, ...]  # in PyTorch's order: the last is the length of a row
    path: Path
    offset: int

    @property
    def row_bytes(self) -> int:
        return ggml.row_bytes(self.kind, self.shape[-1])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def read_bytes(self, rows: range, into: NDArray[np.uint8]) -> None:
        """Past the page cache. A vector is one row."""
        read_into(self.path, self.offset + rows.start * self.row_bytes, into.data.cast("B"))

    def read_floats(self, rows: range) -> Tensor:
        blocks = np.empty((len(rows), self.row_bytes), np.uint8)
        self.read_bytes(rows, blocks)
        values = torch.empty(len(rows), self.shape[-1])
        return ggml.dequantize(self.kind, torch.from_numpy(blocks.view(np.int8)), self.shape[-1], values)


@dataclass(frozen=True)
class GgufFile:
    """A model in one file, or in the parts that llama-gguf-split makes. The metadata is the first part's."""

    parts: tuple[Path, ...]
    metadata: Metadata
    tensors: Mapping[str, GgufTensor]

    @property
    def path(self) -> Path:
        return self.parts[0]

    @functools.cached_property
    def architecture(self) -> str:
        return self.metadata.typed("general.architecture", str)


def is_gguf(path: Path) -> bool:
    """Whether it is meant to be one. Ollama's files have no suffix."""
    try:
        if not path.is_file():
            return False
        if path.suffix.lower() == ".gguf":
            return True
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def part_name(stem: str, index: int, count: int) -> str:
    """`index` counts from 0."""
    if count == 1:
        return f"{stem}.gguf"
    return f"{stem}-{index + 1:05}-of-{count:05}.gguf"


def _check_version(cursor: _Cursor) -> None:
    if cursor.read(min(len(MAGIC), cursor.size)) != MAGIC:
        raise InputError(
            f"{cursor.path} is not a GGUF file: its {cursor.size:,} bytes do not begin with GGUF.\n"
            "Download the model itself: this may be a web page, a Git LFS pointer or an older GGML file."
        )
    version = cursor.integer(4)
    if version and version % 2**16 == 0:
        raise InputError(f"{cursor.path} is a big-endian GGUF file.\nGive the usual, little-endian one.")
    if version not in (2, 3):
        raise InputError(
            f"{cursor.path} is in version {version} of GGUF, and Shoestring reads 2 and 3.\nGive one of those."
        )


def _read_metadata(cursor: _Cursor, count: int) -> Metadata:
    positions = {}
    for _ in range(count):
        key = cursor.name()
        if key in positions:
            raise damaged(cursor.path, f"it has the key {key!r} twice")
        positions[key] = cursor.position
        cursor.skip_value()
    return Metadata(cursor.path, positions)


def _read_tensor(cursor: _Cursor) -> GgufTensor:
    """Its offset counts from the start of the data."""
    name = cursor.name()
    sizes = [cursor.integer(8) for _ in range(cursor.count(4, 4, "dimensions for a tensor"))]
    number = cursor.integer(4)
    kind = _TYPE_NAMES.get(number, f"number {number}")
    shape = tuple(reversed(sizes)) or (1,)
    if kind in ggml.TYPES and shape[-1] % ggml.block_size(kind):
        raise damaged(cursor.path, f"the rows of {name} are no whole number of {kind} blocks")
    return GgufTensor(name, kind, shape, cursor.path, cursor.integer(8))


def _check_extents(path: Path, tensors: Sequence[GgufTensor], size: int) -> None:
    ordered = sorted((tensor for tensor in tensors if tensor.kind in ggml.TYPES), key=lambda tensor: tensor.offset)
    for first, second in itertools.pairwise(ordered):
        if first.offset + first.nbytes > second.offset:
            raise damaged(path, f"{first.name} and {second.name} overlap")
    end = ordered[-1].offset + ordered[-1].nbytes if ordered else 0
    if end > size:
        raise _cut_short(path, f"it has {size:,} bytes, and its tensors need {end:,}")


def _by_name(path: Path, tensors: Sequence[GgufTensor]) -> dict[str, GgufTensor]:
    named: dict[str, GgufTensor] = {}
    for tensor in tensors:
        if tensor.name in named:
            raise damaged(path, f"it has the tensor {tensor.name} twice")
        named[tensor.name] = tensor
    return named


@functools.lru_cache(maxsize=16)
def _parse(path: Path, _version: tuple[int, ...]) -> GgufFile:
    with _reading(path) as cursor:
        _check_version(cursor)
        tensor_count = cursor.count(8, MOST_ENTRIES, "tensors")
        metadata = _read_metadata(cursor, cursor.count(8, MOST_ENTRIES, "metadata keys"))
        tensors = [_read_tensor(cursor) for _ in range(tensor_count)]
    alignment = metadata.typed("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment <= 0 or alignment.bit_count() != 1:
        raise damaged(path, f"its alignment, {alignment}, is no power of two")
    for tensor in tensors:
        if tensor.offset % alignment:
            raise damaged(path, f"{tensor.name} is not aligned")
    data_start = -(-cursor.position // alignment) * alignment
    tensors = [replace(tensor, offset=data_start + tensor.offset) for tensor in tensors]
    _check_extents(path, tensors, cursor.size)
    return GgufFile((path,), metadata, _by_name(path, tensors))


def _read_part(path: Path) -> GgufFile:
    """Parsed again only if the file has changed."""
    with _reading(path):
        status = path.stat()
    return _parse(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _read_parts(path: Path, count: int) -> Iterator[GgufFile]:
    named = _PART_NAME.fullmatch(path.name)
    if not named:
        raise InputError(
            f"{path} is one of {count} parts, and its name does not lead to the others.\n"
            f"Put them in one folder under their own names, such as {part_name('model', 0, count)}."
        )
    for index in range(count):
        part_path = path.with_name(part_name(named[1], index, count))
        if not part_path.is_file():
            raise InputError(f"{part_path} is missing.\nPut all {count} parts of the model in one folder.")
        part = _read_part(part_path)
        if (part.metadata.typed("split.no", int), part.metadata.typed("split.count", int)) != (index, count):
            raise damaged(part_path, f"it is not part {index + 1} of {count}")
        yield part


def read_gguf(path: Path) -> GgufFile:
    """`path` may be any part of a split model."""
    given = _read_part(path)
    count = given.metadata.typed("split.count", int, 1)
    if count <= 1:
        return given
    parts = list(_read_parts(path, count))
    tensors = _by_name(path, [tensor for part in parts for tensor in part.tensors.values()])
    return replace(parts[0], parts=tuple(part.path for part in parts), tensors=tensors)
