"""The sweep behind the defaults of fine-tuning. Each variant is a run, given as flags, such as "--lora 16 --lr 0.002".

facts: examples/faq.csv, scored on its own rows. tasks and gsm8k: the first rows of DATA, scored on those of TEST.
"""

import argparse
import json
import tempfile
from pathlib import Path

from support.weigh import AS_WRITTEN, shoestring, step_rows

import shoestring as library
from benchmarks.sweeps.invented_facts import TABLES, write_table

FAQ = Path(__file__).parents[2] / "examples" / "faq.csv"
GENERAL = Path(__file__).with_name("general_questions.jsonl")  # model-written


def first_rows(source: str, count: int, path: Path) -> Path:
    path.write_text("".join(Path(source).read_text(encoding="utf-8").splitlines(True)[:count]), encoding="utf-8")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="JSONL. Default: the facts")
    parser.add_argument("--facts", choices=TABLES, help="others than those of examples/faq.csv")
    parser.add_argument("--test")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--test-rows", type=int, default=200)
    parser.add_argument("--no-answers", action="store_true", help="score the loss alone")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--variants", nargs="+", required=True)
    options = parser.parse_args()
    threads = [f"--threads={options.threads}"] if options.threads else []
    with library.load(options.model, threads=options.threads) as base:
        general_loss = base.evaluate(GENERAL).loss
    print(f"{options.model}\n| Flags | Steps | Exact match | Valid JSON | Loss | Drift |\n|---|---|---|---|---|---|")
    for variant in options.variants:
        with tempfile.TemporaryDirectory(dir=".") as name:
            folder = Path(name)
            data = test = write_table(options.facts, folder / "facts.csv") if options.facts else FAQ
            if options.data:
                data = first_rows(options.data, options.rows, folder / "train.jsonl")
                test = first_rows(options.test, options.test_rows, folder / "test.jsonl")
            run = folder / "run"
            flags = [
                f"--model={options.model}",
                "--hold-out=0",
                "--eval-every=0",
                "--no-compare",
                *AS_WRITTEN,
                *variant.split(),
                *threads,
            ]
            shoestring("train", data, *flags, "--out", run)
            steps = len(step_rows(run))
            answering = [] if options.no_answers else ["--generate", "--max-tokens=100"]
            scores = json.loads(shoestring("eval", run, test, *answering, *threads, "--json").stdout)
            with library.load(run, threads=options.threads) as tuned:
                drift = tuned.evaluate(GENERAL).loss - general_loss
        shares = " | ".join(f"{scores[key]:.1%}" if key in scores else "" for key in ("exact_match", "valid_json"))
        print(f"| `{variant}` | {steps} | {shares} | {scores['loss']:.4f} | {drift:.2f} |", flush=True)


if __name__ == "__main__":
    main()
