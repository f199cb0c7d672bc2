"""Kills a mirrored run at random moments, now and then with its whole folder, and compares it with an unbroken one."""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from shoestring import cli

RECIPE = "--model 1m --width 32 --layers 2 --ff 64 --batch 4 --seq 32 --ternary --eval-every 7 --save-every 3 --keep 2"


def train(arguments: list[str]) -> None:
    sys.stderr = sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.exit(cli.run(["train", *RECIPE.split(), *arguments]))


def rows_in(log: Path) -> int:
    return log.read_bytes().count(b"\n") if log.exists() else 0


def learned(run: Path) -> tuple[list[dict[str, float]], bytes]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    steady = [{name: value for name, value in row.items() if not name.endswith(("_s", "_bytes"))} for row in rows]
    return steady, (run / "model/model.safetensors").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a small text file")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=700)
    options, chance = parser.parse_args(), random.Random(0)
    context = multiprocessing.get_context("forkserver")  # so that a start takes no seconds
    context.set_forkserver_preload(["shoestring.cli", "shoestring.training.entry"])

    def start(out: Path, *more: str) -> multiprocessing.process.BaseProcess:
        process = context.Process(
            target=train, args=([options.data, f"--steps={options.steps}", f"--out={out}", *more],)
        )
        process.start()
        return process

    with tempfile.TemporaryDirectory(dir=".") as folder:
        run, mirror, log, lost = Path(folder, "run"), f"--mirror={folder}/mirror", Path(folder, "run/metrics.jsonl"), 0
        for kill in range(options.kills):
            process, target = start(run, mirror), rows_in(log) + chance.randint(1, 8)
            # Two kills in three come some steps further on, and the rest as the command starts up.
            while kill % 3 and process.is_alive() and rows_in(log) < target:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.05 if kill % 3 else 0.6))
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                sys.exit(f"After {kill} kills the run ended by itself, with exit code {process.exitcode}.")
            if chance.random() < 0.1:
                shutil.rmtree(run, ignore_errors=True)
                lost += 1
        reached = max(
            (path.parent.name.split("-")[1] for path in Path(folder).glob("mirror/*/*/snapshot.json")), default="0"
        )
        for process in (start(run, mirror), start(unbroken := Path(folder, "unbroken"))):
            process.join()
        same = learned(run) == learned(unbroken)
    print(f"{options.kills} kills up to step {int(reached)}, {lost} with the folder. The same bits and log: {same}.")
    sys.exit(not same or not int(reached))


if __name__ == "__main__":
    main()
