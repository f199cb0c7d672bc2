"""A file of examples that are kept as JSON, for tasks that are scored on their texts and not on their tokens.

Each line has some numbers, a tab and the example. The numbers are all that is held in memory.
"""

import array
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

BYTE = np.dtype("u1")


def as_line(numbers: Iterable[float], example: object) -> list[int]:
    return list(f"{' '.join(map(repr, numbers))}\t{json.dumps(example, ensure_ascii=False)}\n".encode())


class JsonExamples:
    def __init__(self, path: Path, columns: int) -> None:
        self._path = path
        starts = array.array("q", [0])
        numbers = array.array("d")
        with path.open("rb") as file:
            for line in file:
                starts.append(starts[-1] + len(line))
                numbers.extend(map(float, line[: line.index(b"\t")].split()))
        self._starts = np.array(starts)
        self.numbers = np.array(numbers).reshape(-1, columns)

    def __getitem__(self, index: int) -> Any:
        with self._path.open("rb") as file:
            file.seek(self._starts[index])
            return json.loads(file.readline().partition(b"\t")[2])
