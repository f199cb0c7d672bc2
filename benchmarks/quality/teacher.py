"""A float model turned ternary, with itself as teacher and without, at equal steps."""

import argparse

from benchmarks.sweep import final_losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    recipe = vars(options) | {"ternary": True, "batch": 4, "seq": 128, "ternary_ramp": 5, "eval_tokens": 8192}
    without, taught = final_losses([recipe, recipe | {"teacher": options.model}])
    print(f"Validation loss: {without:.3f} without a teacher, {taught:.3f} with.")


if __name__ == "__main__":
    main()
