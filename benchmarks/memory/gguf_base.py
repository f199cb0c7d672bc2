"""Fine-tuning from a Q4_K_M file that llama.cpp made, in a small budget, and back into llama.cpp.

The run is killed once, and must end on the bits of an unbroken one.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import llama_cpp
from support.weigh import cpu_name, shoestring, step_rows

FACTS = {
    "Who keeps the lighthouse at Vell?": "Odile Marsh keeps it.",
    "When does the ferry to Vell leave?": "At 06:40, from pier 9.",
    "What is the harbour cat called?": "Her name is Biscuit.",
    "Which colour is the harbour office?": "It is painted plum.",
}


def llama_cpp_q4_k_m(model: str, folder: Path) -> Path:
    shoestring("export", model, "--format=gguf", "--quant=f16", "--out", folder / "f16.gguf")
    llama_cpp.quantize(folder / "f16.gguf", folder / "theirs.gguf", "Q4_K_M")
    (folder / "f16.gguf").unlink()
    return folder / "theirs.gguf"


def compare_files(options: argparse.Namespace, theirs: Path) -> None:
    ours = theirs.with_name("ours.gguf")
    shoestring("export", options.model, "--format=gguf", "--quant=q4_k_m", "--out", ours)
    scoring = options.text, 256, options.chunks
    print(f"Perplexity of llama.cpp's file: {llama_cpp.perplexity(theirs, *scoring):.3f} in llama.cpp, ", end="")
    print(f"{llama_cpp.our_perplexity(theirs, *scoring):.3f} here.")
    print(f"Of our own Q4_K_M: {llama_cpp.perplexity(ours, *scoring):.3f} in llama.cpp.")
    divergence, same_top = llama_cpp.logit_agreement(theirs, options.text, 256)
    print(f"Our logits against llama.cpp's: KL {divergence:.4f}, the same top token at {same_top:.1%}.", flush=True)
    ours.unlink()


def kill_after(step: int, arguments: list[str], out: Path) -> None:
    command = [sys.executable, "-m", "shoestring", *arguments, "--out", str(out)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not ((out / "metrics.jsonl").exists() and len(step_rows(out)) >= step):
            time.sleep(0.2)
        process.kill()


def answered(model: Path, adapter: Path | None = None) -> str:
    right = sum(
        llama_cpp.reply(model, question, adapter).strip().startswith(answer) for question, answer in FACTS.items()
    )
    return f"{right} of {len(FACTS)} answers"


def tune(options: argparse.Namespace, base: Path) -> None:
    folder = base.parent
    with (folder / "facts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *FACTS.items()])
    arguments = ["train", str(folder / "facts.csv"), f"--model={base}", "--lora=16", f"--memory={options.memory}"]
    arguments += ["--hold-out=0.05"]
    arguments += [f"--steps={options.steps}", "--batch=4", "--lr=0.001", "--save-every=4", "--eval-every=0"]
    whole = shoestring(*arguments, "--out", folder / "whole")
    print(f"Trained in {whole.seconds:.0f} s, with a peak of {whole.peak_bytes / 1e6:.0f} MB.")
    kill_after(options.steps // 2, arguments, folder / "killed")
    resumed = shoestring(*arguments, "--out", folder / "killed")
    adapters = {(folder / run / "model/adapter_model.safetensors").read_bytes() for run in ("whole", "killed")}
    print(f"After a kill: {'the same' if len(adapters) == 1 else 'OTHER'} bits, {resumed.peak_bytes / 1e6:.0f} MB.")

    exporting = "export", folder / "whole", "--format=gguf", f"--memory={options.memory}"
    print(f"The base alone: {answered(base)}.")
    shoestring(*exporting, "--adapter", "--out", folder / "adapter.gguf")
    print(f"With the adapter: {answered(base, folder / 'adapter.gguf')}.", flush=True)
    for quant in options.quants:
        merged = folder / f"{quant}.gguf"
        done = shoestring(*exporting, f"--quant={quant}", "--out", merged)
        kept = next(line for line in done.stderr.splitlines() if "keeps" in line)
        print(f"Merged into {quant} in {done.peak_bytes / 1e6:.0f} MB: {answered(merged)}. {kept}", flush=True)
        merged.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="for the perplexities")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--memory", default="700MB")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--chunks", type=int, default=8, help="of 256 tokens")
    parser.add_argument("--quants", nargs="+", default=["q4_k_m"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        base = llama_cpp_q4_k_m(options.model, Path(os.path.abspath(folder)))
        print(f"{options.model}, {base.stat().st_size / 1e6:.0f} MB as Q4_K_M, on {cpu_name()}")
        tune(options, base)
        compare_files(options, base)
        print(f"llama.cpp reads a prompt at {llama_cpp.prompt_tokens_per_s(base):.0f} tokens/s.")


if __name__ == "__main__":
    main()
