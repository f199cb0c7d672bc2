"""The files of a dataset's folder: its splits, and what only describes it."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal

from shoestring.data.readers.files import PACKINGS

Split = Literal["train", "validation", "test"]

_SPLITS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_OF_RECORDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx")
_OF_TEXT = (".txt", ".raw", ".tokens", ".conll", ".iob", ".iob2", ".bio")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation|notice)(\.\w+)?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)


def split_named(name: str) -> Split | None:
    """By a whole word, as in train-00000-of-00001.parquet. None if it has none, or those of two splits."""
    found = {_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def _suffix(path: PurePath) -> str:
    return (path.with_suffix("") if path.suffix.lower() in PACKINGS else path).suffix.lower()


def _split_of(path: PurePath) -> Split | None:
    """A file is named for its split, or lies in a folder that is."""
    return split_named(path.name) or next((_SPLITS[part] for part in path.parts[::-1] if part in _SPLITS), None)


def classify(paths: Sequence[PurePath]) -> list[Split | Literal["description"] | None]:
    """For the files of one folder, given from there. A folder of prose or code has neither splits nor descriptions."""
    data = [path for path in paths if not _ABOUT_THE_DATA.fullmatch(path.name)]
    splits = {path: _split_of(path) for path in data}
    is_records = bool(data) and all(_suffix(path) in _OF_RECORDS for path in data)
    named = [path for path in data if splits[path]]
    is_all_named = len(named) == len(data) and all(_suffix(path) in (*_OF_RECORDS, *_OF_TEXT) for path in data)
    has_splits = "train" in splits.values() and (is_records or is_all_named)
    if not (is_records or has_splits):
        return [None for _ in paths]
    kinds = splits if has_splits else dict.fromkeys(data)
    return [kinds.get(path, "description") for path in paths]
