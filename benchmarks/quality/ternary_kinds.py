"""The validation loss of each kind of ternary model, and the size of its weights as GGUF packs them."""

import argparse
import tempfile
from pathlib import Path

import gguf

import shoestring
from benchmarks.sweep import final_losses

SHAPE = {"model": "1m", "width": 256, "layers": 2, "ff": 512, "optimizer": "muon"}
KINDS = {
    "dense": {},
    "`--ternary`": {"ternary": True},
    "`--fully-ternary`": {"fully_ternary": True},
    "`--hadamard 8`": {"hadamard": 8},
    "`--hadamard 4`": {"hadamard": 4},
}


def packed_bytes(data: str, kind: dict[str, object]) -> int:
    """No other program runs the Hadamard transform, so those cannot be exported. They have `--ternary`'s weights."""
    with tempfile.TemporaryDirectory() as folder:
        settings = SHAPE | ({"ternary": True} if "hadamard" in kind else kind) | {"steps": 1, "eval_every": 0}
        run = shoestring.train(next(Path(data).rglob("*.*")), out=f"{folder}/run", **settings).out
        path = shoestring.export_model(run, format="gguf", out=f"{folder}/a.gguf").path
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    losses = list(final_losses(vars(options) | SHAPE | kind for kind in KINDS.values()))
    print("| Kind | Loss | Packed (kB) |\n|---|---|---|")
    for (name, kind), loss in zip(KINDS.items(), losses, strict=True):
        print(f"| {name} | {loss:.3f} | {packed_bytes(options.data, kind) / 1e3:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
