"""One update of all of a 7b model's parameters in a small budget: its time, memory and disk. It needs 35 GB of disk."""

import argparse
import shutil
import statistics
import tempfile
import threading
from pathlib import Path

import torch
from weigh import shoestring, step_rows

from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.loading import tensors_in
from shoestring.settings.presets import PRESETS
from shoestring.settings.randomness import derive_seed

RECIPE = "--model 7b --ternary --optimizer apollo-mini --weight-bits 16 --batch 1 --seq 256 --memory 1.9GB --steps 1"


def changed_shares(run: Path) -> list[float]:
    """For each tensor, the share of its first values that are no longer the initial ones."""
    saved, shares = tensors_in((run / "model").glob("*.safetensors")), []
    for weight in build_model(ModelConfig(PRESETS["7b"].shape, 256), weight_bits=16).weights:
        spec, generator = weight.spec, torch.Generator().manual_seed(derive_seed(0, "initial", weight.spec.name, 0))
        before = torch.ones(len(spec.tiles[0]), *spec.shape[1:])
        before = (before if weight.is_vector else before.normal_(0, weight.std, generator=generator)).to(spec.dtype)
        saved[spec.name].read(spec.tiles[0], after := torch.empty_like(before))
        shares.append(float((after != before).float().mean()))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="text to train on")
    free, done = [shutil.disk_usage(".").free], threading.Event()

    def watch_disk() -> None:
        while not done.wait(1):
            free.append(shutil.disk_usage(".").free)

    threading.Thread(target=watch_disk, daemon=True).start()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        result = shoestring("train", parser.parse_args().data, *RECIPE.split(), "--eval-every=0", "--out", folder)
        done.set()
        print(result.stderr)
        print(
            f"Peak {result.peak_bytes / 1e9:.3f} GB; disk {(free[0] - min(free)) / 1e9:.1f} GB; {result.seconds:.0f} s."
        )
        print(f"Forward and backward: {step_rows(Path(folder))[0]['step_s']:.0f} s.")
        median = statistics.median(shares := changed_shares(Path(folder)))
        print(f"{sum(map(bool, shares))} of {len(shares)} tensors changed, the median by {median:.0%}.")


if __name__ == "__main__":
    main()
