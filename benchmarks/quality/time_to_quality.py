"""What `--time` reaches on a folder of texts. The last fiftieth of each is held out, and scored by `shoestring eval`.

To measure another release, put its source first on PYTHONPATH.
"""

import argparse
import json
import tempfile
from pathlib import Path

from support.weigh import cpu_name, shoestring, step_rows

HELD_OUT = 0.02


def split(texts: Path, folder: Path) -> tuple[Path, Path]:
    train, val = folder / "train", folder / "val"
    train.mkdir()
    val.mkdir()
    for path in sorted(texts.glob("*.txt")):
        text = path.read_text(encoding="utf-8")
        cut = int((1 - HELD_OUT) * len(text))
        (train / path.name).write_text(text[:cut], encoding="utf-8")
        (val / path.name).write_text(text[cut:], encoding="utf-8")
    return train, val


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--variants", nargs="+", default=["--time 10m"], help="the flags of each run")
    options = parser.parse_args()
    print(f"On {cpu_name()}\n| Flags | Steps | Whole command (s) | Bits per byte |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(dir=".") as name:
        train, val = split(options.texts, Path(name))
        for number, flags in enumerate(options.variants):
            run = Path(name, str(number))
            seconds = shoestring("train", train, "--val", val, *flags.split(), "--out", run).seconds
            bpb = json.loads(shoestring("eval", run, val, "--json").stdout)["bpb"]
            print(f"| `{flags}` | {len(step_rows(run))} | {seconds:.0f} | {bpb:.4f} |", flush=True)


if __name__ == "__main__":
    main()
