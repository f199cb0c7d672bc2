"""`plot`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from shoestring.display.charts import SIGNATURE, draw, highest, shared_titles
from shoestring.display.console import show
from shoestring.errors import InputError
from shoestring.runs.curves import TITLES, VALIDATION, Curve, read_curves
from shoestring.runs.folder import RunFolder
from shoestring.system.files import has_mark


def _draw_text(runs: dict[str, dict[str, Curve]], width: int) -> None:
    from shoestring.extras import need

    text = need("plotext", "plot")
    colours = ("blue", "red", "green", "magenta", "cyan", "orange")
    markers = "•x+o*#"
    for title in shared_titles(runs):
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
            text.ylim(0, top := highest(runs, title))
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
    if out and os.path.lexists(Path(out).expanduser()) and not has_mark(Path(out).expanduser(), SIGNATURE):
        raise InputError(f"{out} already exists, and is no earlier plot. It was left as it is.\nChoose another --out.")
    width = min(shutil.get_terminal_size().columns, 120)
    found = {run: read_curves(RunFolder.existing(Path(run).expanduser()), 500 if out else width) for run in runs}
    if out is None:
        _draw_text(found, width)
        return
    try:
        Path(out).expanduser().write_bytes(draw(found, Path(out).suffix[1:].lower()))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}.\nChoose another --out.") from None
    show(f"Wrote {out}.")
