"""Where a run stands, read from its folder."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from shoestring.runs.comparison import Scores, read_comparison
from shoestring.runs.folder import RunFolder
from shoestring.runs.metrics import Row, ranking

MEASURES = {  # of learning from feedback, by their keys
    "reward": "Reward",
    "margin": "Margin",
    "accuracy": "Preferred rightly",
    "answer_tokens": "Answer length",
    "distance": "Distance from the reference",
}


def step_tokens(recent: Sequence[Row], otherwise: float) -> float:
    """The real tokens in one of these steps, on average."""
    return float(recent[-1]["tokens"] - recent[0]["tokens"]) / (len(recent) - 1) if len(recent) > 1 else otherwise


def binned(values: Sequence[float], count: int) -> list[float]:
    """At most that many means, of even stretches."""
    count = min(count, len(values))
    stretches = (values[len(values) * part // count : len(values) * (part + 1) // count] for part in range(count))
    return [sum(stretch) / len(stretch) for stretch in stretches]


def _mean(rows: Sequence[Row], name: str) -> float | None:
    return sum(row[name] for row in rows) / len(rows) if rows and name in rows[0] else None


def read_status(folder: RunFolder) -> dict[str, Any]:
    record = folder.record()
    state: str = record.state
    if state in ("preparing", "running") and not folder.is_locked():
        state = "interrupted"
    settings = record.recipe
    recent = deque[Row](maxlen=20)
    evaluations = list[Row]()
    losses = array("d")
    for row in folder.metrics.rows():
        (evaluations if "val_loss" in row else recent).append(row)
        losses.extend([row["loss"]] if "loss" in row else [])
    last = recent[-1] if recent else asdict(record.origin)
    saved = folder.checkpoints.progress()
    if saved and saved.step > last["step"]:  # metrics.jsonl has lost rows
        last = {"step": saved.step, "tokens": saved.tokens}
    latest = evaluations[-1] if evaluations else {}
    ranks = ranking(evaluations)
    best = min((row for row in evaluations if row["step"]), key=lambda row: ranks[row["step"]], default={})
    step = last.get("step", 0)
    steps = settings.get("steps")
    speed = None
    left = None
    if recent and steps:
        step_s = sum(row["step_s"] for row in recent) / len(recent)
        speed = step_tokens(recent, settings["batch"] * settings["seq"]) / step_s
        left = (steps - step) * step_s
    comparison = read_comparison(folder.path, record.model_step)
    return {
        "state": state,
        "reason": record.reason,
        "step": step,
        "steps": steps,
        "tokens": last.get("tokens", 0),
        "loss": last.get("loss"),
        "val_loss": latest.get("val_loss"),
        "val_bpb": latest.get("val_bpb"),
        "val_accuracy": latest.get("val_accuracy"),
        "val_reward": latest.get("val_reward"),
        **{name: value for name, value in latest.items() if name.startswith("val_")},
        **{name: _mean(recent, name) for name in MEASURES},
        "best_val_loss": best.get("val_loss"),
        "best_step": best.get("step"),
        "tokens_per_s": speed,
        "seconds_left": left,
        "peak_bytes": last.get("peak_bytes"),
        "checkpoints": folder.checkpoints.steps(),
        "emergency_step": record.emergency_step,
        "alarms": [row for row in folder.events.rows() if row["event"] == "alarm"],
        "loss_curve": binned(losses, 48),
        "scores": asdict(comparison.scores if comparison else Scores()),
        "kernel": record.kernel,
        "records_cut": record.cut,
        "records_left_out": record.left_out,
    }
