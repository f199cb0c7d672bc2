"""Each optimizer and each narrower type: validation loss at its best rate, state size, peak memory and step time."""

import argparse
import functools
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.weigh import shoestring, step_rows

from shoestring.settings.presets import PRESETS

RATES = {
    "adamw": (0.001, 0.002, 0.004),
    "muon": (0.006, 0.012, 0.024),
    "adam-mini": (0.001, 0.002, 0.004),
    "galore": (0.004, 0.008, 0.016),
    "galore-mini": (0.004, 0.008, 0.016),
    "apollo": (0.004, 0.008, 0.016),
    "apollo-mini": (0.004, 0.008, 0.016),
}
# These run at their optimizer's best rate.
VARIANTS = (
    "adamw --state-bits 8",
    "adamw --weight-bits 16",
    "adamw --activation-bits 8",
    "muon --state-bits 8",
    "muon --weight-bits 16",
    "galore-mini --error-feedback",
)


def validation_loss(options: argparse.Namespace, cache: Path, recipe: str, rate: float, seed: int = 0) -> float:
    """On one thread, so that several can run at once. Nothing is timed."""
    flags = [f"--steps={options.steps}", f"--eval-every={options.steps}", "--eval-tokens=65536", "--model=1m"]
    flags += ["--precision=fp32", "--init-std=0.02"]  # the same for every rule
    flags += ["--threads=1", f"--cache={cache}", f"--lr={rate}", f"--seed={seed}", "--optimizer", *recipe.split()]
    with tempfile.TemporaryDirectory(dir=".") as run:
        shoestring("train", options.data, *flags, "--out", run)
        loss = json.loads(shoestring("status", run, "--json").stdout)["val_loss"]
    print(f"{recipe}, lr {rate}, seed {seed}: {loss:.4f}", file=sys.stderr, flush=True)
    return loss


def losses(options: argparse.Namespace, cache: Path) -> None:
    with ThreadPoolExecutor(options.jobs) as pool:
        run = functools.partial(pool.submit, validation_loss, options, cache)
        sweep = {(name, rate): run(name, rate) for name, rates in RATES.items() for rate in rates}
        best = {name: min(rates, key=lambda rate: sweep[name, rate].result()) for name, rates in RATES.items()}
        variants = {recipe: run(recipe, best[recipe.split()[0]]) for recipe in VARIANTS}
        print("| Optimizer | Best rate | Validation loss | At the other rates |\n|---|---|---|---|")
        for name, rate in best.items():
            others = ", ".join(f"{sweep[name, r].result():.3f} at {r}" for r in RATES[name] if r != rate)
            print(f"| `{name}` | {rate} | {sweep[name, rate].result():.3f} | {others} |")
        for recipe, loss in variants.items():
            print(f"| `{recipe}` | {best[recipe.split()[0]]} | {loss.result():.3f} | |", flush=True)


def steady(options: argparse.Namespace, cache: Path) -> None:
    """After a short warm-up AdamW is erratic, and any rounding moves its result. After a long one it compares."""
    recipes, warmup = ("adamw", "adamw --state-bits 8", "adamw --weight-bits 16"), f" --warmup {options.steps // 2}"
    print(f"| Optimizer | Seeds {options.seeds} | Mean |\n|---|---|---|")
    with ThreadPoolExecutor(options.jobs) as pool:
        run = functools.partial(pool.submit, validation_loss, options, cache)
        for recipe, runs in {r: [run(r + warmup, 0.002, seed) for seed in options.seeds] for r in recipes}.items():
            found = [future.result() for future in runs]
            print(f"| `{recipe}` | {', '.join(f'{loss:.3f}' for loss in found)} | {statistics.mean(found):.3f} |")


def costs(options: argparse.Namespace, cache: Path) -> None:
    print("| Optimizer | State, bytes a parameter | Peak (MB) | Step (s) |\n|---|---|---|---|")
    flags = ["--model=135m", "--batch=1", "--seq=256", "--steps=3", "--eval-every=0", f"--cache={cache}"]
    flags += ["--precision=fp32"]
    for recipe in (*RATES, *VARIANTS):
        with tempfile.TemporaryDirectory(dir=".") as run:
            peak = shoestring("train", options.data, *flags, "--optimizer", *recipe.split(), "--out", run).peak_bytes
            state = sum(file.stat().st_size for file in Path(run).glob("checkpoints/*/state*"))
            step_s = statistics.mean(row["step_s"] for row in step_rows(Path(run))[1:])
        print(
            f"| `{recipe}` | {state / PRESETS['135m'].shape.params:.2f} | {peak / 1e6:.0f} | {step_s:.1f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, while nothing is timed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for the steady table")
    parser.add_argument("--only", choices=["losses", "steady", "costs"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as cache:
        for table in (losses, steady, costs):
            if options.only in (None, table.__name__):
                table(options, Path(cache))


if __name__ == "__main__":
    main()
