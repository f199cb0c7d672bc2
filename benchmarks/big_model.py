"""A model in a small budget, beside transformers in RAM with gradient checkpointing. Both are weighed from outside.

With the defaults it needs 21 GB of RAM for the peer and 20 GB of disk here, and takes half an hour on two cores.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from weigh import shoestring, step_rows, weigh


def run_peer(options: argparse.Namespace) -> None:
    import torch
    from peer import transformers_step

    from shoestring.models.config import ModelConfig
    from shoestring.settings.presets import PRESETS

    shape, seconds = PRESETS[options.model].shape, []
    step = transformers_step(ModelConfig(shape, options.seq), checkpointing=True)
    for _ in range(max(2, options.steps - 1)):  # it is steady from its second
        start = time.perf_counter()
        step(torch.randint(shape.vocab, (options.batch, options.seq + 1)))
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="text to train on")
    parser.add_argument("--model", default="1b")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=512)
    parser.add_argument(
        "--steps", type=int, default=3, help="counted from the third, the first to read optimizer state"
    )
    parser.add_argument(
        "--runs",
        nargs="+",
        default=["--precision fp32 --memory 1.9GB", "--precision fp32 --memory 1GB"],
        help="Shoestring's flags for each row. They may raise the batch; the peer's has no room to grow.",
    )
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(options)
        return
    tokens = options.batch * options.seq
    print("| Trainer | Peak (GB) | Step (s) | Of it waiting for the disk | Tokens/s | Against transformers |")
    print("|---|---|---|---|---|---|")
    peer = weigh(sys.executable, __file__, *sys.argv[1:], "--peer")
    peer_s = statistics.mean(json.loads(peer.stdout)[1:])
    print(f"| transformers | {peer.peak_bytes / 1e9:.2f} | {peer_s:.0f} | | {tokens / peer_s:.1f} | 1.00 |", flush=True)
    for run in options.runs:
        recipe = {f"--{name}": getattr(options, name) for name in ("model", "batch", "seq", "steps")}
        recipe |= {"--optimizer": "adamw", "--eval-tokens": options.seq}
        flags = [f"{name}={value}" for name, value in recipe.items() if name not in run.split()]
        with tempfile.TemporaryDirectory(dir=".") as folder:
            ours = shoestring("train", options.data, *flags, *run.split(), "--out", folder)
            rows = step_rows(Path(folder))
        steady = rows[min(2, len(rows) - 1) :]
        step_s, wait_s = (statistics.mean(row[name] for row in steady) for name in ("step_s", "disk_wait_s"))
        speed = rows[0]["tokens"] / step_s
        figures = f"{ours.peak_bytes / 1e9:.3f} | {step_s:.0f} | {wait_s:.0f} | {speed:.1f}"
        print(f"| `{run}` | {figures} | {speed * peer_s / tokens:.2f} |", flush=True)
        print(ours.stderr, file=sys.stderr)


if __name__ == "__main__":
    main()
