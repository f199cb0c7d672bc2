"""The types of the settings' values, with their limits. A validator's `ValueError` says what to write instead."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter

from shoestring.settings.units import NUMBER, parse_count, parse_duration

LARGEST_INTEGER = 2**63 - 1
LARGEST_FLOAT = 1e18  # so that the product of two settings is a finite float32


def parse_size(value: object) -> object:
    """Read a size: "1.9GB" is 1.9e9 bytes, and "2GiB" is 2 x 2^30."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(NUMBER + r"\s*([kmgt]i?)?b?", value.strip().lower())
    if not match:
        raise ValueError("write a size such as 700MB, 1.9GB or 2GiB")
    # pydantic gets the unit alone: it would cut 4.1GB to 4,099,999,999 bytes, and read "2,5GB" as 2.
    size = float(match[1]) * TypeAdapter(ByteSize).validate_python(f"1{match[2] or ''}b")
    if size > LARGEST_INTEGER:
        raise ValueError("no machine has that much")
    return round(size)


def readable_by(parse: Callable[[str], object]) -> AfterValidator:
    """Keeps the text as it was written, once `parse` has accepted it."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _path_as_text(value: object) -> object:
    if value == "":
        raise ValueError("it must not be empty")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and value != value.encode(errors="replace").decode():
        raise ValueError("it is not valid UTF-8, so the run could not write it down. Rename it, or give its folder")
    return value


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _comma_separated(value: object) -> object:
    """From Python or TOML, a list or a table stands for what the flag writes with commas."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _has_a_unit(size: int) -> int:
    if size < 10**6:
        raise ValueError("give the size with its unit, such as 700MB or 1.9GB")
    return size


def _not_zero_seconds(text: str) -> str:
    if parse_duration(text) == 0:
        raise ValueError("it should be longer than zero")
    return text


def _steps_or_duration(value: object) -> int | str:
    text = str(value)
    if text.isdecimal() and int(text) <= LARGEST_INTEGER:
        return int(text)
    try:
        parse_duration(text)
    except ValueError:
        raise ValueError("write a number of steps, or a duration such as 10m") from None
    return text


def _steps_or_fraction(value: object) -> int | float:
    text = str(value).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = -1.0
    if 0 < number < 1:
        return number
    is_steps = 0 <= number <= LARGEST_INTEGER and number.is_integer() and not text.endswith("%")
    if not is_steps and number != 0:
        raise ValueError("write a number of steps, or a fraction of the run below 1, such as 0.03 or 3%")
    return int(number)


Text = Annotated[str, BeforeValidator(_path_as_text)]
Paths = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Listed = Annotated[Text, BeforeValidator(_comma_separated)]
Natural = Annotated[int, Field(ge=0, le=LARGEST_INTEGER), BeforeValidator(_not_a_bool)]
Positive = Annotated[Natural, Field(gt=0)]
Count = Annotated[Positive, BeforeValidator(parse_count)]
Extent = Annotated[Positive, Field(le=2**20)]  # far beyond any model, and keeps planning quick
Amount = Annotated[float, Field(ge=0, le=LARGEST_FLOAT, allow_inf_nan=False), BeforeValidator(_not_a_bool)]
Rate = Annotated[Amount, Field(gt=0)]
MemorySize = Annotated[int, Field(le=LARGEST_INTEGER), BeforeValidator(parse_size), AfterValidator(_has_a_unit)]
Duration = Annotated[Text, readable_by(parse_duration)]
PositiveDuration = Annotated[Text, AfterValidator(_not_zero_seconds)]
StepsOrDuration = Annotated[int | str, BeforeValidator(_steps_or_duration)]
StepsOrFraction = Annotated[int | float, BeforeValidator(_steps_or_fraction)]
