"""`benchmark` and `autotune`: the speed of a recipe's real steps, and the execution settings that make it greatest."""

import contextlib
import itertools
import logging
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from shoestring.errors import InputError
from shoestring.kernels.library import REFERENCE, kernel
from shoestring.planning import devices
from shoestring.planning.execution import executing
from shoestring.planning.precision import has_bf16
from shoestring.planning.rates import float_peak
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.system import machine
from shoestring.system.files import existing_parent
from shoestring.system.temporary import temporary_folder
from shoestring.training.estimate.search import in_fresh_process, measure_while_fitting, micro_batch_sizes
from shoestring.training.estimate.trial import trial_steps, warming_steps
from shoestring.training.observer import Observer
from shoestring.training.setup.prepare import prepare_data
from shoestring.training.setup.run_setup import make_setup

Result = dict[str, Any]
TUNED = ("precision", "micro_batch", "threads", "recompute", "compile")
_CLEARLY_FASTER = 1.03  # less is noise
log = logging.getLogger(__name__)


@contextlib.contextmanager
def _workplace(given: Settings) -> Iterator[Path]:
    """On the disk that the run would use."""
    parent = existing_parent(Path(given.scratch or Path(given.out or "run").parent).expanduser())
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(temporary_folder(parent))
        except OSError as error:
            raise InputError(f"cannot write to {parent}: {error.strerror}.\nGive a --scratch folder.") from None
        yield folder


def benchmark(given: Settings, seconds: float, observer: Observer | None = None) -> Result:
    """Means over the steady steps that fit in about that many seconds; at least one."""
    run = RunFolder(Path(given.out).expanduser()) if given.out else None
    started = run if run and run.has_started else None
    with executing(given, started), _workplace(given) as folder:
        setup = make_setup(given, started)
        if not setup.task.is_supervised:
            raise InputError(
                f"steps of --objective {setup.task.name} cannot be tried without the trained model.\n"
                "Use `plan`, or time a run with --stop-at 3."
            )
        baseline_rss, preparing = setup.baseline_and_peak_rss()
        setup.fit(baseline_rss, preparing=preparing)
        cache = Path(setup.settings.cache).expanduser() if setup.settings.cache else folder / "cache"
        data = prepare_data(setup, cache, (observer or Observer()).progress)
        setup = replace(setup, data=data.info)
        dataset = data.dataset
        peak = float_peak(0.4)
        baseline_rss = setup.baseline_rss()
        rows = list[dict[str, float]]()
        plan = setup.plan(baseline_rss)
        with trial_steps(setup, plan, dataset, folder / "scratch") as steps:
            for row in itertools.islice(steps, warming_steps(plan), None):
                rows.append(row)
                if sum(each["step_s"] for each in rows) + row["step_s"] / 2 > seconds:
                    break
        mean = {name: statistics.mean(row[name] for row in rows) for name in rows[0]}
        speed = mean.pop("tokens") / mean["step_s"]
        peak = max(peak, float_peak(0.4))
        return mean | {
            "tokens_per_s": speed,
            "peak_bytes": machine.peak_bytes(),
            "peak_flops": peak,
            "mfu": speed * setup.job.flops_per_token / peak,
            "steps": len(rows),
            "model": setup.config.model,
            "batch": setup.config.batch,
            "seq": setup.config.seq,
            "kernel": kernel(),
            "device": devices.name(),
            "compile": bool(setup.settings.compile),
            "precision": setup.job_spec.precision,
            "is_tuning": setup.config.is_tuning,
            "base_bits": setup.model_config.base_bits,
            "micro_batch": plan.micro_batch,
            "threads": torch.get_num_threads(),
            "recompute": plan.recomputed == len(plan.held) - 1,
            "budget_bytes": setup.memory.budget.limit,
        }


def _in_a_child(settings: Settings, seconds: float) -> Result:
    return in_fresh_process(benchmark, settings, seconds)


def _alternatives(name: str, best: Result) -> list[list[Any]]:
    """Lines of values to try, each leading away from the best so far."""
    is_native = best["device"] == "cpu" and best["kernel"] != REFERENCE
    if name == "precision" and best.get("base_bits", 32) != 32:  # a packed base has one way to multiply
        return []
    if name == "precision":
        halves = (["bf16"] if has_bf16() else []) if best["device"] == "cpu" else ["bf16", "fp16"]
        integers = "int" if best["is_tuning"] else "int8"  # as for auto
        return [[value] for value in ("fp32", *([integers] if is_native else []), *halves) if value != best[name]]
    if name in ("recompute", "compile"):
        return [[True]] if not best[name] and not (name == "compile" and is_native) else []
    cores = psutil.cpu_count(logical=False) or 1
    if name == "threads":
        values = sorted({max(1, cores // 2), cores, psutil.cpu_count() or 1})
    else:
        values = micro_batch_sizes(best["batch"])
    return [[v for v in values if v > best[name]], [v for v in reversed(values) if v < best[name]]]


def autotune(
    given: Settings,
    seconds: float,
    report: Callable[[Result], None],
    measure: Callable[[Settings, float], Result] = _in_a_child,
) -> tuple[dict[str, Any], float]:
    """Return the fastest of the execution settings that were not given, and their gain over the defaults."""
    with _workplace(given) as folder:
        settings = given.changed(cache=given.cache or str(folder))
        report(first := measure(settings, seconds))
        best = first
        chosen = dict[str, Any]()

        def measure_with(name: str, value: object) -> Result:
            return measure(settings.changed(**chosen | {name: value}), seconds)

        for name in (name for name in TUNED if getattr(given, name) in (None, "auto")):
            for line in _alternatives(name, best):
                for value, result in measure_while_fitting(name.replace("_", "-"), line, partial(measure_with, name)):
                    report(result)
                    if result["tokens_per_s"] < best["tokens_per_s"] or result["peak_bytes"] > result["budget_bytes"]:
                        break
                    if result["tokens_per_s"] >= _CLEARLY_FASTER * best["tokens_per_s"]:
                        best = result
                        chosen = chosen | {name: value}
    found = {name: best[name] for name in TUNED if name not in ("recompute", "compile")} | chosen
    if first.get("base_bits", 32) != 32:
        del found["precision"]  # naming one would make the base float
    return found, best["tokens_per_s"] / first["tokens_per_s"]
