"""What a task decides. Reading data must not load torch, so a task imports its objective when it is asked for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from shoestring.data.readers.options import RecordKind
from shoestring.data.sampling.batches import Batch
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import DatasetScan, Part
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.runs.record import HeadKind
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import HELD_OUT, Settings
from shoestring.tasks.evaluation import Evaluation, evaluate_tokens

if TYPE_CHECKING:
    from torch import Tensor

    from shoestring.engine.runner import ModelRunner
    from shoestring.models.config import ModelConfig
    from shoestring.models.stage import Model
    from shoestring.objectives.objective import Objective, PreparedBatch

TUNING_BATCH = 8


class Epochs(NamedTuple):
    """The default length of a fine-tune."""

    usual: int
    fewest_steps: int  # a run on little data is lengthened to so many steps,
    most: int  # as far as so many epochs allow


class Defaults(NamedTuple):
    settings: Mapping[str, object] = {}
    lr_factor: float = 1.0
    enough_loss: float | None = None  # an epoch's training loss at which the run is cut short
    epochs: Epochs | None = None  # in place of the task's usual ones


class Tokenization(NamedTuple):
    """What a task needs to turn records into samples."""

    tokenizer: Tokenizer
    settings: Settings
    seq: int
    model: ModelConfig
    chat_cache_key: tuple[int, ...] = (4,)


class ModelInTraining(Protocol):
    """A run, as its task may use it between steps."""

    runner: ModelRunner
    config: RunConfig
    tokenizer: Tokenizer
    tokenization: Tokenization
    step: int
    updates: int  # so far

    def sequence_log_probs(self, batch: Batch) -> Tensor: ...

    def reference_log_probs(self, batch: Batch) -> list[float]: ...

    def sample(self, prompts: list[list[int]], max_tokens: int, temperature: float) -> list[tuple[list[int], str]]:
        """For each prompt, an answer's tokens with its stop token, and its text."""

    def taught_samples(self, count: int) -> Batch:
        """About that many from all over the training data, as evaluation has them."""

    def note(self, event: str, **fields: str) -> None: ...


class Task(ABC):
    """Which records are read and how they become samples; the head; the defaults; the loss; and the scores."""

    head: HeadKind = "causal_lm"
    other_heads: tuple[HeadKind, ...] = ()  # that `head_for` may choose
    records: RecordKind = "examples"
    model_description = ""  # completes "The model ...", where its head makes this task the default
    data_description = ""  # of the data that `recognises` finds
    takes_over_from: tuple[HeadKind, ...] = ()  # a model with such a head is given this task for that data
    settings: tuple[str, ...] = ("dropout", "ternary_ramp")  # one that only other tasks list is refused
    preset: str | None = None  # from scratch; None for the one that suits the data
    epochs = Epochs(3, 200, 10)
    max_warmup = 500
    min_eval_examples = 0
    evaluations = 10  # in a run, by default
    main_scores: tuple[str, ...] = ()  # of a task that has its own: the first that a result has decides
    overlong = "error"  # the default of --overlong. With any other, --seq does not grow to fit the data.
    work_bytes = 0  # that drawing its samples takes
    sequences_per_record = 1  # in one sample
    is_supervised = True  # it learns its samples as they are. Otherwise it needs a trained model to prepare a batch.

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def heads(self) -> tuple[HeadKind, ...]:
        return self.head, *self.other_heads

    def head_for(self, settings: Settings) -> HeadKind:
        return self.head

    def samples_per_record(self, settings: Settings) -> int:
        """At most; the others are the first one's companions."""
        return 1

    def recognises(self, settings: Settings, head: HeadKind | None) -> bool:
        """Whether the data asks for this task, given a model with that head."""
        return False

    def traits(self, scan: DatasetScan, settings: Settings, model: ModelConfig) -> Mapping[str, Any]:
        """What `defaults` must know of a new run's data, as JSON data. `model` is the base, if there is one."""
        return {}

    def hold_out_share(self, scan: DatasetScan) -> float:
        """A fine-tune's default."""
        return 0.0 if scan.has_few_examples else HELD_OUT

    def defaults(self, settings: Settings, base: ModelConfig | None, data: DataInfo) -> Defaults:
        return Defaults()

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:  # noqa: B027
        """Raise `InputError` for what this task cannot do."""

    def load(self, config: RunConfig) -> None:  # noqa: B027
        """Load what must count when the process is weighed."""

    def labels(self, scan: DatasetScan | None, known: tuple[str, ...], head: HeadKind) -> tuple[str, ...]:
        """The head's outputs, if they are no tokens. `scan` is None until the data is read."""
        return ()

    @abstractmethod
    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor: ...

    def objective(self, config: RunConfig, model: Model, teacher: Model | None, processes: int) -> Objective:
        from shoestring.objectives.cross_entropy import CrossEntropy

        return CrossEntropy()

    def prepare(self, batch: Batch, model: ModelInTraining) -> PreparedBatch:
        """What a step trains on, given a batch of the data."""
        return model.runner.objective.prepare(batch, model)

    def evaluate(
        self, runner: ModelRunner, batches: Iterable[Batch], tokenizer: Tokenizer, step: int | None = None
    ) -> Evaluation:
        return evaluate_tokens(runner, batches, tokenizer, step)

    def validate(self, batches: Iterable[Batch], model: ModelInTraining) -> dict[str, float]:
        """The fields of a row of metrics.jsonl."""
        result = self.evaluate(model.runner, batches, model.tokenizer, step=None if model.step else 0)
        scores = {"val_loss": result.loss, "val_bpb": result.bpb, "val_accuracy": result.accuracy}
        return {name: value for name, value in scores.items() if value is not None}

    def next_command(self, run: str, *, chats: bool) -> str:
        """What to try the trained model with."""
        return f"chat {run}" if chats else f'generate {run} --prompt "..."'
