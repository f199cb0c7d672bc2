"""An encoder tuned as a classifier in a budget, beside a plain transformers loop with the same batches."""

import argparse
import csv
import json
import sys
import tempfile
import time
from pathlib import Path

from support.weigh import shoestring, step_rows, weigh

LR = 1e-4
BATCH = 32


def read(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def run_peer(name: str, folder: Path, steps: int) -> None:
    """Without dropout on either side. From Shoestring it takes the order of the texts and the head's first values."""
    import torch
    import transformers

    from shoestring.data.sampling.batches import shuffled
    from shoestring.randomness import derive_seed

    train, test = read(folder / "train.csv"), read(folder / "test.csv")
    labels, tokenizer = sorted({label for _, label in train}), transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels)).eval()
    generator = torch.Generator().manual_seed(derive_seed(0, "initial", "classifier.weight", 0))
    model.classifier.weight.data.normal_(0, 0.02, generator=generator)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, -(-steps // 10), steps)

    def logits(rows: list[list[str]]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")
        return model(**batch).logits, torch.tensor([labels.index(label) for _, label in rows])

    start = time.perf_counter()
    for step in range(steps):
        places = (divmod(place, len(train)) for place in range(step * BATCH, (step + 1) * BATCH))
        rows = [train[shuffled(index, len(train), 0, epoch, 0)[0]] for epoch, index in places]
        torch.nn.functional.cross_entropy(*logits(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        schedule.step()  # first, as Shoestring's warm-up does not start at 0
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        found = (logits(test[at : at + BATCH]) for at in range(0, len(test), BATCH))
        print(json.dumps([sum(int((y.argmax(1) == wanted).sum()) for y, wanted in found) / len(test), seconds]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="CSV of a text and a label")
    parser.add_argument("test", type=Path)
    parser.add_argument("--labels", type=int, default=10, help="how many to keep, evenly from the alphabet")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--memory", default="900MB")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--flags", default="", help="more for Shoestring")
    parser.add_argument("--only-ours", action="store_true")
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(options.model, options.peer, options.steps)
        return
    names = sorted({label for _, label in read(options.train)})
    kept = names[:: len(names) // options.labels][: options.labels]
    with tempfile.TemporaryDirectory() as name:
        train, test, run = Path(name, "train.csv"), Path(name, "test.csv"), Path(name, "run")
        for source, path in ((options.train, train), (options.test, test)):
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([["text", "label"], *(row for row in read(source) if row[1] in kept)])
        recipe = [
            f"--model={options.model}",
            "--no-dropout",
            "--objective=classify",
            f"--batch={BATCH}",
            f"--steps={options.steps}",
        ]
        recipe += [f"--lr={LR}", "--schedule=linear", "--min-lr=0", f"--val={test}", "--eval-every=0"]
        ours = shoestring("train", train, *recipe, *options.flags.split(), f"--memory={options.memory}", "--out", run)
        scored = shoestring("eval", run, test, f"--memory={options.memory}", "--json")
        seconds, score = sum(row["step_s"] for row in step_rows(run)), json.loads(scored.stdout)
        peak = max(ours.peak_bytes, scored.peak_bytes)
        rows = [(f"`--memory {options.memory}`", score["accuracy"], seconds, peak)]
        if not options.only_ours:
            peer = weigh(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer", name)
            rows.insert(0, ("transformers", *json.loads(peer.stdout), peer.peak_bytes))
    print(f"| Trainer | Accuracy on {score['tokens']} texts | Peak (GB) | Texts/s |\n|---|---|---|---|")
    for trainer, accuracy, took, peak in rows:
        print(f"| {trainer} | {accuracy:.2%} | {peak / 1e9:.2f} | {BATCH * options.steps / took:.1f} |")


if __name__ == "__main__":
    main()
