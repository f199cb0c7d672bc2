"""A GGUF file's metadata for its architecture, checked as it is read."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoestring.errors import InputError
from shoestring.models.gguf.file import GgufFile, damaged

T = TypeVar("T")


class Header:
    """Keys are given without the architecture's name. A key without a default is required."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.used: set[str] = set()  # the keys and tensors that were read

    def _key(self, key: str) -> str:
        self.used.add(key)
        return f"{self.file.architecture}.{key}"

    def unsupported(self, what: str) -> InputError:
        return InputError(
            f"{self.file.path} has {what}, which Shoestring cannot run.\n"
            "Give the model in safetensors, by its Hub name. docs/reference/gguf.md lists the GGUF files that open."
        )

    def damaged(self, cause: str) -> InputError:
        return damaged(self.file.path, cause)

    def get(self, key: str) -> Any:
        return self.file.metadata.get(self._key(key))

    def typed(self, key: str, expected: type[T], default: T | None = None) -> T:
        return self.file.metadata.typed(self._key(key), expected, default)

    def sizes(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """One for each block. The file may have one for all."""
        values = self.get(key)
        if not isinstance(values, list):
            return [self.size(key, default)] * layers
        if len(values) < layers or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.damaged(f"{self._key(key)} does not have a size for each block")
        return values[:layers]

    def size(self, key: str, default: int | None = None) -> int:
        """A hybrid has a list, with 0 for the blocks to which the size does not apply."""
        if isinstance(values := self.get(key), list):
            distinct = set(self.sizes(key, len(values))) - {0}
            if len(distinct) != 1:
                raise self.unsupported(f"a {self._key(key)} for each block")
            return distinct.pop()
        size = self.typed(key, int, default)
        if size <= 0:
            raise self.damaged(f"{self._key(key)} is {size}")
        return size

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.typed(key, float, default)
        if value <= 0:
            raise self.damaged(f"{self._key(key)} is {value}")
        return value

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def shape(self, tensor: str) -> tuple[int, ...]:
        if not self.has(tensor):
            raise InputError(f"{self.file.path} has no {tensor}.\nGive a GGUF file that holds a whole model.")
        return self.file.tensors[tensor].shape

    def vector(self, tensor: str, length: int) -> NDArray[np.float32]:
        """A tensor that is no weight, such as the divisors of the rotary frequencies."""
        if self.shape(tensor) != (length,):
            raise self.damaged(f"{tensor} has the shape {self.shape(tensor)}")
        self.used.add(tensor)
        values: NDArray[np.float32] = self.file.tensors[tensor].read_floats(range(1)).numpy()[0]
        if not np.isfinite(values).all():
            raise self.damaged(f"{tensor} holds NaN or infinity")
        return values
