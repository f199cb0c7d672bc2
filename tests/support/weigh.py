"""Runs a command and weighs it from outside: the kernel's own record of its peak resident memory."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# For a comparison with a peer that trains on the rows as they are, and on nothing else.
AS_WRITTEN = ("--augment=0", "--replay=0")


class Weighed(NamedTuple):
    code: int
    peak_bytes: int
    seconds: float
    stdout: str
    stderr: str


def weigh(*command: object, check: bool = True) -> Weighed:
    # Through a small launcher, because a child's record starts at the size of its parent.
    launcher = subprocess.run([sys.executable, "-S", __file__, *map(str, command)], capture_output=True, check=True)
    result = Weighed(*json.loads(launcher.stdout))
    if check and result.code:
        raise RuntimeError(f"exit code {result.code}:\n{result.stderr}")
    return result


def shoestring(*arguments: object, check: bool = True) -> Weighed:
    return weigh(sys.executable, "-m", "shoestring", *arguments, check=check)


def cpu_name() -> str:
    """With the kernels that Shoestring uses on it."""
    found = json.loads(shoestring("hardware", "--json").stdout)
    return f"{found['cpu']} ({found['kernel']})"


def step_rows(run: Path) -> list[dict[str, float]]:
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "loss" in row]


if __name__ == "__main__":
    start = time.perf_counter()
    child = subprocess.run(sys.argv[1:], capture_output=True, text=True, errors="replace")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    json.dump([child.returncode, peak, time.perf_counter() - start, child.stdout, child.stderr], sys.stdout)
