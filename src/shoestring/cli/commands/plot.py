"""`plot`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from shoestring.display.console import show
from shoestring.errors import InputError
from shoestring.runs.curves import TITLES, VALIDATION, Curve, read_curves
from shoestring.runs.folder import RunFolder
from shoestring.system.files import has_mark

_SIGNATURE = "Drawn by shoestring plot"  # in a picture's metadata


def _titles(runs: dict[str, dict[str, Curve]]) -> list[str]:
    """Of the curves that every run has."""
    first, *others = runs.values()
    return [title for title in first if title != VALIDATION and all(title in curves for curves in others)]


def _top(runs: dict[str, dict[str, Curve]], title: str) -> float:
    return max(max(curves[title][1]) for curves in runs.values()) or 1.0


def _draw_file(runs: dict[str, dict[str, Curve]], path: Path) -> None:
    from shoestring.extras import need

    titles = _titles(runs)
    rows = -(-len(titles) // 2)
    figure = need("matplotlib.figure", "plot --out").Figure(figsize=(11, 3.5 * rows), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, 2, number)
        lines = [axes.plot(*curves[title], linewidth=1.3)[0] for curves in runs.values()]
        if title == "Loss":
            for line, curves in zip(lines, runs.values(), strict=True):
                axes.plot(*curves[VALIDATION], "o", color=line.get_color(), markerfacecolor="white", markersize=5)
            axes.legend(lines, [name.replace("$", r"\$") for name in runs])  # a name is no formula
        elif title in TITLES:
            axes.set_ylim(0, 1.08 * _top(runs, title))
        axes.set(title="Loss (circles: validation)" if title == "Loss" else title)
        axes.set(xlabel="Step" if title in titles[-2:] else "")
        axes.grid(alpha=0.3)
    try:
        figure.savefig(path, dpi=110, metadata={"Description": _SIGNATURE})
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.\nChoose another --out.") from None


def _draw_text(runs: dict[str, dict[str, Curve]], width: int) -> None:
    from shoestring.extras import need

    text = need("plotext", "plot")
    colours = ("blue", "red", "green", "magenta", "cyan", "orange")
    markers = "•x+o*#"
    for title in _titles(runs):
        text.clear_figure()
        text.theme("clear")
        text.limit_size(False, False)
        text.plot_size(width, 18 if title == "Loss" else 11)
        text.title(title)
        for number, curves in enumerate(runs.values()):
            style = {"color": colours[number % 6], "marker": markers[number % 6]}
            text.plot(*curves[title], **style)
            if title == "Loss" and curves[VALIDATION][0]:
                text.scatter(*curves[VALIDATION], color=style["color"], marker="V")
        last = max(curves[title][0][-1] for curves in runs.values())
        text.xticks(steps := sorted({max(1, round(last * part / 4)) for part in range(5)}), [*map(str, steps)])
        if title in TITLES[1:]:
            text.ylim(0, top := _top(runs, title))
            text.yticks(ticks := [0, top / 2, top], [f"{tick:,.0f}" if top > 100 else f"{tick:.2g}" for tick in ticks])
        print(text.build() if sys.stdout.isatty() else text.uncolorize(text.build()))
    show("   ".join([*(f"{markers[number % 6]} {name}" for number, name in enumerate(runs)), "V validation"]))


def plot(
    *runs: Annotated[str, Parameter(help="Run folders.")],
    out: Annotated[str | None, Parameter(help="A .png or .svg file to write. Default: draw in the terminal.")] = None,
) -> None:
    """Compare the loss, learning rate, speed and memory of runs."""
    if not runs:
        raise InputError("there is nothing to plot.\nName one or more run folders.")
    if out and Path(out).suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--out {out} is no picture.\nGive a name that ends in .png or .svg.")
    if out and os.path.lexists(Path(out).expanduser()) and not has_mark(Path(out).expanduser(), _SIGNATURE):
        raise InputError(f"{out} already exists, and is no earlier plot. It was left as it is.\nChoose another --out.")
    width = min(shutil.get_terminal_size().columns, 120)
    found = {run: read_curves(RunFolder.existing(Path(run).expanduser()), 500 if out else width) for run in runs}
    if out is None:
        _draw_text(found, width)
        return
    _draw_file(found, Path(out).expanduser())
    show(f"Wrote {out}.")
