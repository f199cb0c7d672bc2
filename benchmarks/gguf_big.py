"""LoRA steps on a random Q4_K_M file of Llama 3 8B's shape: streamed from the disk in a small budget, and in RAM."""

import argparse
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from weigh import cpu_name, shoestring, step_rows

from shoestring.data.hub import locate
from shoestring.data.tokenizers.saved import model_tokenizer
from shoestring.export.gguf_file import Entry, write_file
from shoestring.export.gguf_types import choose_type
from shoestring.export.gguf_vocab import add_vocabulary
from shoestring.kernels.frozen.ggml_quantize import quantize
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.weights import gguf_name
from shoestring.settings.presets import Shape

LLAMA_3_8B = Shape(width=4096, layers=32, heads=32, kv_heads=8, ff=14336, vocab=128256, tied=False)
DISTINCT_ROWS = 256  # are rounded once, and repeated in a random order


def random_rows(shape: tuple[int, ...], kind: str, chance: np.random.Generator):
    if len(shape) == 1:
        yield np.ones(shape, np.float32)
        return
    rows = quantize(kind, 0.01 * torch.randn(DISTINCT_ROWS, shape[1])).numpy()
    for start in range(0, shape[0], 1024):
        yield rows[chance.integers(DISTINCT_ROWS, size=min(1024, shape[0] - start))]


def write_model(path: Path, tokenizer: str) -> None:
    shape = LLAMA_3_8B
    config = ModelConfig(shape, 8192)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ff)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    add_vocabulary(writer, model_tokenizer(locate(tokenizer, weights=False)), shape.vocab)
    chance = np.random.default_rng(0)
    entries = []
    for weight in build_model(config).weights:
        name = gguf_name(weight.spec.name)
        kind = choose_type(name, weight.shape, "q4_k_m", config).kind
        entries.append(Entry(name, weight.shape, kind, random_rows(weight.shape, kind, chance)))
    write_file(writer, path, entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", default="1.2GB")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        write_model(folder / "8b.gguf", options.tokenizer)
        print(f"{(folder / '8b.gguf').stat().st_size / 1e9:.2f} GB, on {cpu_name()}")
        print(
            "| Flags | Peak (GB) | Tokens a step | Tokens/s | Waiting for the disk | Plan |\n|---|---|---|---|---|---|"
        )
        recipe = [f"--model={folder / '8b.gguf'}", "--lora=16", f"--batch={options.batch}", f"--steps={options.steps}"]
        for number, budget in enumerate(([f"--memory={options.memory}"], [], ["--recompute"])):
            out = folder / f"run-{number}"
            run = shoestring("train", options.data, *recipe, "--eval-every=0", *budget, "--out", out)
            first, *rows = step_rows(out)
            tokens = rows[-1]["tokens"] - first["tokens"]
            seconds = sum(row["step_s"] for row in rows)
            waiting = sum(row["disk_wait_s"] for row in rows) / seconds
            plan = next(line for line in run.stderr.splitlines() if line.startswith("Memory")).partition("; ")[2]
            speed = f"{tokens / len(rows):.0f} | {tokens / seconds:.2f} | {waiting:.0%}"
            print(f"| {' '.join(budget) or 'none'} | {run.peak_bytes / 1e9:.2f} | {speed} | {plan} |", flush=True)


if __name__ == "__main__":
    main()
