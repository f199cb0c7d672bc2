"""The code tokenizer beside others on source that it has not seen, and a masked model beside token frequencies."""

import argparse
import importlib.util
import tempfile
from pathlib import Path

import numpy as np

import shoestring
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.sources import find_sources
from shoestring.data.scan import DatasetScan
from shoestring.data.tokenizers.saved import given_tokenizer, run_tokenizer
from shoestring.data.tokenizers.tokenizer import train_bpe
from shoestring.runs.folder import RunFolder

ENCODER = {"model": "encoder-small", "width": 128, "layers": 2, "heads": 4, "ff": 512, "vocab": 1024, "seq": 32}


def compare_tokenizers() -> None:
    library = DatasetScan(find_sources([]), ReaderOptions(), lambda *_: None)
    library.hold_out(0.05)
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = {
        "standard library": [piece.text for piece in library.pieces() if piece.held_out],
        "PyTorch's `nn`": [path.read_text("utf-8") for path in sorted(torch.glob("nn/**/*.py"))],
        "C++ of `c10`": [path.read_text("utf-8") for path in sorted(torch.glob("include/c10/core/*.h"))],
    }
    tokenizers = {"GPT-2's": given_tokenizer("openai-community/gpt2")}
    for kind, vocab in (("bpe", 4096), ("code", 4096), ("bpe", 32000), ("code", 32000)):
        tokenizers[f"`{kind}` at {vocab}"] = train_bpe(library.pieces(), library.characters, vocab, kind)
    print(f"| Tokenizer | Tokens | {' | '.join(sources)} |\n|---|---|---|---|---|")
    for name, tokenizer in tokenizers.items():
        sizes = (
            len("".join(texts).encode()) / sum(map(len, tokenizer.encode_all(texts))) for texts in sources.values()
        )
        print(f"| {name} | {tokenizer.size:,} | {' | '.join(f'{size:.2f}' for size in sizes)} |", flush=True)


def compare_masked(steps: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        settings = {"tokenizer": "code", "batch": 64, "steps": steps, "eval_every": steps, "eval_tokens": 2**20}
        loss = shoestring.train(out=out, **ENCODER, **settings).val_loss
        size = run_tokenizer(RunFolder(Path(out))).size
        train, held_out = (
            np.fromfile(next(Path(out).glob(f"cache/*/{name}*.tokens")), "<u2") for name in ("train", "val")
        )
    counts = np.bincount(train, minlength=size) + 1
    print(f"\nMasked: {loss:.3f} nats. By token frequency: {-np.log(counts / counts.sum())[held_out].mean():.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200)
    compare_tokenizers()
    compare_masked(parser.parse_args().steps)


if __name__ == "__main__":
    main()
