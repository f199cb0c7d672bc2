"""`RunConfig`: a run's settings with every default filled in. It is stored as it is, in config.toml."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple, Self, TypeVar

from pydantic import Field

from shoestring.errors import InputError
from shoestring.settings.declaration import flag
from shoestring.settings.growth.reshaping import Reshaping, reshaping_of
from shoestring.settings.presets import PRESETS, Shape
from shoestring.settings.schedule import Schedule
from shoestring.settings.schema import SHAPE_SETTINGS, Compression, Optimizer, ScheduleKind, Settings

T = TypeVar("T")
_COMPRESSION_SHARES = {"top-k": 0.05, "random-k": 0.1}
_POWERSGD_RANK = 8


class Lora(NamedTuple):
    rank: int
    alpha: float
    targets: tuple[str, ...]  # the last parts of the matrices' names; none for all
    layers: int | None = None  # only the last so many blocks have adapters


class OptimizerConfig(NamedTuple):
    """The optimizer, and the options that shape its state."""

    optimizer: Optimizer
    rank: int | None = None
    error_feedback: bool = False
    state_bits: int = 32
    momentum: float | None = None  # None for each rule's own


class CompressionConfig(NamedTuple):
    """How gradients are compressed between processes."""

    kind: Compression
    share: float | None = None
    rank: int | None = None


def default(value: T | None, otherwise: T) -> T:
    return otherwise if value is None else value


def scratch_shape(settings: Settings) -> Shape:
    """The shape of a model from scratch: its preset's, with the sizes that the settings give."""
    sizes = {name: value for name, value in settings.given().items() if name in SHAPE_SETTINGS}
    return replace(PRESETS[str(settings.model)].shape, **sizes)


def compression_config_of(settings: Settings) -> CompressionConfig | None:
    kind = settings.compression or ("2-bit" if settings.sync_every else None)
    for name, kinds in (("compression_share", list(_COMPRESSION_SHARES)), ("compression_rank", ["powersgd"])):
        if getattr(settings, name) and kind not in kinds:
            raise InputError(f"{flag(name)} has no effect without --compression {' or '.join(kinds)}.\nLeave it out.")
    if kind is None:
        return None
    share = settings.compression_share or _COMPRESSION_SHARES.get(kind)
    rank = default(settings.compression_rank, _POWERSGD_RANK) if kind == "powersgd" else None
    return CompressionConfig(kind, share, rank)


class RunConfig(Settings):
    """What `training.config.resolve` returns. Its properties are the sections that lower packages are given.

    A setting that is still None does not apply, or is part of a length that is not known yet.
    """

    # These always have a value.
    model: str
    objective: str
    ternary: bool
    batch: int
    seq: int
    optimizer: Optimizer
    state_bits: Literal[32, 8]
    weight_bits: Literal[32, 16, 8]
    activation_bits: Literal[32, 16, 8]
    lr: float
    schedule: ScheduleKind
    weight_decay: float
    clip: float
    seed: int
    save_every: int | str

    # These are no settings, so only run.json has them.
    first_steps: int = Field(0, exclude=True)  # the length before any extension, by which growth is timed
    enough_loss: float | None = Field(None, exclude=True)  # an epoch's training loss at which the run is cut short
    keeps_time: bool = Field(False, exclude=True)  # its length follows the clock, in this command
    samples_per_record: int = Field(1, exclude=True)  # such as a query and its passages

    @classmethod
    def of(cls, resolved: Settings) -> Self:
        return cls.model_construct(**dict(resolved))

    @property
    def sequences(self) -> int:
        """The sequences in a step. A batch of prompts has a group of answers for each."""
        return self.batch * (self.group or self.samples_per_record)

    @property
    def replayed(self) -> int:
        """The general prompts in a step, beside its `sequences`."""
        return max(1, round(self.sequences * self.replay / (1 - self.replay))) if self.replay else 0

    @property
    def teacher_bits(self) -> int:
        return max(16, self.weight_bits)

    @property
    def lora_config(self) -> Lora | None:
        if not (self.lora and self.lora_alpha):
            return None
        targets = tuple(name.strip() for name in self.lora_targets.split(",")) if self.lora_targets else ()
        return Lora(self.lora, self.lora_alpha, targets, self.lora_layers)

    @property
    def optimizer_config(self) -> OptimizerConfig:
        error_feedback = bool(self.error_feedback)
        return OptimizerConfig(self.optimizer, self.optimizer_rank, error_feedback, self.state_bits, self.momentum)

    @property
    def reshaping(self) -> Reshaping:
        return reshaping_of(self).over(self.first_steps)

    @property
    def lr_schedule(self) -> Schedule:
        assert self.steps, "the length is not known yet"
        warmup = self.warmup or 0
        if isinstance(warmup, float):
            warmup = math.ceil(round(warmup * self.steps, 9))  # 0.07 * 100 is a little over 7
        return Schedule(
            steps=self.steps,
            lr=self.lr,
            min_lr=default(self.min_lr, self.lr),
            warmup=warmup,
            kind=self.schedule,
            weight_decay=self.weight_decay,
            # BitNet b1.58: late in a run, decay only makes the ternary weights flip.
            decay_steps=-(-2 * self.steps // 3) if self.ternary else self.steps,
            cooldown=self.cooldown,
            enough_loss=self.enough_loss,
        )
