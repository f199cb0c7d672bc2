"""The time that `plan` forecasts, against that of the whole `train` command, on six unlike jobs."""

import argparse
import json
import tempfile
from pathlib import Path

from support.weigh import cpu_name, shoestring, step_rows

CHAT_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct --lora 16"
ENCODER = "--model sentence-transformers/all-MiniLM-L6-v2"
JOBS = [
    ("book", "--model 6m --batch 8 --seq 256 --steps 60"),
    ("book", "--model 30m --ternary --batch 8 --seq 256 --steps 20 --memory 700MB"),
    ("gsm8k", f"{CHAT_MODEL} --steps 6"),
    ("table", f"{CHAT_MODEL} --augment 6"),
    ("labelled", f"{ENCODER} --objective classify --steps 150"),
    ("pairs", f"{CHAT_MODEL} --objective dpo --steps 16"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in dict(JOBS):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(JOBS)), help="jobs, counted from 0")
    options = parser.parse_args()
    print(cpu_name())
    print("| Data | Settings | Planned (s) | Real | Error | Planned for the steps | Real |\n" + "|---" * 7 + "|")
    for data, settings in (JOBS[number] for number in options.only):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            path = getattr(options, data)
            arguments = [path, *settings.split(), "--out", Path(folder, "run")]
            plan = json.loads(shoestring("plan", *arguments, "--json").stdout)
            seconds = shoestring("train", *arguments).seconds
            steps_s = sum(row["step_s"] for row in step_rows(Path(folder, "run")))
        whole = f"{plan['seconds']:.0f} | {seconds:.0f} | {plan['seconds'] / seconds - 1:+.0%}"
        steps = f"{plan['seconds_by_part']['steps']:.0f} | {steps_s:.0f}"
        print(f"| {path.name} | `{settings}` | {whole} | {steps} |", flush=True)


if __name__ == "__main__":
    main()
