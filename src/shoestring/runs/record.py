"""run.json: what a run remembers about itself. A field's name is its stored key."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shoestring.runs import formats
from shoestring.runs.migrate import migrated
from shoestring.runs.stored import Damaged, from_json

KIND = "shoestring-run"
HeadKind = Literal[
    "causal_lm",
    "masked_lm",
    "token_classification",
    "embedding",
    # To transformers, these four are all sequence classification.
    "sequence_classification",
    "multi_label_classification",
    "regression",
    "reranking",
]
State = Literal["preparing", "running", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a run branched from. `run` is empty if it is no branch."""

    run: str = ""
    step: int = 0  # from which the branch counts on
    tokens: int = 0
    checkpoint: int | None = None  # the parent's step; if None, it is `step`
    shape: dict[str, Any] | None = None  # as that checkpoint records it


@dataclass(frozen=True)
class ModelRecord:
    """The model that a run fine-tunes, or its teacher."""

    name: str
    commit: str | None  # on the Hub
    config: dict[str, Any]  # its config.json
    files: dict[str, str]  # the checksums of the run's links to its weights, by file name


@dataclass(frozen=True)
class FileRecord:
    size: int
    checksum: str


@dataclass(frozen=True)
class RunRecord:
    """A default stands for a key that is not written yet, or that does not apply."""

    format: int
    state: State
    reason: str | None = None  # why it stopped or failed
    id: str | None = None  # names the run to its mirror and its tracker

    # What it learns.
    recipe: dict[str, Any] = field(default_factory=dict)  # the settings that may not change
    head: HeadKind = "causal_lm"
    origin: Origin = Origin()
    base: ModelRecord | None = None
    teacher: ModelRecord | None = None
    first_steps: int | None = None  # its length before any extension; growth and reviews are timed by this
    ships_last: bool = False  # its validation cannot tell which checkpoint is best
    enough_loss: float | None = None  # an epoch's training loss at which it will be cut short
    time: str | None = None  # the `--time` that gave it its length

    # Its data.
    data_fingerprint: str = ""
    data_stamp: str | None = None  # of the files' sizes and times, when large data last had that fingerprint
    data_parts: tuple[tuple[Any, ...], ...] = ((),)  # the fields of each `data.scan.Part`
    has_older_tokens: bool = False  # an earlier release read the data, and today's reader may read it otherwise
    chat_cache_key: tuple[int, ...] = (3,)  # part of the name under which its conversations' tokens are cached
    labels: tuple[str, ...] = ()  # the head's outputs, if they are no tokens
    validates_on_taught: bool = False  # its validation data is its training data
    cut: int = 0  # training records that `--overlong` cut off
    left_out: int = 0  # and those that it left out
    reference_checksum: str | None = None  # of reference.bin, once it is complete
    facts: int = 0  # in its table, if it is taught in other words
    generated_checksum: str | None = None  # of generated.safetensors, once that is written
    tokenizer_fingerprint: str = ""
    tokenizer_config: dict[str, Any] = field(default_factory=dict)
    end_token: str = ""

    # How it last executed.
    kernel: str | None = None
    threads: int | None = None
    precision: str | None = None
    micro_batch: int | None = None
    device: str = "cpu"
    device_name: str = "cpu"
    processes: int = 1
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    plan: dict[str, Any] = field(default_factory=dict)

    # What has happened to it.
    skipped: tuple[int, ...] = ()  # the sampler's positions of the batches that `--rollback` skipped
    declined: tuple[int, ...] = ()  # the steps after which an adaptive growth did not fit
    factorized: dict[str, Any] | None = None  # the step, and each matrix's error
    emergency_step: int | None = None  # the checkpoint from before the last alarm
    model_step: int | None = None  # the checkpoint in model/
    model_files: dict[str, FileRecord] = field(default_factory=dict)  # in model/, by name

    @property
    def overlong_remark(self) -> str | None:
        if not (self.cut or self.left_out):
            return None
        seq = self.recipe["seq"]
        return f"Of the training records, {self.cut:,} were cut off at {seq:,} tokens and {self.left_out:,} left out"

    @property
    def has_started(self) -> bool:
        """Until it has, a run holds nothing of value, and its recipe may change."""
        return self.state != "preparing"


def checked_record(values: dict[str, Any] | None, run: Path) -> dict[str, Any]:
    """Return the contents of run.json in today's format. Raise `Damaged` unless they are sound."""
    if values is None or values.get("kind") != KIND:
        raise Damaged("it is not the JSON record of a run")
    if isinstance(values.get("format"), int):  # first, as a newer format may have other types
        formats.require_known(values["format"], formats.RUN, run)
    record = from_json(RunRecord, values)
    needed = (record.recipe, record.data_fingerprint, record.tokenizer_fingerprint, record.end_token, record.precision)
    if record.has_started and not all(needed):
        raise Damaged("it lacks a key that it needs")
    return migrated(values)
