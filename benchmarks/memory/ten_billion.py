"""Three steps of the 10b model in a small budget: its losses, time, memory and disk."""

import argparse
import contextlib
import tempfile
import threading
from pathlib import Path

from support.weigh import cpu_name, shoestring, step_rows

RECIPE = "--model 10b --ternary --weight-bits 8 --optimizer apollo-mini --state-bits 8 --memory 1.9GB"
LENGTH = "--batch 1 --seq 256 --steps 3 --lr 0.00001 --schedule constant --eval-every 0 --save-every 0"


def disk_bytes(folder: Path) -> int:
    """A file with several names counts once."""
    blocks = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            found = path.stat()
            blocks[found.st_ino] = found.st_blocks
    return 512 * sum(blocks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="text to train on")
    parser.add_argument("--flags", default="")
    options = parser.parse_args()
    sizes, done = [0], threading.Event()

    def watch_disk(folder: Path) -> None:
        while not done.wait(1):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(disk_bytes(folder))

    with tempfile.TemporaryDirectory(dir=".") as folder:
        threading.Thread(target=watch_disk, args=[Path(folder)], daemon=True).start()
        result = shoestring("train", options.data, *f"{RECIPE} {LENGTH} {options.flags}".split(), "--out", folder)
        done.set()
        print(f"{result.stderr}\nOn {cpu_name()}")
        print(f"Peak {result.peak_bytes / 1e9:.3f} GB; disk {max(sizes) / 1e9:.1f} GB; {result.seconds:.0f} s.")
        for row in step_rows(Path(folder)):
            print(f"Step {row['step']}: loss {row['loss']:.3f}, {row['step_s']:.0f} s")


if __name__ == "__main__":
    main()
