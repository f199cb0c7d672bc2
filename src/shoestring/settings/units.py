"""Counts, durations and lists as people write them, and numbers as people read them."""

import math
import re
import shlex
from fractions import Fraction

NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_LONGEST_S = 1000 * 365 * 86400
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_ABOUT_THE_ANSWER = ("chosen", "rejected", "label", "weight", "last_only")
# The three layouts of a record, and the roles that each may have beside its main column.
COLUMN_PARTS = {
    "text": ("label",),
    "messages": ("system", "tools", "response", *_ABOUT_THE_ANSWER),
    "prompt": (
        "response",
        "reasoning",
        "context",
        "system",
        "history",
        "tools",
        "tool_calls",
        "choices",
        *_ABOUT_THE_ANSWER,
    ),
}
# The same with the roles that only the tasks which write no text have.
ALL_COLUMN_PARTS = COLUMN_PARTS | {
    "text": ("label", "text_pair", "entities"),
    "query": ("passage", "negative", "score"),
    "tokens": ("tags",),
}


def parse_count(value: object) -> object:
    """Read a count such as "20M", "1.5b" or "2e7"."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(NUMBER + r"(e\d{1,2})?([kmb]?)", value.strip().lower().replace("_", ""))
    if not match:
        raise ValueError("write a count such as 50000, 20M or 1.5B")
    number, exponent, prefix = match.groups()
    count = float(number + (exponent or "")) * _MULTIPLES[prefix]
    if math.isinf(count):
        raise ValueError("it is too large")
    return round(count)


def parse_duration(text: str) -> float:
    """Read a duration such as "1h30m", as seconds."""
    text = text.strip().lower().replace("min", "m")
    if not re.fullmatch(f"(?:{NUMBER}[dhms])+", text):
        raise ValueError("write a duration such as 90s, 10m or 1h30m")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(NUMBER + "([dhms])", text))
    if seconds > _LONGEST_S:
        raise ValueError("it is longer than a thousand years")
    return seconds


def parse_columns(text: str) -> tuple[tuple[str, str], ...]:
    """Read "prompt=A,response=B". A column's name may hold commas. The label of an answer is called its verdict."""
    pairs = [item.partition("=") for item in re.split(r",\s*(?=\w+\s*=)", text)]
    columns = {part.strip().lower(): name.strip() for part, _, name in pairs}
    mains = [part for part in ALL_COLUMN_PARTS if part in columns]
    if not mains and columns.keys() & {"chosen", "rejected"}:
        mains = ["prompt"]  # a pair may have its prompt inside its answers
    if len(mains) != 1 or len(columns) < len(pairs) or not all(columns.values()):
        raise ValueError(
            "write prompt=A,response=B or text=A or messages=A or prompt=A,chosen=B,rejected=C or query=A,passage=B"
        )
    main = mains[0]
    choices = [f"choice_{letter}" for letter in "abcdefghij"] if main == "prompt" else []
    if unknown := set(columns) - {main, *ALL_COLUMN_PARTS[main], *choices}:
        raise ValueError(f"{min(unknown)} does not go with {main}; these do: {', '.join(ALL_COLUMN_PARTS[main])}")
    if len(set(columns.values())) < len(columns) and columns.keys() & {"chosen", "rejected"}:
        raise ValueError("it names one column for two roles")
    return tuple(("verdict" if part == "label" and main != "text" else part, name) for part, name in columns.items())


def columns_flag(columns: str) -> str:
    """For a user to copy. Double quotes suit every shell, where they are enough."""
    if shlex.quote(columns) != columns and not re.search(r'["$`\\!]', columns):
        return f'--columns "{columns}"'
    return f"--columns {shlex.quote(columns)}"


def parse_weights(text: str) -> list[Fraction]:
    """Read "3,1" or "0.75,0.25"."""
    words = re.split(r"\s*[,:]\s*", text.strip())
    if not all(re.fullmatch(NUMBER, word) and Fraction(word) for word in words):
        raise ValueError("write a positive weight for each DATA, such as 3,1")
    weights = [Fraction(word) for word in words]
    if not all(1e-18 <= weight <= 1e18 for weight in weights):
        raise ValueError("write weights from 1e-18 to 1e18, such as 3,1")
    return weights


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size:.0f} B"


def format_count(count: float) -> str:
    for unit, scale in (("B", 1e9), ("M", 1e6)):
        if count >= 0.9995 * scale:
            return f"{count / scale:.3g}{unit}"
    return f"{count:,.0f}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
