"""The learning rate and the weight decay of each step, and their defaults."""

import math
from dataclasses import dataclass, replace
from typing import Any

from shoestring.errors import InputError
from shoestring.settings.recipe import Lora, Recipe, default
from shoestring.settings.schema import LENGTHS, ScheduleKind, Settings

# Peak rates at width 128, for dense and for ternary weights; benchmarks/sweeps/ has the sweep.
_BASE_LR = {
    "adamw": (2e-3, 3e-3),
    "muon": (1e-2, 1.2e-2),
    "adam-mini": (1e-3, 1.5e-3),
    "galore": (1.6e-2, 1.6e-2),
    "galore-mini": (1.2e-2, 1.6e-2),
    "apollo": (8e-3, 1.2e-2),
    "apollo-mini": (4e-3, 5e-3),
}
_SLOWER_WITH_PREFERENCES = 8
_SLOWER_WITH_REWARDS = 12
_COOLDOWN = 0.2
_MOST_WARMUP = 500
_MOST_WARMUP_WITH_REWARDS = 10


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
    warmup_fraction: float | None = None  # of the run, if `warmup` was given that way
    cooldown: float | None = None  # the share of a `wsd` in which the rate falls, if it is not the usual
    enough_loss: float | None = None  # once an epoch's training loss is below this, the run is cut short

    def lr_at(self, step: int) -> float:
        """The rate of update `step`, from 1. The last one gets `min_lr`."""
        if step <= self.warmup:
            return self.lr * step / self.warmup
        done = (step - self.warmup) / (self.steps - self.warmup)
        left = {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "linear": 1 - done,
            "constant": 1.0,
            "wsd": min(1.0, (1 - done) / (self.cooldown or _COOLDOWN)),
        }[self.kind]
        return self.lr if left == 1 else self.min_lr + (self.lr - self.min_lr) * left

    def decaying_after(self, step: int) -> "Schedule":
        """A `wsd` that has this one's rates up to that step, and then falls."""
        level_share = 1 - (self.cooldown or _COOLDOWN)
        level_steps = max(0, step - self.warmup) + 0.01  # a little past, lest rounding lower that step's rate
        steps = self.warmup + math.ceil(level_steps / level_share)
        return replace(self, steps=min(steps, self.steps), enough_loss=None)

    def is_open_at(self, step: int) -> bool:
        """Whether, under `wsd`, a longer run would have had the same rates and decay up to that step."""
        return step <= self.decay_steps and (step <= self.warmup or self.lr_at(step) == self.lr)

    def rewarming(self, step: int, grew_at: int) -> float:
        """A factor on the learning rate: after the model has grown, it warms up again in a quarter of the time."""
        return min(1.0, (step - grew_at) / max(1, self.warmup // 4)) if grew_at else 1.0

    def decay_at(self, step: int) -> float:
        return self.weight_decay if step <= self.decay_steps else 0.0

    def as_settings(self) -> dict[str, Any]:
        return dict.fromkeys(LENGTHS) | {
            "steps": self.steps,
            "lr": self.lr,
            "min_lr": None if self.kind == "constant" else self.min_lr,
            "warmup": self.warmup_fraction or self.warmup,
            "schedule": self.kind,
            "cooldown": self.cooldown,
            "weight_decay": self.weight_decay,
            "ternary_ramp": self.ramp,
        }


def _lora_lr(lora: Lora, width: int, objective: str) -> float:
    """For a model that writes text, about ten times the full rate (Schulman 2025); benchmarks/sweeps/ has the sweep."""
    lr = min(1.2 / width, 0.003) * (32 / lora.alpha) ** 0.5 if objective == "causal" else 0.015 / width**0.5
    return float(lr)


def default_lr(recipe: Recipe) -> float:
    """From scratch it falls with the root of the width. Fine-tuning takes far less."""
    width = recipe.final_shape.width
    dense, ternary = _BASE_LR[recipe.optimizer]
    lr = (ternary if recipe.ternary else dense) * (128 / width) ** 0.5
    if not recipe.generates:  # an encoder's norms come after the residual sums, which is less stable
        lr /= 2
    if recipe.is_tuning and (recipe.ternary or recipe.reshaping.factors):  # the model has much to relearn
        lr /= 4
    elif recipe.is_tuning:
        lr = _lora_lr(recipe.lora, width, recipe.objective) if recipe.lora else 0.1 / width
        if recipe.optimizer.startswith("galore"):
            lr *= 4
    if recipe.feedback:
        lr /= _SLOWER_WITH_REWARDS if recipe.feedback.kind == "grpo" else _SLOWER_WITH_PREFERENCES
    return float(f"{lr:.2g}")


def can_keep_time(settings: Settings, recipe: Recipe) -> bool:
    """Whether a new run's length may follow the clock. Nothing but the end of its rate may depend on that length."""
    has_schedule = settings.schedule is not None or isinstance(settings.warmup, float)
    is_plain = recipe.reshaping.is_static and not (recipe.is_tuning or recipe.sync_every)
    return bool(settings.time) and is_plain and not has_schedule


def _warmup_steps(warmup: float | None, steps: int, most: int) -> int:
    if warmup is None:
        return min(-(-steps // 10), most)
    if isinstance(warmup, int):
        return warmup
    return math.ceil(round(warmup * steps, 9))  # 0.07 * 100 is a little over 7


def resolve_schedule(settings: Settings, recipe: Recipe, steps: int) -> Schedule:
    lr = default(settings.lr, default_lr(recipe))
    min_lr = default(settings.min_lr, float(f"{lr / 10:.12g}"))
    if min_lr > lr:
        raise InputError(f"--min-lr {min_lr:g} is above the peak rate of {lr:g}.\nLower it, or raise --lr.")
    # A reward's gradient is mostly noise, so the rate must be low. The run then needs it for as long as it can have it.
    has_rewards = bool(recipe.feedback and recipe.feedback.kind == "grpo")
    warmup = _warmup_steps(settings.warmup, steps, _MOST_WARMUP_WITH_REWARDS if has_rewards else _MOST_WARMUP)
    if warmup > steps:
        raise InputError(f"--warmup {warmup} is longer than the run of {steps} steps.\nLower it.")
    ramp = default(settings.ternary_ramp, steps // 2) if recipe.blends else None
    if default(ramp, 0) > steps:
        raise InputError(f"--ternary-ramp {ramp} is longer than the run of {steps} steps.\nLower it.")
    return Schedule(
        steps=steps,
        lr=lr,
        min_lr=min_lr,
        warmup=warmup,
        kind=settings.schedule or ("wsd" if has_rewards else "cosine"),
        weight_decay=default(settings.weight_decay, 0.0 if recipe.is_tuning else 0.1),
        # BitNet b1.58: late in a run, decay only makes the ternary weights flip.
        decay_steps=-(-2 * steps // 3) if recipe.ternary else steps,
        ramp=ramp,
        cooldown=settings.cooldown,
        warmup_fraction=settings.warmup if isinstance(settings.warmup, float) else None,
    )
