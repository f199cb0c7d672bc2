"""A run's metrics as curves over its steps."""

from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder
from shoestring.runs.status import MEASURES, binned

Curve = tuple[list[float], list[float]]  # steps and values
TITLES = ("Loss", "Learning rate", "Tokens per second", "Peak memory (MB)")
VALIDATION = "validation"


def read_curves(folder: RunFolder, points: int) -> dict[str, Curve]:
    rows = list(folder.metrics.rows())
    steps, checks = ([row for row in rows if key in row] for key in ("loss", "val_loss"))
    if not steps:
        raise InputError(f"{folder.path} has taken no step yet.\nTry again later.")
    before = [folder.record().origin.tokens, *(row["tokens"] for row in steps)]
    series = (
        [row["loss"] for row in steps],
        [row["lr"] for row in steps],
        [(row["tokens"] - tokens) / row["step_s"] for row, tokens in zip(steps, before, strict=False)],
        [row["peak_bytes"] / 1e6 for row in steps],
    )
    x = binned([row["step"] for row in steps], points)
    curves = {title: (x, binned(values, points)) for title, values in zip(TITLES, series, strict=True)}
    for name in filter(steps[0].__contains__, MEASURES):
        curves[MEASURES[name]] = x, binned([row[name] for row in steps], points)
    checks = [row for row in checks if "val_reward" not in row]
    return curves | {VALIDATION: ([row["step"] for row in checks], [row["val_loss"] for row in checks])}
