"""`--time 22s` beside nanoGPT's recipe for a CPU, on the first nine tenths of a text. Both are timed whole.

The recipe is that of nanoGPT's README: 4 layers of width 128 on characters, and 2,000 AdamW steps of 12 x 64.
It runs here in a plain loop, and is evaluated once, at the end.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

from support.weigh import shoestring, weigh


def run_peer(train: str, val: str) -> float:
    import torch
    from torch import nn

    codes = {character: code for code, character in enumerate(sorted({*train, *val}))}
    train_ids, val_ids = (torch.tensor([codes[character] for character in text]) for text in (train, val))
    block = nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True, bias=False)
    body = nn.TransformerEncoder(block, 4, nn.LayerNorm(128, bias=False), enable_nested_tensor=False)
    model = nn.ModuleList([table := nn.Embedding(len(codes), 128), places := nn.Embedding(64, 128), body])
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.02 / math.sqrt(8 if "out_proj" in name or "linear2" in name else 1))
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer, mask = torch.optim.AdamW(groups, betas=(0.9, 0.99)), nn.Transformer.generate_square_subsequent_mask(64)

    def loss(windows: torch.Tensor) -> torch.Tensor:
        logits = body(table(windows[:, :-1]) + places.weight, mask, is_causal=True) @ table.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    for step in range(1, 2001):
        for group in optimizer.param_groups:
            group["lr"] = step * 1e-5 if step <= 100 else 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - 100) / 1900))
        optimizer.zero_grad()
        loss(train_ids.unfold(0, 65, 1)[torch.randint(len(train_ids) - 64, (12,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with torch.no_grad():
        return float(loss(val_ids.unfold(0, 65, 256))) / math.log(2) * len(val) / len(val.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--time", nargs="+", default=["22s"])
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    parts = text[: (cut := int(0.9 * len(text)))], text[cut:]
    if options.peer:
        print(run_peer(*parts))
        return
    peer = weigh(sys.executable, "-m", __spec__.name, options.text, "--peer")
    print("| Trainer | Bits per byte | Whole command (s) | Of the recipe's time |\n|---|---|---|---|")
    print(f"| nanoGPT's recipe | {float(peer.stdout):.3f} | {peer.seconds:.1f} | 1.00 |")
    with tempfile.TemporaryDirectory() as name:
        train, val = (Path(name, part) for part in ("train.txt", "val.txt"))
        for path, part in zip((train, val), parts, strict=True):
            path.write_text(part, encoding="utf-8")
        for number, time in enumerate(options.time):
            ours = shoestring("train", train, "--val", val, "--time", time, "--out", run := Path(name, str(number)))
            bpb = json.loads(shoestring("eval", run, val, "--json").stdout)["bpb"]
            print(f"| `--time {time}` | {bpb:.3f} | {ours.seconds:.1f} | {ours.seconds / peer.seconds:.2f} |")


if __name__ == "__main__":
    main()
