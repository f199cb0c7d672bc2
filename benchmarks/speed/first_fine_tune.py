"""A fine-tune on the rows as they are written, beside transformers at each of some rates.

Without --data: the time until examples/faq.csv is learned. transformers tunes every weight at a constant rate, and
stops at the first epoch after which it has 38 of the 40 answers; its checks are not timed. Ours is the whole command.
With --data and --test: the scores on the test file, beside PEFT's LoRA of rank 16 on all matrices.
"""

import argparse
import csv
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.weigh import AS_WRITTEN, cpu_name, shoestring, weigh

from benchmarks.sweeps.tuning_defaults import FAQ, first_rows
from shoestring.tasks.scores import scores

BATCH = 8
ENOUGH = 38
MOST_EPOCHS = 15


def pairs_in(path: Path) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        return [tuple(row.values()) for row in rows]


class Peer:
    def __init__(self, name: str, lr: float, *, lora: bool) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        if lora:
            import peft

            config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, config)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=lr, weight_decay=0, fused=True)
        self.chance = random.Random(0)

    def prompts(self, pairs: list[tuple[str, str]]) -> list[str]:
        turns = [[{"role": "user", "content": question}] for question, _ in pairs]
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    def batch(self, pairs: list[tuple[str, str]]) -> dict:
        prompts = self.prompts(pairs)
        texts = [prompt + answer + self.tokenizer.eos_token for prompt, (_, answer) in zip(prompts, pairs, strict=True)]
        batch = self.tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, prompt in zip(labels, self.tokenizer(prompts).input_ids, strict=True):
            row[: len(prompt)] = -100
        return {**batch, "labels": labels, "use_cache": False}

    def epoch(self, pairs: list[tuple[str, str]], schedule=None) -> None:
        import torch

        pairs = self.chance.sample(pairs, len(pairs))
        for start in range(0, len(pairs), BATCH):
            self.model(**self.batch(pairs[start : start + BATCH])).loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if schedule:
                schedule.step()

    def known_by_heart(self, pairs: list[tuple[str, str]]) -> int:
        import torch

        batch = self.batch(pairs)
        labels = batch.pop("labels")[:, 1:]
        with torch.no_grad():
            is_wrong = (self.model(**batch).logits[:, :-1].argmax(2) != labels) & (labels >= 0)
        return int((~is_wrong.any(1)).sum())

    def answers(self, pairs: list[tuple[str, str]]) -> list[str]:
        found = []
        for start in range(0, len(pairs), 50):
            prompts = self.prompts(pairs[start : start + 50])
            batch = self.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
            ids = self.model.generate(**batch, max_new_tokens=100, do_sample=False)
            found += self.tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
        return found


def peer_learns_facts(options: argparse.Namespace) -> None:
    peer = Peer(options.model, options.peer, lora=False)
    pairs = pairs_in(FAQ)
    checking_s = 0.0
    for epochs in range(1, options.epochs + 1):
        peer.epoch(pairs)
        began = time.perf_counter()
        right = peer.known_by_heart(pairs) if epochs > 2 else 0
        checking_s += time.perf_counter() - began
        if right >= ENOUGH:
            break
    print(json.dumps({"right": right, "epochs": epochs, "checking_s": checking_s}))


def llama_cpp_is_right(model: Path, question: str, answer: str) -> bool:
    """With the sampling settings that the file carries."""
    program = os.path.join(os.environ.get("LLAMA_CPP", ""), "llama-completion")
    command = [program, "-m", model, "--jinja", "-st", "-p", question, "-n", "40", "-c", "256", "--no-display-prompt"]
    said = subprocess.run(
        [*command, "--no-warmup"], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    )
    return said.stdout.replace("[end of text]", "").strip() == answer


def facts(options: argparse.Namespace, folder: Path) -> None:
    print(f"On {cpu_name()}\n| Trainer | Right of 40 | Seconds | Peak (GB) |\n|---|---|---|---|")
    run = shoestring(
        "train", FAQ, f"--model={options.model}", "--lora=16", *AS_WRITTEN, "--out", folder / "run", "--memory=900MB"
    )
    right = 40 * json.loads(shoestring("eval", folder / "run", FAQ, "--generate", "--json").stdout)["exact_match"]
    shoestring("export", folder / "run", "--format=gguf", "--out", folder / "faq.gguf")
    there = sum(llama_cpp_is_right(folder / "faq.gguf", *pair) for pair in pairs_in(FAQ))
    print(
        f"| Shoestring | {right:.0f}; in llama.cpp {there} | {run.seconds:.0f} | {run.peak_bytes / 1e9:.2f} |",
        flush=True,
    )
    most = MOST_EPOCHS
    for rate in options.rates:
        peer = weigh(
            sys.executable, "-m", __spec__.name, f"--model={options.model}", f"--peer={rate}", f"--epochs={most}"
        )
        found = json.loads(peer.stdout)
        if found["right"] >= ENOUGH:  # another rate matters only if it is faster
            most = found["epochs"] - 1
        name = f"transformers, rate {rate:g}, {found['epochs']} epochs"
        seconds = peer.seconds - found["checking_s"]
        print(f"| {name} | {found['right']} | {seconds:.0f} | {peer.peak_bytes / 1e9:.2f} |", flush=True)


def task(options: argparse.Namespace, folder: Path) -> None:
    import transformers

    data = first_rows(options.data, options.rows, folder / "train.jsonl")
    test = first_rows(options.test, options.test_rows, folder / "test.jsonl")
    print("| Trainer | Exact match | Valid JSON |\n|---|---|---|")
    if not options.only_peer:
        shoestring("train", data, f"--model={options.model}", "--lora=16", *AS_WRITTEN, "--out", folder / "run")
        found = json.loads(shoestring("eval", folder / "run", test, "--generate", "--max-tokens=100", "--json").stdout)
        print(f"| Shoestring | {found['exact_match']:.1%} | {found['valid_json']:.1%} |", flush=True)
    for rate in options.rates:
        peer = Peer(options.model, rate, lora=True)
        steps = options.epochs * math.ceil(options.rows / BATCH)
        schedule = transformers.get_cosine_schedule_with_warmup(peer.optimizer, steps // 10, steps)
        for _ in range(options.epochs):
            peer.epoch(pairs_in(data), schedule)
        found = scores(peer.answers(pairs_in(test)), [answer for _, answer in pairs_in(test)])
        print(f"| PEFT, rate {rate:g} | {found['exact_match']:.1%} | {found['valid_json']:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rates", type=float, nargs="*", default=[3e-4, 6e-4, 1e-4])
    parser.add_argument("--data", help="JSONL with a prompt and a completion")
    parser.add_argument("--test")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--test-rows", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=3, help="of PEFT")
    parser.add_argument("--only-peer", action="store_true")
    parser.add_argument("--peer", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        peer_learns_facts(options)
        return
    with tempfile.TemporaryDirectory(dir=".") as folder:
        (task if options.data else facts)(options, Path(folder))


if __name__ == "__main__":
    main()
