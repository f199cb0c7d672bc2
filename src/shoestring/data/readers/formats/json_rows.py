"""JSON values as a stream, whether they stand one a line, indented, in an array, or in an object's arrays."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator

from shoestring.data.chat.values import Number
from shoestring.data.readers.files import LONGEST_RECORD, TextFile
from shoestring.data.readers.formats.containers import Row
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import BadRecord, ReadStats
from shoestring.data.readers.splits import split_named
from shoestring.errors import InputError

# Byte-order marks turn up where files were joined, and code fences where one was copied from a chat.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a]|```\w*)*+")
_KEY = re.compile(r'("(?:[^"\\]|\\.)*")\s*:\s*')
_OBJECTS = re.compile(r"\[\s*(?=\{)")
_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"\s*:\s*"(system|user|human)"\s*,\s*"(content|value)"')
_SAMPLED = 20  # items of a list, which show whether it holds records
_CHUNK = 2**16  # characters
_LOOK_AHEAD = 2**18  # within so many characters, a wrapping object must come to its records


def _integer(digits: str) -> float:
    return int(digits) if len(digits) < 100 else Number(digits)  # Python refuses very long ones


def _may_go_on(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - 16


_DECODER = json.JSONDecoder(strict=False, parse_int=_integer, parse_float=Number)


def _first_objects(text: str, at: int) -> Iterator[dict[str, object]]:
    """Those of a list, as far as the text has them whole."""
    with contextlib.suppress(ValueError, RecursionError):
        for _ in range(_SAMPLED):
            value, at = _DECODER.raw_decode(text, _BETWEEN.match(text, at).end())  # type: ignore[union-attr]
            if isinstance(value, dict):
                yield value


def _wraps_records(text: str, at: int, is_record: Callable[[object], bool]) -> bool:
    """Whether the object that opens there has a list of records, and is no record itself."""
    keys: dict[str, object] = {}
    has_records = False
    at += 1
    with contextlib.suppress(
        ValueError, RecursionError
    ):  # it goes past the window, or the reader will say what is wrong
        while key := _KEY.match(text, _BETWEEN.match(text, at).end()):  # type: ignore[union-attr]
            objects = _OBJECTS.match(text, key.end())
            firsts = list(_first_objects(text, objects.end())) if objects else []
            has_records |= any(map(is_record, firsts))
            if not any(first.keys() & {"messages", "conversations"} for first in firsts):  # no turn has turns
                keys[json.loads(key[1])] = ""
            at = _DECODER.raw_decode(text, key.end())[1]
    return has_records and not is_record(keys)


class _Stream:
    """A window on a file's text, which grows to hold the value at its start."""

    def __init__(self, file: TextFile, reading: ReaderOptions) -> None:
        self._path = file.path
        self._reading = reading
        self._chunks = file.chunks(_CHUNK)
        self._opening: re.Pattern[str] | None = None  # of a line on which a record begins
        self._counted_to = 0
        self.text = ""
        self.at = 0
        self.line = 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self.line}"

    def read_more(self) -> bool:
        more = "".join(itertools.islice(self._chunks, 4 if len(self.text) - self.at > _LOOK_AHEAD else 1))
        if more:
            self.text = self.text[self.at :] + more
            self.at = self._counted_to = 0
        return bool(more)

    def look_ahead(self, characters: int) -> None:
        """Move to the next value, and have that much of the text from it on."""
        while True:
            self.at = _BETWEEN.match(self.text, self.at).end()  # type: ignore[union-attr]
            self.line += self.text.count("\n", self._counted_to, self.at)
            self._counted_to = self.at
            if len(self.text) - self.at >= characters or not self.read_more():
                return

    def skip(self, character: str) -> bool:
        is_next = self.text.startswith(character, self.at)
        self.at += is_next
        return is_next

    def value(self, *, in_array: bool) -> object:
        """A `BadRecord` for a broken one. It then goes on at the next line that opens an object as the first did."""
        if self._opening is None:
            indent = self.text[self.text.rfind("\n", 0, self.at) + 1 : self.at]
            self._opening = re.compile(r"\n" + re.escape(indent) + r"\{")
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise InputError(f"{self.place}: the record is nested too deeply.\nFlatten it.") from None
            except json.JSONDecodeError as error:
                following = self._opening.search(self.text, self.at)
                is_unfinished = _may_go_on(error)
                is_too_long = len(self.text) - self.at > LONGEST_RECORD
                if is_unfinished and is_too_long:
                    raise InputError(
                        f"{self.place}: the record is longer than {LONGEST_RECORD:,} characters.\n"
                        "Split it, or save its text as a .txt file, which may have any length."
                    ) from None
                if (is_unfinished or not following) and not is_too_long and self._read_more_of(error):
                    continue
                bad = BadRecord(
                    f"the record is not valid JSON ({error.msg.removesuffix(' at')})", "Repair or remove it."
                )
                if not following and (in_array or is_too_long or "\n" in self.text[self.at :].strip()):
                    raise InputError(f"{self.place}: {bad.cause}.\n{bad.fix}") from None  # no telling what is lost
                self.at = following.start() if following else len(self.text)
                return bad
            else:
                return value

    def _read_more_of(self, error: json.JSONDecodeError) -> bool:
        """The commas of a long string are no values."""
        in_string = len(self.text) - error.pos if error.msg.startswith("Unterminated") else 0
        self._reading.require_memory_to_parse(self.text, self.at, len(self.text) - in_string, self.place, ",[{")
        return self.read_more()


