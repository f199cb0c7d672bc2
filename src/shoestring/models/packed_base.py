"""A float model's matrices, rounded and packed once into a cache that every run on that model shares."""

import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from shoestring.errors import InputError
from shoestring.kernels.buffers import host_empty
from shoestring.kernels.frozen import ggml_quantize, packed
from shoestring.models.loading import BESIDE_THE_BASE, tensors_in
from shoestring.nn.weights import Weight
from shoestring.runs import formats
from shoestring.runs.cache import INDEX_FILE, LOCK_FILE, PREFIX
from shoestring.store.tensor_files import Source, Stored, TensorWriter, bytes_of
from shoestring.system.files import PARTIAL, publish, read_json, sync, write_json
from shoestring.system.temporary import temporary_folder
from shoestring.system.uncached import OpenFile, checksum

WEIGHTS_FILE = "packed.safetensors"
_BLOCK_VALUES = 2**19  # held as floats at once
_ROW_MULTIPLE = 64  # rows are packed in groups of so many


def _entry(cache: Path, weights: Sequence[Weight], checksums: Mapping[str, str]) -> Path:
    layout = [(weight.spec.name, weight.packing.kind) for weight in weights if weight.packing]
    of_weights = sorted(value for name, value in checksums.items() if name not in BESIDE_THE_BASE)
    key = json.dumps([formats.PACKED_BASE, of_weights, layout])
    return cache / f"{PREFIX}{xxhash.xxh3_64_hexdigest(key.encode())}"


def is_packed_in(cache: Path, weights: Sequence[Weight], checksums: Mapping[str, str]) -> bool:
    index = _entry(cache, weights, checksums) / INDEX_FILE
    return os.access(index, os.R_OK) and os.access(index.parent, os.W_OK)


def _is_sound(entry: Path) -> bool:
    index = read_json(entry / INDEX_FILE) or {}
    return (entry / WEIGHTS_FILE).is_file() and checksum(entry / WEIGHTS_FILE) == index.get("checksum")


def _row_reader(source: Source, *, transposed: bool) -> Callable[[range], Tensor]:
    """It gives rows of the matrix as [outputs, inputs]."""

    def read(rows: range) -> Tensor:
        values = host_empty(len(rows), source.spec.shape[1])
        source.read(rows, values)
        return values

    if not transposed:
        return read
    whole = read(source.spec.rows).T
    return lambda rows: whole[rows.start : rows.stop].contiguous()


def _pack(kind: str, values: Tensor) -> Tensor:
    return packed.pack_floats(values) if kind == packed.KIND else ggml_quantize.quantize(kind, values)


def _write(
    path: Path,
    weights: Sequence[Weight],
    floats: Mapping[str, Source],
    transposed: bool,
    progress: Callable[[int, int], None],
) -> str:
    """Return the file's checksum."""
    writer = TensorWriter([weight.spec for weight in weights], lambda _: path)
    total = sum(weight.spec.nbytes for weight in weights)
    done = 0
    for weight in weights:
        assert weight.packing
        read = _row_reader(floats[weight.spec.name], transposed=transposed and weight.role == "matrix")
        height = math.ceil(_BLOCK_VALUES / weight.packing.columns / _ROW_MULTIPLE) * _ROW_MULTIPLE
        for start in range(0, weight.shape[0], height):
            values = read(weight.spec.rows[start : start + height])
            if not torch.isfinite(values).all():
                raise InputError(f"the model's {weight.spec.name} holds NaN or infinity.\nDownload the model again.")
            writer.append(_pack(weight.packing.kind, values))
            done += len(values) * weight.spec.row_bytes
            progress(done, total)
    sync(path)
    return writer.checksum


def _read(file: OpenFile, stored: Stored, rows: range, into: Tensor) -> None:
    file.read_into(stored.offset + rows.start * stored.spec.row_bytes, bytes_of(into))


def packed_sources(
    weights: Sequence[Weight],
    floats: Mapping[str, Source],
    cache: Path,
    *,
    model: str,
    checksums: Mapping[str, str],
    transposed: bool,
    progress: Callable[[int, int], None],
) -> dict[str, Source]:
    """Those of the weights that are packed. A missing or damaged entry of the cache is made again, to the same bits.

    `checksums` are those of the files that `floats` reads. `transposed` says that they hold the blocks' matrices as
    [inputs, outputs]. The sources keep their file open, so the cache may be deleted while they are in use.
    """
    weights = [weight for weight in weights if weight.packing]
    entry = _entry(cache, weights, checksums)
    entry.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(entry / LOCK_FILE):
        entry.chmod(0o700)  # the model may be private, and an earlier release left its copy readable by all
        if not _is_sound(entry):
            (entry / f"{WEIGHTS_FILE}{PARTIAL}").unlink(missing_ok=True)
            with temporary_folder(cache) as folder:
                (partial := folder / WEIGHTS_FILE).touch(0o600)
                written = _write(partial, weights, floats, transposed, progress)
                publish(partial, entry / WEIGHTS_FILE)
            write_json(entry / INDEX_FILE, {"format": formats.PACKED_BASE, "checksum": written, "model": model})
        os.utime(entry)  # `shoestring cache` shows when it was last used
        file = OpenFile(entry / WEIGHTS_FILE)
        found = tensors_in([entry / WEIGHTS_FILE])
    return {name: Source(stored.spec, functools.partial(_read, file, stored)) for name, stored in found.items()}
