"""Validation loss against the learning rate, for each optimizer with dense and ternary weights."""

import argparse
import tempfile

import shoestring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--model", default="1m")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.002, 0.005, 0.012])
    options = parser.parse_args()
    print(f"| Run | {' | '.join(f'lr {rate:g}' for rate in options.rates)} |\n|{'---|' * (1 + len(options.rates))}")
    with tempfile.TemporaryDirectory() as folder:
        shared = {"model": options.model, "steps": options.steps, "batch": 16, "seq": 128, "cache": f"{folder}/cache"}
        shared |= {"eval_every": options.steps, "eval_tokens": 65536}
        for optimizer in ("adamw", "muon"):
            for kind in ("dense", "ternary"):
                recipe = {"optimizer": optimizer, "ternary": kind == "ternary", **shared}
                runs = (
                    shoestring.train(options.data, out=f"{folder}/{optimizer}-{kind}-{rate}", lr=rate, **recipe)
                    for rate in options.rates
                )
                print(f"| {optimizer}, {kind} | {' | '.join(f'{run.val_loss:.3f}' for run in runs)} |", flush=True)


if __name__ == "__main__":
    main()
