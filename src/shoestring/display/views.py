"""What the report and the page share: the templates in `templates/`, and the figures that those show."""

import contextlib
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from shoestring.display.charts import shared_titles
from shoestring.display.comparison import score_rows
from shoestring.display.console import printable
from shoestring.errors import InputError
from shoestring.runs.comparison import Comparison
from shoestring.runs.curves import TITLES, VALIDATION, Curve, read_curves
from shoestring.runs.folder import RunFolder
from shoestring.settings.units import counted, format_size

SHARED_STYLES = Path(__file__).with_name("templates") / "views.css"
_POINTS = 120
_TICKS = 5  # at most about so many on an axis
Point = tuple[float, float]  # from 0 to 100, rightwards and downwards


class Line(NamedTuple):
    name: str
    points: list[Point]
    circles: list[Point]  # evaluations


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]  # a position, and its label
    y_ticks: list[tuple[float, str]]


class Bar(NamedTuple):
    title: str
    share: float
    label: str


def _tick_size(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _TICKS))
    return next(size * power for size in (1, 2, 5, 10) if size * power * _TICKS >= span)


def _finite(curve: Curve) -> list[Point]:
    return [(step, value) for step, value in zip(*curve, strict=False) if math.isfinite(value)]


def _chart(title: str, runs: dict[str, dict[str, Curve]]) -> Chart:
    lines = [
        Line(name, _finite(curves[title]), _finite(curves[VALIDATION]) if title == TITLES[0] else [])
        for name, curves in runs.items()
    ]
    points = [(0.0, 0.0), *(point for line in lines for point in (*line.points, *line.circles))]
    last = max(1, *(step for step, _ in points))
    least = min(value for _, value in points)
    most = max(value for _, value in points) or 1.0
    size = _tick_size(most - least)
    ticks = [size * number for number in range(math.floor(least / size), math.ceil(most / size) + 1)]

    def height(value: float) -> float:
        return round(100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 2)

    def placed(points: list[Point]) -> list[Point]:
        return [(round(100 * step / last, 2), height(value)) for step, value in points]

    steps = range(0, int(last) + 1, max(1, round(_tick_size(last))))
    return Chart(
        title,
        [Line(line.name, placed(line.points), placed(line.circles)) for line in lines],
        [(round(100 * step / last, 2), f"{step:,}") for step in steps],
        [(height(tick), f"{tick:,.0f}" if size >= 1 else f"{tick:.3g}") for tick in ticks],
    )


def run_charts(folders: Sequence[RunFolder]) -> list[Chart]:
    """The loss comes first. A run that has taken no step has no line."""
    runs = {}
    for folder in folders:
        with contextlib.suppress(InputError):
            runs[folder.name] = read_curves(folder, _POINTS)
    return [_chart(title, runs) for title in shared_titles(runs)] if runs else []


def score_bars(comparison: Comparison, *, is_branch: bool) -> list[Bar]:
    """The first score: of the tuned model, and of what it must beat."""
    scored = [answer for answer in comparison.scored if answer.expected]
    if not scored:
        return []
    name = next(iter(comparison.after)) if comparison.main_score else ""
    if name:
        after = comparison.after[name]
        before = comparison.before.get(name)
        keyword = comparison.keyword.get(name)
    else:
        after = statistics.fmean(answer.is_right for answer in scored)
        before = statistics.fmean(answer.was_right for answer in scored)
        keyword = comparison.scores.lookup
    scores = {
        "Your model": after,
        "The run that it began with" if is_branch else "Before training": before,
        "Untrained, but shown the passage": comparison.scores.with_passage,
        "A keyword search, with no model": keyword,
    }
    style = ".2f" if name == "spearman" else ".0%"
    return [Bar(title, max(0, score), format(score, style)) for title, score in scores.items() if score is not None]


def without_flags(text: str) -> str:
    """Its sentences that name no flag."""
    return " ".join(sentence for sentence in re.split(r"(?<=\.) ", text) if " --" not in sentence)


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def configure(environment: jinja2.Environment) -> jinja2.Environment:
    """Give an environment that escapes HTML the shared templates, and what those need."""
    shared = jinja2.PackageLoader("shoestring.display")
    environment.loader = jinja2.ChoiceLoader([environment.loader, shared] if environment.loader else [shared])
    environment.undefined = jinja2.StrictUndefined
    environment.trim_blocks = True
    environment.lstrip_blocks = True
    environment.finalize = _as_text
    environment.globals.update(score_rows=score_rows, score_bars=score_bars)
    environment.filters.update(
        counted=counted,
        percent="{:.0%}".format,
        size=format_size,
        thousands="{:,}".format,
        without_flags=without_flags,
    )
    return environment
