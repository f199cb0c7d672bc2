"""A spreadsheet's cell as it is displayed, by the number formats of ECMA-376, 18.8.31."""

import calendar
import datetime
import math
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

from shoestring.data.readers.records import BadRecord

_LITERAL = r'"[^"]*"|\\.|_.|\*.|\[[^\]]*\]'
_NUMBER_PARTS = re.compile(_LITERAL + r"|General|.", re.IGNORECASE)
_DATE_PARTS = re.compile(_LITERAL + r"|AM/PM|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_SHORT_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}  # these follow the reader's country


class _Unsupported(Exception):
    pass


def _literal(part: str) -> str:
    if part.startswith("["):
        if re.match(r"\[[<>=]|\[[hms]+\]", part, re.IGNORECASE):
            raise _Unsupported
        return part[2:-1].partition("-")[0] if part.startswith("[$") else ""  # a currency; else a colour
    return {'"': part[1:-1], "\\": part[1:], "_": "", "*": ""}.get(part[0], part)


def _sections(parts: list[str]) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for part in parts:
        sections.append([]) if part == ";" else sections[-1].append(part)
    return sections


def _general(value: float) -> str:
    return format(Decimal(f"{value:.15g}"), "f") if value == 0 or 1e-9 <= abs(value) < 1e21 else f"{value:.6G}"


def _fill(slots: list[str], digits: str) -> str:
    """Set digits into the whole part of a format from the right, as in 000-0000."""
    shown = []
    first = next((i for i, slot in enumerate(slots) if slot in "0#?"), None)
    for index, slot in reversed(list(enumerate(slots))):
        if slot in "0#?":
            taken, digits = (digits, "") if index == first else (digits[-1:], digits[:-1])
            shown.append(taken or ("0" if slot == "0" else ""))
        elif slot != ",":
            shown.append(_literal(slot))
    return "".join(reversed(shown)) + digits


def _scientific(value: float, whole: str, places: str, letter: str, exponent_digits: str) -> str:
    """With ##0, as engineers write it, the exponent is a multiple of three."""
    step = Decimal(10) ** -len(places)
    exact = Decimal(f"{value:.15g}")
    exponent = exact.adjusted() // len(whole) * len(whole) if value else 0
    if exact.scaleb(-exponent).quantize(step, ROUND_HALF_UP) >= 10 ** len(whole):
        exponent += len(whole)
    digits = exact.scaleb(-exponent).quantize(step, ROUND_HALF_UP)
    return f"{digits:f}{letter}{exponent:+0{len(exponent_digits) + 1}}"


def _fraction(value: float, below: str, *, is_mixed: bool) -> str:
    nearest = Fraction(value).limit_denominator(10 ** len(below) - 1)
    denominator = int(below) if below.isdigit() else nearest.denominator
    numerator = math.floor(value * denominator + 0.5)
    if not is_mixed:
        return f"{numerator}/{denominator}"
    whole, numerator = divmod(numerator, denominator)
    return f"{whole or ''} {numerator}/{denominator}".strip() if numerator else str(whole)


def _duration(value: datetime.timedelta, pattern: str) -> str:
    """Its first unit is in brackets, and does not wrap around."""
    if not re.fullmatch(r"\[h+\]:mm(:ss)?|\[m+\]:ss|\[(h+|m+|s+)\]", pattern := pattern.lower().removesuffix(";@")):
        raise _Unsupported
    seconds = round(abs(value.total_seconds()))
    shown = []
    for code in re.findall("[hms]+", pattern):
        count, seconds = divmod(seconds, {"h": 3600, "m": 60, "s": 1}[code[0]])
        shown.append(f"{count:0{len(code)}}")
    return ("-" if value.total_seconds() < 0 else "") + ":".join(shown)


def _number(value: float, pattern: str) -> str:
    sections = _sections(_NUMBER_PARTS.findall(pattern))
    index = 0  # the sections are for positive numbers, negative ones and zero
    if value < 0 and len(sections) > 1:
        index = 1
    elif value == 0 and len(sections) > 2:
        index = 2
    parts = sections[index]
    sign = "-" if value < 0 and index == 0 else ""
    if any(part.lower() in ("general", "@") for part in parts):
        return sign + "".join(_general(abs(value)) if p.lower() in ("general", "@") else _literal(p) for p in parts)
    bare = "".join(part for part in parts if len(part) == 1)
    if scientific := re.fullmatch(r"(#*0)\.?(0*)([Ee])\+(0+)", bare):
        return sign + _scientific(abs(value), *scientific.groups())
    if fraction_format := re.fullmatch(r"([#0] *)?[?#]+/([?#]+|[1-9]\d*)", bare):
        return sign + _fraction(abs(value), fraction_format[2], is_mixed=bool(fraction_format[1]))
    if re.search(r"[Ee][+-]|[0#?]/[\d#?]", bare):
        raise _Unsupported
    if thousands := re.search(r"(?<=[0#?]),+(?![0#?,])", bare):  # each such comma leaves three digits off
        value /= 1000 ** len(thousands[0])
        bare = bare[: thousands.start()] + bare[thousands.end() :]
    if not re.search("[0#?]", bare):
        return "".join(map(_literal, parts))
    point = parts.index(".") if "." in parts else len(parts)
    places = [part for part in parts[point:] if part in "0#?"]
    exact = Decimal(f"{abs(value):.15g}") * 100 ** bare.count("%")
    rounded = exact.quantize(Decimal(10) ** -len(places), ROUND_HALF_UP, Context(prec=400))
    whole, _, fraction = format(rounded, ",f" if "," in bare else "f").partition(".")
    decimals = iter(fraction.rstrip("0").ljust(places.count("0"), "0"))
    after = "".join(next(decimals, "") if part in "0#?" else _literal(part) for part in parts[point:] if part != ",")
    return sign + _fill(parts[:point], whole.lstrip("0")) + after


def _moment(value: datetime.datetime, pattern: str) -> str:
    parts = _sections(_DATE_PARTS.findall(_SHORT_DATES.get(pattern, pattern)))[0]
    codes = [(i, part.lower()[0]) for i, part in enumerate(parts) if part.lower()[0] in "ymdhs"]
    around = {
        i: (codes[n - 1][1] if n else "", codes[n + 1][1] if n + 1 < len(codes) else "")
        for n, (i, _) in enumerate(codes)
    }
    hour = (value.hour - 1) % 12 + 1 if "am/pm" in pattern.lower() else value.hour
    shown = []
    for index, part in enumerate(parts):
        code = part.lower()[0]
        size = len(part)
        if part.lower() == "am/pm":
            shown.append("PM" if value.hour >= 12 else "AM")
        elif part == "0":  # fractions of a second
            raise _Unsupported
        elif index not in around:
            shown.append(_literal(part))
        elif code == "y":
            shown.append(f"{value.year:04}"[0 if size > 2 else 2 :])
        elif code in "md" and size > 2:
            name = calendar.month_name[value.month] if code == "m" else calendar.day_name[value.weekday()]
            shown.append(name if size == 4 else name[: 3 if size == 3 else 1])
        else:
            is_minute = around[index][0] == "h" or around[index][1] == "s"
            number = {"m": value.minute if is_minute else value.month, "d": value.day, "h": hour, "s": value.second}
            shown.append(f"{number[code]:0{size}}")
    return "".join(shown)


def displayed(cell: Any) -> str | BadRecord:
    """What cannot be shown is an error only if its column is used."""
    value = cell.value
    if cell.data_type == "e":
        return BadRecord(f"cell {cell.coordinate} shows the error {value}", "Repair its formula.")
    if value is None or isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)\n?", "\n", value or "")
    if isinstance(value, bool):
        return str(value).upper()
    try:
        if isinstance(value, int | float):
            return _number(value, cell.number_format).strip()
        if isinstance(value, datetime.timedelta):
            return _duration(value, cell.number_format)
        if isinstance(value, datetime.time):
            value = datetime.datetime.combine(datetime.date(1899, 12, 31), value)
        elif not isinstance(value, datetime.datetime):
            value = datetime.datetime.combine(value, datetime.time())
        return _moment(value, cell.number_format)
    except _Unsupported:
        cause = f"cell {cell.coordinate} has the format {cell.number_format}, which cannot be shown here"
        return BadRecord(cause, "Format it as text, or save the sheet as CSV.")
