"""A run on one HTML page, which needs no other file and runs no script."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from shoestring.display.progress import loss_name
from shoestring.display.views import configure, run_charts
from shoestring.runs.comparison import Comparison
from shoestring.runs.folder import RunFolder
from shoestring.runs.status import read_status

SIGNATURE = "Written by shoestring report"


def _without_folders(model: str) -> str:
    """The page may be sent to others."""
    return os.path.basename(model) if os.path.isabs(model) else model


def _facts(folder: RunFolder, status: Mapping[str, Any]) -> dict[str, str]:
    record = folder.record()
    recipe = record.recipe
    facts = {
        "Model": _without_folders(recipe["model"]) + (f", LoRA of rank {recipe['lora']}" if recipe.get("lora") else ""),
        "State": f"{status['state']} at step {status['step']:,} of {status['steps']:,}",
        "Recipe": f"batch {recipe['batch']}, {recipe['optimizer']}, learning rate {recipe['lr']:g}",
        "Tokens": f"{status['tokens']:,}",
    }
    losses = folder.metrics.val_losses()
    if losses:
        steps = dict.fromkeys([min(losses), record.model_step if record.model_step in losses else max(losses)])
        name = loss_name(record.validates_on_taught).capitalize()
        facts[name] = ", ".join(f"{losses[step]:.4f} at step {step:,}" for step in steps)
    if status["val_accuracy"] is not None:
        facts["Accuracy"] = f"{status['val_accuracy']:.1%}"
    if record.overlong_remark:
        facts["Too long"] = record.overlong_remark
    return facts


def page(folder: RunFolder, comparison: Comparison | None, remarks: Sequence[str]) -> str:
    template = configure(jinja2.Environment(autoescape=True)).get_template("report.html")
    return template.render(
        signature=SIGNATURE,
        name=folder.name,
        facts=_facts(folder, read_status(folder)),
        remarks=remarks,
        charts=run_charts([folder]),
        circles=loss_name(folder.record().validates_on_taught),
        comparison=comparison,
        is_branch=bool(folder.record().origin.run),
    )
