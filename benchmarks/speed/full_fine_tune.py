"""A fine-tune beside a plain transformers loop on the same batches: losses, speed and memory."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from support.weigh import AS_WRITTEN, shoestring, step_rows, weigh

LR = 1e-4


def run_peer(options: argparse.Namespace) -> None:
    """Padded to the longest example of each batch. Only the order of the examples is taken from Shoestring."""
    import torch
    import transformers

    from shoestring.data.sampling.batches import permuted
    from shoestring.randomness import derive_seed

    rows = [json.loads(line) for line in Path(options.data).read_text(encoding="utf-8").splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)
    for step in range(options.steps):
        start, places = time.perf_counter(), range(step * options.batch, (step + 1) * options.batch)
        chosen = [rows[permuted(place, len(rows), derive_seed(0, "order", 0, 0))] for place in places]
        questions = [[{"role": "user", "content": row["question"]}] for row in chosen]
        prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, tokenize=False)
        texts = [prompt + row["answer"] + tokenizer.eos_token for prompt, row in zip(prompts, chosen, strict=True)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, prompt in zip(labels, tokenizer(prompts).input_ids, strict=True):
            row[: len(prompt)] = -100
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "step_s": time.perf_counter() - start}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL with question and answer, of under 16 million characters")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--variants", nargs="+", default=["", "--memory 900MB"])
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(options)
        return
    peer = weigh(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer")
    results = {"transformers": (peer.peak_bytes, [json.loads(line) for line in peer.stdout.splitlines()])}
    recipe = [f"--{name}={getattr(options, name)}" for name in ("model", "batch", "steps")]
    recipe += [f"--lr={LR}", "--schedule=constant", "--warmup=0", "--eval-every=0", f"--val={options.data}"]
    recipe += ["--precision=fp32"]
    for variant in options.variants:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            ours = shoestring(
                "train", options.data, *recipe, *variant.split(), *AS_WRITTEN, "--no-compare", "--out", folder
            )
            results[f"`{variant}`" if variant else "Shoestring"] = ours.peak_bytes, (rows := step_rows(Path(folder)))
    theirs, tokens = results["transformers"][1], rows[-1]["tokens"] - rows[1]["tokens"]
    print("| Trainer | Peak (GB) | Tokens/s | Against transformers | First loss | Last | Largest difference |")
    print("|---|---|---|---|---|---|---|")
    for name, (peak, rows) in results.items():
        seconds, peer_s = (sum(row["step_s"] for row in found[2:]) for found in (rows, theirs))
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(rows, theirs, strict=True))
        losses = f"{rows[0]['loss']:.4f} | {rows[-1]['loss']:.4f} | "
        losses += "" if "lora" in name or rows is theirs else f"{gap:.0e}"
        print(f"| {name} | {peak / 1e9:.2f} | {tokens / seconds:.0f} | {peer_s / seconds:.2f} | {losses} |")


if __name__ == "__main__":
    main()
