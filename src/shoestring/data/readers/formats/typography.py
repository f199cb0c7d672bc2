"""Plain text for what a document shows by its type alone: raised and struck-out characters, and list numbers."""

import re
import unicodedata

_RAISED = dict(zip("0123456789+-\u2212=()n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ⁿ", strict=True))
_LOWERED = dict(zip("0123456789+-\u2212=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎", strict=True))
_READS_THE_SAME = re.compile(r"st|nd|rd|th|è?re|er|ème|\[.*\]|\W*")  # ordinals, citations and signs
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def styled(text: str, style: str | None) -> str:
    """`style` is "superscript", "subscript" or "strike"; any other changes nothing. So 10² never becomes 102."""
    core = text.strip()
    if not core or style not in ("superscript", "subscript", "strike"):
        return text
    forms, mark = (_RAISED, "^") if style == "superscript" else (_LOWERED, "_")
    if style == "strike":
        shown = f"~~{core}~~"
    elif forms.keys() >= set(core):
        shown = "".join(forms[character] for character in core)
    elif _READS_THE_SAME.fullmatch(core):
        shown = core
    else:
        shown = f"{mark}{core}" if len(core) == 1 else f"{mark}({core})"
    return text.replace(core, shown)


def list_number(number: int, kind: str) -> str:
    """`kind` is as in HTML's <ol type>: 1, a, A, i or I."""
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    shown = ""
    while number:
        if kind in "aA":
            number, letter = divmod(number - 1, 26)
            shown = chr(ord("a") + letter) + shown
        else:
            numeral = next(numeral for numeral, value in _ROMAN.items() if value <= number)
            number -= _ROMAN[numeral]
            shown += numeral
    return shown.upper() if kind.isupper() else shown


def as_typed(text: str) -> str:
    """Without what typesetting adds: ligatures, and the hyphens at which a word may be broken."""
    return re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text).replace(
        "\xad", ""
    )
