"""How a setting is declared, and how a user's values are checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shoestring.errors import InputError
from shoestring.settings.unknown_names import advice

_LONGEST_SHOWN = 200  # characters of a refused value


@dataclass(frozen=True)
class Declaration:
    """All that is known of a setting beside its type."""

    group: str | None  # in --help; None if it has no flag
    help: str
    metavar: str = "N"
    default: object = None  # if it is a constant; `resolve` works out the others
    needs: str | None = None  # it has no effect without that setting
    on_resume: Literal["fixed", "free", "compared"] = "fixed"  # files may move, so their content is compared
    follows: tuple[str, ...] = ()  # a branch that changes one of those settings works this one out anew
    branch_keeps: bool = False  # it decides which tensors the model has


def setting(group: str | None, text: str, metavar: str = "N", **details: Any) -> Any:
    field: Any = Field(None)
    field.metadata.append(Declaration(group, text, metavar, **details))
    return field


def execution_setting(group: str, text: str, metavar: str = "N", **details: Any) -> Any:
    """A setting that may change when a run is resumed."""
    return setting(group, text, metavar, on_resume="free", **details)


def shape_setting(text: str, metavar: str = "N", **details: Any) -> Any:
    """A setting that decides which tensors the model has."""
    return setting("Model", text, metavar, branch_keeps=True, **details)


def task_setting(group: str, text: str, metavar: str = "N", **details: Any) -> Any:
    """A setting that a branch with another objective does not inherit."""
    return setting(group, text, metavar, follows=("objective",), **details)


def flag(name: str) -> str:
    return "DATA" if name == "data" else "--" + name.rstrip("_").replace("_", "-")


def _shown(name: str, value: object) -> str:
    """A refused value, as its error message gives it."""
    if name in ("notify", "mirror"):  # they may hold secrets
        return "that"
    if isinstance(value, int) and abs(value) > 10**_LONGEST_SHOWN:  # `repr` refuses very long integers
        return "so large"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "..."


class Checked(BaseModel):
    """Values from a user. A wrong one is an `InputError` that names its flag."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse(cls, values: Mapping[str, object], *, where: str = "") -> Self:
        """`where` names the file that the values came from."""
        named = {key.replace("-", "_"): value for key, value in values.items() if value is not None}
        if "from" in named:
            named["from_"] = named.pop("from")
        cls._refuse_unknown(named, where)
        try:
            return cls.model_validate(named)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            name = str(first["loc"][0])
            if name not in named:
                raise InputError(f"{flag(name)} is missing.\nAdd it; --help says what it takes.") from None
            raise InputError(f"{where}{flag(name)} cannot be {_shown(name, named[name])}: {reason}.") from None

    @classmethod
    def _refuse_unknown(cls, names: Iterable[str], where: str) -> None:
        """Names them all, so that a config from another tool can be put right in one go."""
        lines = []
        for name in names:
            if name not in cls.model_fields:
                hint = advice(name, cls.model_fields, repr) or "See `shoestring train --help`."
                lines.append(f"{where}there is no setting named {name!r}. {hint}")
        if lines:
            raise InputError("\n".join(lines))
