"""Run a benchmark from the repository's root, as in `python -m benchmarks.speed.lora --help`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the package `support`
