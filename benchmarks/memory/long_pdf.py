"""How soon `synth` writes its first rows from a PDF, and in how much memory. It makes 3 and 300 pages of BOOK."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import matplotlib.figure
import psutil
from matplotlib.backends.backend_pdf import PdfPages

LINES_A_PAGE = 45


def write_pdf(path: Path, text: str, pages: int) -> None:
    lines = (line for paragraph in text.split("\n\n") for line in textwrap.wrap(" ".join(paragraph.split()), 90))
    with matplotlib.rc_context({"pdf.use14corefonts": True, "text.parse_math": False}), PdfPages(path) as file:
        for _ in range(pages):
            figure = matplotlib.figure.Figure((8.3, 11.7))
            figure.text(0.1, 0.05, "\n".join(itertools.islice(lines, LINES_A_PAGE)))
            file.savefig(figure)


def until_the_first_rows(pdf: Path, flags: list[str]) -> str:
    out = pdf.with_suffix(".jsonl")
    progress = Path(f"{out}.progress.json")
    began = time.monotonic()
    started = peak = 0.0
    with subprocess.Popen([sys.executable, "-m", "shoestring", "synth", pdf, "--out", out, *flags]) as process:
        while process.poll() is None and not out.exists():
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            started = started or (time.monotonic() - began if progress.exists() else 0)
            time.sleep(0.05)
        process.kill()
    return f"{started:.0f} | {time.monotonic() - began:.0f} | {peak / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    options = parser.parse_args()
    text = options.book.read_text("utf-8")[20_000:]  # past its contents
    print("| Pages | Seconds until it writes | Until the first rows | Peak (MB) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for pages in (3, 300):
            write_pdf(pdf := Path(folder, f"{pages}.pdf"), text, pages)
            print(f"| {pages} | {until_the_first_rows(pdf, ['--writer', options.writer])} |", flush=True)


if __name__ == "__main__":
    main()
