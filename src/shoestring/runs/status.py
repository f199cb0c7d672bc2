"""Where a run stands, read from its folder."""

from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from shoestring.runs.folder import RunFolder
from shoestring.runs.metrics import Row


def step_tokens(recent: Sequence[Row], otherwise: float) -> float:
    """The real tokens in one of these steps, on average."""
    return float(recent[-1]["tokens"] - recent[0]["tokens"]) / (len(recent) - 1) if len(recent) > 1 else otherwise


def binned(values: Sequence[float], count: int) -> list[float]:
    """At most that many means, of even stretches."""
    count = min(count, len(values))
    stretches = (values[len(values) * part // count : len(values) * (part + 1) // count] for part in range(count))
    return [sum(stretch) / len(stretch) for stretch in stretches]


def read_status(folder: RunFolder) -> dict[str, Any]:
    record = folder.record()
    state = record["state"]
    if state in ("preparing", "running") and not folder.is_locked():
        state = "interrupted"
    settings = record.get("recipe", {})
    recent, evaluations, losses = deque[Row](maxlen=20), list[Row](), list[float]()
    for row in folder.metrics.rows():
        (evaluations if "val_loss" in row else recent).append(row)
        losses += [row["loss"]] if "loss" in row else []
    last = recent[-1] if recent else record.get("origin", {})
    latest = evaluations[-1] if evaluations else {}
    best = min((row for row in evaluations if row["step"]), key=itemgetter("val_loss"), default={})
    step, steps, speed, left = last.get("step", 0), settings.get("steps"), None, None
    if recent and steps:
        step_s = sum(row["step_s"] for row in recent) / len(recent)
        speed, left = step_tokens(recent, settings["batch"] * settings["seq"]) / step_s, (steps - step) * step_s
    return {
        "state": state,
        "reason": record.get("reason"),
        "step": step,
        "steps": steps,
        "tokens": last.get("tokens", 0),
        "loss": last.get("loss"),
        "val_loss": latest.get("val_loss"),
        "val_bpb": latest.get("val_bpb"),
        "val_accuracy": latest.get("val_accuracy"),
        "best_val_loss": best.get("val_loss"),
        "best_step": best.get("step"),
        "tokens_per_s": speed,
        "seconds_left": left,
        "peak_bytes": last.get("peak_bytes"),
        "checkpoints": folder.checkpoints.steps(),
        "emergency_step": record.get("emergency_step"),
        "alarms": [row for row in folder.events.rows() if row["event"] == "alarm"],
        "loss_curve": binned(losses, 48),
        "kernel": record.get("kernel"),
    }
