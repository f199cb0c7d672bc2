"""The optimizers and the narrower types, in whole runs."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support import TINY, all_on_disk, assert_same_run, flags, learned, metrics, slowly, tensors_in
from support.published import AS_WRITTEN, opened, our_logits, publish, their_logits, write_faq

import shoestring
from shoestring.kernels.optimizer.fp8 import widened

WIDER = TINY | {"width": 64, "ff": 128, "micro_batch": 3}
LEAN = {"state_bits": 8, "weight_bits": 16, "activation_bits": 8}


@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "adamw", **LEAN},
        {"optimizer": "apollo-mini", "ternary": True, "weight_bits": 8},
        *slowly(
            {"optimizer": "muon", "ternary": True, **LEAN},
            {"optimizer": "adamw", "ternary": True, "weight_bits": 8},
            {"optimizer": "muon", "fully_ternary": True, "weight_bits": 8},
            {"optimizer": "galore-mini", "error_feedback": True, "state_bits": 8},
            {"optimizer": "adam-mini"},
            {"optimizer": "galore", "optimizer_rank": 32, "state_bits": 8},
            {"optimizer": "apollo"},
            {"optimizer": "apollo-mini", "ternary": True, "weight_bits": 16},
        ),
    ],
    ids=str,
)
def test_it_learns_at_its_default_rate_and_resumes_from_disk_to_the_same_bits(text_file, tmp_path, recipe):
    settings = WIDER | recipe | {"steps": 30, "eval_every": 30}
    expected = shoestring.train(text_file, out=tmp_path / "a", **settings).out
    assert metrics(expected)[-1]["val_loss"] < metrics(expected)[0]["loss"] - 1.5
    shoestring.train(text_file, out=tmp_path / "b", **settings, stop_at=19)
    with all_on_disk():
        shoestring.resume(tmp_path / "b", stop_at=22)
    assert_same_run(shoestring.resume(tmp_path / "b").out, expected)


def test_a_lean_run_stores_narrow_tensors_and_opens_in_transformers(text_file, tmp_path):
    run = shoestring.train(text_file, out=tmp_path / "run", **WIDER | LEAN, optimizer="adamw", steps=5).out
    tensors, name = tensors_in(run / "checkpoints/step-000005"), "model.layers.0.mlp.up_proj.weight"
    assert (tensors[name].dtype, tensors[f"{name}@square"].nbytes) == (torch.bfloat16, 2 * (4096 + 16 + 4))
    assert tensors["model.norm.weight"].dtype == tensors["model.norm.weight@mean"].dtype == torch.float32
    ids = list(range(30))
    torch.testing.assert_close(their_logits(opened(run / "model"), ids), our_logits(shoestring.load(run), ids))
    wide = shoestring.train(from_=run, out=tmp_path / "wide", weight_bits=32, state_bits=32, steps=6, lr=1e-9).out
    torch.testing.assert_close(tensors_in(wide / "model")[name], tensors[name].float())


def test_8_bit_latent_weights_ship_as_ternary_ones_and_widen_in_a_branch(text_file, tmp_path):
    run = shoestring.train(text_file, out=tmp_path / "run", **WIDER, ternary=True, weight_bits=8, steps=5).out
    codes = tensors_in(run / "checkpoints/step-000005")[name := "model.layers.0.mlp.up_proj.weight"]
    assert (codes.dtype, codes.shape, tensors_in(run / "model")[name].shape) == (torch.uint8, (128, 64), (32, 64))
    losses = [shoestring.load(model).evaluate(text_file).loss for model in (run, run / "model")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    wide = shoestring.train(from_=run, out=tmp_path / "wide", weight_bits=32, steps=6, lr=1e-9).out
    torch.testing.assert_close(tensors_in(wide / "model")[name], widened(codes))
    with pytest.raises(shoestring.InputError, match="--weight-bits: the run has 32"):
        shoestring.train(from_=wide, out=tmp_path / "narrow", weight_bits=8, steps=7)
    with pytest.raises(shoestring.InputError, match="is for a --ternary model from scratch"):
        shoestring.train(text_file, out=tmp_path / "dense", **WIDER, weight_bits=8)


@pytest.mark.parametrize("settings", [{"lora": 64, "optimizer": "galore"}, {}], ids=str)
def test_a_lean_fine_tune_starts_from_the_model_rounded_to_nearest(tmp_path, settings):
    publish(tmp_path / "float")
    publish(tmp_path / "narrow")
    weights = {k: v.bfloat16() if v.ndim > 1 else v for k, v in tensors_in(tmp_path / "float").items()}
    save_file(weights, tmp_path / "narrow/model.safetensors")
    faq = write_faq(tmp_path / "faq.csv")
    runs = [
        shoestring.train(
            faq, val=faq, model=tmp_path / name, out=tmp_path / f"{name}-run", steps=5, **LEAN | AS_WRITTEN | settings
        ).out
        for name in ("float", "narrow")
    ]
    assert learned(runs[0]) == learned(runs[1])
    assert metrics(runs[0])[-1]["val_loss"] < metrics(runs[0])[0]["val_loss"]


def test_a_refusal_names_choices_that_fit_and_takes_none(command, text_file, tmp_path, monkeypatch):
    plan = ["plan", text_file, *flags({"model": "7b", "batch": 1, "seq": 64, "optimizer": "muon", "steps": 1})]
    least = int(re.search(r"Give --memory (\d+)MB", command(*plan, "--memory", "20MB")[2])[1])
    code, _, err = command(*plan, "--memory", f"{least - 200}MB")
    assert (code, "--optimizer adamw" in err.partition("It would also fit with ")[2]) == (2, True)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.4e9))
    plan = ["plan", text_file, *flags({"model": "135m", "batch": 1, "seq": 64, "steps": 1})]
    code, _, err = command(*plan)
    choices = err.partition("It would also fit with ")[2].strip(".\n").split(" or ")
    assert (code, "--state-bits 8" in choices, "--activation-bits 8" in choices) == (2, True, False)
    assert command(*plan, "--state-bits", 8)[0] == 0
