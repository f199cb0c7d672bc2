"""The GPU path: on a pretended GPU everywhere, and with `make test-gpu` on a real one."""

import json
import sys
from unittest import mock

import pytest
import torch
from support import (
    TINY,
    assert_same_run,
    flags,
    metrics,
    random_batch,
    slowly,
    small_job,
    started_engine,
    stored,
    tensors_in,
    use_kernel,
)
from support.pretend_gpu import pretended
from support.published import publish, write_faq

import shoestring
from shoestring.engine import step
from shoestring.kernels.device import here, using
from shoestring.kernels.mixers.attention import Heads, rotation_table
from shoestring.kernels.mixers.cached_attention import PAGE, Places, cached_attention
from shoestring.planning import devices
from shoestring.planning.cost_model import STAGING_BYTES
from shoestring.planning.memory_budget import MemoryBudget

QUICK = TINY | {"steps": 3, "precision": "fp32", "eval_tokens": 64}


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """A context within which runs use a GPU."""
    if request.param == "pretended":
        return pretended
    assert devices.found() != "cpu", "torch finds no GPU"
    return lambda: mock.patch.object(devices, "choose", return_value=devices.choose(devices.found(), None))


def losses(run):
    return [row.get("loss") or row["val_loss"] for row in metrics(run)]


@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "adamw", "probe": "The"},
        {"optimizer": "muon", "ternary": True, "precision": "bf16"},
        {"optimizer": "galore-mini", "width": 64, "ff": 128, "state_bits": 8, "weight_bits": 16, "activation_bits": 8},
        {"optimizer": "apollo", "precision": "fp16", "recompute": True},
        *slowly({"optimizer": "adam-mini", "grow": "50%: width 64, 3 layers"}),
    ],
    ids=str,
)
def test_a_gpu_learns_what_the_cpu_does(gpu, text_file, tmp_path, recipe):
    expected = shoestring.train(text_file, out=tmp_path / "cpu", **QUICK | recipe).out
    with gpu():
        found = shoestring.train(text_file, out=tmp_path / "gpu", **QUICK | recipe).out
    assert json.loads((found / "run.json").read_text())["device"] != "cpu"
    assert losses(found) == pytest.approx(losses(expected), abs=5e-3)


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {"lora": 4}), ("qwen3", {})])
def test_a_fine_tune_moves_from_the_cpu_to_a_gpu_and_back(gpu, tmp_path, family, settings):
    publish(tmp_path / "base", family)
    faq = write_faq(tmp_path / "faq.csv")
    settings = settings | {"model": tmp_path / "base", "val": faq, "steps": 3, "precision": "fp32", "batch": 2}
    expected = shoestring.train(faq, out=tmp_path / "a", **settings).out
    shoestring.train(faq, out=tmp_path / "b", **settings, stop_at=1)
    with gpu():
        shoestring.resume(tmp_path / "b", stop_at=2)
    assert losses(shoestring.resume(tmp_path / "b", device="cpu").out) == pytest.approx(losses(expected), abs=1e-3)


