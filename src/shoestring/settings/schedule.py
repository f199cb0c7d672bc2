"""The learning rate and the weight decay of each step, and their defaults."""

import math
from dataclasses import dataclass
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.recipe import Recipe, default
from shoestring.settings.schema import LENGTHS, ScheduleKind, Settings

# Peak rates at width 128, for dense and for ternary weights; docs/benchmarks.md has the sweep.
_BASE_LR = {
    "adamw": (2e-3, 3e-3),
    "muon": (1e-2, 1.2e-2),
    "adam-mini": (1e-3, 1.5e-3),
    "galore": (1.6e-2, 1.6e-2),
    "galore-mini": (1.2e-2, 1.6e-2),
    "apollo": (8e-3, 1.2e-2),
    "apollo-mini": (4e-3, 5e-3),
}


@dataclass(frozen=True)
class Schedule:
    steps: int
    lr: float
    min_lr: float
    warmup: int
    kind: ScheduleKind
    weight_decay: float
    decay_steps: int  # weight decay ends here
    ramp: int | None = None  # steps over which ternary rounding is blended in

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

    def rewarming(self, step: int, grew_at: int) -> float:
        """The factor on that rate, once the model has grown: it warms up again in a quarter of the time."""
        return min(1.0, (step - grew_at) / max(1, self.warmup // 4)) if grew_at else 1.0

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
            "ternary_ramp": self.ramp,
        }


def default_lr(recipe: Recipe) -> float:
    """From scratch it falls with the root of the width. A trained model takes far less, unless it must be rebuilt."""
    width = recipe.final_shape.width
    scratch = _BASE_LR[recipe.optimizer][recipe.ternary] * (128 / width) ** 0.5
    scratch /= 1 + recipe.is_encoder  # norms after the sums are less forgiving
    if not recipe.is_tuning:
        return float(f"{scratch:.2g}")
    tuning = (0.015 / width**0.5 if recipe.lora else 0.1 / width) * (4 if recipe.optimizer.startswith("galore") else 1)
    return float(f"{scratch / 4 if recipe.ternary or recipe.reshaping.factors else tuning:.2g}")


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
    ramp = default(settings.ternary_ramp, steps // 2) if recipe.blends else None
    if default(ramp, 0) > steps:
        raise InputError(f"--ternary-ramp {ramp} is longer than the run of {steps} steps.\nLower it.")
    decay = default(settings.weight_decay, 0.0 if recipe.is_tuning else 0.1)
    return Schedule(steps, lr, min_lr, warmup, kind, decay, decay_steps, ramp)
