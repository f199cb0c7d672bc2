"""The peak memory of `500m` with AdamW, all in RAM: dense, as factors, and with a sparse part."""

import argparse
import json
import tempfile
from pathlib import Path

from support.weigh import shoestring, step_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a text file")
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    print("| Weights | Peak (GB) | Against dense | Second step (s) |\n|---|---|---|---|")
    peaks = []
    for flags in ([], ["--factor-rank", "64"], ["--factor-rank", "64", "--sparse", "0.03"]):
        with tempfile.TemporaryDirectory() as folder:
            common = ["--model=500m", "--optimizer=adamw", f"--batch={options.batch}", "--steps=2", "--eval-every=0"]
            peaks.append(shoestring("train", options.data, *common, *flags, "--out", folder).peak_bytes)
            plan = json.loads(Path(folder, "run.json").read_text())["plan"]
            if plan["scratch_bytes"] or plan["recomputed_stages"]:
                raise SystemExit("this machine has too little RAM to hold the run")
            shown = f"{peaks[-1] / 1e9:.2f} | {peaks[-1] / peaks[0]:.0%} | {step_rows(Path(folder))[-1]['step_s']:.1f}"
            print(f"| {' '.join(flags) or 'dense'} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
