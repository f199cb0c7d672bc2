"""Dense, low-rank and growing models at equal wall time, each at its best learning rate.

Each is first run alone under `--time`, which gives its steps and its seconds. Other rates then take as many steps.
"""

import argparse
import json
import tempfile
import time
import tomllib
from pathlib import Path

import shoestring
from benchmarks.sweep import final_losses

SMALL = {"width": 64, "heads": 2, "layers": 2, "ff": 192}
GROWING = SMALL | {"grow": "60%: width 128, 4 layers"}
VARIANTS = {
    "dense": (1, {}),
    "smaller dense": (1, {"width": 96, "heads": 3, "layers": 3, "ff": 288}),
    "low rank": (1, {"factor_rank": 32}),
    "low rank plus sparse": (1, {"factor_rank": 32, "sparse": 0.03}),
    "rank schedule": (1, {"factor_rank": 8, "rank_schedule": "linear", "final_rank": 32}),
    "growth": (1, GROWING),
    "growth, in 0.75 of the time": (0.75, GROWING),
}


def timed(settings: dict[str, object], seconds: float, out: Path) -> tuple[dict[str, object], float, float, int]:
    """The settings with their steps and rate, the seconds from the first step to the last, the loss and the size."""
    result = shoestring.train(out=out, time=f"{seconds:.0f}s", eval_every=10**9, eval_tokens=65536, **settings)
    resolved = tomllib.loads((out / "config.toml").read_text())
    last = max((out / "checkpoints").iterdir()) / "manifest.json"
    took = last.stat().st_mtime - (out / "config.toml").stat().st_mtime  # changes of form and the evaluation included
    size = sum(file.stat().st_size for file in last.parent.glob("weights*")) // 4
    assert json.loads(last.read_text())["progress"]["step"] == resolved["steps"]
    return settings | {"steps": resolved["steps"], "lr": resolved["lr"]}, took, result.val_loss, size


def untried(losses: dict[float, float]) -> list[float]:
    best = min(losses, key=losses.get)
    return [rate for rate in (best / 2, best * 2) if rate not in losses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--seconds", type=float, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        common = {"data": options.data, "model": "1m", "optimizer": "muon", "cache": f"{folder}/cache"}
        common["schedule"] = "cosine"  # or `--time` would choose another than `--steps` does
        runs = {
            name: timed(common | settings, share * options.seconds, Path(folder, str(number)))
            for number, (name, (share, settings)) in enumerate(VARIANTS.items())
        }
        print(f"Timing ended at {time.strftime('%X')}.\n", flush=True)
        losses = {name: {settings["lr"]: loss} for name, (settings, _, loss, _) in runs.items()}
        while todo := [(name, rate) for name in runs for rate in untried(losses[name])]:
            for (name, rate), loss in zip(todo, final_losses(runs[n][0] | {"lr": r} for n, r in todo), strict=True):
                losses[name][rate] = loss
    print("| Model | Parameters | Steps | Seconds | Best rate | Loss | At half and twice that rate |")
    print("|---|---|---|---|---|---|---|")
    for name, (settings, seconds, _, size) in runs.items():
        tried = losses[name]
        best = min(tried, key=tried.get)
        shown = f"{best:g} | {tried[best]:.3f} | {tried[best / 2]:.3f}, {tried[best * 2]:.3f}"
        print(f"| {name} | {size / 1e6:.2f}M | {settings['steps']} | {seconds:.0f} | {shown} |")


if __name__ == "__main__":
    main()
