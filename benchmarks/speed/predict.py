"""`predict` in turns with llama.cpp's server, on the same prompts, greedy and at 8 bits.

Each time is that of a whole command, loading included. Answers differ a little, so their tokens are counted.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import servers
from support.weigh import cpu_name, shoestring

from benchmarks.race import ROUNDS
from shoestring.data.hub import locate
from shoestring.data.tokenizers.saved import model_tokenizer


def llama_server(model: Path, prompts: list[str], max_tokens: int, slots: int) -> list[str]:
    flags = ["--threads", os.cpu_count(), "--parallel", slots, "--ctx-size", 256 * slots, "--jinja"]
    with servers.llama_server(model, *map(str, flags)) as server, ThreadPoolExecutor(slots) as pool:

        def ask(prompt: str) -> str:
            messages = [{"role": "user", "content": prompt}]
            reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=max_tokens)
            return reply["choices"][0]["message"]["content"]

        return list(pool.map(ask, prompts))


def predict(model: str, prompts: Path, max_tokens: int) -> list[str]:
    printed = shoestring("predict", model, prompts, "--jsonl", f"--max-tokens={max_tokens}").stdout
    return [json.loads(line)["prediction"] for line in printed.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL with a prompt in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--slots", type=int, default=32)
    options = parser.parse_args()
    lines = Path(options.data).read_text(encoding="utf-8").splitlines()[: options.prompts]
    prompts = [json.loads(line)["prompt"] for line in lines]
    tokenizer = model_tokenizer(locate(options.model, weights=False))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        model = Path(folder, "q8_0.gguf")
        shoestring("export", options.model, "--format=gguf", "--quant=q8_0", "--out", model)
        file = Path(folder, "prompts.jsonl")
        file.write_text("\n".join(lines), encoding="utf-8")
        peer = f"llama.cpp `Q8_0`, {options.slots} slots"
        programs = {
            peer: functools.partial(llama_server, model, prompts, options.max_tokens, options.slots),
            "`predict`": functools.partial(predict, options.model, file, options.max_tokens),
        }
        speeds: dict[str, list[float]] = {name: [] for name in programs}
        for name in ROUNDS * list(programs):
            start = time.perf_counter()
            answers = programs[name]()
            seconds = time.perf_counter() - start
            speeds[name].append(sum(map(len, tokenizer.encode_all(answers))) / seconds)

    print(f"{options.model} on {cpu_name()}\n| Program | Tokens/s | Ratio | In each round |\n|---|---|---|---|")
    for name, own in speeds.items():
        ratios = [each / theirs for each, theirs in zip(own, speeds[peer], strict=True)]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {name} | {statistics.median(own):.0f} | {statistics.median(ratios):.2f} | {each} |")


if __name__ == "__main__":
    main()
