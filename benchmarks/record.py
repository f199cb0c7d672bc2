"""Run a benchmark, and write what it prints to benchmarks/results/NAME.json with the CPU, versions and date.

For example: python -m benchmarks.record lora-360m speed.lora gsm8k.jsonl
"""

import argparse
import datetime
import importlib.metadata
import itertools
import json
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from support.weigh import cpu_name

RESULTS = Path(__file__).parent / "results"
PACKAGES = ("shoestring", "torch", "transformers", "peft", "trl")


def split_output(lines: list[str]) -> dict[str, list]:
    """The Markdown tables among the lines, each as rows of cells with the header first, and the other text."""
    tables = []
    text = []
    for is_table, group in itertools.groupby(lines, key=lambda line: line.startswith("|")):
        if is_table:
            rows = [row.strip()[1:-1] for row in group if not row.startswith("|---")]
            tables.append([[cell.strip() for cell in row.split("|")] for row in rows])
        else:
            text += filter(None, group)
    return {"tables": tables, "text": text}


def printed_lines(module: str, arguments: list[str]) -> list[str]:
    """Show the benchmark's output as it comes. If it fails, exit with its code."""
    lines = []
    command = [sys.executable, "-u", "-m", module, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    if process.returncode:
        sys.exit(process.returncode)
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the result, which replaces an earlier one")
    parser.add_argument("benchmark", help="such as speed.lora")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    module = f"benchmarks.{options.benchmark}"
    # Absolute paths mean nothing on another machine.
    shown = [Path(word).name if Path(word).is_absolute() else word for word in options.arguments]
    result = {
        "source": "The script's own output.",
        "command": shlex.join(["python", "-m", module, *shown]),
        "cpu": cpu_name(),
        "versions": {"python": platform.python_version()} | {p: importlib.metadata.version(p) for p in PACKAGES},
        "date": datetime.date.today().isoformat(),
    }
    result |= split_output(printed_lines(module, options.arguments))
    (RESULTS / f"{options.name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
