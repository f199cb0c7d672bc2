"""`status`."""

import json
import shlex
import sys
from pathlib import Path

from shoestring.cli.arguments import Json, RunPath
from shoestring.display.console import print_table
from shoestring.runs.folder import RunFolder
from shoestring.runs.status import MEASURES, read_status
from shoestring.settings.units import format_count, format_duration, format_size

_SCORES = {
    "unseen": "Right, of unseen inputs",
    "lookup": "By a keyword lookup",
    "everyday_before": "Everyday questions before",
    "everyday_after": "Everyday questions after",
}


def _sparkline(values: list[float]) -> str:
    bars = "▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower().startswith("utf") else "_.-=+*%#"
    low = min(values)
    span = max(values) - min(values) or 1
    return f"{values[0]:.2f} {''.join(bars[round(7 * (value - low) / span)] for value in values)} {values[-1]:.2f}"


def status(run: RunPath, /, *, as_json: Json = False) -> None:
    """Show a run's progress, checkpoints and alarms."""
    found = read_status(RunFolder.existing(Path(run).expanduser()))
    if as_json:
        print(json.dumps(found))
        return
    reason = "it crashed or was killed" if found["state"] == "interrupted" else found["reason"]
    rows = {
        "State": found["state"] + (f" ({reason})" if reason else ""),
        "Step": f"{found['step']:,}" + (f" of {found['steps']:,}" if found["steps"] else ""),
        "Tokens": format_count(found["tokens"]),
    }
    if found["loss"] is not None:
        rows["Loss"] = f"{found['loss']:.4f}"
        rows["Curve"] = _sparkline(found["loss_curve"])
        rows["Speed"] = f"{found['tokens_per_s']:,.0f} tokens/s"
        rows["Peak memory"] = format_size(found["peak_bytes"])
    rows |= {title: f"{found[name]:.3f}" for name, title in MEASURES.items() if found[name] is not None}
    if found["val_reward"] is not None:
        rows["Validation reward"] = f"{found['val_reward']:.3f}"
    elif found["val_loss"] is not None:
        best = f"; best {found['best_val_loss']:.4f} at step {found['best_step']}" if found["best_step"] else ""
        rows["Validation"] = f"{found['val_loss']:.4f}{best}"
    if found["val_accuracy"] is not None:
        rows["Accuracy"] = f"{found['val_accuracy']:.1%}"
    rows |= {
        title: f"{found['scores'][name]:.0%}" for name, title in _SCORES.items() if found["scores"][name] is not None
    }
    if found["seconds_left"]:
        rows["Time left"] = format_duration(found["seconds_left"])
    if found["records_cut"] or found["records_left_out"]:
        rows["Too long"] = f"{found['records_cut']:,} records cut off, and {found['records_left_out']:,} left out"
    rows["Checkpoints"] = ", ".join(map(str, found["checkpoints"])) or "none"
    if alarms := found["alarms"]:
        rows["Alarms"] = f"{len(alarms)}; the last at step {alarms[-1]['step']}: {alarms[-1]['message']}"
    if found["emergency_step"]:
        rows["Checkpoints"] += f" (step {found['emergency_step']} was kept from before the last alarm)"
    if found["state"] in ("stopped", "interrupted"):
        rows["Continue"] = f"shoestring resume {shlex.quote(run)}"
    print_table(rows)