@pytest.mark.parametrize("settings", [{"lora": 4}, *slowly({"lora": 4, "base_bits": 8}, {"factor_rank": 8})], ids=str)
def test_a_gpu_writes_the_merged_model_at_the_end(gpu, tmp_path, settings):
    publish(tmp_path / "base")
    faq = write_faq(tmp_path / "faq.csv")
    settings = settings | {"model": tmp_path / "base", "steps": 2, "batch": 2, "lr": 1e-4}
    settings |= {} if "base_bits" in settings else {"precision": "fp32"}
    expected = shoestring.train(faq, out=tmp_path / "a", **settings).out
    with gpu():
        found = shoestring.train(faq, out=tmp_path / "b", **settings).out
    torch.testing.assert_close(tensors_in(found / "model"), tensors_in(expected / "model"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("window", [0, 3])
def test_cached_attention_on_a_gpu_equals_the_cpus(gpu, window):
    def attend(move):
        return cached_attention(move(qkv), places, move(table), heads, move(cache.clone())).cpu()

    torch.manual_seed(0)
    heads = Heads(4, 2, 8, window=window)
    pages = torch.tensor([[0, 1], [0, 2], [0, 3]], dtype=torch.int32)
    places = Places(PAGE + torch.tensor([5, 2, 3, 7]), torch.tensor([0, 1, 1, 2]), pages)
    qkv = torch.randn(4, 64)
    table = rotation_table(2 * PAGE, torch.rand(4))
    cache = torch.randn(4, 2, 2, PAGE * 8)
    cache[1:3, :, 0].unflatten(2, (8, PAGE))[..., 6:] = torch.nan  # not yet written
    cache[1:3, :, 1, 6 * 8 :] = torch.nan
    expected = attend(torch.clone)
    with gpu(), using(devices.choose(None, None)):
        torch.testing.assert_close(attend(here), expected)


@pytest.mark.slow
def test_three_tiers_hold_the_cards_budget_and_change_no_bit(text_file, tmp_path):
    settings = QUICK | {"width": 128, "ff": 256, "optimizer": "adamw", "micro_batch": 1}
    with pretended() as roomy:
        expected = shoestring.train(text_file, out=tmp_path / "a", **settings).out
    fastest, plans = MemoryBudget.fastest, []

    def with_little_ram(*arguments):
        plans.append((found := fastest(*arguments)._replace(host_bytes=STAGING_BYTES + 2 * 10**6)).plan(0))
        return found

    unmeasured = mock.patch(
        "shoestring.training.estimate.forecast.measure_step", return_value=1.0
    )  # its samples are large
    with pretended() as card, mock.patch.object(MemoryBudget, "fastest", with_little_ram), unmeasured:
        found = shoestring.train(text_file, out=tmp_path / "b", **settings, device_memory="2MB").out
    assert card.most <= 2e6 < roomy.most
    assert plans[-1].pinned
    assert plans[-1].on_disk
    assert_same_run(found, expected)


def test_out_of_memory_takes_the_step_again_in_a_leaner_plan(text_file, tmp_path, caplog):
    settings = QUICK | {"optimizer": "adamw", "batch": 8, "micro_batch": 4, "seq": 64}
    with mock.patch("shoestring.training.estimate.forecast.measure_step", return_value=1.0):
        with pretended() as roomy:
            expected = shoestring.train(text_file, out=tmp_path / "a", **settings).out
        with pretended(capacity=int(0.75 * roomy.most)):
            assert_same_run(shoestring.train(text_file, out=tmp_path / "b", **settings).out, expected)
        assert "Out of memory" in caplog.text
        with pretended(capacity=int(0.06 * roomy.most)), pytest.raises(shoestring.ShoestringError, match="memory"):
            shoestring.train(text_file, out=tmp_path / "c", **settings)


def test_a_gpu_run_that_finds_no_gpu_asks_for_the_cpu(command, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "found", lambda: "cpu")
    shoestring.train(text_file, out=tmp_path, **QUICK, stop_at=1)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"device": "cuda"}))
    for more in ([], ["--device", "auto"]):
        code, _, err = command("resume", tmp_path, *more)
        assert (code, "--device cpu" in err) == (2, True)
    assert command("resume", tmp_path, "--device", "cpu")[0] == 0
    for setting in ({"device": "cuda"}, {"device_memory": "1GB"}):
        assert command("plan", text_file, *flags(setting))[0] == 2


def test_fp8_names_the_hardware_or_the_package_that_it_lacks(command, text_file, tmp_path, monkeypatch):
    arguments = ("train", text_file, *flags(QUICK | {"precision": "fp8", "out": tmp_path}))
    code, _, err = command(*arguments)
    assert (code, "needs an NVIDIA GPU" in err) == (2, True)
    monkeypatch.setattr(devices, "has_fp8", lambda _: True)
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    code, _, err = command(*arguments)
    assert (code, "pip install torchao" in err) == (2, True)


