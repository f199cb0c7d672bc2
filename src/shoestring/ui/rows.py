"""A JSONL file of questions and answers that is edited on the page: `synth`'s pairs, or a run's corrections."""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from shoestring.errors import InputError
from shoestring.system.files import PARTIAL, publish

Changes = Mapping[str, Mapping[str, object] | None]  # by the key of a row; None deletes it
_editing = threading.Lock()


class Row(NamedTuple):
    key: str  # from its content, so a tab that shows an older file cannot change another row than it means
    values: dict[str, Any]

    @property
    def prompt(self) -> str:
        return str(self.values.get("prompt", ""))

    @property
    def completion(self) -> str:
        return str(self.values.get("completion", ""))


def _as_row(line: bytes) -> Row | None:
    with contextlib.suppress(ValueError):
        if isinstance(values := json.loads(line), dict):
            return Row(xxhash.xxh3_64_hexdigest(line.strip()), values)
    return None


def _as_line(values: dict[str, Any]) -> bytes:
    return json.dumps(values, ensure_ascii=False).encode() + b"\n"


def typed_pair(prompt: str, completion: str) -> dict[str, str]:
    """A browser sends each line break as CRLF."""
    pair = {"prompt": prompt.replace("\r\n", "\n").strip(), "completion": completion.replace("\r\n", "\n").strip()}
    if not all(pair.values()):
        raise InputError("one of the two is empty.\nFill in both.")
    return pair


class RowFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def _lines(self) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            yield from (line.rstrip(b"\r\n") + b"\n" for line in file)

    def __iter__(self) -> Iterator[Row]:
        return filter(None, map(_as_row, self._lines()))

    def _write(self, lines: Iterable[bytes]) -> None:
        partial = self.path.with_name(self.path.name + PARTIAL)
        try:
            with _editing:
                with partial.open("wb") as file:
                    file.writelines(lines)
                publish(partial, self.path)
        finally:
            partial.unlink(missing_ok=True)

    def change(self, changes: Changes) -> None:
        """The rows' other values, and all other lines, stay as they are."""

        def lines() -> Iterator[bytes]:
            missing = set(changes)
            for line in self._lines():
                row = _as_row(line)
                if row is None or row.key not in changes:
                    yield line
                    continue
                missing.discard(row.key)
                if new := changes[row.key]:
                    yield _as_line({**row.values, **new})
            if missing:
                raise InputError("that row has been changed or deleted meanwhile.\nReload the page.")

        self._write(lines())

    def put(self, pair: dict[str, str]) -> None:
        """Add it, in place of any row with the same question."""

        def lines() -> Iterator[bytes]:
            yield from (_as_line(row.values) for row in self if row.prompt != pair["prompt"])
            yield _as_line(pair)

        self._write(lines())
