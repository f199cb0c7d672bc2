"""Records that a Python program holds, written to a file so that a run can read them again, and resume."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from shoestring.errors import InputError
from shoestring.system.files import PARTIAL, publish


def holds_records(value: object) -> bool:
    """A list of dicts, a pandas or Polars DataFrame, or a `datasets.Dataset`."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and not holds_records(value[0])
    return hasattr(value, "columns") or hasattr(value, "column_names")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if hasattr(value, "isoformat"):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _rows(records: Any) -> Iterable[object]:
    if isinstance(records, Mapping):
        raise InputError(f"the dataset has the splits {', '.join(records)}.\nGive one, such as dataset['train'].")
    if hasattr(records, "to_dicts"):
        records = records.to_dicts()
    elif hasattr(records, "notna"):
        if not records.columns.is_unique:
            raise InputError("two columns of the DataFrame have the same name.\nRename one.")
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    rows: Iterable[object] = records
    return rows


def _lines(records: object) -> Iterator[bytes]:
    for index, row in enumerate(_rows(records)):
        try:
            yield json.dumps(row, default=_plain).encode() + b"\n"
        except (TypeError, ValueError) as error:
            raise InputError(
                f"record {index} cannot be used: {error}.\nGive text, numbers, lists and dicts, or remove that column."
            ) from None


def write_records(records: object, folder: Path) -> Path:
    """As JSONL, under a name that depends on the content alone."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"records{PARTIAL}"
    digest = xxhash.xxh3_64()
    try:
        with partial.open("wb") as file:
            for line in _lines(records):
                digest.update(line)
                file.write(line)
        path = folder / f"records-{digest.hexdigest()}.jsonl"
        if not path.exists():
            publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return path
