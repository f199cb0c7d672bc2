"""The answers that `predict` has so far, beside its output, so that it goes on after a kill."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoestring.runs import formats

Result = dict[str, Any]  # the fields of what a model makes of one row
log = logging.getLogger(__name__)


class Journal:
    """Its first line names the job. Each later one is a row's index and its result, in the order of finishing."""

    def __init__(self, path: Path, job: str) -> None:
        self.path = path
        header = json.dumps({"format": formats.ANSWERS, "job": job}).encode() + b"\n"
        with path.open("a+b") as file:
            file.seek(0)
            if (first := file.readline()) != header:
                if first:
                    log.info("An earlier try's answers were for another model, data or settings, so it begins anew.")
                file.truncate(0)
                file.write(header)
                return
            end = len(header)
            for line in file:
                if not _is_whole(line):
                    break
                end += len(line)
            file.truncate(end)

    def add(self, index: int, result: Result) -> None:
        with self.path.open("a", encoding="ascii", newline="") as file:
            file.write(json.dumps([index, result]) + "\n")

    def __iter__(self) -> Iterator[tuple[int, Result]]:
        with self.path.open("rb") as file:
            next(file)
            yield from map(json.loads, file)


def _is_whole(line: bytes) -> bool:
    """A kill or a full disk may have torn it."""
    try:
        index, result = json.loads(line)
    except (ValueError, TypeError):
        return False
    return line.endswith(b"\n") and isinstance(index, int) and isinstance(result, dict)
