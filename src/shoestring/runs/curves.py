"""A run's metrics as curves over its steps."""

from array import array
from collections import defaultdict

from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder
from shoestring.runs.status import MEASURES, binned

Curve = tuple[list[float], list[float]]  # steps and values
TITLES = ("Loss", "Learning rate", "Tokens per second", "Peak memory (MB)")
VALIDATION = "validation"


def read_curves(folder: RunFolder, points: int) -> dict[str, Curve]:
    """A long run has many rows, so only their numbers are held."""
    steps = array("d")
    series = defaultdict[str, "array[float]"](lambda: array("d"))
    validation: Curve = ([], [])
    tokens = folder.record().origin.tokens
    for row in folder.metrics.rows():
        if "val_loss" in row and "val_reward" not in row:
            validation[0].append(row["step"])
            validation[1].append(row["val_loss"])
        if "loss" not in row:
            continue
        values = (row["loss"], row["lr"], (row["tokens"] - tokens) / row["step_s"], row["peak_bytes"] / 1e6)
        measures = [(title, row[name]) for name, title in MEASURES.items() if name in row]
        for title, value in [*zip(TITLES, values, strict=True), *measures]:
            series[title].append(value)
        steps.append(row["step"])
        tokens = row["tokens"]
    if not steps:
        raise InputError(f"{folder.path} has taken no step yet.\nTry again later.")
    x = binned(steps, points)
    return {title: (x, binned(values, points)) for title, values in series.items()} | {VALIDATION: validation}
