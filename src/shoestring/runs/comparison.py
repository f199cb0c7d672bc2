"""comparison.json: a fine-tune's answers and scores, beside those of the model that it began with."""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path

from shoestring.runs import formats
from shoestring.runs.stored import Damaged, from_json
from shoestring.system.files import read_json, write_json

FORGETTING = 1.5  # nats of drift; benchmarks/sweeps/ has the drift of runs that were swept
_FILE = "comparison.json"


@dataclass(frozen=True)
class Answer:
    question: str
    expected: str
    before: str
    after: str
    is_right: bool  # the one after
    is_held_out: bool


@dataclass(frozen=True)
class Comparison:
    step: int
    is_held_out: bool  # the examples that are scored; otherwise they were taught
    examples: int  # of that kind in the data, of which some may not have been asked
    answers: tuple[Answer, ...]
    before: dict[str, float]  # scores, as `eval --generate` names them
    after: dict[str, float]
    drift: float  # the rise of the loss on general questions, in nats a token
    format: int = formats.COMPARISON

    @property
    def scored(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.is_held_out == self.is_held_out]

    def write(self, run: Path) -> None:
        write_json(run / _FILE, asdict(self))


def read_comparison(run: Path, step: int | None) -> Comparison | None:
    """That of this step. One that is damaged, or in another format, is made again like a missing one."""
    values = read_json(run / _FILE) or {}
    if (values.get("format"), values.get("step")) == (formats.COMPARISON, step):
        with contextlib.suppress(Damaged):
            return from_json(Comparison, values)
    return None
