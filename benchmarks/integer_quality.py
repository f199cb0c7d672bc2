"""Validation loss in integer arithmetic and in float32, dense and ternary, over three seeds."""

import argparse
import itertools
import statistics

from sweep import final_losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--model", default="1m")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--optimizer", default="muon")
    parser.add_argument("--warmup", type=int)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int", "int8"])
    options = parser.parse_args()
    kinds = list(itertools.product((False, True), options.precisions))
    settings = {name: value for name, value in vars(options).items() if name != "precisions" and value is not None}
    losses = final_losses(
        settings | {"ternary": ternary, "precision": precision, "seed": seed}
        for ternary, precision in kinds
        for seed in range(3)
    )
    print("| Weights | Precision | Seeds 0, 1, 2 | Mean |\n|---|---|---|---|")
    for ternary, precision in kinds:
        three = list(itertools.islice(losses, 3))
        shown = f"{', '.join(f'{loss:.3f}' for loss in three)} | {statistics.mean(three):.3f}"
        print(f"| {'ternary' if ternary else 'dense'} | `{precision}` | {shown} |", flush=True)


if __name__ == "__main__":
    main()
