"""JSON values as a stream, whether they stand one a line, indented, or in an array."""

import json
import re
from collections.abc import Iterator

from shoestring.data.chat.turns import Number
from shoestring.data.readers.files import LONGEST_RECORD, TextFile
from shoestring.data.readers.records import BadRecord
from shoestring.errors import InputError

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # byte-order marks turn up where files were joined


def _integer(digits: str) -> float:
    return int(digits) if len(digits) < 100 else Number(digits)  # Python refuses very long ones


def _may_go_on(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - 16


def json_rows(file: TextFile) -> Iterator[tuple[str, object]]:
    """After a broken value it goes on at the next line that opens an object as far in as the first did."""
    chunks, decoder = file.chunks(2**18), json.JSONDecoder(strict=False, parse_int=_integer, parse_float=Number)
    text, at, line, counted_to, in_array = "", 0, 1, 0, False
    opening: re.Pattern[str] | None = None
    while True:
        at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, counted_to = line + text.count("\n", counted_to, at), at
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        if opening is None and at < len(text):
            indent = text[text.rfind("\n", 0, at) + 1 : at]
            opening = re.compile(r"\n" + re.escape(indent) + r"\{")
        try:
            value, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise InputError(f"{file.path}, line {line}: the record is nested too deeply.\nFlatten it.") from None
        except json.JSONDecodeError as error:
            following = None if opening is None else opening.search(text, at)
            unfinished, too_long = _may_go_on(error), len(text) - at > LONGEST_RECORD
            if (unfinished or not following) and not too_long and (more := next(chunks, "")):
                text, at, counted_to = text[at:] + more, 0, 0
                continue
            if at == len(text) and not in_array:
                return
            if too_long and unfinished:
                raise InputError(
                    f"{file.path}, line {line}: the record is longer than {LONGEST_RECORD:,} characters.\n"
                    "Split it, or save its text as a .txt file, which may have any length."
                ) from None
            bad = BadRecord(f"the record is not valid JSON ({error.msg.removesuffix(' at')})", "Repair or remove it.")
            if not following and (in_array or too_long or "\n" in text[at:].strip()):  # no telling what is lost
                raise InputError(f"{file.path}, line {line}: {bad.cause}.\n{bad.fix}") from None
            value, at = bad, following.start() if following else len(text)
        yield f"line {line}", value
