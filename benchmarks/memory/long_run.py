"""Whether memory, open files or disk creep upward in a long run on disk that evaluates and saves as it goes."""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

RECIPE = "--model 6m --batch 2 --seq 128 --memory 380MB --eval-every 50 --eval-tokens 2048 --save-every 50"
PARTS = 5


class ReaderOptions(NamedTuple):
    resident_bytes: int
    open_files: int
    disk_bytes: int


def folder_bytes(folder: Path) -> int:
    """Hard links count once."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):  # the run removes files meanwhile
        for path in folder.rglob("*"):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="text to train on")
    parser.add_argument("--steps", type=int, default=1000)
    options, readings = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        flags = [*RECIPE.split(), "--steps", str(options.steps), "--out", folder]
        process = psutil.Popen([sys.executable, "-m", "shoestring", "train", options.data, *flags])
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                if Path(folder, "metrics.jsonl").exists():
                    readings.append(
                        ReaderOptions(process.memory_info().rss, process.num_fds(), folder_bytes(Path(folder)))
                    )
            time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    print("| Part of the run | Most memory (MB) | Open files | Disk (MB) |\n|---|---|---|---|")
    for part in range(PARTS):
        within = readings[part * len(readings) // PARTS : (part + 1) * len(readings) // PARTS]
        most = ReaderOptions(*map(max, zip(*within, strict=True)))
        print(f"| {part + 1} | {most.resident_bytes / 1e6:.1f} | {most.open_files} | {most.disk_bytes / 1e6:.0f} |")


if __name__ == "__main__":
    main()
