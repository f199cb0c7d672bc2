"""What `plan` forecasts against what `train` then does, over shapes, lengths and budgets.

The 135m rows also give speed against budget, drawn as bars.
"""

import argparse
import json
import re
import shutil
import statistics
import tempfile
from pathlib import Path

from support.weigh import shoestring, step_rows

CURVE = "--model 135m --batch 2 --seq 256"
GRID = [
    ("--model 1m --ternary --batch 16 --seq 128", "1GB", 20),
    ("--model 6m --batch 2 --seq 2048", "least", 3),
    ("--model 6m --ternary --batch 1 --seq 4096", "1GB", 3),
    ("--model 30m --ternary --batch 8 --seq 256", "600MB", 4),
    ("--model 30m --batch 2 --seq 1024 --optimizer muon", "1GB", 3),
    ("--model 500m --layers 2 --batch 1 --seq 2048", "900MB", 3),
    *((CURVE, budget, 4) for budget in ("least", "800MB", "1.5GB", "2.5GB", "4GB")),
]


def least_budget(arguments: list[str]) -> tuple[str, float]:
    refusal = shoestring("train", *arguments, "--memory", "50MB", check=False)
    return re.findall(r"Give --memory (\w+)", refusal.stderr)[0], refusal.seconds


def forecast(arguments: list[str], budget: str) -> dict[str, float]:
    return json.loads(shoestring("plan", *arguments, "--memory", budget, "--json").stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a text file")
    parser.add_argument("--only", default="", help="run the rows whose settings contain this")
    options, curve = parser.parse_args(), {}
    print("| Settings | Budget | Planned peak (MB) | Real | Planned tokens/s | Real |\n|---|---|---|---|---|---|")
    for settings, budget, steps in (row for row in GRID if options.only in row[0]):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            run, note = Path(folder, "run"), ""
            arguments = [options.data, *settings.split(), "--steps", str(steps), "--out", str(run)]
            if budget == "least":
                budget, seconds = least_budget(arguments)
                note = f" (least; refusal in {seconds:.0f} s)"
            plan = forecast(arguments, budget)
            peak = shoestring("train", *arguments, "--memory", budget).peak_bytes
            rows = step_rows(run)
            shutil.rmtree(run)
            # The machine's speed drifts, so the forecast is taken on both sides of the run.
            plan["tokens_per_s"] = (plan["tokens_per_s"] + forecast(arguments, budget)["tokens_per_s"]) / 2
        # The third step is the first to read optimizer state from the disk.
        speed = rows[0]["tokens"] / statistics.mean(row["step_s"] for row in rows[2:])
        memory = f"{plan['peak_bytes'] / 1e6:.0f} | {peak / 1e6:.0f}" + " OVER" * (peak > plan["budget_bytes"])
        print(f"| `{settings}` | {budget}{note} | {memory} | {plan['tokens_per_s']:.0f} | {speed:.0f} |", flush=True)
        if settings == CURVE:
            curve[budget] = speed
    print()
    for budget, speed in curve.items():
        print(f"{budget:>6} {'#' * round(50 * speed / max(curve.values())):50} {speed:.0f} tokens/s")


if __name__ == "__main__":
    main()
