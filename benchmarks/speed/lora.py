"""Whole LoRA steps beside PEFT's on the same batches: rank 16 on all matrices, batch 8, no memory budget.

With --shared-prompt, every example has the same system prompt of that many tokens.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

from support.weigh import AS_WRITTEN, cpu_name

from benchmarks.race import end_turn, print_table, race, training

LR = 1e-4
RANK = 16
PEERS = ("unpadded", "padded", "compiled", "bf16", "bitsandbytes")


def read_pairs(path: str) -> list[tuple[str, str]]:
    """Each row's first two fields are its prompt and its answer."""
    lines = Path(path).read_text(encoding="utf-8").splitlines()
    return [tuple(json.loads(line).values())[:2] for line in lines]


def system_prompt(options: argparse.Namespace) -> str:
    """Made of the data's own prompts, as a list of cases would be."""
    from shoestring.data.hub import locate
    from shoestring.data.tokenizers.saved import model_tokenizer

    tokenizer = model_tokenizer(locate(options.model, weights=False))
    text = "\n".join(prompt for prompt, _ in read_pairs(options.data)[:200])
    return tokenizer.decode(tokenizer.encode(text)[: options.shared_prompt]).strip()


def peer_model(name: str, variant: str):
    import peft
    import torch
    import transformers

    more = {"dtype": torch.bfloat16 if variant == "bf16" else torch.float32}
    if variant == "bitsandbytes":
        more["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **more)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    if variant == "compiled":
        for layer in model.base_model.model.model.layers:
            layer.compile(dynamic=True)
    return model.train()


def run_peer(options: argparse.Namespace) -> None:
    """Only the order of the examples is taken from Shoestring. Logits are made for supervised tokens alone."""
    import torch
    import transformers
    from torch.nn import functional

    from shoestring.data.sampling.batches import shuffled

    pairs = read_pairs(options.data)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    system = [{"role": "system", "content": system_prompt(options)}] if options.shared_prompt else []
    model = peer_model(options.model, options.peer)
    inner = model.base_model.model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def example(place: int) -> tuple[torch.Tensor, torch.Tensor]:
        question, answer = pairs[shuffled(place, len(pairs), 0, 0, 0)[0]]
        messages = [*system, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor(tokenizer.encode(prompt + answer + tokenizer.eos_token))
        labels = ids.clone()
        labels[: len(tokenizer.encode(prompt))] = -100
        return ids[:-1], labels[1:]

    def summed_loss(examples: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        """Padding on the right needs no mask in a causal model."""
        ids = torch.nn.utils.rnn.pad_sequence([ids for ids, _ in examples], batch_first=True)
        labels = torch.nn.utils.rnn.pad_sequence([each for _, each in examples], batch_first=True, padding_value=-100)
        hidden_states = inner.model(ids, use_cache=False).last_hidden_state[labels >= 0]
        hidden_states = hidden_states / getattr(inner.config, "logits_scaling", 1)  # Granite's
        return functional.cross_entropy(inner.lm_head(hidden_states).float(), labels[labels >= 0], reduction="sum")

    for step in itertools.count():
        examples = [example(place) for place in range(step * options.batch, (step + 1) * options.batch)]
        start = time.perf_counter()
        targets = sum(int((labels >= 0).sum()) for _, labels in examples)
        total = 0.0
        for group in [examples] if options.peer == "padded" else [[each] for each in examples]:
            loss = summed_loss(group) / targets
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_turn(loss=total, step_s=time.perf_counter() - start)


def has_bf16() -> bool:
    probe = "import torch; print(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout.strip() == "True"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSONL with a prompt and an answer in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1, help="in each of three rounds")
    parser.add_argument("--shared-prompt", type=int, default=0)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["unpadded", "compiled", "bf16"])
    parser.add_argument("--variants", nargs="+", default=[""], help="more flags for Shoestring")
    parser.add_argument("--gguf", help="the same model as a file, for one more contender")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(options)
        return

    peers = {
        f"PEFT, {variant}": [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--peer", variant]
        for variant in options.peers
        if variant != "bf16" or has_bf16()
    }
    recipe = [f"--batch={options.batch}", f"--val={options.data}", *AS_WRITTEN]
    recipe += [f"--lora={RANK}", f"--lora-alpha={2 * RANK}", f"--lr={LR}", "--schedule=constant", "--warmup=0"]
    if options.shared_prompt:
        recipe.append(f"--system={system_prompt(options)}")
    ours = {
        f"Shoestring `{variant}`" if variant else "Shoestring": training(
            options.data, f"--model={options.model}", *recipe, *variant.split()
        )
        for variant in options.variants
    }
    if options.gguf:
        ours["Shoestring, from GGUF"] = training(options.data, f"--model={options.gguf}", *recipe)
    results = race(peers | ours, steps=options.steps)
    rows = results[next(iter(ours))].rows
    tokens = (rows[-1]["tokens"] - rows[0]["tokens"]) / (len(rows) - 1)
    print(f"{Path(options.model).name} on {cpu_name()}, {tokens:.0f} tokens a step")
    print_table(results, list(peers))


if __name__ == "__main__":
    main()
