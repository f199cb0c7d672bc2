"""What a run learns, with every default filled in."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from shoestring.errors import InputError
from shoestring.settings.presets import PRESETS, Shape
from shoestring.settings.schema import LENGTHS, Optimizer, ScheduleKind, Settings, flag

T = TypeVar("T")
SHAPE_SETTINGS = ("width", "layers", "heads", "kv_heads", "ff", "vocab")
_SMALL_DATA = 4_000_000  # bytes

# Peak rates at width 128, for dense and for ternary weights; docs/benchmarks.md has the sweep.
_BASE_LR = {"adamw": (2e-3, 3e-3), "muon": (1e-2, 1.2e-2)}


@dataclass(frozen=True)
class Recipe:
    """All that can be known before the data is tokenized. `Schedule` has the rest."""

    model: str
    shape: Shape
    ternary: bool
    batch: int
    seq: int
    optimizer: Optimizer
    clip: float
    seed: int

    def as_settings(self) -> dict[str, Any]:
        values = asdict(self)
        shape = values.pop("shape")
        return values | {name: shape[name] for name in SHAPE_SETTINGS}


@dataclass(frozen=True)
class Schedule:
    steps: int
    lr: float
    min_lr: float
    warmup: int
    kind: ScheduleKind
    weight_decay: float
    decay_steps: int  # weight decay ends here

    def lr_at(self, step: int) -> float:
        """The rate of update `step`, from 1. The last one gets `min_lr`."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        done = (step - self.warmup) / (self.steps - self.warmup)
        left = {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "linear": 1 - done,
            "constant": 1.0,
            "wsd": min(1.0, (1 - done) / 0.2),
        }[self.kind]
        return self.lr if left == 1 else self.min_lr + (self.lr - self.min_lr) * left

    def decay_at(self, step: int) -> float:
        return self.weight_decay if step <= self.decay_steps else 0.0

    def as_settings(self) -> dict[str, Any]:
        return dict.fromkeys(LENGTHS) | {
            "steps": self.steps,
            "lr": self.lr,
            "min_lr": None if self.kind == "constant" else self.min_lr,
            "warmup": self.warmup,
            "schedule": self.kind,
            "weight_decay": self.weight_decay,
        }


def default(value: T | None, otherwise: T) -> T:
    return otherwise if value is None else value


def newton_schulz_flops(*sides: int) -> int:
    """What Muon spends on one matrix."""
    return 5 * (4 * min(sides) ** 2 * max(sides) + 2 * min(sides) ** 3)


def muon_is_cheap(shape: Shape, batch: int, seq: int) -> bool:
    """Whether Muon's own products cost under a quarter of the passes."""
    flops = sum(newton_schulz_flops(*matrix) for matrix in shape.block_matrices)
    return 4 * shape.layers * flops <= batch * seq * shape.flops_per_token(seq)


def check_consistent(settings: Settings) -> None:
    """Refuse settings that contradict each other or would have no effect."""
    lengths = [flag(name) for name in LENGTHS if getattr(settings, name)]
    if len(lengths) > 1:
        raise InputError(f"{' and '.join(lengths)} each set the length of the run.\nGive only one.")
    if settings.min_lr is not None and settings.schedule == "constant":
        raise InputError("--min-lr has no effect with --schedule constant.\nLeave one of them out.")
    if settings.eval_tokens and settings.eval_every == 0:
        raise InputError("--eval-tokens has no effect with --eval-every 0.\nLeave one of them out.")
    if settings.precision == "int" and not settings.ternary:
        raise InputError("--precision int has no effect on dense weights.\nAdd --ternary, or leave it out.")


def resolve_recipe(settings: Settings, *, data_bytes: int, tokenizer_size: int | None) -> Recipe:
    """`tokenizer_size` is None while the tokenizer is still to be trained."""
    model = default(settings.model, "1m" if data_bytes < _SMALL_DATA else "6m")
    preset = PRESETS[model]
    changes = {name: value for name, value in settings.given().items() if name in SHAPE_SETTINGS}
    if tokenizer_size:
        changes.setdefault("vocab", tokenizer_size)
    if settings.heads and preset.shape.heads == preset.shape.kv_heads:
        changes.setdefault("kv_heads", settings.heads)
    shape = replace(preset.shape, **changes)
    needed = tokenizer_size or 257
    if shape.vocab < needed:
        raise InputError(
            f"--vocab {shape.vocab} is too small: the tokenizer needs {needed:,} tokens.\nRaise it, or leave it out."
        )
    batch, seq = default(settings.batch, preset.batch), default(settings.seq, preset.seq)
    if default(settings.micro_batch, 0) > batch:
        raise InputError(
            f"--micro-batch {settings.micro_batch} is larger than the batch of {batch}.\nLower it, or raise --batch."
        )
    optimizer: Optimizer = settings.optimizer or ("muon" if muon_is_cheap(shape, batch, seq) else "adamw")
    clip, seed = default(settings.clip, 1.0), default(settings.seed, 0)
    return Recipe(model, shape, bool(settings.ternary), batch, seq, optimizer, clip, seed)


def default_lr(recipe: Recipe) -> float:
    """The base rate, falling with the root of the width."""
    return float(f"{_BASE_LR[recipe.optimizer][recipe.ternary] * (128 / recipe.shape.width) ** 0.5:.2g}")


def resolve_schedule(settings: Settings, recipe: Recipe, steps: int) -> Schedule:
    lr = default(settings.lr, default_lr(recipe))
    min_lr = default(settings.min_lr, float(f"{lr / 10:.12g}"))
    if min_lr > lr:
        raise InputError(f"--min-lr {min_lr:g} is above the peak rate of {lr:g}.\nLower it, or raise --lr.")
    warmup = default(settings.warmup, min(-(-steps // 10), 500))
    if warmup > steps:
        raise InputError(f"--warmup {warmup} is longer than the run of {steps} steps.\nLower it.")
    # BitNet b1.58: late in a run, decay only makes the ternary weights flip.
    decay_steps = -(-2 * steps // 3) if recipe.ternary else steps
    kind: ScheduleKind = settings.schedule or "cosine"
    return Schedule(steps, lr, min_lr, warmup, kind, default(settings.weight_decay, 0.1), decay_steps)
