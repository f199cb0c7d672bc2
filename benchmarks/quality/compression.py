"""Bytes on the wire, read at the interface, and the final loss for each gradient compressor, on two hosts."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from support.hosts import two_hosts

KINDS = ["", "bf16", "int8", "2-bit", "sign", "top-k", "random-k", "powersgd"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--optimizer", default="muon")
    parser.add_argument("--kinds", nargs="+", default=KINDS, help="'' for none; each may have more flags after it")
    options = parser.parse_args()
    print("| `--compression` | kB a step | Times less | Validation loss |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, two_hosts() as hosts:
        command = ["-m", "shoestring", "train", options.data, "--model=1m", "--threads=1", f"--cache={folder}/cache"]
        command += [f"--steps={options.steps}", f"--eval-every={options.steps}", "--eval-tokens=65536"]
        command += [f"--optimizer={options.optimizer}"]
        sizes = []
        for number, kind in enumerate(options.kinds):
            flags, before = ["--compression", *kind.split()] * bool(kind), sum(host.sent_bytes() for host in hosts)
            outs = [Path(folder, f"{number}-{host.number}") for host in hosts]
            runs = [
                host.torchrun(*command, *flags, "--out", out, stdout=subprocess.DEVNULL)
                for host, out in zip(hosts, outs, strict=True)
            ]
            if any([run.wait() for run in runs]):  # noqa: C419
                raise SystemExit(f"{kind} failed")
            sizes.append((sum(host.sent_bytes() for host in hosts) - before) / options.steps)
            loss = json.loads((outs[0] / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
            print(
                f"| {kind or 'none'} | {sizes[-1] / 1e3:,.0f} | {sizes[0] / sizes[-1]:.1f} | {loss:.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
