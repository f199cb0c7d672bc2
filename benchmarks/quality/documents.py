"""From articles, through `synth` and `train`, to answers to people's questions without the text.

DOCUMENTS has articles/ and questions.csv. An answer is right if it holds the expected words. The work is kept in
OUT, so the same command goes on after a stop, and another --model takes the questions that are already written.
"""

import argparse
import csv
import json
import re
import statistics
import string
from pathlib import Path

from support.weigh import shoestring

from shoestring import load

# Chosen before the recipe, which was made on other articles.
ARTICLES = ("amazon_rainforest.md", "huguenot.md", "normans.md", "scottish_parliament.md")
ANSWER_TOKENS = 96


def words(text: str) -> str:
    """As SQuAD's scorer normalises an answer."""
    plain = "".join(" " if each in string.punctuation else each for each in text.lower())
    return " " + " ".join(re.sub(r"\b(a|an|the)\b", " ", plain).split()) + " "


def scored(model: str | Path, prompts: list[str], rows: list[dict[str, str]]) -> str:
    """The cells for the number right, and for the words in an answer."""
    with load(model, base_bits=8) as loaded:
        answers = [each.text for each in loaded.predict(prompts, max_tokens=ANSWER_TOKENS)]
    right = sum(words(row["Answer"]) in words(answer) for answer, row in zip(answers, rows, strict=True))
    return f"{right} | {statistics.fmean(len(answer.split()) for answer in answers):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--articles", nargs="*", default=ARTICLES)
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    paths = {name: options.documents / "articles" / name for name in options.articles}
    with (options.documents / "questions.csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["Article"] in paths]
    paragraphs = {name: path.read_text("utf-8").strip().split("\n\n") for name, path in paths.items()}

    written = options.out / "questions.jsonl"
    run = options.out / Path(options.model).name
    writing = shoestring("synth", *paths.values(), "--writer", options.writer, "--out", written)
    training = shoestring("train", written, "--model", options.model, "--lora=16", "--out", run)
    print("| Command | Seconds | Peak (MB) |\n|---|---|---|")
    for name, each in (("synth", writing), ("train", training)):
        print(f"| {name} | {each.seconds:.0f} | {each.peak_bytes / 1e6:.0f} |")

    questions = [row["Question"] for row in rows]
    open_book = [f"{paragraphs[row['Article']][int(row['Paragraph'])]}\n\n{row['Question']}" for row in rows]
    print(f"\n| {options.model} | Right, of {len(rows)} | Words in an answer |\n|---|---|---|")
    print(f"| Tuned | {scored(run, questions, rows)} |", flush=True)
    print(f"| Untuned, with the right paragraph | {scored(options.model, open_book, rows)} |")
    print(f"\nThe run's own scores: {json.loads((run / 'comparison.json').read_text('utf-8'))['scores']}")


if __name__ == "__main__":
    main()
