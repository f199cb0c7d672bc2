"""Small random programs in Python, C and JavaScript: valid, and meaningless. `synthetic://code` is a file of them."""

import functools
import io
import json
import random
import re
from dataclasses import dataclass
from typing import IO, Any

from shoestring.errors import InputError

SCHEME = "synthetic://"
_PROGRAMS = 1500
_WORDS = ["count", "index", "total", "value", "limit", "size", "left", "right", "offset", "depth", "score", "step"]
_VERBS = ["get", "find", "update", "scale", "merge", "check", "compute", "clamp"]


@dataclass(frozen=True)
class Language:
    """Templates of lines."""

    function: str
    parameter: str
    declaration: str
    branch: str
    loop: str
    end: str  # of a statement
    close: str | None  # of a block
    camel_case: bool = False


LANGUAGES = {
    "python": Language("def {}({}):", "{}", "{} = {}", "if {}:", "for {0} in range({1}):", "", None),
    "c": Language(
        "int {}({}) {{", "int {}", "int {} = {}", "if ({}) {{", "for (int {0} = 0; {0} < {1}; {0}++) {{", ";", "}"
    ),
    "javascript": Language(
        "function {}({}) {{",
        "{}",
        "let {} = {}",
        "if ({}) {{",
        "for (let {0} = 0; {0} < {1}; {0}++) {{",
        ";",
        "}",
        True,
    ),
}


class _Writer:
    def __init__(self, language: Language, seed: str) -> None:
        self._language = language
        self._chance = random.Random(seed)
        self._arities = dict[str, int]()

    def _pick(self, options: Any) -> Any:
        """From `random` alone, the one method whose sequence Python promises to keep."""
        return options[int(self._chance.random() * len(options))]

    def _name(self, first: list[str], taken: Any) -> str:
        while True:
            a = self._pick(first)
            b = self._pick(_WORDS)
            if (name := a + b.title() if self._language.camel_case else f"{a}_{b}") not in taken:
                return str(name)

    def _expression(self, scope: list[str], depth: int = 0) -> str:
        kind = self._pick(range(3 if depth > 1 else 6))
        if kind < 3:
            return str(self._pick(scope if kind else range(1, 20)))
        if kind == 5 and self._arities:
            name = self._pick([*self._arities])
            return f"{name}({', '.join(self._expression(scope, 2) for _ in range(self._arities[name]))})"
        text = f"{self._expression(scope, depth + 1)} {self._pick('+-*')} {self._expression(scope, depth + 1)}"
        return f"({text})" if depth else text

    def _block(self, opening: str, scope: list[str], depth: int) -> list[str]:
        language = self._language
        scope = [*scope]
        lines = list[str]()
        for _ in range(self._pick((1, 2, 3))):
            kind = self._pick(range(4 if depth < 2 else 2))
            name = self._name(_WORDS, scope)
            if kind == 0:
                lines.append(language.declaration.format(name, self._expression(scope)) + language.end)
                scope.append(name)
            elif kind == 1:
                lines.append(
                    f"{self._pick(scope)} {self._pick(('=', '+=', '-='))} {self._expression(scope)}{language.end}"
                )
            elif kind == 2:
                test = f"{self._pick(scope)} {self._pick(('<', '>', '==', '!='))} {self._expression(scope, 1)}"
                lines += self._block(language.branch.format(test), scope, depth + 1)
            else:
                lines += self._block(language.loop.format(name, self._pick(range(2, 9))), [*scope, name], depth + 1)
        lines += [f"return {self._expression(scope)}{language.end}"] if depth == 0 else []
        return [opening, *(f"    {line}" for line in lines), *filter(None, [language.close])]

    def function(self) -> str:
        name = self._name(_VERBS, self._arities)
        scope = list[str]()
        for _ in range(self._pick((1, 2, 3))):
            scope.append(self._name(_WORDS, scope))
        parameters = ", ".join(map(self._language.parameter.format, scope))
        lines = self._block(self._language.function.format(name, parameters), scope, 0)
        self._arities[name] = len(scope)
        return "\n".join(lines) + "\n"


def program(language: str, seed: object) -> str:
    writer = _Writer(LANGUAGES[language], f"{language}/{seed}")
    return "\n".join(writer.function() for _ in range(3))


@functools.lru_cache(maxsize=2)
def _content(url: str) -> bytes:
    if not (match := re.fullmatch(rf"{SCHEME}(code|{'|'.join(LANGUAGES)})(?:/(\d{{1,18}}))?", url)):
        raise InputError(f"there is no {url}.\nGive {SCHEME}code, or {', '.join(LANGUAGES)} for code; /7 adds a seed.")
    names = [*LANGUAGES] if match[1] == "code" else [match[1]]
    seed = int(match[2] or 0)
    texts = (program(names[number % len(names)], (seed, number)) for number in range(_PROGRAMS))
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


class Programs:
    """As much of a file system as reading one file takes."""

    def isfile(self, url: str) -> bool:
        return bool(_content(url))

    def info(self, url: str) -> dict[str, int]:
        return {"size": len(_content(url))}

    def open(self, url: str, *_: object, **__: object) -> IO[bytes]:
        return io.BytesIO(_content(url))
