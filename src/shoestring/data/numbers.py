"""The number that a text ends on, in any script's digits, in LaTeX, or in English or Chinese words."""

import re
import unicodedata
from fractions import Fraction

Value = Fraction | tuple[int, ...]  # a time, a date, a range or a version has several parts, which must all agree

_SIGNS = str.maketrans("\u2212\u2013\uff0d\uff0e\uff0f\u2044\u066b\u066c", "---.//.,")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_VULGAR = "¼-¾⅐-⅞"
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SCALES = {"hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7, "billion": 10**9}
_SCALES |= {"十": 10, "百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_WORDS = {word: value for value, word in enumerate(_UNITS.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_WORDS |= {word: value for value, word in enumerate("零一二三四五六七八九")} | {"两": 2, "兩": 2}

_SCALE = r" ?(?:hundred|thousand|lakh|million|crore|billion)\b|[百千](?![克米瓦卡分])|[万萬亿億]"  # 千克 is a kilogram
_MINUS = r"(?<![A-Za-z\d)}\]-])-(?:[A-Z]{0,2}[$£¥€₹] ?)?|\b(?:minus|negative) [$£¥€₹]?|[负負]"
_NUMBER = re.compile(
    rf"""(?P<minus>{_MINUS.replace(" ", "[ ]")})?(?<![A-Za-z_\d])(?:
        (?P<parts>\d+(?:[:-]\d+)+(?![.,]?\d)|\d+(?:/\d+){{2,}})
      | (?:(?P<whole>\d+)[ ])?(?P<above>\d+)/(?P<below>0*[1-9]\d*)(?![.,]?\d)
      | (?P<digits>\d{{1,3}}(?:[ ]\d{{3}})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)
        (?:(?:e|[ ]?[x*\u00d7·][ ]?10\^)(?P<tens>[-+]?\d\d?)(?!\d)|\^(?P<power>-?\d\d?)(?!\d))?
        (?P<scales>(?:{_SCALE.replace(" ", "[ ]")}){{0,2}})
    )""",
    re.VERBOSE,
)
_ENGLISH = rf"(?:{'|'.join(word for word in _WORDS | _SCALES if word.isascii())})\b"
_CHINESE = f"[{''.join(word for word in _WORDS | _SCALES if not word.isascii())}]"
_ENGLISH_NUMBER = rf"\b{_ENGLISH}(?:(?:[ -]|(?<=dred|sand) and ){_ENGLISH}){{0,20}}"
_IN_WORDS = re.compile(rf"(\b(?:minus|negative) |[负負])?({_ENGLISH_NUMBER}|{_CHINESE}{{1,20}})")
_REWRITES = (
    (r"\d{31,}", " "),  # Python refuses to convert very long ones
    (r"\{([.,])\}", r"\1"),
    (r"\\!|\\(?=[$%])", ""),
    (r"(?<=\d)(?:\\[, ;]|['\u2019\xa0\u2009\u202f])(?=\d{3}(?!\d))", " "),
    (r"\\(?:times|cdot)", "*"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\s*\{(-?\d+)\}\s*\{(\d+)\}", r"\1/\2"),
    (r"\\[dt]?frac(\d)(\d)", r"\1/\2"),
    (r"\^\{([-+]?\d+)\}", r"^\1"),
    (r"(?<!\d)\^[-+]?\d+|_\{\d+\}", ""),  # of a unit or a variable, as in cm^2
)


def plain_digits(text: str) -> str:
    return re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)


def _plain(text: str) -> str:
    """With one spelling for each notation."""
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: "^" + power[0].translate(_SUPERSCRIPTS), plain_digits(text))
    text = re.sub(f"(?<=\\d)(?=[{_VULGAR}])", " ", text)
    text = re.sub(f"[{_VULGAR}]", lambda part: unicodedata.normalize("NFKC", part[0]), text)
    text = re.sub(r"(?<=\d)E(?=[-+]?\d)", "e", text.translate(_SIGNS))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _decimal(digits: str) -> Value:
    """Where both notations would do, as for 1,234 and 1.234, it is the English one."""
    digits = digits.replace(" ", "")
    if re.fullmatch(r"(\d*|[1-9]\d{0,2}(,\d\d){0,9}(,\d{3}){1,9})(\.\d+)?", digits):
        return Fraction(digits.replace(",", ""))
    if re.fullmatch(r"(\d+|[1-9]\d{0,2}(\.\d{3}){1,9})(,\d+)?", digits):
        return Fraction(digits.replace(".", "").replace(",", "."))
    return tuple(map(int, re.findall(r"\d+", digits)))


def _value(number: re.Match[str]) -> Value:
    sign = -1 if number["minus"] else 1
    if number["parts"]:
        first, *others = map(int, re.findall(r"\d+", number["parts"]))
        return (sign * first, *others)
    if number["above"]:
        return sign * (int(number["whole"] or 0) + Fraction(int(number["above"]), int(number["below"])))
    value = _decimal(number["digits"])
    if isinstance(value, tuple):
        return value
    if number["power"] and value:
        value **= int(number["power"])
    for scale in re.findall(_SCALE, number["scales"]):
        value *= _SCALES[scale.strip()]
    return sign * value * Fraction(10) ** int(number["tens"] or 0)


def _spelt_out(words: str) -> int:
    """A scale multiplies the smaller terms before it: two hundred and five thousand is (200 + 5) * 1000."""
    if not words.isascii() and not _SCALES.keys() & set(words):  # digit by digit, as years are
        return int("".join(str(_WORDS[word]) for word in words))
    terms: list[int] = []
    for word in re.findall(f"{_ENGLISH}|{_CHINESE}", words):
        if word in _WORDS:
            terms.append(_WORDS[word])
            continue
        smaller = 0
        while terms and terms[-1] < _SCALES[word]:
            smaller += terms.pop()
        terms.append((smaller or 1) * _SCALES[word])
    return sum(terms)


def _last_in_words(text: str) -> Fraction | None:
    for number in reversed(list(_IN_WORDS.finditer(text))):
        # "One" is also a pronoun and an article, so it counts only as the whole of an answer.
        is_whole = re.search(r"(^|\bis|\bare|[=:是为])\W*$", text[: number.start()][-20:]) and not re.search(
            r"\w", text[number.end() :]
        )
        if number[0] not in ("one", "一") or is_whole:
            return Fraction(_spelt_out(number[2]) * (-1 if number[1] else 1))
    return None


def _boxed(text: str) -> str:
    """What the last \\boxed{...} holds, or all the text."""
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return rest


def last_number(text: str) -> Value | None:
    """A boxed number is the result, wherever it stands. Words count only in a text without digits."""
    text = _plain(_boxed(text))
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else _last_in_words(text.casefold())


def ends_in_a_number(text: str) -> bool:
    """Only signs may follow its digits, such as a full stop, a currency or a closing brace."""
    return re.search(rf"[\d{_VULGAR}][\W元円]*$", text[-40:]) is not None and last_number(text) is not None
