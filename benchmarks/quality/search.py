"""An embedding model tuned on labelled texts, beside sentence-transformers.

The score is how often the training text that is nearest to a test text has its label. Both models are scored by
sentence-transformers. With --steps, only the speed is measured, in turns.
"""

import argparse
import csv
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from support.weigh import cpu_name, shoestring, weigh

from benchmarks.race import end_turn, print_table, race, training

PAIRS = 64  # in a batch, as in Shoestring's default
CHUNK = 16  # texts, with --less-padding
WARMING_STEPS = 2  # that are not timed

Row = list[str]  # a text and its label


def read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def recall_at_1(model: object, train: list[Row], test: list[Row]) -> float:
    known = model.encode([text for text, _ in train], normalize_embeddings=True)
    asked = model.encode([text for text, _ in test], normalize_embeddings=True)
    nearest = (asked @ known.T).argmax(1)
    return sum(train[index][1] == label for index, (_, label) in zip(nearest, test, strict=True)) / len(test)


def pair_batches(train: list[Row]) -> Iterator[list[list[str]]]:
    """Pairs of texts with one label. No label comes twice in a batch, where it would be its own negative."""
    by_label = defaultdict(list)
    for text, label in train:
        by_label[label].append(text)
    chance = random.Random(0)
    while True:
        labels = chance.sample(sorted(by_label), min(PAIRS, len(by_label)))
        yield [chance.sample(by_label[label], 2) for label in labels]


def run_peer(options: argparse.Namespace) -> None:
    """MultipleNegativesRankingLoss for one epoch, in a plain loop, which is no slower than the Trainer."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.manual_seed(0)
    train = read(options.train)
    model = SentenceTransformer(options.model, device="cpu").train()
    loss = MultipleNegativesRankingLoss(model)
    steps = -(-len(train) // PAIRS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.peer_lr, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def embed(texts: list[str]) -> torch.Tensor:
        if not options.less_padding:
            return model(model.preprocess(texts))["sentence_embedding"]
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        chunks = ([texts[index] for index in order[at : at + CHUNK]] for at in range(0, len(texts), CHUNK))
        vectors = torch.cat([model(model.preprocess(chunk))["sentence_embedding"] for chunk in chunks])
        return vectors[torch.tensor(order).argsort()]

    for _, pairs in zip(range(steps), pair_batches(train), strict=False):
        start = time.perf_counter()
        columns = [list(column) for column in zip(*pairs, strict=True)]
        vectors = embed(columns[0] + columns[1]).chunk(2) if options.less_padding else map(embed, columns)
        value = loss.compute_loss_from_embeddings(list(vectors), None)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if options.steps:
            end_turn(loss=value.item(), step_s=time.perf_counter() - start)
    print(recall_at_1(model.eval(), train, read(options.test)))


def scored(model: object, options: argparse.Namespace) -> float:
    from sentence_transformers import SentenceTransformer

    return recall_at_1(SentenceTransformer(str(model), device="cpu"), read(options.train), read(options.test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="CSV of a text and a label")
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, help="time so many steps in each of three rounds, and score nothing")
    parser.add_argument("--peer-lr", type=float, default=1e-4)
    parser.add_argument("--less-padding", action="store_true", help="the peer sorts a batch's texts by length")
    parser.add_argument("--flags", default="", help="more for Shoestring")
    parser.add_argument("--only", choices=["untuned", "peer", "ours"])
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        run_peer(options)
        return
    peer = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--as-peer"]
    ours = [options.train, f"--model={options.model}", *options.flags.split()]
    if options.steps:
        commands = {"sentence-transformers": peer, "Shoestring": training(*ours)}
        results = race(commands, steps=options.steps, warm_steps=WARMING_STEPS)
        print(f"{options.model} on {cpu_name()}, {2 * PAIRS} texts a step")
        print_table(results, ["sentence-transformers"])
        return

    print("| Trainer | Right label first |\n|---|---|")
    if options.only in (None, "untuned"):
        print(f"| Untuned | {scored(options.model, options):.2%} |", flush=True)
    if options.only in (None, "peer"):
        print(f"| sentence-transformers | {float(weigh(*peer).stdout):.2%} |", flush=True)
    if options.only in (None, "ours"):
        with tempfile.TemporaryDirectory() as name:
            shoestring("train", *ours, "--out", Path(name, "run"))
            print(f"| Shoestring | {scored(Path(name, 'run', 'model'), options):.2%} |")


if __name__ == "__main__":
    main()
