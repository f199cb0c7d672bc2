"""Trainers take turns at the same steps, each in a process of its own, so the machine's drift falls on all alike.

A contender calls `end_turn` after each step. Run as a module, this is `shoestring train` as a contender.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROUNDS = 3

Row = dict[str, float]  # of a step, with at least "step_s"


class Result(NamedTuple):
    peak_bytes: int
    rows: list[Row]  # from the first step on
    rounds_s: list[float]  # the mean time of a step in each round

    @property
    def step_s(self) -> float:
        return statistics.fmean(self.rounds_s)

    def ratios(self, other: "Result") -> list[float]:
        """How many times as fast as the other it was, in each round."""
        return [theirs / own for own, theirs in zip(self.rounds_s, other.rounds_s, strict=True)]


def end_turn(**row: float) -> None:
    """Report a step, and wait until the next is asked for."""
    print(json.dumps(row), flush=True)
    if not sys.stdin.readline():
        os._exit(0)


class _Contender:
    def __init__(self, command: Sequence[object], folder: Path) -> None:
        """It has taken its first step when this returns."""
        self._log = folder / "log"
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            arguments = [str(folder / "run") if word == _OUT else str(word) for word in command]
            self._process = subprocess.Popen(arguments, text=True, **pipes)
        self.rows: list[Row] = []
        self._read()

    def _read(self) -> None:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(self._log.read_text()[-3000:])
        self.rows.append(json.loads(line))

    def take(self, steps: int) -> float:
        """Return their seconds."""
        for _ in range(steps):
            print(file=self._process.stdin, flush=True)
            self._read()
        return sum(row["step_s"] for row in self.rows[len(self.rows) - steps :])

    def end(self) -> int:
        """Return its peak of resident bytes."""
        self._process.stdin.close()
        return os.wait4(self._process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_OUT = object()  # stands for a new run folder


def training(*arguments: object) -> list[object]:
    """The command of a contender that is `shoestring train`."""
    flags = ["--steps=1000", "--eval-every=0", "--no-compare", "--out", _OUT]
    return [sys.executable, "-m", __spec__.name, *arguments, *flags]


def race(commands: Mapping[str, Sequence[object]], *, steps: int, warm_steps: int = 1) -> dict[str, Result]:
    """`steps` are those of one round. The first `warm_steps` are not timed."""
    with tempfile.TemporaryDirectory(dir=".") as parent:
        contenders = {}
        for name, command in commands.items():
            contenders[name] = _Contender(command, Path(tempfile.mkdtemp(dir=parent)))
            contenders[name].take(warm_steps - 1)
        rounds = [{name: each.take(steps) / steps for name, each in contenders.items()} for _ in range(ROUNDS)]
        return {name: Result(each.end(), each.rows, [own[name] for own in rounds]) for name, each in contenders.items()}


def print_table(results: Mapping[str, Result], peers: Sequence[str]) -> None:
    """The ratios are to the fastest of the peers. If there is none, they are to the first contender."""
    name = min(peers, key=lambda peer: results[peer].step_s, default=next(iter(results)))
    print(f"| Trainer | Peak (GB) | Step (s) | Against {name} | In each round | First loss |\n" + "|---" * 6 + "|")
    for own_name, result in results.items():
        ratios = result.ratios(results[name])
        speed = f"{result.step_s:.3g} | {statistics.median(ratios):.2f} | {', '.join(f'{r:.2f}' for r in ratios)}"
        print(f"| {own_name} | {result.peak_bytes / 1e9:.2f} | {speed} | {result.rows[0]['loss']:.4f} |")


def _train() -> None:
    from shoestring import cli
    from shoestring.display.progress import Display

    Display.recorded = lambda _, row: end_turn(**row) if "loss" in row else None
    sys.exit(cli.run(["train", *sys.argv[1:]]))


if __name__ == "__main__":
    _train()
