"""Sizes, counts, durations and lists, as people write and read them."""

import re
from fractions import Fraction

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# The three layouts of a record, and what each may have beside its main column.
COLUMN_PARTS = {
    "text": ("label",),
    "messages": ("system", "tools"),
    "prompt": ("response", "reasoning", "context", "system", "history", "tools"),
}


def parse_size(value: object) -> object:
    """Read a size: "1.9GB" is 1.9e9 bytes, and "2GiB" is 2 x 2^30."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(i?))?b?", value.strip().lower())
    if not match:
        raise ValueError("write a size such as 700MB, 1.9GB or 2GiB")
    number, prefix, binary = match.groups()
    return round(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def parse_count(value: object) -> object:
    """Read a count such as "20M", "1.5b" or "2e7"."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_NUMBER + r"(e\d{1,2})?([kmb]?)", value.strip().lower().replace("_", ""))
    if not match:
        raise ValueError("write a count such as 50000, 20M or 1.5B")
    number, exponent, prefix = match.groups()
    return round(float(number + (exponent or "")) * 1000 ** " kmb".index(prefix or " "))


def parse_duration(text: str) -> float:
    """Read a duration such as "1h30m", as seconds."""
    text = text.strip().lower().replace("min", "m")
    if not re.fullmatch(f"(?:{_NUMBER}[dhms])+", text):
        raise ValueError("write a duration such as 90s, 10m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_NUMBER + "([dhms])", text))


def parse_columns(text: str) -> tuple[tuple[str, str], ...]:
    """Read "prompt=A,response=B". A column's name may hold commas."""
    pairs = [item.partition("=") for item in re.split(r",\s*(?=\w+\s*=)", text)]
    columns = {part.strip().lower(): name.strip() for part, _, name in pairs}
    main = [part for part in ("text", "messages", "prompt") if part in columns]
    if len(main) != 1 or len(columns) < len(pairs) or not all(columns.values()):
        raise ValueError("write prompt=A,response=B or text=A or messages=A")
    if strangers := set(columns) - {*main, *COLUMN_PARTS[main[0]]}:
        raise ValueError(
            f"{min(strangers)} does not go with {main[0]}; these do: {', '.join(COLUMN_PARTS[main[0]]) or 'none'}"
        )
    if main == ["prompt"] and "response" not in columns:
        raise ValueError("name the answer's column too, as in prompt=A,response=B")
    return tuple(columns.items())


def parse_weights(text: str) -> list[Fraction]:
    """Read "3,1" or "0.75,0.25"."""
    words = re.split(r"\s*[,:]\s*", text.strip())
    if not all(re.fullmatch(_NUMBER, word) and Fraction(word) for word in words):
        raise ValueError("write a positive weight for each DATA, such as 3,1")
    return [Fraction(word) for word in words]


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
