"""Validation loss against the learning rate, for each optimizer with dense and ternary weights."""

import argparse
import itertools

from benchmarks.sweep import final_losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--model", default="1m")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.002, 0.005, 0.012])
    shared = vars(parser.parse_args()) | {"batch": 16, "seq": 128, "init_std": 0.02}
    rates, kinds = shared.pop("rates"), list(itertools.product(("adamw", "muon"), ("dense", "ternary")))
    print(f"| Run | {' | '.join(f'lr {rate:g}' for rate in rates)} |\n|{'---|' * (1 + len(rates))}")
    losses = final_losses(
        shared
        | {"optimizer": optimizer, "ternary": kind == "ternary", "lr": rate}
        | ({"precision": "fp32"} if kind == "dense" else {})
        for optimizer, kind in kinds
        for rate in rates
    )
    for optimizer, kind in kinds:
        print(f"| {optimizer}, {kind} | {' | '.join(f'{next(losses):.3f}' for _ in rates)} |", flush=True)


if __name__ == "__main__":
    main()
