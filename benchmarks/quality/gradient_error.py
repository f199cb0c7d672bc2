"""How far the first gradient of a classifier is from float32's, in each integer precision.

The error of a weight is the length of the difference over the length of float32's gradient.
"""

import argparse
import statistics
import tempfile
from unittest import mock

import torch

import shoestring
from shoestring.engine.step import Engine


def first_gradients(data: str, model: str, precision: str) -> dict[str, torch.Tensor]:
    found = {}
    update = Engine.update

    def keep(engine: Engine, *arguments: object, **options: object) -> None:
        for weight in engine.model.trained:
            tiles = [engine.store.read(weight.gradient, rows) for rows in weight.spec.tiles]
            found[weight.spec.name] = torch.cat(tiles)
        update(engine, *arguments, **options)

    with mock.patch.object(Engine, "update", keep), tempfile.TemporaryDirectory(dir=".") as folder:
        brief = {"steps": 1, "eval_every": 0, "compare": False}
        shoestring.train(data, model=model, objective="classify", batch=16, precision=precision, out=folder, **brief)
    # A softmax ignores the keys' bias, so its gradient is rounding alone.
    return {name: each for name, each in found.items() if not name.endswith("key.bias") and each.any()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CSV of a text and a label")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    print("| Model | Precision | Median error | Worst |\n|---|---|---|---|")
    for model in options.models:
        exact = first_gradients(options.data, model, "fp32")
        for precision in ("int", "int8"):
            found = first_gradients(options.data, model, precision)
            errors = [float((found[name] - each).norm() / each.norm()) for name, each in exact.items()]
            print(f"| {model} | {precision} | {statistics.median(errors):.1%} | {max(errors):.1%} |", flush=True)


if __name__ == "__main__":
    main()
