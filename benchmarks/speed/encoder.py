"""Whole steps of an encoder as a classifier, with every weight trained and dropout on, beside transformers' own.

The peer pads the whole batch, or sorts it by length and pads each quarter, and may be compiled.
"""

import argparse
import csv
import itertools
import sys
import time

from support.weigh import cpu_name

from benchmarks.race import end_turn, print_table, race, training

LR = 1e-4
WARM_STEPS = 2  # not timed
PEERS = ("padded", "sorted", "compiled", "bf16")


def run_peer(options: argparse.Namespace) -> None:
    """Only the order of the texts is taken from Shoestring."""
    import torch
    import transformers

    from shoestring.data.sampling.batches import shuffled

    with open(options.data, encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    labels = sorted({label for _, label in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(labels), dtype=torch.float32
    ).train()
    if options.peer == "compiled":
        model.compile(dynamic=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)
    part_size = options.batch if options.peer == "padded" else -(-options.batch // 4)
    for step in itertools.count():
        places = range(step * options.batch, (step + 1) * options.batch)
        chosen = [rows[shuffled(place, len(rows), 0, 0, 0)[0]] for place in places]
        chosen.sort(key=lambda row: len(tokenizer.encode(row[0])))
        parts = [chosen[start : start + part_size] for start in range(0, len(chosen), part_size)]
        inputs = [tokenizer([text for text, _ in part], padding=True, return_tensors="pt") for part in parts]
        began = time.perf_counter()
        total = 0.0
        for part, batch in zip(parts, inputs, strict=True):
            with torch.autocast("cpu", enabled=options.peer == "bf16"):
                logits = model(**batch).logits.float()
            targets = torch.tensor([labels.index(label) for _, label in part])
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / options.batch
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_turn(loss=total, step_s=time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CSV of a text and a label")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=4, help="in each of three rounds")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:3], help="add bf16 if the CPU has it")
    parser.add_argument("--variants", nargs="+", default=[""], help="more flags for Shoestring")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(options)
        return
    peers = {
        f"transformers, {variant}": [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer", variant]
        for variant in options.peers
    }
    recipe = [f"--model={options.model}", f"--batch={options.batch}", f"--val={options.data}"]
    recipe += ["--objective=classify", f"--lr={LR}"]
    ours = {
        f"Shoestring `{variant}`" if variant else "Shoestring": training(options.data, *recipe, *variant.split())
        for variant in options.variants
    }
    results = race(peers | ours, steps=options.steps, warm_steps=WARM_STEPS)
    print(f"{options.model} on {cpu_name()}, {options.batch} texts a step")
    print_table(results, list(peers))


if __name__ == "__main__":
    main()
