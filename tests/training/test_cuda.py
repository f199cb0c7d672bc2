"""What only a real NVIDIA card can show, from Ampere on. `make test-gpu` runs these."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import TINY, job_of, metrics, random_batch, started_engine, stored
from support.hf_models import publish_hf_model
from support.published import FAQ, byte_level_tokenizer, publish, transformers_reply, write_faq

import shoestring
from shoestring.models.config import ModelConfig
from shoestring.planning import devices
from shoestring.settings.presets import Shape
from shoestring.settings.run_config import Lora

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
SMALL = TINY | {"width": 256, "ff": 512, "batch": 8, "seq": 512, "eval_tokens": 1024, "device": "cuda"}


@pytest.fixture(autouse=True)
def needs_ampere():
    if devices.found() != "cuda" or not devices.has_bf16(CUDA):
        pytest.skip("needs an NVIDIA GPU from Ampere on")


def skip_without_fp8():
    pytest.importorskip("torchao")
    if not devices.has_fp8(CUDA):
        pytest.skip("this GPU has no fp8")


def error(found, expected):
    return float((found.cpu() - expected).norm() / expected.norm())


def losses(run):
    return [row["loss"] for row in metrics(run) if "loss" in row]


@pytest.mark.parametrize("lora", [None, Lora(4, 12, ()), Lora(8, 8, ("q_proj", "v_proj"))], ids=str)
@pytest.mark.parametrize(
    ("precision", "most"),
    [("fp32", 1e-4), ("fp16", 0.005), ("bf16", 0.03), ("fp8", 0.3)],
)
def test_every_gradient_equals_the_cpus(small_tiles, lora, precision, most):
    def gradients(precision):
        job = job_of(config, 3, 50, precision=precision)
        engine = started_engine(job)
        for weight in job.model.trained:
            if "lora_B" in weight.spec.name:  # zeros would leave A without a gradient
                replace(weight, std=0.02).initialise(engine.store, seed=2)
        outcome = engine.gradients(random_batch(job, 0, [50, 7, 31]))
        found = stored(engine.store, [weight.gradient for weight in job.model.trained])
        return outcome, {name: gradient / engine.loss_scale for name, gradient in found.items()}

    if precision == "fp8":
        skip_without_fp8()
    config = ModelConfig(Shape(width=64, layers=2, heads=4, kv_heads=2, ff=136, vocab=300, tied=True), 50, lora=lora)
    expected_outcome, expected = gradients("fp32")
    with devices.computing_on(CUDA, None, compiles=False):
        outcome, found = gradients(precision)
    assert outcome == pytest.approx(expected_outcome, rel=most / 5)
    assert max(error(found[name], expected[name]) for name in expected) < most


@pytest.mark.parametrize("compiles", [False, True])
def test_fp8_learns_as_bf16_does(text_file, tmp_path, compiles):
    skip_without_fp8()
    settings = SMALL | {"steps": 100, "seq": 128, "eval_tokens": 2048, "compile": compiles}
    half, eight = (shoestring.train(text_file, out=tmp_path / p, precision=p, **settings) for p in ("bf16", "fp8"))
    assert losses(eight.out) != losses(half.out)
    assert eight.val_loss < losses(eight.out)[0] / 4
    assert eight.val_loss == pytest.approx(half.val_loss, abs=0.02)


def write_data(folder, objective):
    if objective == "dpo":
        rows = [{"prompt": question, "chosen": answer, "rejected": "No idea."} for question, answer in FAQ.items()]
        (path := folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path
    if objective == "classify":
        with (path := folder / "labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((question, question.split()[0]) for question in FAQ)])
        return path
    return write_faq(folder / "faq.csv")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"lora": 4, "compile": True}),
        ("gpt2", {"lora": 4}),
        ("mistral", {"lora": 4, "weight_bits": 16}),
        ("mistral", {"lora": 4, "base_bits": 8}),
        ("mistral", {"lora": 4, "base_bits": 4}),
        ("mistral", {"lora": 4, "objective": "dpo"}),
        ("mistral", {"objective": "dpo"}),
        ("mistral", {"objective": "classify"}),
        ("mistral", {"factor_rank": 8, "sparse": 0.1}),
        ("gemma3_text", {"lora": 4}),
        ("qwen3_moe", {}),
        ("lfm2", {}),
        ("qwen3_5_text", {"lora": 4}),
        ("granitemoehybrid", {"lora": 4}),
        ("modernbert", {"objective": "classify"}),
        ("bert", {"objective": "classify"}),
    ],
    ids=str,
)
def test_a_fine_tune_learns_what_the_cpu_does(tmp_path, family, settings):
    if family in ("qwen3", "gpt2", "mistral"):
        publish(tmp_path / "base", family, noise=0.05)
    else:
        (tokenizer := byte_level_tokenizer()).add_special_tokens({"cls_token": "[CLS]", "mask_token": "[MASK]"})
        publish_hf_model(tmp_path / "base", family, "masked" if "bert" in family else "causal", tokenizer=tokenizer)
    data = write_data(tmp_path, settings.get("objective"))
    settings = settings | {"model": tmp_path / "base", "val": data, "steps": 4, "batch": 4, "lr": 0.002}
    on_cpu = {"compile": None} | ({} if "base_bits" in settings else {"precision": "fp32"})
    expected = losses(shoestring.train(data, out=tmp_path / "cpu", **settings | on_cpu).out)
    whole = shoestring.train(data, out=tmp_path / "a", device="cuda", **settings).out
    assert losses(whole) == pytest.approx(expected, abs=0.03)
    assert abs(expected[0] - expected[-1]) > 0.005
    shoestring.train(data, out=tmp_path / "b", device="cuda", stop_at=2, **settings)
    assert losses(shoestring.resume(tmp_path / "b").out) == pytest.approx(losses(whole), abs=0.01)


@pytest.mark.parametrize("lora", [None, 4])
def test_grpo_raises_the_reward(tmp_path, lora):
    publish(tmp_path / "base")
    (tmp_path / "r.py").write_text("def letters(completions, **_): return [text.count('e') for text in completions]")
    settings = {"objective": "grpo", "reward": f"{tmp_path}/r.py:letters", "max_tokens": 8, "steps": 60, "batch": 4}
    settings |= {"model": tmp_path / "base", "lora": lora, "lr": 0.01, "eval_every": 0, "device": "cuda"}
    run = shoestring.train(write_faq(tmp_path / "faq.csv"), out=tmp_path / "run", **settings).out
    rewards = [row["reward"] for row in metrics(run) if "reward" in row]
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5])


def test_a_model_from_the_gpu_answers_and_exports(command, tmp_path):
    publish(tmp_path / "base", "mistral", noise=0.02)
    settings = {"model": tmp_path / "base", "steps": 300, "batch": 4, "lr": 0.005, "device": "cuda"}
    run = shoestring.train(write_faq(tmp_path / "faq.csv"), out=tmp_path / "run", **settings).out
    exported = shoestring.export_model(run, format="hf", out=tmp_path / "hf").path
    question = next(iter(FAQ))
    answer, has_stopped = transformers_reply(exported, question)
    assert has_stopped
    assert answer.startswith(tuple(each[:3] for each in FAQ.values()))
    chat = [sys.executable, "-m", "shoestring", "chat", run, "--temperature", "0"]
    assert answer in subprocess.run(chat, input=question, capture_output=True, text=True, check=True).stdout
    assert command("export", run, "--format", "gguf", "--out", tmp_path / "a.gguf")[0] == 0
