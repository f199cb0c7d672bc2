"""The learning rate and the weight decay of each step."""

import math
from dataclasses import dataclass, replace

from shoestring.settings.schema import ScheduleKind

_COOLDOWN = 0.2


@dataclass(frozen=True)
class Schedule:
    steps: int
    lr: float
    min_lr: float
    warmup: int
    kind: ScheduleKind
    weight_decay: float
    decay_steps: int  # weight decay ends here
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