def _wrapped_rows(stream: _Stream, stats: ReadStats, is_record: Callable[[object], bool]) -> Iterator[Row]:
    """The records in the lists of an object, whose opening brace has been passed."""
    while True:
        stream.look_ahead(_LOOK_AHEAD)
        if stream.skip("}"):
            return
        key = _KEY.match(stream.text, stream.at)
        if not key:
            raise InputError(f"{stream.place}: the file is not valid JSON, or is cut short.\nRepair it.")
        stream.at = key.end()
        if not _OBJECTS.match(stream.text, stream.at):
            stream.value(in_array=True)
            continue
        split = split_named(key[1])
        stream.skip("[")
        has_records = any(map(is_record, _first_objects(stream.text, stream.at)))
        for place, row in _array_rows(stream):
            has_records = has_records or is_record(row)
            if has_records and split in (None, "train"):
                yield place, row
            else:
                stats.skip(f"in the list {key[1]}", stream.place)


def _array_rows(stream: _Stream) -> Iterator[Row]:
    """Its opening bracket has been passed."""
    line = 0
    for number in itertools.count(1):
        stream.look_ahead(1)
        if stream.skip("]"):
            return
        place = f"line {line}, record {number}" if stream.line == line else f"line {stream.line}"
        line = stream.line
        yield place, stream.value(in_array=True)


def json_rows(
    file: TextFile, reading: ReaderOptions, stats: ReadStats, is_record: Callable[[object], bool] | None = None
) -> Iterator[Row]:
    """With `is_record`, the file may be an object that wraps its records."""
    stream = _Stream(file, reading)
    stream.look_ahead(_LOOK_AHEAD)
    is_wrapped = bool(
        is_record and stream.text.startswith("{", stream.at) and _wraps_records(stream.text, stream.at, is_record)
    )
    while stream.at < len(stream.text):
        is_conversation = is_record and _TURNS.match(stream.text, stream.at)
        if not is_conversation and stream.skip("["):
            yield from _array_rows(stream)
        elif is_record and is_wrapped and stream.skip("{"):
            yield from _wrapped_rows(stream, stats, is_record)
        else:
            yield f"line {stream.line}", stream.value(in_array=False)
        stream.look_ahead(1)
