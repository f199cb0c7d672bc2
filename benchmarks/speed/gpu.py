"""Whole AdamW steps on a GPU, beside transformers in the same mixed precision, eager and compiled."""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import torch
from support.weigh import shoestring

from benchmarks.peer import transformers_step
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.models.config import ModelConfig
from shoestring.planning import devices
from shoestring.planning.rates import seconds_per_call
from shoestring.settings.presets import PRESETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="135m", choices=PRESETS)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=512)
    options = parser.parse_args()
    if (device := devices.found()) == "cpu":
        raise SystemExit("torch finds no GPU.")
    recipe = [f"--{name}={value}" for name, value in vars(options).items()] + [
        "--optimizer=adamw",
        f"--device={device}",
    ]
    with tempfile.TemporaryDirectory() as cache:
        ours = [
            json.loads(shoestring("benchmark", *recipe, "--cache", Path(cache), flag, "--json").stdout)
            for flag in ("--no-compile", "--compile")
        ]
    shape, dtype = PRESETS[options.model].shape, ARITHMETICS[ours[0]["precision"]].dtype
    ids = torch.randint(shape.vocab, (options.batch, options.seq + 1))
    print(f"{ours[0]['device']}, {ours[0]['precision']}\n")
    print("| | transformers, tokens/s | Shoestring | Ratio |\n|---|---|---|---|")
    for compiled, own in zip((False, True), ours, strict=True):
        step = transformers_step(ModelConfig(shape, options.seq), compiled=compiled, device=device, dtype=dtype)
        speed = options.batch * options.seq / seconds_per_call(functools.partial(step, ids), 10)
        figures = f"{speed:,.0f} | {own['tokens_per_s']:,.0f} | {own['tokens_per_s'] / speed:.2f}"
        print(f"| {'compiled' if compiled else 'eager'} | {figures} |")
        del step


if __name__ == "__main__":
    main()
