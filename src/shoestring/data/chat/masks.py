"""What a turn says about whether it is to be learned, in the spellings of the common trainers."""

import re
from collections.abc import Mapping
from typing import Any

from shoestring.data.chat.values import as_truth, is_blank
from shoestring.data.readers.records import BadRecord

# False or 0 leaves the turn out of the loss: OpenAI, ms-swift, verl, slime, Axolotl and others.
LEARN_KEYS = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "compute_loss"),
    *("train", "training", "trainable", "train_on_turn", "learn"),
)
_SKIP_KEYS = ("masked", "ignore", "skip", "no_loss", "rejected", "is_rejected", "bad", "is_bad")  # true leaves it out
_VERDICT_KEYS = ("label", "correct", "is_correct", "good", "is_good")
_ABOUT_LEARNING = re.compile(r"(^|_)(loss|mask|masks|masked|weight|weights|train|training|learn|supervised?)(_|$)")
_FIX = 'Write "weight": 0 on an answer that is not to be learned, and remove the key.'


def weighs_something(value: object, key: str) -> bool:
    truth = as_truth(value)
    if truth is not None:
        return truth
    try:
        weight = float(value) if isinstance(value, str | int | float) else -1.0
    except (ValueError, OverflowError):
        weight = -1.0
    if not weight >= 0:
        raise BadRecord(f'"{key}" is neither true, false nor a weight', _FIX)
    if weight not in (0, 1):
        cause = f'"{key}" is {weight:g}, and an answer can only be learned in full or not at all'
        raise BadRecord(
            cause, "Write 0 or 1. To give some answers more weight, put them in a file apart and use --mix."
        )
    return weight > 0


def is_learned(turn: Mapping[str, Any]) -> bool | None:
    """None if the turn does not say. Any one key that says no decides."""
    said = []
    for key, value in turn.items():
        if is_blank(value):
            continue
        if key in LEARN_KEYS:
            said.append(weighs_something(value, key))
        elif key in _SKIP_KEYS and as_truth(value) is not None:
            said.append(not as_truth(value))
        elif key in _VERDICT_KEYS and as_truth(value) is not None:
            said.append(bool(as_truth(value)))
        elif _ABOUT_LEARNING.search(key):
            raise BadRecord(f'a turn has the key "{key}", which may say what to learn and is not understood', _FIX)
    return all(said) if said else None


def refuse_partial_mask(part: Mapping[str, Any]) -> None:
    """A turn is learned whole or not at all."""
    for key, value in part.items():
        if is_learned({key: value}) is False:
            raise BadRecord(f'"{key}" masks one part of a turn, and only whole turns can be masked', _FIX)
