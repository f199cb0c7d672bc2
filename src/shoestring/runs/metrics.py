"""metrics.jsonl: one flat object a line."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shoestring.system.files import sync

Row = dict[str, Any]


def ranking(evaluations: Sequence[Row]) -> dict[int, tuple[float, float]]:
    """By step; the lowest is the best. A task's own score counts first, and then the loss."""
    has_scores = all("val_score" in row for row in evaluations)
    return {row["step"]: (-row["val_score"] if has_scores else 0.0, row["val_loss"]) for row in evaluations}


class Metrics:
    def __init__(self, path: Path) -> None:
        self.path = path

    def _rows_and_ends(self) -> Iterator[tuple[Row, int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:  # torn by a kill
                    continue
                if line.endswith(b"\n") and isinstance(row, dict) and "step" in row:
                    yield row, file.tell()

    def rows(self) -> Iterator[Row]:
        return (row for row, _ in self._rows_and_ends())

    def val_losses(self) -> dict[int, float]:
        return {row["step"]: row["val_loss"] for row in self.rows() if "val_loss" in row}

    def val_ranking(self) -> dict[int, tuple[float, float]]:
        return ranking([row for row in self.rows() if "val_loss" in row])

    def drop_after(self, step: int) -> None:
        end = max((end for row, end in self._rows_and_ends() if row["step"] <= step), default=0)
        with self.path.open("ab") as file:
            file.truncate(end)

    def append(self, row: Row) -> None:
        with self.path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def sync(self) -> None:
        sync(self.path)
