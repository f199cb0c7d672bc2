"""The advanced settings as the fields of a form. They are made from `Settings`, as the flags are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, get_args, get_origin

from shoestring.errors import InputError
from shoestring.settings.declaration import flag
from shoestring.settings.schema import DECLARATIONS, FLAGS, SHAPE_SETTINGS, Settings

_ASKED_ELSEWHERE = ("data", "model", "objective", "columns", "skip_bad", "memory")
_FROM_SCRATCH = (*SHAPE_SETTINGS, "init_std")
# The page runs no code of a user's, and reads and sends nothing outside the runs.
_UNSAFE = ("reward", "tokenizer", "track")
_UNSAFE_VALUES = ("PATH", "URL", "RUN", "FILE")
_COMMON = "Most used"
_COMMON_NAMES = ("epochs", "lr", "lora", "hold_out", "system", "decline", "time", "threads")
_SWITCH = {"yes": True, "no": False}
NAMES = tuple(
    name
    for name in dict.fromkeys([*_COMMON_NAMES, *FLAGS])
    if name not in (*_ASKED_ELSEWHERE, *_FROM_SCRATCH, *_UNSAFE) and DECLARATIONS[name].metavar not in _UNSAFE_VALUES
)


@dataclass(frozen=True)
class Field:
    name: str
    value: str
    error: str

    @property
    def flag(self) -> str:
        return flag(self.name)

    @property
    def group(self) -> str:
        return _COMMON if self.name in _COMMON_NAMES else str(DECLARATIONS[self.name].group)

    @property
    def help(self) -> str:
        declared = DECLARATIONS[self.name]
        return declared.help if declared.default is None else f"{declared.help} Default: {declared.default}."

    @property
    def choices(self) -> list[str]:
        """Empty for one that is typed."""
        if _is_switch(self.name):
            return ["no" if "Default: yes" in self.help else "yes"]
        return [str(choice) for choice in _literals(Settings.model_fields[self.name].annotation)]

    @property
    def is_set(self) -> bool:
        return bool(self.value) and not self.error

    @property
    def setting(self) -> object:
        return _SWITCH.get(self.value, self.value) if _is_switch(self.name) else self.value


def _is_switch(name: str) -> bool:
    return bool in get_args(Settings.model_fields[name].annotation)


def _literals(kind: object) -> Iterator[object]:
    if get_origin(kind) is Literal:
        yield from get_args(kind)
    else:
        for inner in get_args(kind):
            yield from _literals(inner)


def _error(name: str, value: str) -> str:
    try:
        Settings.parse({name: value or None})
    except InputError as error:
        return str(error)
    return ""


def read_fields(typed: Mapping[str, str], defaults: Mapping[str, str]) -> list[Field]:
    """A field that was emptied does not get its default back."""
    values = {name: typed.get(name, defaults.get(name, "")).strip() for name in NAMES}
    return [Field(name, value, _error(name, value)) for name, value in values.items()]
