"""One of llama.cpp's architectures, as a table that is read in both directions.

Its settings turn the options of a config.json into the file's metadata, and back. Its tensors say where each weight
lies in the file. An option that llama.cpp lacks is refused, as the file would compute something else.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.table.header import Header

Options = dict[str, Any]  # of the text model's config.json, by transformers' names
Metadata = dict[str, Any]  # by the keys that follow the architecture's name; an array stands for a tensor
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Order = Callable[[int], Indices]  # of so many rows or columns, those that the file has, in its order


class NotInLlamaCpp(Exception):
    """Its message completes "a model with ..."."""


def require(holds: object, option: str) -> None:
    if not holds:
        raise NotInLlamaCpp(option)


class Setting(Protocol):
    def write(self, options: Options) -> Metadata: ...

    def read(self, header: Header, options: Options) -> Options:
        """`options` has what the settings before it have read."""


@dataclass(frozen=True)
class Key:
    """A positive number that the file and the config both have. Without a default, the file must have it."""

    key: str
    option: str
    kind: type = int
    default: Any = None

    def write(self, options: Options) -> Metadata:
        require(options.get(self.option), f"{self.option} = {options.get(self.option)!r}")
        return {self.key: self.kind(options[self.option])}

    def read(self, header: Header, _options: Options) -> Options:
        read = header.size if self.kind is int else header.positive
        return {self.option: read(self.key, self.default)}


@dataclass(frozen=True)
class Fixed:
    """An option whose value is built into llama.cpp. `same` has other values that compute the same."""

    option: str
    value: Any
    same: tuple[Any, ...] = ()

    def write(self, options: Options) -> Metadata:
        found = options.get(self.option, self.value)
        require(found in (self.value, *self.same) or not (found or self.value), f"{self.option} = {found!r}")
        return {}

    def read(self, _header: Header, _options: Options) -> Options:
        return {self.option: self.value}


@dataclass(frozen=True)
class Derived:
    """Keys and options that do not match one to one."""

    to_file: Callable[[Options], Metadata]
    from_file: Callable[[Header, Options], Options]

    def write(self, options: Options) -> Metadata:
        return self.to_file(options)

    def read(self, header: Header, options: Options) -> Options:
        return self.from_file(header, options)


class Change(NamedTuple):
    to_file: Callable[[Floats], Floats]
    from_file: Callable[[Floats], Floats]


@dataclass(frozen=True)
class Place:
    """A tensor that holds a weight, or some of its rows or columns."""

    tensor: str  # without the block's prefix
    rows: Order | None = None
    columns: Order | None = None
    change: Change | None = None
    reshaped: tuple[int, ...] | None = None  # the tensor's shape, with -1 for the side that follows from the others
    # In a tensor that fuses several weights, the first row of this one, from their heights. Such tensors are only read.
    start: Callable[[int, int], int] | None = None


Places = str | Place | tuple[Place, ...]


class Either:
    """The first is written. The others are found in files from other converters."""

    def __init__(self, *choices: Places) -> None:
        self.choices = choices


# By the name within a block or the model. A module's name stands for its weight and its bias.
Tensors = Mapping[str, Places | Either]


@dataclass(frozen=True)
class Architecture:
    name: str  # general.architecture
    model_types: tuple[str, ...]  # transformers'; a file is read as the first, unless a setting names another
    settings: Sequence[Setting]
    tensors: Callable[[Options], Tensors]
    applies: Callable[[Options], bool] = lambda _: True  # where architectures share a model type
    ignores: Callable[[str, Options], bool] = lambda _tensor, _options: False  # a file may have these, unused
    # Ollama's converter has its own name for the architecture, or its own keys. This gives llama.cpp's, in full.
    name_in_ollama: str | None = None
    from_ollama: Callable[[GgufFile], Metadata] = lambda _: {}

    def metadata(self, options: Options) -> Metadata:
        return {key: value for setting in self.settings for key, value in setting.write(options).items()}

    def options(self, header: Header) -> Options:
        options: Options = {"model_type": self.model_types[0]}
        for setting in self.settings:
            options |= setting.read(header, options)
        return options
