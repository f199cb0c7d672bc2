"""The settings of learning from preferences and from rewards."""

from typing import NamedTuple, cast, get_args

from shoestring.errors import InputError
from shoestring.settings.rewards import BUILT_IN
from shoestring.settings.schema import FeedbackKind, Objective, Settings, flag

_KINDS = get_args(FeedbackKind)
_USED_BY = {"beta": ("dpo", "orpo", "kto"), "reward": ("grpo",), "group": ("grpo",), "max_tokens": ("grpo",)}


class Feedback(NamedTuple):
    kind: FeedbackKind
    beta: float | None = None
    group: int | None = None
    max_tokens: int | None = None

    @property
    def has_pairs(self) -> bool:
        return self.kind in ("dpo", "orpo")

    def as_settings(self) -> dict[str, object]:
        return {"objective": self.kind, "beta": self.beta, "group": self.group, "max_tokens": self.max_tokens}


def feedback_kind(settings: Settings) -> FeedbackKind | None:
    return cast(FeedbackKind, settings.objective) if settings.objective in _KINDS else None


def head_objective(settings: Settings) -> Objective | None:
    """What the model's head is for."""
    return "causal" if feedback_kind(settings) else cast(Objective | None, settings.objective)


def feedback_of(settings: Settings) -> Feedback | None:
    kind = feedback_kind(settings)
    for name, kinds in _USED_BY.items():
        if getattr(settings, name) and kind not in kinds:
            raise InputError(f"{flag(name)} has no effect without --objective {' or '.join(kinds)}.\nLeave it out.")
    if kind is None:
        return None
    for name in ("teacher", "ternary_ramp"):
        if getattr(settings, name):
            raise InputError(f"{flag(name)} cannot be combined with --objective {kind}.\nLeave it out.")
    if kind != "grpo":
        return Feedback(kind, beta=settings.beta or 0.1)
    if not settings.reward:
        raise InputError(
            f"--objective grpo needs a reward.\nAdd --reward with {', '.join(BUILT_IN)} or FILE.py:FUNCTION."
        )
    return Feedback(kind, group=settings.group or 8, max_tokens=settings.max_tokens or 256)
