"""A model in a small budget, beside transformers in RAM with gradient checkpointing. Both are weighed from outside.

The last step of each run is timed. It takes turns with a step of the peer, a few seconds at a time, so that the
machine's noise falls on both alike. With the defaults it needs 23 GB of RAM and 20 GB of disk, and half an hour.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from support.weigh import shoestring, step_rows, weigh

TURN_S = 1.5  # the peer's


def run_peer(options: argparse.Namespace) -> None:
    """Takes a step for each file that appears in the folder, and then deletes it."""
    import torch

    from benchmarks.peer import transformers_step
    from shoestring.models.config import ModelConfig
    from shoestring.settings.presets import PRESETS

    shape = PRESETS[options.model].shape
    step = transformers_step(ModelConfig(shape, options.seq), checkpointing=True)
    step(torch.randint(shape.vocab, (1, 17)))  # makes the optimizer's state
    (options.peer / "ready").touch()
    while options.peer.exists():
        if (options.peer / "step").exists():
            step(torch.randint(shape.vocab, (options.batch, options.seq + 1)))
            (options.peer / "step").unlink()
        time.sleep(0.02)


def wait(is_done: Callable[[], bool], seconds: float = float("inf")) -> float:
    """Return how long that took."""
    start = time.perf_counter()
    while not is_done() and time.perf_counter() - start < seconds:
        time.sleep(0.02)
    return time.perf_counter() - start


@contextlib.contextmanager
def paused(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def descendant(argument: str) -> psutil.Process:
    """Not the launcher that weighs it."""
    return next(
        p for p in psutil.Process().children(recursive=True) if argument in p.cmdline() and "-S" not in p.cmdline()
    )


def take_turns(run: Path, steps: int, mail: Path, is_over: Callable[[], bool], share: float) -> tuple[float, float]:
    """Return the seconds of the peer's step, and those of them within our last. Our turns are `share` times its."""

    def has_taken(count: int) -> bool:
        return is_over() or ((run / "metrics.jsonl").exists() and len(step_rows(run)) >= count)

    while not has_taken(steps - 1):
        time.sleep(0.5)
    time.sleep(TURN_S)  # the last step has surely begun
    if is_over():
        return 0.0, 0.0
    ours, peer, asked, within = descendant(str(run)), descendant(str(mail)), mail / "step", 0.0
    asked.touch()
    while asked.exists() and not has_taken(steps):
        with paused(ours):
            within += wait(lambda: not asked.exists(), TURN_S)
        with paused(peer):
            wait(lambda: has_taken(steps), share * TURN_S)
    with paused(ours):
        return within + wait(lambda: not asked.exists()), within


def compare(options: argparse.Namespace, run: str, mail: Path, threads: ThreadPoolExecutor) -> str:
    recipe = {f"--{name}": getattr(options, name) for name in ("model", "batch", "seq", "steps")}
    recipe |= {
        "--optimizer": "adamw",
        "--eval-every": options.steps,
        "--eval-tokens": options.seq,
        "--save-every": 0,
    } | dict(itertools.pairwise(run.split()))
    flags = [f"{name}={value}" for name, value in recipe.items() if name.startswith("--") and name not in run.split()]
    tokens, peer_tokens = (int(batch) * options.seq for batch in (recipe["--batch"], options.batch))
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        running = threads.submit(shoestring, "train", options.data, *flags, *run.split(), "--out", folder)
        share = max(1.0, tokens / peer_tokens / 2)
        peer_s, paused_s = take_turns(Path(folder), options.steps, mail, running.done, share)
        ours, last = running.result(), step_rows(Path(folder))[-1]
    print(ours.stderr, file=sys.stderr)
    speed, peer_speed = tokens / (step_s := last["step_s"] - paused_s), peer_tokens / peer_s
    peak, ratio = ours.peak_bytes / 1e9, speed / peer_speed
    return f"| `{run}` | {peak:.3f} | {step_s:.0f} | {speed:.1f} | {peer_speed:.1f} | {ratio:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="text to train on")
    parser.add_argument("--model", default="1b")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="the third is the first to read optimizer state")
    parser.add_argument(
        "--runs",
        nargs="+",
        default=[
            "--batch 16 --memory 1.9GB",
            "--batch 16 --ternary --memory 1.9GB",
            "--precision fp32 --memory 1.9GB",
            "--precision fp32 --memory 1GB",
        ],
        help="Shoestring's flags for each row. They may raise the batch; the peer's has no room to grow.",
    )
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(options)
        return
    print("| Flags | Peak (GB) | Step (s) | Tokens/s | transformers' | Against it |\n|---|---|---|---|---|---|")
    with ThreadPoolExecutor(2) as threads, tempfile.TemporaryDirectory() as mail:
        peer = threads.submit(weigh, sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer", mail)
        wait(lambda: Path(mail, "ready").exists() or peer.done())
        for run in () if peer.done() else options.runs:
            print(compare(options, run, Path(mail), threads), flush=True)
    print(f"\ntransformers peaked at {peer.result().peak_bytes / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
