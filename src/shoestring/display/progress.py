"""Progress: a live line on a terminal or in a notebook, and plain lines anywhere else."""

import importlib
import math
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from shoestring.display.comparison import before_and_after
from shoestring.display.console import printable, say, terminal_may_be_gone
from shoestring.display.forecast import short_form
from shoestring.runs.comparison import Comparison
from shoestring.runs.metrics import Row
from shoestring.runs.status import step_tokens
from shoestring.runs.task_scores import described_task_scores
from shoestring.settings.units import format_duration, format_size
from shoestring.training.observer import Observer

if TYPE_CHECKING:
    from shoestring.training.estimate.forecast import Forecast


def loss_name(validates_on_taught: bool) -> str:
    return "loss on taught examples" if validates_on_taught else "validation loss"


def described_scores(row: Row, validates_on_taught: bool, separator: str) -> str:
    """Those of an evaluation."""
    name = loss_name(validates_on_taught)
    if (reward := row.get("val_reward")) is not None:
        return f"{name.replace('loss', 'reward')} {reward:.3f}"
    loss = f"{name} {row['val_loss']:.4f}"
    if scores := described_task_scores(row):
        return separator.join([loss, *scores])
    return f"{loss}{separator}{row['val_bpb']:.3f} bits per byte" if row.get("val_bpb") is not None else loss


def is_in_a_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _notebook_line() -> Callable[[str], None] | None:
    """A line of a cell's output that can be rewritten, if this is a notebook."""
    if not is_in_a_notebook():
        return None
    handle = importlib.import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
    return lambda line: handle.update({"text/plain": line}, raw=True)


class Display(Observer):
    def __init__(self) -> None:
        console = Console(stderr=True)
        on_terminal = sys.stderr.isatty() and not console.is_dumb_terminal
        self._live = (
            Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) if on_terminal else None
        )
        self._cell = _notebook_line() if self._live is None else None
        self._task = ""
        self._shown_at = -math.inf
        self._recent: deque[Row] = deque(maxlen=20)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with terminal_may_be_gone():
                self._live.stop()

    def _is_time(self, *, now: bool = False) -> bool:
        interval_s = 1 if self._cell else 10
        if not now and time.monotonic() - self._shown_at < (0.2 if self._live else interval_s):
            return False
        self._shown_at = time.monotonic()
        return True

    def _show(self, line: str, done: int, total: int) -> None:
        if self._cell:
            self._cell(f"[{'#' * (20 * done // max(total, 1)):<20}] {line}")
            return
        if self._live is None:
            say(line)
            return
        with terminal_may_be_gone():
            self._live.update(Group(Text(printable(line)), ProgressBar(total or 1, done, width=76)), refresh=True)

    def progress(self, task: str, done: int, total: int) -> None:
        is_new = task != self._task
        self._task = task
        if is_new and self._live is None:  # a log needs a line only for work that takes a while
            self._shown_at = time.monotonic()
        elif self._is_time(now=is_new):
            self._show(f"{task}: {done / total:.0%}" if total else f"{task}...", done, total)

    def started(self, forecast: "Forecast", *, validates_on_taught: bool = False) -> None:
        self._forecast = forecast
        self._steps = forecast.schedule.steps
        self._validates_on_taught = validates_on_taught
        say(short_form(forecast))
        if self._live:
            self._show("Starting...", forecast.first_step, forecast.schedule.steps)

    def length_changed(self, steps: int) -> None:
        self._steps = steps

    def compared(self, comparison: Comparison) -> None:
        say(before_and_after(comparison))

    def recorded(self, row: Row) -> None:
        step = row["step"]
        forecast = self._forecast
        if "val_loss" in row:
            say(f"step {step}  {described_scores(row, self._validates_on_taught, '  ')}")
            return
        self._recent.append(row)
        steps = self._steps
        if self._is_time(now=step in (forecast.first_step + 1, steps)):
            step_s = sum(recent["step_s"] for recent in self._recent) / len(self._recent)
            speed = step_tokens(self._recent, forecast.step_tokens) / step_s
            memory = f"{format_size(row['peak_bytes'])} of {format_size(forecast.budget_bytes)}"
            left = format_duration((steps - step) * step_s)
            measures = "".join(f"  {name} {row[name]:.2f}" for name in ("reward", "accuracy") if name in row)
            self._show(
                f"step {step}/{steps}  loss {row['loss']:.4f}{measures}  {speed:,.0f} tokens/s  {memory}  {left} left",
                step,
                steps,
            )
