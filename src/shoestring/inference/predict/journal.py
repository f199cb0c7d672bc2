"""The answers that `predict` has so far, beside its output, so that it goes on after a kill."""

import json
import logging
from pathlib import Path

from shoestring.runs import formats
from shoestring.system.files import write_text

log = logging.getLogger(__name__)


def journal_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.answers")


class Journal:
    """Its first line names the job. Each later one is a question's index, answer and finish reason."""

    def __init__(self, out: Path, job: str) -> None:
        self.path = journal_path(out)
        self.answers: dict[int, list[str]] = {}
        header = json.dumps({"format": formats.ANSWERS, "job": job})
        first, *lines = (
            self.path.read_text(encoding="ascii", errors="replace").split("\n") if self.path.exists() else [header]
        )
        if first != header:
            log.info("The answers of an earlier try were for another model, data or settings, so it begins anew.")
            lines = []
        for line in lines:
            try:
                index, answer = json.loads(line)
            except (ValueError, TypeError):  # torn by a kill
                break
            self.answers[index] = answer
        write_text(self.path, "".join(f"{line}\n" for line in (header, *map(json.dumps, self.answers.items()))))

    def add(self, index: int, answer: list[str]) -> None:
        self.answers[index] = answer
        with self.path.open("a", encoding="ascii") as file:
            file.write(json.dumps([index, answer]) + "\n")
