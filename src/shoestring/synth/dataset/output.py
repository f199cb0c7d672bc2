"""The file that `synth` writes, which people may edit between two commands.

Each row names its unit in `source_id`. A journal beside the file lists the units that are done, so that a unit
whose rows were all deleted is not written again, and one that a kill has cut short is.
"""

import codecs
import contextlib
import json
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import xxhash

from shoestring.data.facts.words import normalized
from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.settings.units import counted
from shoestring.synth.dataset.units import Row
from shoestring.system.files import PARTIAL, publish, write_text

log = logging.getLogger(__name__)


def _append(path: Path, text: str) -> None:
    with path.open("ab") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def _key(row: Row) -> int:
    prompt = str(row.get("prompt"))
    return xxhash.xxh3_64_intdigest((normalized(prompt) or prompt).encode(errors="replace"))


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.done = set[str]()
        self.rows = 0
        self._prompts = set[int]()
        self._journal = path.with_name(f".{path.name}.synth")
        self._removed = path.with_name(path.name + "~")  # `train` does not read such a name in a folder

    def _read_journal(self) -> str | None:
        """Return the unit whose rows were being added when the last command ended."""
        unfinished = None
        text = self._journal.read_text("ascii", "replace") if self.path.exists() and self._journal.exists() else ""
        for word, _, value in (line.partition(" ") for line in text.split("\n")[:-1]):
            if word == "format" and value.isdigit():
                formats.require_known(int(value), formats.SYNTH, self._journal)
            unfinished = value if word == "adding" else None
            if word == "done":
                self.done.add(value)
        return unfinished

    def _lines(self, *, may_be_torn: bool) -> Iterator[tuple[bytes, Row]]:
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                row = None
                with contextlib.suppress(ValueError, RecursionError):
                    row = json.loads(line.decode("utf-8-sig"))
                if isinstance(row, dict):
                    yield line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n", row
                elif not may_be_torn or line.endswith(b"\n"):
                    raise InputError(
                        f"{self.path}, line {number} is no JSON object in UTF-8. The file was left as it is.\n"
                        "Correct the line, or choose another --out."
                    )

    def _keep(self, wanted: Collection[str], unfinished: str | None, kept: IO[bytes], removed: IO[bytes]) -> int:
        count = 0
        for line, row in self._lines(may_be_torn=unfinished is not None):
            unit = row.get("source_id") and str(row["source_id"])
            if unit and unit == unfinished:
                continue
            if unit and unit not in wanted:
                removed.write(line)
                count += 1
                continue
            kept.write(line)
            self.done.update([unit] if unit else [])
            self._prompts.add(_key(row))
            self.rows += 1
        removed.flush()
        os.fsync(removed.fileno())
        return count

    def open(self, wanted: Collection[str]) -> None:
        """Keep the rows of those units, and the rows that a person has added. Move all others aside."""
        unfinished = self._read_journal()
        if self.path.exists():
            has_ours = [("source_id" in row) for _, row in self._lines(may_be_torn=unfinished is not None)]
            if has_ours and not (any(has_ours) or self._journal.exists()):
                raise InputError(f"{self.path} exists, and synth did not write it.\nChoose another --out.")
            partial = self.path.with_name(f".{self.path.name}{PARTIAL}")
            with partial.open("wb") as kept, self._removed.open("ab") as removed:
                count = self._keep(wanted, unfinished, kept, removed)
            publish(partial, self.path)
            if count:
                log.warning("Moved %s to %s: their text has changed or is gone.", counted(count, "row"), self._removed)
            elif not self._removed.stat().st_size:
                self._removed.unlink()
        self.done = {unit for unit in self.done if unit in wanted}
        write_text(self._journal, f"format {formats.SYNTH}\n" + "".join(f"done {unit}\n" for unit in sorted(self.done)))

    def add(self, unit: str, rows: list[Row]) -> list[Row]:
        """Return the rows that were added: the user's own, and those whose prompt is new."""
        added = []
        for row in rows:
            if _key(row) not in self._prompts or not row["written_by"]:
                self._prompts.add(_key(row))
                added.append(row)
        lines = (json.dumps(row | {"source_id": unit}, ensure_ascii=False) + "\n" for row in added)
        if added:  # a unit without rows is tried again by the next command, which may have a better writer
            _append(self._journal, f"adding {unit}\n")
            _append(self.path, "".join(lines).encode(errors="replace").decode())
            _append(self._journal, f"done {unit}\n")
        self.rows += len(added)
        return added