def test_loss_scaling_saves_small_gradients_and_backs_off_from_overflow(monkeypatch):
    def error(engine):
        engine.store.read(gain, gain.rows).mul_(1e-4)  # and so every gradient before the head
        assert engine.gradients(random_batch(jobs[0], 0)).is_finite
        (found,) = stored(engine.store, [jobs[0].model.body[1].weights[1].gradient]).values()
        return found / engine.loss_scale

    jobs = [small_job(precision=name)[1] for name in ("fp32", "fp16")]
    gain, (exact, scaled, unscaled, greedy) = (
        jobs[0].model.head.weights[0].spec,
        map(started_engine, jobs + 2 * jobs[1:]),
    )
    unscaled.loss_scale, greedy.loss_scale = 1.0, 2.0**30
    expected = error(exact)
    errors = [float((error(engine) - expected).norm() / expected.norm()) for engine in (scaled, greedy, unscaled)]
    assert max(errors[:2]) < 0.01 < 0.3 < errors[2]
    assert 2**16 < greedy.loss_scale < 2**30


def test_the_loss_scale_is_in_the_checkpoint(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(step, "_SCALE_PATIENCE", 1)
    monkeypatch.setattr(step, "_FIRST_SCALE", 4.0)
    settings = QUICK | {"precision": "fp16", "steps": 5}
    expected = shoestring.train(text_file, out=tmp_path / "a", **settings).out
    shoestring.train(text_file, out=tmp_path / "b", **settings, stop_at=3)
    assert (
        json.loads((tmp_path / "b/checkpoints/step-000003/manifest.json").read_text())["progress"]["loss_scale"] == 32
    )
    assert_same_run(shoestring.resume(tmp_path / "b").out, expected)


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("auto", marks=pytest.mark.gpu)]
)
def test_compiled_code_serves_every_block_and_gives_the_same_losses(text_file, tmp_path, monkeypatch, where):
    from torch._dynamo.utils import counters

    use_kernel(monkeypatch, "torch")
    expected = shoestring.train(text_file, out=tmp_path / "a", **QUICK | {"layers": 6}, device=where).out
    before = counters["stats"]["unique_graphs"]
    found = shoestring.train(text_file, out=tmp_path / "b", **QUICK | {"layers": 6}, device=where, compile=True).out
    assert 5 <= counters["stats"]["unique_graphs"] - before <= 14  # five kernels, some in two or three forms
    assert losses(found) == pytest.approx(losses(expected), abs=1e-4)


def test_a_mac_takes_the_cpu_unless_mps_is_asked_for(monkeypatch):
    monkeypatch.delenv(devices.VARIABLE)
    monkeypatch.setattr(devices, "found", lambda: "mps")
    for asked, before in [(None, None), ("auto", None), ("auto", "cpu"), (None, "cpu")]:
        assert devices.choose(asked, before).type == "cpu"
    for asked, before in [("mps", None), ("mps", "cpu"), (None, "mps"), ("auto", "mps")]:
        assert devices.choose(asked, before).type == "mps"
    monkeypatch.setenv(devices.VARIABLE, "mps")
    assert devices.choose(None, None).type == "mps"


def test_auto_takes_the_cpu_for_a_budget_that_the_gpus_libraries_would_pass(monkeypatch):
    kind = "cuda"
    monkeypatch.delenv(devices.VARIABLE)
    monkeypatch.setattr(devices, "found", lambda: kind)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert [devices.choose(None, None, memory=size).type for size in (9 * 10**8, 10**11, None)] == ["cpu", kind, kind]
    assert devices.choose(kind, None, memory=9 * 10**8).type == kind
    assert devices.choose("auto", kind, memory=9 * 10**8).type == kind
