"""Writing in batches, as `synth` does: one instruction, then one of some passages, then one of some short tails.

With `--chat`, one sequence copies from its prompt, and another tells a story. Loading is not timed.
"""

import argparse
import hashlib
import time
from collections.abc import Callable
from pathlib import Path

from support.weigh import cpu_name

from shoestring.data.chat.template import Chat
from shoestring.inference.generator import Request
from shoestring.inference.loading import LoadedModel
from shoestring.inference.sampling import Sampling
from shoestring.settings.schema import Settings

INSTRUCTION = (
    "You write questions for a quiz. Read the passage, and then ask one short question about it. "
    "The question must make sense to someone who has not seen the passage, and must not hold its answer."
)


def report(name: str, write: Callable[[], list[list[int]]]) -> None:
    began = time.perf_counter()
    cpu_began = time.process_time()
    answers = write()
    seconds = time.perf_counter() - began
    cpu_seconds = time.process_time() - cpu_began
    tokens = sum(map(len, answers))
    digest = hashlib.sha256(repr(answers).encode()).hexdigest()[:8]
    print(f"| {name} | {seconds:.1f} | {cpu_seconds:.1f} | {tokens} | {tokens / seconds:.1f} | {digest} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a book, from whose middle the passages are taken")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--passages", type=int, default=20)
    parser.add_argument("--tails", type=int, default=30)
    parser.add_argument("--words", type=int, default=220, help="in a passage")
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--chat", action="store_true")
    options = parser.parse_args()
    words = options.text.read_text(encoding="utf-8").split()
    starts = range(len(words) // 2, len(words), options.words)[: options.passages]
    passages = [words[start : start + options.words] for start in starts]
    with LoadedModel(options.model, Settings.parse({"threads": options.threads}), packs_from=0) as loaded:
        chat = Chat(loaded.saved.tokenizer)

        def request(text: str, temperature: float, key: int = 0) -> Request:
            sampling = Sampling(max_tokens=options.max_tokens, temperature=temperature, seed=0)
            return Request(chat.prompt([{"role": "user", "content": text}]), sampling, (), key)

        list(loaded.stream(request("Hello", 0)))
        print(f"{options.model} on {cpu_name()}")
        print("| Work | Seconds | CPU seconds | Tokens written | Tokens/s | Digest |\n|---|---|---|---|---|---|")
        if options.chat:
            copying = request(f"Repeat this text word for word:\n\n{' '.join(passages[0][:60])}", 0)
            report("Copying", lambda: [list(loaded.stream(copying))])
            report("A story", lambda: [list(loaded.stream(request("Tell me a long story.", 0)))])
            return
        texts = [
            f"{INSTRUCTION}\n\n{' '.join(passage)}\n\nAsk about: {' '.join(passage[4 * tail : 4 * tail + 4])}"
            for passage in passages
            for tail in range(options.tails)
        ]
        requests = [request(text, options.temperature, key) for key, text in enumerate(texts)]
        name = f"{len(requests)} prompts of {sum(len(each.prompt) for each in requests) // len(requests)} tokens"
        report(name, lambda: [each.ids for each in sorted(loaded.generate(requests), key=lambda each: each.index)])


if __name__ == "__main__":
    main()
