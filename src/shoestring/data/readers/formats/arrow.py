"""Parquet and Arrow files as rows: a few at a time, and only the columns in use."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from shoestring.data.chat.values import ClassLabel, without_nulls
from shoestring.data.readers.files import open_bytes
from shoestring.data.readers.formats.containers import Row
from shoestring.data.readers.formats.tables import find_header, library_errors, unknown_columns
from shoestring.data.readers.options import BYTES_PER_CHARACTER, ReaderOptions
from shoestring.extras import need

_BATCH_ROWS = 32
_BATCH_BYTES = 2**20


def _used_columns(path: str, names: tuple[str, ...], reading: ReaderOptions) -> list[str]:
    if find_header(path, [("schema", names)], reading) is None or not (layout := reading.recognise(names)):
        raise unknown_columns(path, [names], reading)
    if not reading.needs_answers:
        return list(names)
    return list(dict.fromkeys([*layout.keys.values(), *layout.doubtful]))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each column that `datasets` wrote as a ClassLabel, or as a list of them."""
    found = {}
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):  # another program wrote the file
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
                found[column] = list(map(str, feature["names"]))
    return found


def _named(value: object, names: list[str]) -> object:
    """A number without a name, such as the -1 of a test split, is an empty label."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if not isinstance(value, int):
        return value
    label = ClassLabel(value)
    label.name = names[value] if 0 <= value < len(names) else ""
    return label


def _rows(path: str, kind: str, batches: Iterator[Any], schema: Any, reading: ReaderOptions) -> Iterator[Row]:
    names = schema.names
    classes = _class_names(schema)
    numbers = itertools.count(1)
    while True:
        with library_errors(path, kind):
            batch = next(batches, None)
        if batch is None:
            return
        height = len(batch) if batch.nbytes <= _BATCH_BYTES else 1
        for start in range(0, len(batch), max(height, 1)):
            part = batch.slice(start, height)
            places = [f"row {next(numbers)}" for _ in range(len(part))]
            reading.require_memory(BYTES_PER_CHARACTER * part.nbytes, f"{path}, {places[0]}")
            with library_errors(path, kind):
                rows = part.to_pylist()
            for place, row in zip(places, rows, strict=True):
                labels = {column: _named(row[column], classes[column]) for column in classes.keys() & row.keys()}
                yield place, dict.fromkeys(names) | without_nulls(row) | labels


def parquet_rows(path: str, reading: ReaderOptions) -> Iterator[Row]:
    parquet = need("pyarrow.parquet", f"reading {path}")
    with open_bytes(path) as file:
        with library_errors(path, "Parquet"):
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = tuple(table.schema_arrow.names)
        batches = table.iter_batches(_BATCH_ROWS, columns=_used_columns(path, names, reading), use_threads=False)
        yield from _rows(path, "Parquet", batches, table.schema_arrow, reading)
    need("pyarrow", "").default_memory_pool().release_unused()


def arrow_rows(path: str, reading: ReaderOptions) -> Iterator[Row]:
    """A stream, as `save_to_disk` writes it, or a Feather file."""
    arrow = need("pyarrow", f"reading {path}")
    with open_bytes(path) as file:
        with library_errors(path, "Arrow"):
            is_feather = file.read(6) == b"ARROW1"
            file.seek(0)
            if is_feather:
                reader = arrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = arrow.ipc.open_stream(file)
        names = tuple(reader.schema.names)
        used = _used_columns(path, names, reading)
        yield from _rows(path, "Arrow", (batch.select(used) for batch in batches), reader.schema, reading)
    arrow.default_memory_pool().release_unused()
