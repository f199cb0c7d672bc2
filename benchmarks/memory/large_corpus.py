"""Time and memory from a corpus of one huge line to the first step, as the corpus grows."""

import argparse
import itertools
import tempfile
from pathlib import Path

from support.weigh import shoestring


def write_line(path: Path, books: Path, size: int) -> None:
    texts = [" ".join(book.read_text(encoding="utf-8").split()).encode() + b" " for book in sorted(books.iterdir())]
    with path.open("wb") as file:
        for text in itertools.takewhile(lambda _: file.tell() < size, itertools.cycle(texts)):
            file.write(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="a folder of text files, repeated to make the corpus")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--lengths", nargs="+", default=["--steps=100", "--epochs=1"])
    options = parser.parse_args()
    print("| Corpus | Run | Tokenized (M tokens) | Seconds | Peak (MB) | Resuming (s) |\n|---|---|---|---|---|---|")
    for megabytes, length in itertools.product(options.megabytes, options.lengths):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            data, run = Path(folder, "line.txt"), Path(folder, "run")
            write_line(data, options.books, megabytes * 10**6)
            result = shoestring("train", data, "--model=1m", length, "--stop-at=1", "--out", run, check=False)
            if result.code != 75:
                raise RuntimeError(result.stderr)
            resumed = shoestring("resume", run, "--stop-at=2", check=False)
            if resumed.code != 75:
                raise RuntimeError(resumed.stderr)
            tokens = sum(file.stat().st_size for file in run.rglob("*.tokens")) / 2e6
        figures = f"{tokens:.0f} | {result.seconds:.0f} | {result.peak_bytes / 1e6:.0f} | {resumed.seconds:.1f}"
        print(f"| {megabytes} MB | `{length.replace('=', ' ')}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
