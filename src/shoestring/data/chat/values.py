"""The values of a record, as text or as plain JSON data."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any

from shoestring.data.readers.records import BadRecord

DEEPEST = 64
_MOST_SYNTAX = 100_000  # characters of a Python literal outside its strings; its syntax tree takes 200 bytes for each
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
# pandas writes a NumPy array into a cell with no commas between its items, and as array(...) when it is nested.
_NUMPY = re.compile(rf"({_STRING})(\s+(?=['\"]))?|(\}})\s+(?=\{{)|\barray(?=\()|,\s*dtype=\w+")
_ENCODED = re.compile(r'\s*("\\*)*[\[{]')
_TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


class Number(float):
    """A number in JSON, with its digits as they were written."""

    __slots__ = ("written",)
    written: str

    def __new__(cls, written: str) -> "Number":
        number = super().__new__(cls, written)
        number.written = written
        return number


class ClassLabel(int):
    """A number in a Parquet or Arrow file, with the name that the file's metadata gives it."""

    name = ""


def as_text(value: object, name: str) -> str:
    if isinstance(value, BadRecord):
        raise value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | dict | bytes):
        raise BadRecord(f'"{name}" is not text', "Give it one string.")
    if isinstance(value, Number):
        return value.written
    if isinstance(value, ClassLabel):
        return value.name
    return json.dumps(value) if isinstance(value, bool) else str(value)


def tidied(text: str) -> str:
    """Without what nobody sees in a cell: stray spaces around it, and accents stored apart. Indentation stays."""
    return re.sub(r"\A (?=\S)", "", unicodedata.normalize("NFC", text).rstrip(" "))


def as_truth(value: object) -> bool | None:
    """True or false as JSON, Python or a spreadsheet writes it. None for any other value."""
    if not isinstance(value, str | int | float):
        return None
    return _TRUTHS.get(str(value).strip().lower())


def _without_numpy(match: re.Match[str]) -> str:
    if match[1]:
        return match[1] + ", " if match[2] else match[1]
    return "}, " if match[3] else ""


def python_syntax(text: str, name: str) -> ast.Module:
    """Parse, and never run, a value that is written in Python's notation."""
    if len(re.sub(_STRING, "", text)) > _MOST_SYNTAX:
        raise BadRecord(f'"{name}" is not valid JSON, and too large to read as Python', "Write it as JSON.")
    with warnings.catch_warnings(action="ignore"):  # about unknown escapes, which stay as they are
        return ast.parse(text.strip())


def _parse(text: str, name: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        (statement,) = python_syntax(_NUMPY.sub(_without_numpy, text), name).body
        if isinstance(statement, ast.Expr):
            return ast.literal_eval(statement.value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise BadRecord(f'"{name}" is not valid JSON', "Write it as JSON, with double quotes.")


def _plain(value: object, name: str, depth: int) -> Any:
    if depth > DEEPEST:
        raise BadRecord(f'"{name}" is nested more than {DEEPEST} deep', "Flatten it.")
    if isinstance(value, dict):
        return {str(key): _plain(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name, depth + 1) for item in value]
    return value if value is None or isinstance(value, int | float) else as_text(value, name)


def as_structure(value: object, name: str) -> Any:
    """Plain JSON data. A string, such as a table's cell, holds it as JSON or a Python literal, perhaps twice over."""
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str):
        value = _parse(value, name)
    while isinstance(value, str) and _ENCODED.match(value):
        value = _parse(value, name)
    return _plain(value, name, 0)


def structure_in_cell(value: object, name: str) -> object:
    """A table's cell may hold a list or an object, or text that merely opens with a bracket."""
    if not isinstance(value, str) or not re.match(r"""\s*[\[{]\s*[\[\]{'"\d]""", value):
        return value
    try:
        return as_structure(value, name)
    except BadRecord:
        return value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def without_nulls(value: Any) -> Any:
    """Arrow and Parquet give every object the keys of all the others in its column, set to null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {})


def snake_keys(value: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are not null, under keys in snake case: Gemini writes both functionCall and function_call."""
    return {
        re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.strip()).lower(): item
        for key, item in value.items()
        if item is not None
    }


def first_of(entries: Mapping[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that is not blank, else of the first that is there."""
    present = [entries[key] for key in keys if entries.get(key) is not None]
    return next((value for value in present if not is_blank(value)), next(iter(present), None))
