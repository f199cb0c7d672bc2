"""One sequence at a time, as in `chat`, in turns with `llama-bench`. The prompt and the loading are not timed.

Tokens are drawn at random, so that few can be guessed.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from support import llama_cpp
from support.weigh import cpu_name, shoestring

from benchmarks.race import ROUNDS
from shoestring.data.chat.template import Chat
from shoestring.inference.generator import Request
from shoestring.inference.loading import LoadedModel
from shoestring.inference.sampling import Sampling
from shoestring.settings.schema import Settings

TOKENS = 64  # as llama.cpp is asked for
ANSWERS = 3


def tokens_per_s(loaded: LoadedModel) -> float:
    prompt = Chat(loaded.saved.tokenizer).prompt([{"role": "user", "content": "Tell me a long story."}])
    gaps = []
    for seed in range(ANSWERS):
        request = Request(prompt, Sampling(max_tokens=TOKENS + 1, temperature=0.8, seed=seed), ())
        times = [time.perf_counter() for _ in loaded.stream(request)]
        gaps += [after - before for before, after in itertools.pairwise(times)]
    return 1 / statistics.fmean(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quants", nargs="+", default=["q8_0"], help="the Hub model is set against the first")
    options = parser.parse_args()
    print(f"{options.model} on {cpu_name()}")
    print("| Shoestring runs | Tokens/s | llama.cpp runs | Tokens/s | Ratio | In each round |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.ExitStack() as stack:
        files = {quant: Path(folder, f"{quant}.gguf") for quant in options.quants}
        for quant, path in files.items():
            shoestring("export", options.model, "--format=gguf", f"--quant={quant}", "--out", path)
        cases = [("The Hub model in 8 bits", options.model, options.quants[0])]
        for name, model, quant in cases + [(quant, str(path), quant) for quant, path in files.items()]:
            loaded = stack.enter_context(LoadedModel(model, Settings.parse({}), packs_from=0))
            tokens_per_s(loaded)
            rounds = [(tokens_per_s(loaded), llama_cpp.tokens_per_s(files[quant])) for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratios = [own / other for own, other in rounds]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"| {name} | {ours:.1f} | {quant} | {theirs:.1f} | {statistics.median(ratios):.2f} | {each} |")


if __name__ == "__main__":
    main()
