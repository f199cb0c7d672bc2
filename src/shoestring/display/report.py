"""A run on one HTML page, which needs no other file and runs no script."""

import math
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from shoestring.display.comparison import SCORE_NAMES, drift_in_words, scored_on
from shoestring.display.console import printable
from shoestring.display.progress import loss_name
from shoestring.runs.comparison import FORGETTING, Comparison
from shoestring.runs.curves import VALIDATION, Curve, read_curves
from shoestring.runs.folder import RunFolder
from shoestring.runs.status import read_status

SIGNATURE = "Written by shoestring report"
_POINTS = 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 420, 10, 170  # of a chart's axes, in its SVG


class Chart(NamedTuple):
    title: str
    line: list[tuple[float, float]]
    dots: list[tuple[float, float]]
    ticks: list[tuple[float, str]]  # each one's height and label
    last_step: int


def _chart(title: str, line: Curve, dots: Curve) -> Chart:
    last_step = max(1.0, *line[0], *dots[0])
    values = [0.0, *filter(math.isfinite, (*line[1], *dots[1]))]
    low = min(values)
    top = max(values) if max(values) > low else low + 1

    def height(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (top - low), 1)

    def points(curve: Curve) -> list[tuple[float, float]]:
        finite = ((step, value) for step, value in zip(*curve, strict=True) if math.isfinite(value))
        return [(round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1), height(value)) for step, value in finite]

    ticks = [(height(value), f"{value:,.0f}" if top > 100 else f"{value:.2g}") for value in (low, (low + top) / 2, top)]
    return Chart(title, points(line), points(dots), ticks, round(last_step))


def _facts(folder: RunFolder, status: Mapping[str, Any]) -> dict[str, str]:
    record = folder.record()
    recipe = record.recipe
    facts = {
        "Model": recipe["model"] + (f", LoRA of rank {recipe['lora']}" if recipe.get("lora") else ""),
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
    return facts


def page(folder: RunFolder, comparison: Comparison | None, remarks: Sequence[str]) -> str:
    curves = read_curves(folder, _POINTS)
    validation = curves.pop(VALIDATION)
    charts = [_chart(title, curve, validation if title == "Loss" else ([], [])) for title, curve in curves.items()]
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        signature=SIGNATURE,
        name=folder.name,
        facts=_facts(folder, read_status(folder)),
        remarks=remarks,
        charts=charts,
        axes={"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM},
        dots_name=loss_name(folder.record().validates_on_taught),
        comparison=comparison,
        score_names=SCORE_NAMES,
        scored_on=scored_on,
        drift_in_words=drift_in_words,
        forgetting=FORGETTING,
    )
