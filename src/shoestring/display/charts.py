"""Runs' curves as a picture, for `plot --out`."""

import io

from shoestring.runs.curves import TITLES, VALIDATION, Curve

SIGNATURE = "Drawn by shoestring plot"  # in a picture's metadata
Runs = dict[str, dict[str, Curve]]  # each run's curves, by its name and their titles


def shared_titles(runs: Runs) -> list[str]:
    first, *others = runs.values()
    return [title for title in first if title != VALIDATION and all(title in curves for curves in others)]


def highest(runs: Runs, title: str) -> float:
    return max(max(curves[title][1]) for curves in runs.values()) or 1.0


def draw(runs: Runs, format: str) -> bytes:
    """Return a "png" or "svg" file."""
    from matplotlib.figure import Figure

    titles = shared_titles(runs)
    rows = -(-len(titles) // 2)
    figure = Figure(figsize=(11, 3.5 * rows), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, 2, number)
        lines = [axes.plot(*curves[title], linewidth=1.3)[0] for curves in runs.values()]
        if title == "Loss":
            for line, curves in zip(lines, runs.values(), strict=True):
                axes.plot(*curves[VALIDATION], "o", color=line.get_color(), markerfacecolor="white", markersize=5)
            if len(runs) > 1:
                axes.legend(lines, [name.replace("$", r"\$") for name in runs])  # a name is no formula
        elif title in TITLES:
            axes.set_ylim(0, 1.08 * highest(runs, title))
        axes.set(title="Loss (circles: validation)" if title == "Loss" else title)
        axes.set(xlabel="Step" if title in titles[-2:] else "")
        axes.grid(alpha=0.3)
    file = io.BytesIO()
    figure.savefig(file, format=format, dpi=110, metadata={"Description": SIGNATURE})
    return file.getvalue()
