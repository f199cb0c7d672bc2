"""Whole LoRA runs on a packed base, and the cache that holds it."""

import json

import peft
import pytest
import torch
from support import all_on_disk, assert_same_run, flags, metrics, slowly, use_kernel
from support.launching import together
from support.published import AS_WRITTEN, FAQ, asking, opened, publish, their_logits, transformers_reply, write_faq

import shoestring
from shoestring.kernels import library

TUNING = {"lora": 16, "steps": 80, "batch": 4, "lr": 0.02, "eval_every": 0} | AS_WRITTEN


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    publish(folder / "base")
    return write_faq(folder / "faq.csv"), {"model": folder / "base", "val": folder / "faq.csv"}


def base_bits(run):
    return json.loads((run / "run.json").read_text())["recipe"]["base_bits"]


@pytest.mark.parametrize("bits", [8, *slowly(4)])
def test_a_run_learns_and_resumes_to_the_same_bits_whatever_became_of_the_cache(given, tmp_path, bits):
    data, settings = given[0], given[1] | TUNING | {"base_bits": bits, "cache": tmp_path / "cache"}
    whole = shoestring.train(data, out=tmp_path / "a", **settings).out
    (packed,) = (tmp_path / "cache").glob("base-*/packed.safetensors")
    made, contents = packed.stat().st_ino, packed.read_bytes()
    shoestring.train(data, out=tmp_path / "b", **settings, stop_at=70)
    assert packed.stat().st_ino == made
    packed.write_bytes(contents[:-9] + bytes(9))
    with all_on_disk():
        assert_same_run(shoestring.resume(tmp_path / "b").out, whole)
    assert packed.read_bytes() == contents
    if bits == 8:  # four bits make another model of one so small
        assert {question: shoestring.load(whole).chat(asking(question), temperature=0) for question in FAQ} == FAQ
        assert transformers_reply(whole / "model", "Where is the bread?") == ("007", True)


@pytest.mark.skipif(library.available() == (library.REFERENCE,), reason="needs native kernels")
def test_eight_bits_are_the_default_unless_other_arithmetic_is_asked_for(given, tmp_path, monkeypatch):
    def bits_with(name, **settings):
        return base_bits(shoestring.train(given[0], out=tmp_path / name, **given[1], lora=4, steps=1, **settings).out)

    assert bits_with("default") == 8
    assert bits_with("precision", precision="fp32") == 32
    assert bits_with("weights", weight_bits=16) == 32
    use_kernel(monkeypatch, "torch")
    assert bits_with("reference") == 32


def test_adapters_on_the_last_layers_open_in_peft(given, tmp_path):
    run = shoestring.train(given[0], out=tmp_path / "run", **given[1], **TUNING | {"steps": 8}, lora_layers=1).out
    adapter = shoestring.export_model(run, format="hf", adapter=True, out=tmp_path / "adapter").path
    model = peft.PeftModel.from_pretrained(opened(given[1]["model"]), adapter)
    assert all(".layers.1." in name for name, _ in model.named_parameters() if "lora_" in name)
    ids = list(range(40))
    torch.testing.assert_close(their_logits(model, ids), their_logits(opened(run / "model"), ids), atol=1e-4, rtol=1e-4)


def test_the_plan_keeps_the_frozen_layers_output_only_for_a_second_epoch(given, command):
    def parts(epochs):
        flags = ["--model", given[1]["model"], "--lora", 4, "--lora-layers", 1, "--batch", 4, "--eval-every", 0]
        flags += ["--augment", 0]
        return json.loads(command("plan", given[0], *flags, "--epochs", epochs, "--json")[1])["memory_bytes"]

    assert parts(3).keys() - parts(1).keys() == {"frozen layers' output"}


@pytest.mark.slow
def test_two_processes_give_the_losses_of_one(given, tmp_path):
    settings = given[1] | TUNING | {"steps": 4, "base_bits": 8, "micro_batch": 1}
    alone = shoestring.train(given[0], out=tmp_path / "a", **settings).out
    assert together(2, "train", given[0], *flags(settings), "--out", tmp_path / "b") == [0, 0]
    losses = [[row["loss"] for row in metrics(run)] for run in (alone, tmp_path / "b")]
    assert losses[1] == pytest.approx(losses[0], abs=0.02)


def test_trial_steps_run_on_a_made_up_packed_base(given, command):
    code, out, _ = command("benchmark", given[0], "--model", given[1]["model"], "--lora", 4, "--seconds", 0.1, "--json")
    assert code == 0
    assert json.loads(out)["tokens_per_s"] > 0
