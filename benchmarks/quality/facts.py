"""A table of facts with default settings, scored on other people's wordings beside two lookups that need no training.

TABLE and REWORDED have a question and its answer in each row. UNANSWERED has questions that the table does not answer.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from support.weigh import shoestring

from shoestring import load

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
COLUMNS = [
    "Seed",
    "Reworded",
    "Taught",
    "Declined",
    "`unseen`",
    "`lookup`",
    "Everyday right",
    "Of those before",
    "Seconds",
    "Peak (MB)",
]


def rows_of(path: str) -> list[list[str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


@torch.no_grad()
def embedded(texts: list[str]) -> torch.Tensor:
    inputs = transformers.AutoTokenizer.from_pretrained(ENCODER)(texts, padding=True, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(ENCODER)(**inputs).last_hidden_state
    return torch.nn.functional.normalize((hidden * inputs["attention_mask"][..., None]).sum(1))


def print_lookups(table: list[list[str]], reworded: list[list[str]]) -> None:
    known, asked = ([row[0] for row in rows] for rows in (table, reworded))
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    similarities = {
        "TF-IDF": (vectorizer.fit_transform(known) @ vectorizer.transform(asked).T).toarray(),
        ENCODER: (embedded(known) @ embedded(asked).T).numpy(),
    }
    print("| Lookup | Reworded |\n|---|---|")
    for name, each in similarities.items():
        right = sum(table[nearest][1] == row[1] for nearest, row in zip(each.argmax(0), reworded, strict=True))
        print(f"| {name} | {right} of {len(reworded)} |")


def measure(options: argparse.Namespace, seed: int, run: Path) -> list[object]:
    flags = [f"--model={options.model}", "--lora=16", "--memory=900MB", f"--seed={seed}", *options.flags.split()]
    weighed = shoestring("train", options.written or options.table, *flags, "--out", run)
    comparison = json.loads((run / "comparison.json").read_text(encoding="utf-8"))
    decline = json.loads((run / "run.json").read_text(encoding="utf-8"))["recipe"].get("decline")
    unanswered = [[row[0], decline] for row in rows_of(options.unanswered)] if options.unanswered else []
    counts = []
    with load(run, base_bits=8) as model:
        for rows in (rows_of(options.reworded), rows_of(options.table), unanswered):
            answers = model.predict([row[0] for row in rows], max_tokens=64)
            counts.append(
                f"{sum(a.text.strip() == row[1] for a, row in zip(answers, rows, strict=True))} of {len(rows)}"
            )
    known = [answer for answer in comparison["everyday"] if answer["was_right"]]
    kept = f"{sum(answer['is_right'] for answer in known)} of {len(known)}"
    right = sum(answer["is_right"] for answer in comparison["everyday"])
    own = [f"{comparison['scores'][name] or 0:.0%}" for name in ("unseen", "lookup")]
    return [seed, *counts, *own, right, kept, round(weighed.seconds), round(weighed.peak_bytes / 1e6)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("reworded")
    parser.add_argument("unanswered", nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--written", help="to train on: the file that `synth` wrote from TABLE")
    parser.add_argument("--flags", default="", help="for `shoestring train`")
    parser.add_argument("--out", type=Path, help="a folder to keep the runs in")
    options = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    with tempfile.TemporaryDirectory() as folder:
        for seed in options.seeds:
            row = measure(options, seed, (options.out or Path(folder)) / f"seed-{seed}")
            print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
    print_lookups(rows_of(options.table), rows_of(options.reworded))


if __name__ == "__main__":
    main()
