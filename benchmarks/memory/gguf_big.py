"""LoRA steps on a random Q4_K_M file of a large model's shape: streamed from the disk in a small budget, and in RAM."""

import argparse
import math
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from support.weigh import AS_WRITTEN, cpu_name, shoestring, step_rows

from shoestring.data.hub import locate
from shoestring.data.tokenizers.saved import model_tokenizer
from shoestring.export.gguf.file import Entry, write_file
from shoestring.export.gguf.model import add_metadata
from shoestring.export.gguf.quants import choose_type
from shoestring.export.gguf.vocabulary import add_vocabulary
from shoestring.kernels.frozen.ggml_quantize import quantize
from shoestring.models.build import build_model
from shoestring.models.gguf.layout import Layout
from shoestring.models.hf_config import from_hf_config

MODELS = {
    "llama-3-8b": ("llama", 4096, 32, 32, 8, 14336, 128256),
    "llama-3.2-3b": ("llama", 3072, 28, 24, 8, 8192, 128256),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 48, 32, 4, 6144, 151936),
}
SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
DISTINCT_ROWS = 256  # are rounded once, and repeated in a random order


def random_rows(shape: tuple[int, ...], kind: str, chance: np.random.Generator):
    if len(shape) == 1:
        yield np.ones(shape, np.float32)
        return
    if kind == "F32":  # a router
        yield chance.normal(0, 0.02, shape).astype(np.float32)
        return
    rows = quantize(kind, 0.01 * torch.randn(DISTINCT_ROWS, shape[-1])).numpy()
    height = math.prod(shape[:-1])
    for start in range(0, height, 16384):
        yield rows[chance.integers(DISTINCT_ROWS, size=min(16384, height - start))]


def write_model(path: Path, model: str, tokenizer: str) -> None:
    family, *sizes = MODELS[model]
    values = {
        "model_type": family,
        "head_dim": 128,
        "max_position_embeddings": 8192,
        **dict(zip(SIZES, sizes, strict=True)),
    }
    config = from_hf_config(values | (EXPERTS if family == "qwen3_moe" else {}), model)
    layout = Layout(config)
    writer = gguf.GGUFWriter(path, layout.architecture.name)
    entries = add_metadata(writer, layout)
    tensors = [(placed.name, placed.shape) for placed in layout.placed(build_model(config).weights)]
    add_vocabulary(writer, model_tokenizer(locate(tokenizer, weights=False)), config.shape.vocab)
    chance = np.random.default_rng(0)
    for name, sides in tensors:
        kind = choose_type(name, sides, "q4_k_m", config).kind
        entries.append(Entry(name, sides, kind, random_rows(sides, kind, chance)))
    write_file(writer, path, entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", default="1.2GB")
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--only-budget", action="store_true", help="leave out the runs in RAM")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        write_model(folder / "model.gguf", options.model, options.tokenizer)
        print(f"{(folder / 'model.gguf').stat().st_size / 1e9:.2f} GB, on {cpu_name()}")
        print(
            "| Flags | Peak (GB) | Tokens a step | Tokens/s | Waiting for the disk | Plan |\n|---|---|---|---|---|---|"
        )
        recipe = [
            f"--model={folder / 'model.gguf'}",
            "--lora=16",
            f"--batch={options.batch}",
            f"--steps={options.steps}",
        ]
        budgets = [[f"--memory={options.memory}"], *([] if options.only_budget else [[], ["--recompute"]])]
        for number, budget in enumerate(budgets):
            out = folder / f"run-{number}"
            run = shoestring("train", options.data, *recipe, *AS_WRITTEN, "--eval-every=0", *budget, "--out", out)
            first, *rows = step_rows(out)
            tokens = rows[-1]["tokens"] - first["tokens"]
            seconds = sum(row["step_s"] for row in rows)
            waiting = sum(row["disk_wait_s"] for row in rows) / seconds
            plan = next(line for line in run.stderr.splitlines() if line.startswith("Memory")).partition("; ")[2]
            speed = f"{tokens / len(rows):.0f} | {tokens / seconds:.2f} | {waiting:.0%}"
            print(f"| {' '.join(budget) or 'none'} | {run.peak_bytes / 1e9:.2f} | {speed} | {plan} |", flush=True)


if __name__ == "__main__":
    main()
