"""Sizes, counts and durations, as people write and read them."""

import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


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
