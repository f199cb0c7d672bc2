"""Where a step's time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from shoestring.planning.devices import synchronize


class Stopwatch:
    """Seconds by phase. A phase does not count those of one inside it, nor those spent waiting for the disk."""

    def __init__(self, waited_s: Callable[[], float]) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._waited_s = waited_s

    def _unclaimed(self) -> float:
        return time.perf_counter() - self._waited_s() - sum(self.seconds.values())

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = self._unclaimed()
        yield
        synchronize()
        own = self._unclaimed() - start
        self.seconds[phase] += own
