"""Real steps that are thrown away, to see how long they take."""

import contextlib
import shutil
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from shoestring.data.sampling.dataset import Dataset
from shoestring.engine.step import Engine
from shoestring.planning.plan import Plan
from shoestring.settings.units import parse_duration
from shoestring.store.store import Store
from shoestring.training.estimate.forecast import measure_step
from shoestring.training.setup.run_setup import RunSetup

PHASES = ("data", "forward", "head", "backward", "update", "disk_wait")
_TRIAL_SHARE, _LONGEST_TRIAL_S = 0.05, 120  # of `--time`
_MOST_TRIAL_STEPS = 50
_ALWAYS_TRIED_S = 3  # in a run so short, the forecast's samples are too brief to trust


@contextlib.contextmanager
def trial_steps(
    setup: RunSetup, plan: Plan, dataset: Dataset, scratch: Path, check: Callable[[], None] = lambda: None
) -> Iterator[Iterator[dict[str, float]]]:
    """Yield endless steps from random weights, each as its `tokens`, its `step_s`, and the seconds of each phase."""

    def steps(engine: Engine) -> Generator[dict[str, float], None, None]:
        config = setup.config
        watch = engine.stopwatch
        disk = engine.store.disk
        count = 0
        engine.initialise(config.seed)
        while True:
            watch.seconds.clear()
            began = time.perf_counter()
            waited = disk.wait_s
            with watch.timing("data"):
                batch = dataset.batch(count * config.batch, config.batch, config.seed)
            engine.step(batch, count=(count := count + 1), lr=1e-4, decay=0.1, clip=config.clip)
            seconds = watch.seconds | {"disk_wait": disk.wait_s - waited, "step": time.perf_counter() - began}
            yield {"tokens": batch.tokens} | {f"{name}_s": seconds[name] for name in ("step", *PHASES)}

    try:
        with closing(Store(scratch)) as store, closing(steps(Engine(setup.job, store, plan, check))) as each:
            yield each
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def warming_steps(plan: Plan) -> int:
    """The first finds no buffers. On disk, the third is the first to read optimizer state."""
    return 2 if plan.on_disk else 1


def timed_step(setup: RunSetup, dataset: Dataset, scratch: Path, check: Callable[[], None]) -> float:
    """Seconds, for fitting a run to its `--time`: of real steps if a few take little of that, or else forecast.

    A run that keeps time needs no trial, as it times its own steps.
    """
    baseline_rss = setup.baseline_rss()
    plan = setup.plan(baseline_rss)
    allowed_s = _TRIAL_SHARE * parse_duration(str(setup.settings.time))
    forecast_s = measure_step(setup, baseline_rss, scratch, min(0.3, allowed_s / 100))
    allowed_s = min(allowed_s, _LONGEST_TRIAL_S)
    fewest = warming_steps(plan) + 3  # whose median one stall does not move
    is_slow = fewest * forecast_s > max(allowed_s, _ALWAYS_TRIED_S)
    if is_slow or setup.config.keeps_time or setup.job.world.size > 1 or not setup.task.is_supervised:
        return forecast_s
    end = time.perf_counter() + allowed_s
    seconds = list[float]()
    with trial_steps(setup, plan, dataset, scratch, check) as steps:
        while len(seconds) < fewest or (len(seconds) < _MOST_TRIAL_STEPS and time.perf_counter() + seconds[-1] < end):
            seconds.append(next(steps)["step_s"])
    return statistics.median(seconds[warming_steps(plan) :]) * setup.job.batch / setup.config.sequences  # with replay
