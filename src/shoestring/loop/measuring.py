"""Memory and speed of any training step."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import torch

from shoestring.errors import InputError
from shoestring.kernels.buffers import POOL, tighten_allocator
from shoestring.planning.budget import Budget
from shoestring.planning.rates import seconds_per_call
from shoestring.settings.schema import Settings
from shoestring.settings.units import format_size
from shoestring.system import machine

Step = Callable[[], object]


def _budget(memory: str | int | None) -> int:
    return Budget.of(Settings.parse({"memory": memory}).memory).limit


class MemoryGuard:
    """A CPU gives no out-of-memory error, only a kill. This tells a loop to save while it still can."""

    def __init__(self, memory: str | int | None = None) -> None:
        self.limit = _budget(memory)

    def _is_short(self) -> bool:
        return machine.resident_bytes() > 0.95 * min(self.limit, machine.spare_bytes())

    def is_short(self) -> bool:
        """Whether the process is within 5% of its budget, or of what the machine has, after returning what it can."""
        if not self._is_short():
            return False
        POOL.set_limit(0)
        tighten_allocator()
        return self._is_short()


@dataclass(frozen=True)
class Benchmark:
    step_s: float
    peak_bytes: int  # of the whole process, since it started


def benchmark(step: Step, seconds: float = 2.0) -> Benchmark:
    """Call `step` once to warm up, then for about that long. It must wait for its device, as `loss.item()` does."""
    return Benchmark(seconds_per_call(step, seconds), machine.peak_bytes())


def _trial(make_step: Callable[[int], Step], micro_batch: int, seconds: float) -> tuple[int, Benchmark]:
    step = make_step(micro_batch)
    return machine.resident_bytes(), benchmark(step, seconds)


def autotune(
    make_step: Callable[[int], Step], batch: int, *, memory: str | int | None = None, seconds: float = 2.0
) -> dict[int, Benchmark]:
    """Measure the divisors of `batch` that fit, and return them fastest first.

    `make_step(micro_batch)` builds model and optimizer, and returns a function that takes one whole step of `batch`.
    It must be defined at the top of a module: each trial has a fresh process. A size is not tried if the ones
    before it predict that it will not fit.
    """
    limit, results, points = _budget(memory), dict[int, Benchmark](), list[tuple[int, int]]()
    for size in (size for size in range(1, batch + 1) if batch % size == 0):
        if len(points) > 2:
            (a, low), (b, high) = points[-2:]
            if high + max(high - low, 0) * (size - b) / (b - a) > limit:
                break
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            try:
                before, result = child.submit(_trial, make_step, size, seconds).result()
            except (BrokenProcessPool, MemoryError, torch.OutOfMemoryError):
                if not results:
                    raise
                break
        if result.peak_bytes > limit:
            if not results:
                raise InputError(
                    f"a micro-batch of 1 takes {format_size(result.peak_bytes)}, of {format_size(limit)}.\n"
                    "Allow more memory, or use a smaller model."
                )
            break
        points = [*(points or [(0, before)]), (size, result.peak_bytes)]
        results[size] = result
    return dict(sorted(results.items(), key=lambda item: item[1].step_s))
