"""GGUF exports in llama.cpp: token ids and perplexity beside ours, then file size and generation speed."""

import argparse
import tempfile
from pathlib import Path

from support import llama_cpp
from support.weigh import shoestring

from shoestring.data.tokenizers.saved import model_tokenizer

SEQ, CHUNKS = 128, 16
QUANTS = {"dense": ("f16", "q8_0"), "ternary": ("f16", "tq2_0", "tq1_0")}


def exported(run: Path, quant: str) -> tuple[Path, int]:
    path = run.with_name(f"{run.name}-{quant}.gguf")
    return path, shoestring("export", run, "--format", "gguf", "--quant", quant, "--out", path).peak_bytes


def agreement(texts: Path, folder: Path) -> None:
    files = sorted(texts.iterdir())
    print("| Model | Type | Tokens with the same id | Our perplexity | llama.cpp's against it, by file |")
    print("|---|---|---|---|---|")
    for kind, quants in QUANTS.items():
        recipe = ["--model=6m", "--batch=8", f"--seq={SEQ}", "--steps=150", *["--ternary"] * (kind == "ternary")]
        shoestring("train", texts, *recipe, "--out", run := folder / kind)
        ids = [model_tokenizer(run).encode(file.read_text(encoding="utf-8")) for file in files]
        ours = [llama_cpp.our_perplexity(run, file, SEQ, CHUNKS) for file in files]
        for quant in quants:
            path, _ = exported(run, quant)
            same = sum(len(own) for own, file in zip(ids, files, strict=True) if llama_cpp.token_ids(path, file) == own)
            gaps = (llama_cpp.perplexity(path, f, SEQ, CHUNKS) / own - 1 for f, own in zip(files, ours, strict=True))
            figures = f"{min(ours):.0f} to {max(ours):.0f} | {', '.join(f'{gap:+.2%}' for gap in gaps)}"
            print(f"| {kind} | {quant} | {same:,} of {sum(map(len, ids)):,} | {figures} |", flush=True)


def speed(texts: Path, folder: Path) -> None:
    recipe = ["--model=500m", "--ternary", "--batch=1", "--seq=128", "--steps=1", "--eval-every=0"]
    shoestring("train", texts, *recipe, "--out", run := folder / "large")
    print(
        "\n| Type | File (MB) | Peak of the export (MB) | Tokens/s in llama.cpp | Against f16 |\n|---|---|---|---|---|"
    )
    speeds = {}
    for quant in QUANTS["ternary"]:
        path, peak = exported(run, quant)
        speeds[quant] = llama_cpp.tokens_per_s(path)
        figures = f"{peak / 1e6:.0f} | {speeds[quant]:.1f} | {speeds[quant] / speeds['f16']:.2f}"
        print(f"| {quant} | {path.stat().st_size / 1e6:.0f} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a folder of text files")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        agreement(texts := parser.parse_args().texts, Path(folder))
        speed(texts, Path(folder))


if __name__ == "__main__":
    main()
