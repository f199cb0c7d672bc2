"""Tells trouble from the ordinary ups and downs of a run. It only judges; the loop acts."""

import math
import shutil
import statistics
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shoestring.settings.schema import StrPath
from shoestring.settings.units import format_size

_WINDOW, _FEWEST = 50, 10  # steps that the present one is compared with
_DEVIATIONS = 8  # above the median; a deviation is 1.48 median absolute deviations
_TRIES, _LASTING_SPIKE = 3, 50  # steps in a row
_SLOWER = 3.0
_SLOW_STEPS = 8
_SLOW_S = 10.0
_LASTING_SHORTAGE_S = 600.0


@dataclass(frozen=True)
class Alarm:
    kind: Literal["non-finite", "spike", "slow", "disk", "mirror"]
    message: str
    lasts: bool = False  # the trouble has not passed, and the run should stop


class Watchdog:
    """Each check returns an alarm when trouble begins, another if it lasts, and otherwise None.

    A spike must also rise `least_jump` above the median, which suits losses in nats.
    """

    def __init__(self, recent_losses: Iterable[float] = (), *, least_jump: float = 1.0) -> None:
        self._losses = deque(recent_losses, maxlen=_WINDOW)
        self._least_jump = least_jump
        self._paces = deque[float](maxlen=_WINDOW)
        self._slow = list[tuple[float, float]]()
        self._failures = self._spikes = 0
        self._short_since: float | None = None

    def expect_change(self, *, loss: bool = True) -> None:
        """Judge the speed afresh from here, and unless told otherwise the loss too."""
        self._paces.clear()
        self._slow.clear()
        if loss:
            self._losses.clear()

    def check_loss(self, loss: float, grad_norm: float = 0.0) -> Alarm | None:
        """Call it before the update. A step that is not finite must never be applied."""
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            self._failures += 1
            message = f"the loss is {loss:.3g} and the gradient's norm {grad_norm:.3g}"
            if self._failures >= _TRIES:
                return Alarm("non-finite", f"{message}, {self._failures} times in a row", lasts=True)
            return Alarm("non-finite", message) if self._failures == 1 else None
        self._failures = 0
        if len(self._losses) >= _FEWEST:
            usual = statistics.median(self._losses)
            spread = 1.48 * statistics.median(abs(seen - usual) for seen in self._losses)
            if loss > usual + max(_DEVIATIONS * spread, self._least_jump):
                self._spikes += 1
                if self._spikes >= _LASTING_SPIKE:
                    return Alarm(
                        "spike", f"the loss has been far above {usual:.3g} for {self._spikes} steps", lasts=True
                    )
                return (
                    Alarm("spike", f"the loss jumped from about {usual:.3g} to {loss:.3g}")
                    if self._spikes == 1
                    else None
                )
        self._spikes = 0
        self._losses.append(loss)
        return None

    def check_speed(self, seconds: float, tokens: int = 1) -> Alarm | None:
        """Of the step alone, without evaluating or saving. One long step, as when a laptop sleeps, is no drop."""
        pace = seconds / tokens
        if len(self._paces) < _FEWEST or pace < _SLOWER * statistics.median(self._paces):
            self._paces.append(pace)
            self._slow.clear()
            return None
        self._slow.append((pace, seconds))
        paces, times = zip(*self._slow, strict=True)
        if len(paces) < _SLOW_STEPS or sum(times) - max(times) < _SLOW_S:
            return None
        factor = statistics.median(paces) / statistics.median(self._paces)
        self._paces, self._slow = deque(paces, maxlen=_WINDOW), []  # a slow run is still worth more than none
        return Alarm("slow", f"the last {len(paces)} steps took {factor:.1f} times as long as those before")

    def check_disk(self, folder: StrPath, needed_bytes: int) -> Alarm | None:
        if (free := shutil.disk_usage(folder).free) >= needed_bytes:
            self._short_since = None
            return None
        message = f"the disk has {format_size(free)} free, and the run needs {format_size(needed_bytes)}"
        if self._short_since is None:
            self._short_since = time.monotonic()
            return Alarm("disk", message)
        return (
            Alarm("disk", message, lasts=True) if time.monotonic() - self._short_since > _LASTING_SHORTAGE_S else None
        )
