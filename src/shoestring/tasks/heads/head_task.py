"""What a task adds when its model gives labels, scores or vectors: its predictions, and scores on those."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shoestring.data.readers.layouts.inputs import Passage, TextInput
from shoestring.data.readers.records import Conversation
from shoestring.data.sampling.batches import SECOND_TEXT, Batch, Sample
from shoestring.data.scan import DatasetScan
from shoestring.data.tokenizers.framing import Framing
from shoestring.errors import InputError
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import HELD_OUT
from shoestring.tasks.evaluation import Evaluation
from shoestring.tasks.task import ModelInTraining, Task, Tokenization

if TYPE_CHECKING:
    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig

_FEWEST_TO_SPLIT = 100  # records; of fewer, every one is needed for learning
_ENOUGH_HELD_OUT = 100  # records
_LARGEST_SHARE = 0.15


class Verdict(NamedTuple):
    """One example and what was made of it, in words."""

    question: str
    expected: str
    found: str
    is_right: bool


@dataclass(frozen=True)
class Judgement:
    scores: dict[str, float]
    verdicts: list[Verdict]
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)  # by a label, and what it was taken for


def framing_of(tokenization: Tokenization) -> Framing:
    return Framing(tokenization.tokenizer, tokenization.seq, is_encoder=tokenization.model.is_encoder)


def with_types(sample: Sample, second_text: int | None, model: ModelConfig) -> Sample:
    return sample.with_extras(**{SECOND_TEXT: second_text}) if second_text and model.has_token_types else sample


def evaluation_with(scores: dict[str, float], loss: float, records: int) -> Evaluation:
    return Evaluation(loss, math.exp(min(loss, 700)), None, records, scores.get("accuracy"), scores=scores)


class HeadTask(Task):
    min_eval_examples = 500  # a score means little on fewer
    most_compared = 500  # records in the comparison that ends a run
    needs_an_encoder = True
    takes_pairs = False  # of texts, in `predict`
    reads_in_windows = False  # so that no text is too long

    def hold_out_share(self, scan: DatasetScan) -> float:
        records = scan.stats.layouts.total()
        if records < _FEWEST_TO_SPLIT:
            return 0.0
        return round(min(max(HELD_OUT, _ENOUGH_HELD_OUT / records), _LARGEST_SHARE), 2)

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        if self.needs_an_encoder and not model.is_encoder:
            raise InputError(
                f"--objective {self.name} needs an encoder, and {config.model} is none.\n"
                "Try --model sentence-transformers/all-MiniLM-L6-v2."
            )
        if model.fully_ternary or model.hadamard:
            raise InputError(
                "a classifier cannot be fully ternary or have the Hadamard transform.\nUse plain --ternary."
            )
        self.require_usable(model)

    def require_usable(self, model: ModelConfig) -> None:
        """Raise `InputError` if the model's outputs would not be those that its publisher's library gives."""

    def main_score(self, scores: dict[str, float]) -> str:
        return next(name for name in self.main_scores if name in scores)

    def validate(self, batches: Iterable[Batch], model: ModelInTraining) -> dict[str, float]:
        return self.as_row(self.score(model.runner, batches, model.tokenization))

    def as_row(self, result: Evaluation) -> dict[str, float]:
        """`val_score` chooses the best checkpoint."""
        row = {"val_loss": result.loss, "val_score": result.scores[self.main_score(result.scores)]}
        return row | {f"val_{name}": value for name, value in result.scores.items()}

    def scoring_bytes(self, model: ModelConfig, texts: int, characters: int) -> int:
        """The memory that `score` needs for data of that size, beside the model's."""
        return 0

    @abstractmethod
    def score(
        self,
        runner: ModelRunner,
        batches: Iterable[Batch],
        tokenization: Tokenization,
        passages: Sequence[Passage] = (),
    ) -> Evaluation:
        """`passages` are searched beside the data's own."""

    @abstractmethod
    def judge(
        self,
        runner: ModelRunner | None,
        tokenization: Tokenization,
        records: Sequence[Conversation],
        taught: Sequence[Conversation],
    ) -> Judgement:
        """How the model does on the records. Without a runner, how a keyword search of the taught ones does."""

    @abstractmethod
    def outputs(self, model: ModelConfig) -> tuple[str, ...]:
        """The fields of a prediction."""

    @abstractmethod
    def input_length(self, tokenization: Tokenization, item: TextInput) -> int:
        """How many tokens of the context `predict` needs to see all of it. It may raise `BadRecord`."""

    @abstractmethod
    def predict(
        self, runner: ModelRunner, tokenization: Tokenization, items: Sequence[TextInput]
    ) -> list[dict[str, Any]]:
        """The `outputs` for each, as JSON data. One that is too long loses its end."""

    def next_command(self, run: str, *, chats: bool) -> str:
        return f"predict {run} FILE"
