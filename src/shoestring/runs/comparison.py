"""comparison.json: a fine-tune's answers and scores, beside those of the model that it began with."""

import contextlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from shoestring.runs import formats
from shoestring.runs.stored import Damaged, from_json
from shoestring.runs.task_scores import task_verdicts
from shoestring.system.files import read_json, write_json

_ENOUGH_KEPT = 0.9  # of the everyday answers; a few come and go by chance
_FILE = "comparison.json"


@dataclass(frozen=True)
class Answer:
    question: str
    expected: str  # empty if the data has none
    before: str
    after: str
    is_right: bool  # the one after
    is_held_out: bool
    was_right: bool = False


@dataclass(frozen=True)
class Scores:
    """Shares of right answers. Each is None where it does not apply."""

    unseen: float | None = None  # on inputs that the run never trained on
    lookup: float | None = None  # on the same, by the answer to the training question with the most words in common
    everyday_before: float | None = None
    everyday_after: float | None = None
    with_passage: float | None = None  # as `unseen`, by the untuned model with a document's best passage in its prompt


@dataclass(frozen=True)
class Comparison:
    step: int
    is_held_out: bool  # the examples that are scored; otherwise they were taught
    examples: int  # of that kind in the data, of which some may not have been asked
    answers: tuple[Answer, ...]
    before: dict[str, float]  # scores, as `eval --generate` names them
    after: dict[str, float]
    everyday: tuple[Answer, ...] = ()
    scores: Scores = field(default_factory=Scores)
    is_table: bool = False  # of facts, so that what is held out is other wordings of its questions
    main_score: str | None = None  # of a task that has its own scores: the one that decides
    keyword: dict[str, float] = field(default_factory=dict)  # the same scores by a keyword search, with no training
    confusions: tuple[tuple[str, str, int], ...] = ()  # a label, what it was taken for, and how often
    format: int = formats.COMPARISON

    @property
    def scored(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.is_held_out == self.is_held_out]

    @property
    def taught(self) -> list[Answer]:
        return [answer for answer in self.answers if not answer.is_held_out]

    @property
    def verdicts(self) -> list[str]:
        """What a user must not overlook."""
        if self.main_score:
            return task_verdicts(self.main_score, self.before, self.after, self.keyword, is_held_out=self.is_held_out)
        scores = self.scores
        found = []
        if (before := sum(each.was_right for each in self.scored)) > (
            after := sum(each.is_right for each in self.scored)
        ):
            found.append(
                f"The run made the answers worse: {after} of {len(self.scored)} are right, where {before} were."
            )
        if self.is_table and (missed := sum(not each.is_right for each in self.taught)):
            found.append(f"It gets {missed} of the {len(self.taught)} taught questions wrong. More --epochs may help.")
        if scores.unseen is not None and scores.lookup is not None and scores.lookup > scores.unseen:
            found.append(
                f"On the same questions a keyword lookup, with no training, does better: {scores.lookup:.0%} against "
                f"{scores.unseen:.0%}."
            )
        if scores.unseen is not None and (scores.with_passage or 0) > scores.unseen:
            found.append(
                f"The untuned model does better with the best passage in its prompt: {scores.with_passage:.0%} against "
                f"{scores.unseen:.0%}."
            )
        if (scores.everyday_after or 0) < _ENOUGH_KEPT * (scores.everyday_before or 0):
            found.append(
                f"The model has forgotten some of what it knew: it gets {scores.everyday_after:.0%} of everyday "
                f"questions right, where it got {scores.everyday_before:.0%}. "
                "A larger --replay or a lower --lr may help."
            )
        return found

    def write(self, run: Path) -> None:
        write_json(run / _FILE, asdict(self))


def read_comparison(run: Path, step: int | None) -> Comparison | None:
    """That of this step. One that is damaged, or in a newer format, is made again like a missing one."""
    with contextlib.suppress(Damaged):
        found = from_json(Comparison, read_json(run / _FILE))
        return found if found.step == step and found.format <= formats.COMPARISON else None
    return None
