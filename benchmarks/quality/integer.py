"""Validation loss in integer arithmetic and in float32, dense and ternary, and with 8-bit latent weights."""

import argparse
import itertools
import statistics
from pathlib import Path

from benchmarks.sweep import final_losses

WEIGHTS = {"dense": {}, "ternary": {"ternary": True}, "latent8": {"ternary": True, "weight_bits": 8}}
KINDS = [f"{weights}:{precision}" for weights in ("dense", "ternary") for precision in ("fp32", "int", "int8")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--model", default="1m")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--optimizer", default="muon")
    parser.add_argument("--state-bits", type=int)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--warmup", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", default=KINDS, help=f"WEIGHTS:PRECISION, of {', '.join(WEIGHTS)}")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, so that the same command goes on with them")
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    seeds = given.pop("seeds")
    kinds = [kind.split(":") for kind in given.pop("kinds")]
    keep = given.pop("keep", None)
    runs = (
        given | WEIGHTS[weights] | {"precision": precision, "seed": seed}
        for weights, precision in kinds
        for seed in range(seeds)
    )
    losses = final_losses(runs, keep)
    print("| Weights | Precision | Each seed | Mean |\n|---|---|---|---|")
    for weights, precision in kinds:
        found = list(itertools.islice(losses, seeds))
        shown = f"{', '.join(f'{loss:.3f}' for loss in found)} | {statistics.mean(found):.3f}"
        print(f"| {weights} | `{precision}` | {shown} |", flush=True)


if __name__ == "__main__":
    main()
