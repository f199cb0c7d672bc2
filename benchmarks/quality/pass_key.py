"""A number hidden in real text, asked for through a window an eighth as long; the memory at ten times the length."""

import argparse
import random
import tempfile
from pathlib import Path

import support.weigh as weigh

import shoestring
from shoestring.data.tokenizers.saved import given_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDLE, QUESTION = (
    "\n\nThe pass key is {0}. Remember it. {0} is the pass key.\n\n",
    "\n\nWhat is the pass key? The pass key is",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--memory", default="950MB")
    parser.add_argument("--lengths", type=int, nargs="*", default=[1000, 10_000], help="at which to weigh it")
    options = parser.parse_args()
    tokenizer, chance = given_tokenizer(MODEL), random.Random(0)
    book = tokenizer.encode(options.book.read_text(encoding="utf-8"))

    def prompt(tokens: int, depth: float) -> tuple[str, str]:
        key, start = str(chance.randrange(10_000, 100_000)), chance.randrange(len(book) - tokens)
        filler = book[start : start + tokens - len(tokenizer.encode(NEEDLE.format(key) + QUESTION))]
        cut = int(depth * len(filler))
        return tokenizer.decode(filler[:cut]) + NEEDLE.format(key) + tokenizer.decode(filler[cut:]) + QUESTION, key

    trials = [prompt(8 * options.window, (n + 0.5) / options.trials) for n in range(options.trials)]
    inside = [prompt(options.window - 16, (n + 0.5) / options.trials) for n in range(options.trials)]
    for name, cases, settings in (
        ("Inside the window", inside, {}),
        ("Eight times as long", trials, {}),
        (f"The same in {options.memory}", trials[:: options.trials // 2], {"memory": options.memory}),
    ):
        with shoestring.load(MODEL, window=options.window, **settings) as model:
            answers = [model.generate(text, max_tokens=7, temperature=0) for text, _ in cases]
        found = [key in answer for (_, key), answer in zip(cases, answers, strict=True)]
        print(f"{name}: {sum(found)} of {len(found)}, {answers}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for tokens in options.lengths:
            text, key = prompt(tokens, 0.5)
            (file := Path(folder, "prompt.txt")).write_text(text, encoding="utf-8")
            flags = [f"--window={options.window}", f"--memory={options.memory}", "--temperature=0", "--max-tokens=7"]
            done = weigh.shoestring("generate", MODEL, "--prompt-file", file, *flags)
            print(f"{tokens} tokens: {done.peak_bytes / 1e6:.0f} MB, found: {key in done.stdout}", flush=True)


if __name__ == "__main__":
    main()
