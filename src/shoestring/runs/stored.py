"""Reading a dataclass from stored JSON, with its types checked.

pydantic would do this, but it takes as long to load as all the rest of `status`.
"""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar, cast

T = TypeVar("T")
_field_types = functools.cache(typing.get_type_hints)


class Damaged(Exception):
    """A stored file is not as it was written. The message says how, as a clause."""


def from_json(kind: type[T], values: object, name: str = "the file") -> T:
    """Keys that `kind` does not have are passed over."""
    if not isinstance(values, dict):
        raise Damaged(f"{name} is not an object")
    fields = {
        key: _checked(hint, values[key], key) for key, hint in _field_types(cast(Any, kind)).items() if key in values
    }
    try:
        return kind(**fields)
    except TypeError:
        raise Damaged(f"{name} lacks a key that it needs") from None


def _checked(hint: Any, value: object, name: str) -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # only `X | None` is stored
        return None if value is None else _checked(arguments[0], value, name)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_json(hint, value, name)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_checked(arguments[0], item, name) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _checked(arguments[1], item, name) for key, item in value.items()}
    if origin is Literal and value in arguments:
        return value
    if hint is Any or type(value) is hint or (hint is float and type(value) is int):
        return value
    raise Damaged(f"{name!r} has a value of the wrong type")
