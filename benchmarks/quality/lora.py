"""Does a packed base cost quality? Whole LoRA runs on it and on the float base, with several seeds.

Every adapter is scored on the float base, on examples that no run has seen.
"""

import argparse
import json
import statistics
import tempfile

from support.weigh import AS_WRITTEN, cpu_name, shoestring


def held_out_loss(options: argparse.Namespace, seed: int, base_bits: int) -> float:
    recipe = [f"--model={options.model}", "--lora=16", "--batch=8", f"--steps={options.steps}", f"--seed={seed}"]
    recipe += ["--lr=0.00063", "--hold-out=0.05", "--no-compare"]
    recipe += [f"--base-bits={base_bits}", "--precision=fp32", "--eval-every=0"]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        shoestring("train", options.train, *recipe, *AS_WRITTEN, "--out", folder)
        scored = shoestring("eval", folder, options.test, f"--eval-tokens={options.eval_tokens}", "--json")
    return json.loads(scored.stdout)["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--base-bits", type=int, nargs="+", default=[32, 8])
    parser.add_argument("--eval-tokens", type=int, default=12_000)
    options = parser.parse_args()
    before = shoestring("eval", options.model, options.test, f"--eval-tokens={options.eval_tokens}", "--json")
    print(f"{options.model} on {cpu_name()}; {json.loads(before.stdout)['loss']:.4f} before tuning")
    print("| Base bits | Loss of each seed | Mean |\n|---|---|---|")
    for bits in options.base_bits:
        losses = [held_out_loss(options, seed, bits) for seed in range(options.seeds)]
        print(f"| {bits} | {', '.join(f'{loss:.4f}' for loss in losses)} | {statistics.mean(losses):.4f} |", flush=True)


if __name__ == "__main__":
    main()
