"""Reading a GGUF file's tensors as the weights of our models, which have transformers' names and order of rows.

Shapes: R = rows, C = columns, B = bytes of a row.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shoestring.kernels.frozen import ggml, ggml_quantize
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.architectures import architecture_of
from shoestring.models.gguf.file import GgufFile, GgufTensor, damaged
from shoestring.models.gguf.layout import Layout, Part, spans
from shoestring.models.gguf.table.architecture import Floats, Indices
from shoestring.nn.weights import Weight
from shoestring.store.tensor_files import Source

_CHUNK_BYTES = 2 * 2**20  # read at once, where rows must be reordered or converted


@dataclass(frozen=True, slots=True)
class StoredPart:
    part: Part
    tensor: GgufTensor

    @property
    def has_own_rows(self) -> bool:
        """Whether each row of the tensor is a row of the part. The others are small, and are read whole."""
        part = self.part
        return not (part.weight.is_vector or part.place.reshaped or part.is_transposed)

    @property
    def is_as_stored(self) -> bool:
        """Whether the bytes of its rows can be used as they are."""
        return self.has_own_rows and self.part.columns is None and self.part.place.change is None

    @property
    def _first_row(self) -> int:
        part = self.part
        if part.place.start:
            return part.place.start(math.prod(self.tensor.shape) // part.width, part.height)
        return (part.expert or 0) * part.height

    @property
    def fits(self) -> bool:
        """Converters differ in which sides of length 1 they keep."""
        part = self.part
        shape = self.tensor.shape
        if self._first_row < 0 or (self._first_row + part.height) * part.width > math.prod(shape):
            return False
        if part.place.start:
            return part.weight.is_vector or shape[-1] == part.width
        if part.expert is not None:
            return shape[1:] == part.shape
        if self.has_own_rows and shape[-1] != part.width:
            return False
        return [side for side in shape if side != 1] == [side for side in part.shape if side != 1]

    def spans(self, rows: range) -> Iterator[tuple[range, Indices, Indices]]:
        """For those rows of the weight: ranges of the part's rows, which of each to take, and where they go."""
        order = self.part.rows
        if order is None:
            wanted = np.arange(rows.start, rows.stop)
            targets = wanted - rows.start
        else:
            wanted = np.flatnonzero((order >= rows.start) & (order < rows.stop))
            targets = order[wanted] - rows.start
        longest = max(1, _CHUNK_BYTES // (4 * self.part.width)) if self.has_own_rows else self.part.height
        for span, positions in spans(wanted, longest):
            yield span, wanted[positions] - span.start, targets[positions]

    def in_tensor(self, rows: range) -> range:
        return range(self._first_row + rows.start, self._first_row + rows.stop)

    def floats(self, rows: range) -> Floats:
        """Those rows of the part."""
        stored = self.in_tensor(rows)
        if self.has_own_rows:
            values_RC = self.tensor.read_floats(stored).numpy()
        else:
            whole = self.tensor.read_floats(range(math.prod(self.tensor.shape[:-1])))
            values_RC = whole.numpy().reshape(-1, self.part.width)[stored.start : stored.stop]
        change = self.part.place.change
        return change.from_file(values_RC) if change else values_RC


def find_parts(layout: Layout, file: GgufFile, weight: Weight) -> list[StoredPart]:
    """Empty if the file lacks the weight."""
    for parts in layout.choices(weight):
        if all(part.name in file.tensors for part in parts):
            return [StoredPart(part, file.tensors[part.name]) for part in parts]
    return []


def packed_kind(parts: Sequence[StoredPart]) -> str:
    """The type in which a matrix is held: the file's, unless its parts differ or its columns must be reordered."""
    kinds = {each.tensor.kind for each in parts}
    if len(kinds) == 1 and all(each.is_as_stored for each in parts):
        return kinds.pop()
    return "Q8_0" if any(ggml.block_size(kind) > 1 for kind in kinds) and parts[0].has_own_rows else "F32"


def read_floats(parts: Sequence[StoredPart], rows: range, into: Tensor) -> None:
    into_RC = into.numpy().reshape(len(rows), -1)
    if len(parts) == 1 and parts[0].part.rows is not None:
        into_RC[:] = 0  # the file may leave out rows that the model never uses
    for stored in parts:
        if stored.part.is_transposed:
            into_RC[:] = stored.floats(range(stored.part.height)).T[rows.start : rows.stop]
            continue
        columns = stored.part.columns
        for span, taken, targets in stored.spans(rows):
            where = targets if columns is None else np.ix_(targets, columns)
            into_RC[where] = stored.floats(span)[taken]


def _read_bytes(parts: Sequence[StoredPart], rows: range, into: Tensor) -> None:
    into_RB = into.numpy().view(np.uint8)
    for stored in parts:
        if stored.part.rows is None:
            stored.tensor.read_bytes(stored.in_tensor(rows), into_RB)
            continue
        for span, taken, targets in stored.spans(rows):
            blocks_RB = np.empty((len(span), into_RB.shape[1]), np.uint8)
            stored.tensor.read_bytes(stored.in_tensor(span), blocks_RB)
            into_RB[targets] = blocks_RB[taken]


def _read_converted(parts: Sequence[StoredPart], kind: str, rows: range, into: Tensor) -> None:
    width = parts[0].part.weight.shape[1]
    height = max(1, _CHUNK_BYTES // (4 * width))
    for start in range(0, len(rows), height):
        chunk = rows[start : start + height]
        read_floats(parts, chunk, values_RC := torch.empty(len(chunk), width))
        blocks_RB = values_RC if kind == "F32" else ggml_quantize.quantize(kind, values_RC)
        into[start : start + height] = blocks_RB.view(torch.int8)


def _source(weight: Weight, parts: Sequence[StoredPart]) -> Source:
    if not weight.packing:
        return Source(weight.spec, functools.partial(read_floats, parts))
    if all(each.is_as_stored and each.tensor.kind == weight.packing.kind for each in parts):
        return Source(weight.spec, functools.partial(_read_bytes, parts))
    return Source(weight.spec, functools.partial(_read_converted, parts, weight.packing.kind))


def gguf_sources(weights: Iterable[Weight], file: GgufFile, config: ModelConfig) -> dict[str, Source]:
    """For those of the weights that the file has. A packed one gets the file's blocks, and any other gets float32."""
    layout = Layout(config, architecture_of(file))
    sources = {}
    for weight in weights:
        if not (parts := find_parts(layout, file, weight)):
            continue
        if not all(each.fits for each in parts) or (weight.packing and weight.packing.kind != packed_kind(parts)):
            raise damaged(file.path, f"{parts[0].tensor.name} is not the tensor that the run began with")
        sources[weight.spec.name] = _source(weight, parts)
    return sources
