"""Whether preference tuning keeps the answers of a run that knows a table. Each rejected answer adds a rude ending."""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from support.weigh import shoestring

RUDE = ", I guess. Look it up yourself."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a fine-tune on the table")
    parser.add_argument("table", nargs="?", default="examples/faq.csv")
    parser.add_argument("--objectives", nargs="+", default=["dpo", "orpo", "kto"])
    options = parser.parse_args()
    with open(options.table, newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))[1:]
    pairs = [{"prompt": question, "chosen": answer, "rejected": answer.rstrip(".") + RUDE} for question, answer in rows]
    print("| Objective | Right before | Right after | Prefers the chosen | Everyday kept |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "pairs.jsonl")).write_text("\n".join(map(json.dumps, pairs)), encoding="utf-8")
        for objective in options.objectives:
            run = Path(folder, objective)
            shoestring("train", data, "--from", options.run, f"--objective={objective}", "--out", run)
            shoestring("report", run)  # which asks every question
            comparison = json.loads((run / "comparison.json").read_text(encoding="utf-8"))
            before, after = (sum(answer[key] for answer in comparison["answers"]) for key in ("was_right", "is_right"))
            preferred = json.loads(shoestring("eval", run, data, "--json").stdout)["accuracy"]
            known = [answer for answer in comparison["everyday"] if answer["was_right"]]
            kept = f"{sum(answer['is_right'] for answer in known)} of {len(known)}"
            print(f"| {objective} | {before} | {after} | {preferred:.0%} | {kept} |", flush=True)


if __name__ == "__main__":
    main()
