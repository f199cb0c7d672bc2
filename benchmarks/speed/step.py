"""Whole training steps (forward, backward, clipping, AdamW) beside transformers: its Llama, and its BitNet layers.

Each contender lives in its own process, and they take turns, so that the machine's noise falls on all alike.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from shoestring.data.sampling.batches import Batch, Sample
from shoestring.engine.step import Engine
from shoestring.kernels.library import kernel
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.planning.budget import baseline_rss_bytes
from shoestring.planning.plan import Job
from shoestring.planning.planner import fastest_within
from shoestring.planning.precision import fastest_precision
from shoestring.settings.presets import PRESETS
from shoestring.settings.run_config import OptimizerConfig
from shoestring.store.store import Store
from shoestring.system import machine

PEERS = ("eager", "compiled")


def shoestring_step(config: ModelConfig, batch: int) -> Callable[[torch.Tensor], float]:
    job, baseline_rss = (
        Job(
            build_model(config, fastest_precision(ternary=config.ternary)),
            OptimizerConfig("adamw"),
            batch,
            config.context,
        ),
        baseline_rss_bytes(config.shape.width),
    )
    candidate = fastest_within(job, machine.default_budget() - baseline_rss, None)
    assert candidate is not None
    engine, counts = Engine(job, Store(), candidate.plan(baseline_rss)), iter(range(1, 10**6))
    engine.initialise(seed=0)
    return lambda ids: (
        engine.step(Batch(map(Sample.of, ids.numpy())), count=next(counts), lr=3e-4, decay=0.01, clip=1.0).loss
    )


def serve(name: str, kind: str, options: argparse.Namespace, connection: Connection) -> None:
    shape = PRESETS[options.model].shape
    config = ModelConfig(shape, options.seq, ternary=kind == "ternary")
    if name in PEERS:
        from benchmarks.peer import transformers_step

        step = transformers_step(config, compiled=name == "compiled")
    else:
        step = shoestring_step(config, options.batch)
    while connection.recv():
        ids = torch.randint(shape.vocab, (options.batch, options.seq + 1))
        start = time.perf_counter()
        step(ids)
        connection.send(time.perf_counter() - start)


def race(kind: str, options: argparse.Namespace) -> dict[str, list[float]]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in (*PEERS, "ours"):
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(name, kind, options, theirs)).start()
        theirs.close()
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    for _ in range(2 + options.rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            seconds[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {name: times[2:] for name, times in seconds.items()}  # two were to warm up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="30m", choices=PRESETS)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"{kernel()} kernels, {torch.get_num_threads()} threads\n")
    print("| Model | Eager (s) | Compiled (s) | Shoestring (s) | Against the faster |\n|---|---|---|---|---|")
    for kind in ("dense", "ternary"):
        seconds = race(kind, options)
        ratio = min(
            statistics.median(p / t for p, t in zip(seconds[peer], seconds["ours"], strict=True)) for peer in PEERS
        )
        medians = " | ".join(f"{statistics.median(times):.2f}" for times in seconds.values())
        print(f"| `{options.model}` {kind}, {options.batch} x {options.seq} | {medians} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
