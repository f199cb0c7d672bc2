"""Memory and speed of any training step."""

from collections.abc import Callable
from dataclasses import dataclass

from shoestring.errors import InputError
from shoestring.kernels.buffers import POOL, tighten_allocator
from shoestring.planning.budget import Budget
from shoestring.planning.rates import seconds_per_call
from shoestring.settings.schema import Settings
from shoestring.settings.units import format_size
from shoestring.system import machine
from shoestring.training.estimate.search import in_fresh_process, measure_while_fitting, micro_batch_sizes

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
    limit = _budget(memory)
    peaks: list[tuple[int, int]] = []  # by size, from the process before any step on

    def measure(size: int) -> Benchmark:
        if len(peaks) > 2:
            (smaller, low), (larger, high) = peaks[-2:]
            if high + max(high - low, 0) * (size - larger) / (larger - smaller) > limit:
                raise MemoryError
        before, result = in_fresh_process(_trial, make_step, size, seconds)
        if result.peak_bytes > limit:
            raise InputError(
                f"a micro-batch of {size} takes {format_size(result.peak_bytes)}, of {format_size(limit)}.\n"
                "Allow more memory, or use a smaller model."
            )
        if not peaks:
            peaks.append((0, before))
        peaks.append((size, result.peak_bytes))
        return result

    results = measure_while_fitting("a micro-batch of", micro_batch_sizes(batch), measure, first_must_fit=True)
    return dict(sorted(results, key=lambda item: item[1].step_s))
