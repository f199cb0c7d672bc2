"""A writer labels 500 texts of ten intents, and a small encoder learns the job from those labels alone.

TRAIN and TEST have a text and its intent in each row. TRAIN's intents serve only to choose the texts.
"""

import argparse
import csv
import json
import random
import time
from pathlib import Path

from support.weigh import shoestring

from shoestring import load

INTENTS = 10
TEXTS = 500


def rows_of(path: Path) -> list[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return [[" ".join(text.split()), intent] for text, intent in list(csv.reader(file))[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--student", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tested", type=int, default=200, help="texts")
    options = parser.parse_args()
    rng = random.Random(0)
    intents = rng.sample(sorted({intent for _, intent in rows_of(options.train)}), INTENTS)
    options.out.mkdir(parents=True, exist_ok=True)

    def labelled(path: Path, count: int) -> tuple[list[list[str]], Path, float]:
        rows = rng.sample([row for row in rows_of(path) if row[1] in intents], count)
        texts, out = options.out / f"{path.stem}.txt", options.out / f"{path.stem}.jsonl"
        texts.write_text("\n".join(text for text, _ in rows), encoding="utf-8")
        weighed = shoestring("synth", texts, "--writer", options.writer, "--labels", ",".join(intents), "--out", out)
        return rows, out, weighed.seconds

    _, taught, seconds = labelled(options.train, TEXTS)
    tested, answered, _ = labelled(options.test, options.tested)
    shoestring("train", taught, "--model", options.student, "--out", options.out / "student")
    theirs = {row["prompt"]: row["completion"] for row in map(json.loads, answered.read_text("utf-8").splitlines())}
    began = time.monotonic()
    with load(options.out / "student") as student:
        ours = {
            text: each.label for (text, _), each in zip(tested, student.predict([t for t, _ in tested]), strict=True)
        }
    speeds = TEXTS / seconds, len(tested) / (time.monotonic() - began)
    print("| | Accuracy | Texts a second, with loading |\n|---|---|---|")
    for name, labels, speed in zip((options.writer, options.student), (theirs, ours), speeds, strict=True):
        print(
            f"| {name} | {sum(labels.get(text) == intent for text, intent in tested) / len(tested):.1%} | {speed:.1f} |"
        )


if __name__ == "__main__":
    main()
