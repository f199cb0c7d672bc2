"""Reading a dataclass from stored JSON, with its types checked."""

import functools
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")
_adapter = functools.cache(TypeAdapter)


class Damaged(Exception):
    """A stored file is not as it was written. The message says how, as a clause."""


def from_json(kind: type[T], values: object) -> T:
    """Keys that `kind` does not have are ignored."""
    try:
        return cast(T, _adapter(cast(Any, kind)).validate_python(values))
    except ValidationError as error:
        raise Damaged(f"{'.'.join(map(str, error.errors()[0]['loc']))} is missing or of the wrong type") from None
