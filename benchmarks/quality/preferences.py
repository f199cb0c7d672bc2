"""DPO and GRPO at their default rates, beside TRL on the same model and data, with LoRA of rank 16 on all matrices.

TRL's time is that of a few steps; for DPO it is scaled to the whole run. Its reference is the model without adapters.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from support.weigh import AS_WRITTEN, cpu_name, shoestring, step_rows, weigh

from benchmarks.sweeps.tuning_defaults import first_rows
from shoestring.tasks.scores import is_exact

PAIRS = 1000
PROMPTS = 4
GROUP = 8
SLOTS = Path(__file__).parents[2] / "examples" / "slots_reward.py"
MAX_TOKENS = 80


def turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def exact(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    return [float(is_exact(each[0]["content"], wanted)) for each, wanted in zip(completions, answer, strict=True)]


def run_trl(options: argparse.Namespace) -> None:
    import datasets
    import peft
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    common |= {"max_steps": options.peer_steps + 1, "output_dir": options.folder}
    more = {"peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), "callbacks": [Clock()]}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    if options.kind == "dpo":
        rows = [
            {"prompt": turn("user", f"{row['instruction']}\n\n{row['input']}".strip())}
            | {key: turn("assistant", row[key]) for key in ("chosen", "rejected")}
            for row in json.loads(Path(options.data).read_bytes())[:PAIRS]
        ]
        config = trl.DPOConfig(per_device_train_batch_size=8, **common)
        trl.DPOTrainer(model, args=config, train_dataset=datasets.Dataset.from_list(rows), **more).train()
    else:
        lines = map(json.loads, Path(options.data).read_text(encoding="utf-8").splitlines())
        rows = [{"prompt": turn("user", row["prompt"]), "answer": row["completion"]} for row in lines]
        sizes = {"per_device_train_batch_size": PROMPTS * GROUP, "num_generations": GROUP}
        config = trl.GRPOConfig(max_completion_length=MAX_TOKENS, **sizes, **common)
        trl.GRPOTrainer(model, exact, config, datasets.Dataset.from_list(rows), **more).train()
    print(f"\n{(ends[-1] - ends[0]) / options.peer_steps}")


def trl_step(options: argparse.Namespace, model: object, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak in GB."""
    arguments = [f"--model={model}", f"--peer-steps={options.peer_steps}", f"--folder={folder / 'trl'}"]
    peer = weigh(sys.executable, "-m", __spec__.name, options.kind, options.data, *arguments)
    return float(peer.stdout.splitlines()[-1]), peer.peak_bytes / 1e9


def dpo(options: argparse.Namespace, folder: Path) -> None:
    rows = json.loads(Path(options.data).read_bytes())
    (folder / "train.json").write_text(json.dumps(rows[:PAIRS]))
    (folder / "test.json").write_text(json.dumps([row | {"output": None} for row in rows[PAIRS:]]))
    flags = [
        f"--model={options.model}",
        "--objective=dpo",
        "--sft-weight=0",
        "--lora=16",
        "--memory=900MB",
        *options.flags.split(),
    ]
    flags += [f"--val={folder / 'test.json'}", "--eval-every=1000", "--eval-tokens=1M"]
    run = shoestring("train", folder / "train.json", *flags, *AS_WRITTEN, "--out", folder / "run")
    steps = len(step_rows(folder / "run"))
    print(f"Shoestring: {run.seconds:.0f} s for {steps} steps, {run.peak_bytes / 1e9:.2f} GB")
    last = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    print(f"Against the reference, as TRL counts it, it prefers the chosen answer in {last['val_accuracy']:.0%}.")
    for name, model in (("Before", options.model), ("After", folder / "run")):
        print(name, shoestring("eval", model, folder / "test.json", "--json").stdout, end="", flush=True)
    if options.peer_steps:
        step_s, peak = trl_step(options, options.model, folder)
        print(f"TRL: {step_s:.1f} s a step, so {steps * step_s:.0f} s, {peak:.2f} GB")


def grpo(options: argparse.Namespace, folder: Path) -> None:
    brief = first_rows(options.data, options.brief_rows, folder / "brief.jsonl")
    test = first_rows(options.test, options.test_rows, folder / "test.jsonl")
    start = folder / "start"
    shoestring(
        "train",
        brief,
        f"--model={options.model}",
        "--lora=16",
        "--epochs=1",
        "--no-compare",
        *AS_WRITTEN,
        "--out",
        start,
    )
    flags = ["--objective=grpo", f"--reward={SLOTS}:slots", f"--batch={PROMPTS}", f"--group={GROUP}"]
    flags += [f"--max-tokens={MAX_TOKENS}", f"--steps={options.steps}", f"--seed={options.seed}", "--eval-every=0"]
    flags += [f"--save-every={options.eval_every}", "--keep=99", *options.flags.split()]
    run = shoestring("train", options.data, "--from", start, *flags, *AS_WRITTEN, "--out", folder / "run")

    def exact_match(step: int) -> float:
        answers = shoestring("predict", folder / "run", test, f"--checkpoint={step}", "--max-tokens=100", "--jsonl")
        rows = map(json.loads, answers.stdout.splitlines())
        return statistics.fmean(is_exact(row["prediction"], row["completion"]) for row in rows)

    curve = ", ".join(f"{exact_match(step):.1%} at {step}" for step in range(0, options.steps + 1, options.eval_every))
    step_s = statistics.fmean(row["step_s"] for row in step_rows(folder / "run"))
    print(f"Seed {options.seed}: {curve}; {run.seconds:.0f} s, {step_s:.1f} s a step, {run.peak_bytes / 1e9:.2f} GB")
    if options.peer_steps:
        print("TRL: {:.1f} s a step, {:.2f} GB".format(*trl_step(options, start / "model", folder)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["dpo", "grpo"])
    parser.add_argument("data", help="for dpo, JSON with instruction, input, chosen and rejected; for grpo, JSONL")
    parser.add_argument("--test", help="for grpo")
    parser.add_argument("--test-rows", type=int, default=500)
    parser.add_argument("--brief-rows", type=int, default=400, help="on which the start is tuned for one epoch")
    parser.add_argument("--steps", type=int, default=280)
    parser.add_argument("--eval-every", type=int, default=280)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flags", default="")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-steps", type=int, default=4)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        run_trl(options)
        return
    print(f"On {cpu_name()}", flush=True)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        (dpo if options.kind == "dpo" else grpo)(options, Path(folder))


if __name__ == "__main__":
    main()
