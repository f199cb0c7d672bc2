"""An encoder tuned as a tagger, beside a transformers loop with the same batch, learning rate and epochs.

Both choose their checkpoint on the validation file. The F1 is seqeval's. With --steps, only the speed is measured.
"""

import argparse
import copy
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from seqeval.metrics import f1_score
from support.weigh import shoestring, step_rows, weigh

# Shoestring's defaults.
BATCH = 16
EPOCHS = 3
LR_TIMES_WIDTH = 0.1

CHUNK = 4  # sentences, with --less-padding
WARMING_STEPS = 2  # that are not timed

Sentence = tuple[list[str], list[str]]  # its words and their tags


def read(path: Path) -> list[Sentence]:
    sentences: list[Sentence] = [([], [])]
    for line in path.read_text(encoding="utf-8").split("\n"):
        if not line.strip():
            sentences.append(([], []))
            continue
        word, tag = line.split("\t")
        sentences[-1][0].append(word)
        sentences[-1][1].append(tag)
    return [sentence for sentence in sentences if sentence[0]]


def encoded(tokenizer: object, sentences: list[Sentence]) -> tuple[dict, list[dict[int, int]]]:
    """The model's inputs, and for each sentence the position of each word's first piece."""
    inputs = tokenizer([words for words, _ in sentences], is_split_into_words=True, padding=True, return_tensors="pt")
    firsts = [
        {word: position for position, word in reversed(list(enumerate(inputs.word_ids(row)))) if word is not None}
        for row in range(len(sentences))
    ]
    return inputs, firsts


def seqeval_f1(model: object, tokenizer: object, sentences: list[Sentence]) -> float:
    import torch

    sentences = sorted(sentences, key=lambda sentence: len("".join(sentence[0])))
    found = []
    for at in range(0, len(sentences), BATCH):
        inputs, firsts = encoded(tokenizer, sentences[at : at + BATCH])
        with torch.no_grad():
            best = model.eval()(**inputs).logits.argmax(2).tolist()
        for (words, _), first, numbers in zip(sentences[at : at + BATCH], firsts, best, strict=True):
            found.append([model.config.id2label[numbers[first[n]]] if n in first else "O" for n in range(len(words))])
    return float(f1_score([tags for _, tags in sentences], found))


def speed(seconds: list[float]) -> float:
    timed = seconds[WARMING_STEPS:]
    return BATCH * len(timed) / sum(timed)


def run_peer(options: argparse.Namespace) -> None:
    import torch
    import transformers

    torch.manual_seed(options.seed)
    train = read(options.train)
    names = sorted({tag for _, tags in train for tag in tags})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, add_prefix_space=True)
    model = transformers.AutoModelForTokenClassification.from_pretrained(options.model, id2label=dict(enumerate(names)))
    epoch = -(-len(train) // BATCH)
    steps = options.steps or EPOCHS * epoch
    lr = LR_TIMES_WIDTH / model.config.hidden_size
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def summed_loss(sentences: list[Sentence]) -> torch.Tensor:
        inputs, firsts = encoded(tokenizer, sentences)
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, ((_, tags), first) in enumerate(zip(sentences, firsts, strict=True)):
            labels[row, list(first.values())] = torch.tensor([names.index(tags[word]) for word in first])
        return model(**inputs, labels=labels).loss * (labels >= 0).sum()

    chance = random.Random(options.seed)
    seconds = []
    best = (-1.0, {})
    for step in range(steps):
        if step % epoch == 0:
            chance.shuffle(train)
        start = time.perf_counter()
        batch = sorted(train[step % epoch * BATCH :][:BATCH], key=lambda sentence: len("".join(sentence[0])))
        size = CHUNK if options.less_padding else BATCH
        model.train()
        loss = sum(summed_loss(batch[at : at + size]) for at in range(0, len(batch), size))
        (loss / sum(len(words) for words, _ in batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        if (step + 1) % epoch == 0 and (f1 := seqeval_f1(model, tokenizer, read(options.val))) > best[0]:
            best = f1, copy.deepcopy(model.state_dict())
    if options.steps:
        print(json.dumps([None, speed(seconds)]))
        return
    model.load_state_dict(best[1])
    print(json.dumps([seqeval_f1(model, tokenizer, read(options.test)), speed(seconds)]))


def exported_f1(folder: Path, test: Path) -> float:
    import transformers

    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    return seqeval_f1(model, transformers.AutoTokenizer.from_pretrained(folder), read(test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a word, a tab and a tag on each line")
    parser.add_argument("val", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, help="time so many steps, and score nothing")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--less-padding", action="store_true", help="the peer sorts a batch's sentences by length")
    parser.add_argument("--flags", default="", help="more for Shoestring")
    parser.add_argument("--only", choices=["peer", "ours"])
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        run_peer(options)
        return

    def show(name: str, f1: float | None, sentences_per_s: float, peak_bytes: int) -> None:
        score = "" if f1 is None else f"{f1:.2%}"
        print(f"| {name} | {score} | {sentences_per_s:.1f} | {peak_bytes / 1e9:.2f} |", flush=True)

    print("| Trainer | F1 by seqeval | Sentences/s | Peak (GB) |\n|---|---|---|---|")
    if options.only != "ours":
        peer = weigh(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--as-peer")
        show("transformers", *json.loads(peer.stdout), peer.peak_bytes)
    if options.only == "peer":
        return
    with tempfile.TemporaryDirectory() as name:
        run = Path(name, "run")
        brief = [f"--steps={options.steps}", "--eval-every=0", "--no-compare"] if options.steps else []
        flags = [f"--model={options.model}", f"--val={options.val}", f"--seed={options.seed}", *brief]
        ours = shoestring("train", options.train, *flags, *options.flags.split(), "--out", run)
        f1 = None if options.steps else exported_f1(run / "model", options.test)
        show("Shoestring", f1, speed([row["step_s"] for row in step_rows(run)]), ours.peak_bytes)
        if not options.steps:
            own = json.loads(shoestring("eval", run, options.test, "--json").stdout)["f1"]
            print(f"\n`shoestring eval` gives an F1 of {own:.2%}.")


if __name__ == "__main__":
    main()
