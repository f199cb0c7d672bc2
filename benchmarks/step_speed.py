"""Whole training steps (forward, backward, clipping, AdamW) beside transformers.

Each contender lives in its own process, and they take turns, so that the machine's noise falls on all alike.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from shoestring.data.batches import Batch, Sample
from shoestring.engine import machine
from shoestring.engine.plan import Job
from shoestring.engine.planner import fastest_within
from shoestring.engine.step import Engine
from shoestring.kernels.library import kernel
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.settings.presets import PRESETS
from shoestring.settings.recipe import Updating
from shoestring.store.store import Store

CONTENDERS = ("transformers, float32", "transformers, BitNet layers", "Shoestring, dense", "Shoestring, ternary")


def shoestring_step(config: ModelConfig, batch: int) -> Callable[[torch.Tensor], float]:
    job, floor = (
        Job(build_model(config, "int"), Updating("adamw"), batch, config.context),
        machine.floor_bytes(config.shape.width),
    )
    candidate = fastest_within(job, machine.default_budget() - floor, None)
    assert candidate is not None
    engine, counts = Engine(job, Store(), candidate.plan(floor)), iter(range(1, 10**6))
    engine.initialise(seed=0)
    return lambda ids: (
        engine.step(Batch(map(Sample.of, ids.numpy())), count=next(counts), lr=3e-4, decay=0.01, clip=1.0).loss
    )


def serve(name: str, options: argparse.Namespace, connection: Connection) -> None:
    shape = PRESETS[options.model].shape
    config = ModelConfig(shape, options.seq, ternary=name.endswith(("ternary", "BitNet layers")))
    if name.startswith("transformers"):
        from peer import transformers_step

        step = transformers_step(config)
    else:
        step = shoestring_step(config, options.batch)
    while connection.recv():
        ids = torch.randint(shape.vocab, (options.batch, options.seq + 1))
        start = time.perf_counter()
        step(ids)
        connection.send(time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="30m", choices=PRESETS)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in CONTENDERS:
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(name, options, theirs), daemon=True).start()
        theirs.close()
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for turn in range(-2, options.rounds):  # two to warm up
        for name, pipe in pipes.items():
            pipe.send(True)
            taken = pipe.recv()
            if turn >= 0:
                seconds[name].append(taken)
    for pipe in pipes.values():
        pipe.send(False)
    print(f"{options.model}, {options.batch} x {options.seq}, {kernel()} kernels, {torch.get_num_threads()} threads\n")
    print("| Trainer | Step (s) | Tokens/s | Against float32 | Against BitNet layers |\n|---|---|---|---|---|")
    for name, times in seconds.items():
        ratios = [
            statistics.median(p / t for p, t in zip(seconds[peer], times, strict=True)) for peer in CONTENDERS[:2]
        ]
        median, tokens = statistics.median(times), options.batch * options.seq
        print(f"| {name} | {median:.2f} | {tokens / median:,.0f} | {ratios[0]:.2f} | {ratios[1]:.2f} |")


if __name__ == "__main__":
    main()
