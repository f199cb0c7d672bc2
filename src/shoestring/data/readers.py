"""Reading one file as a stream: plain text in pieces, or JSON records."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shoestring.data.encoding import NotData
from shoestring.errors import InputError

PIECE = 16 * 1024  # characters
LONGEST_RECORD = 8 * 2**20  # characters
_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_OPENING = re.compile(r"\s*(\[\s*)?\{")
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # byte-order marks turn up where files were joined

# Pieces end where a tokenizer would split anyway: best before a space between words, else at a line's start.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


@dataclass(frozen=True, slots=True)
class TextFile:
    path: str
    encoding: str

    def chunks(self, size: int = PIECE) -> Iterator[str]:
        """The text, with every kind of line ending read as a newline."""
        with open(self.path, encoding=self.encoding) as file:
            while chunk := file.read(size):
                yield chunk


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cut a text into pieces that tokenize as the whole would, wherever it has spaces or lines."""
    rest = ""
    for chunk in chunks:
        text, start = rest + chunk, 0
        while len(text) - start > PIECE:
            matches = (cut.match(text, start, start + PIECE) for cut in _CUTS)
            stop = next((match.end() for match in matches if match), start + PIECE)
            yield text[start:stop]
            start = stop
        rest = text[start:]
    if rest:
        yield rest


def _values(file: TextFile) -> Iterator[tuple[int, object]]:
    """Each JSON value with its line, whether they stand one a line, indented, or in an array."""
    chunks, decoder = file.chunks(2**18), json.JSONDecoder(strict=False, parse_int=float)
    text, at, line, counted_to, in_array = "", 0, 1, 0, False
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, counted_to = line + text.count("\n", counted_to, at), at
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise InputError(f"{file.path}, line {line}: the record is nested too deeply.\nFlatten it.") from None
        except json.JSONDecodeError as error:
            too_long = len(text) - at > LONGEST_RECORD
            if not too_long and (more := next(chunks, "")):
                text, at, counted_to = text[at:] + more, 0, 0
                continue
            if at == len(text) and not in_array:
                return
            if too_long and (error.msg.startswith("Unterminated") or error.pos >= len(text) - 16):
                raise InputError(
                    f"{file.path}, line {line}: the record is longer than {LONGEST_RECORD:,} characters.\n"
                    "Split it, or save its text as a .txt file, which may have any length."
                ) from None
            raise InputError(
                f"{file.path}, line {line}: the record is not valid JSON ({error.msg.removesuffix(' at')}).\n"
                'Repair or remove it. A record looks like {"text": "..."}.'
            ) from None
        yield line, value


def _text_key(value: object) -> str | None:
    if not isinstance(value, dict):
        return None
    return "text" if "text" in value else next((key for key in value if key.strip().lower() == "text"), None)


def records(file: TextFile) -> Iterator[str]:
    for line, value in _values(file):
        key = _text_key(value)
        if not isinstance(value, dict) or key is None:
            found = f"has only the keys {', '.join(value)}" if isinstance(value, dict) and value else "has no keys"
            raise InputError(f'{file.path}, line {line}: the record {found}.\nPut its text under the key "text".')
        text = "" if value[key] is None else value[key]
        if not isinstance(text, str):
            raise InputError(f'{file.path}, line {line}: "text" is not a string.\nWrite it in double quotes.')
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(
                f"{file.path}, line {line}: the text holds half of a surrogate pair, such as a cut emoji.\n"
                "Remove that \\ud... escape."
            ) from None
        yield text


def holds_records(file: TextFile, *, named: bool) -> bool:
    """Decided by the content, with the extension only to say what a file that fails was meant to be."""
    suffix = Path(file.path).suffix.lower()
    if suffix in _JSON_LINES or (suffix == ".json" and named):
        return True
    if _OPENING.match(next(file.chunks(), "")):
        try:
            if _text_key(next(_values(file))[1]):
                return True
        except InputError:
            pass  # prose or code that happens to open with a brace
    if suffix == ".json":
        raise NotData(file.path, 'JSON without "text" records', 'Put the text under the key "text".')
    if suffix in _TABLES:
        raise NotData(
            file.path,
            "a table",
            'Save its text as JSONL ({"text": ...}), or rename it .txt to train on it as it is.',
        )
    return False
