"""`hardware`, `benchmark`, `autotune` and `--time`. No test depends on how fast the machine is."""

import contextlib
import itertools
import json
import tomllib
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import TINY, all_on_disk, flags

import shoestring
from shoestring.errors import InputError
from shoestring.kernels import library
from shoestring.planning import precision
from shoestring.settings.presets import preset_for
from shoestring.settings.schema import RECIPE, Settings
from shoestring.settings.units import parse_duration
from shoestring.training import run
from shoestring.training.estimate import benchmark, hardware, trial
from shoestring.training.estimate.trial import PHASES
from shoestring.training.setup import run_setup
from shoestring.training.setup import settle_length as length


def test_hardware_reports_the_machine_and_leaves_nothing(command, tmp_path):
    code, out, _ = command("hardware", "--scratch", tmp_path, "--json")
    found = json.loads(out)
    assert (code, found["kernel"], found["memory_bytes"]) == (0, library.kernel(), psutil.virtual_memory().total)
    assert min(found["peak_flops"], found["disk_bytes_per_s"], *found["product_flops"].values()) > 0
    assert not list(tmp_path.iterdir())


def test_cards_are_found_and_emulated_bf16_does_not_count(monkeypatch):
    cards = [SimpleNamespace(name=name, major=major, total_memory=7) for name, major in (("T4", 7), ("A100", 8))]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    assert [(card["name"], card["bf16"]) for card in hardware.accelerators()] == [("T4", False), ("A100", True)]


@pytest.mark.parametrize(
    ("name", "features", "dense", "ternary", "tuning"),
    [
        ("avx2", [], "int8", "int8", "int"),
        ("avx512vnni", ["avx512_bf16"], "int8", "int8", "int"),
        ("avx512vnni", ["amx_bf16"], "bf16", "int8", "bf16"),
        ("neon", ["bf16"], "fp32", "int8", "fp32"),
        ("torch", [], "fp32", "fp32", "fp32"),
    ],
)
def test_auto_follows_the_features(monkeypatch, name, features, dense, ternary, tuning):
    monkeypatch.setattr(precision, "kernel", lambda: name)
    monkeypatch.setattr(precision, "is_native", lambda: name != "torch")
    monkeypatch.setattr(precision, "cpu_features", lambda: features)
    assert [precision.fastest_precision(ternary=kind) for kind in (False, True)] == [dense, ternary]
    assert precision.fastest_precision(ternary=False, tuning=True) == tuning


@pytest.mark.parametrize(
    ("then", "name", "features", "is_kept"),
    [
        (("int", "avx512", "cpu"), "avx2", [], True),
        (("int8", "avx2", "cpu"), "avx512vnni", ["amx_bf16"], True),
        (("int8", "avx2", "cpu"), "torch", [], False),
        (("fp32", "neon", "cpu"), "avx2", [], False),
        (("bf16", "avx512vnni", "cpu"), "avx512vnni", ["amx_bf16"], True),
        (("bf16", "avx512vnni", "cpu"), "avx512vnni", [], False),
        (("fp16", "avx2", "Tesla T4"), "avx2", [], False),
    ],
)
def test_a_moved_run_keeps_what_auto_meant_where_that_is_sound(monkeypatch, then, name, features, is_kept):
    monkeypatch.setattr(precision, "kernel", lambda: name)
    monkeypatch.setattr(precision, "cpu_features", lambda: features)
    assert precision.still_suits(*then) == is_kept


def test_bf16_without_the_hardware_trains_and_states_its_cost(command, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "cpu_features", list)
    code, _, err = command("train", text_file, *flags(TINY), "--steps", 2, "--precision", "bf16", "--out", tmp_path)
    assert (code, "times as long as fp32" in err) == (0, True)


def test_the_benchmarks_parts_add_up_and_its_mfu_is_the_formula(command, text_file, tmp_path):
    with all_on_disk():
        code, out, _ = command("benchmark", text_file, *flags(TINY), "--scratch", tmp_path, "--seconds", 0, "--json")
    found = json.loads(out)
    parts = [found[f"{name}_s"] for name in PHASES]
    assert (code, min(parts) > 0, list(tmp_path.iterdir())) == (0, True, [])
    assert sum(parts) <= found["step_s"]
    matrices = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 320 * 32
    flops = 6 * matrices + 12 * 2 * 32 * 32
    assert found["mfu"] == pytest.approx(4 * 32 / found["step_s"] * flops / found["peak_flops"])
    assert "Time by part" in command("benchmark", text_file, *flags(TINY), "--scratch", tmp_path, "--seconds", 0)[1]


def test_autotune_climbs_within_the_budget_and_leaves_what_was_given(tmp_path):
    tried = []

    def measure(settings, _):
        tried.append(settings)
        size = settings.micro_batch or 2
        if size > 6:
            raise InputError("too large")
        speed = size * (1.5 if settings.precision == "fp32" else 1) * (1.01 if settings.recompute else 1)
        found = {"precision": settings.precision or "bf16", "micro_batch": size, "recompute": bool(settings.recompute)}
        found |= {"device": "cpu", "kernel": "avx2", "compile": False, "is_tuning": False}
        return found | {"tokens_per_s": speed, "threads": 7, "batch": 24, "peak_bytes": size, "budget_bytes": 5}

    given = Settings.parse({"threads": 7, "batch": 24, "scratch": tmp_path})
    assert benchmark.autotune(given, 1, lambda _: None, measure) == (
        {"precision": "fp32", "micro_batch": 4, "threads": 7},
        3,
    )
    assert {(settings.threads, settings.batch) for settings in tried} == {(7, 24)}
    assert {settings.micro_batch for settings in tried} == {None, 1, 3, 4, 6}


@pytest.mark.slow
def test_autotune_writes_a_config_with_the_same_recipe(command, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["autotune", text_file, *flags(TINY | {"batch": 2}), "--steps", 3, "--seconds", 0.1, "--threads", 1]
    assert command(*arguments)[0] == 0
    written = tomllib.loads((tmp_path / "tuned.toml").read_text())
    assert {name: written[name] for name in RECIPE if name in written} == TINY | {"batch": 2, "steps": 3}
    assert shoestring.train(config="tuned.toml", out="run").step == 3
    assert command(*arguments)[0] == 2


def test_the_preset_grows_with_data_and_time_and_needs_both():
    day = 86400 * 1e11
    assert [preset_for(10**10, days * day) for days in (0.001, 0.01, 1, 10, 300)] == ["1m", "3m", "6m", "30m", "135m"]
    assert [preset_for(size, 300 * day) for size in (10**6, 10**7, 3 * 10**8)] == ["1m", "6m", "30m"]
    assert preset_for(10**10, 10 * 1e11) == "500k"
    assert (preset_for(10**12), preset_for(10**12, 1e30)) == ("6m", "7b")


@pytest.fixture
def nine_tenths(monkeypatch):
    """Of the time go to steps, however long this machine takes to start."""
    monkeypatch.setattr(length, "stepping_seconds", lambda setup: 0.9 * parse_duration(setup.settings.time))


@pytest.mark.parametrize(("preparing_s", "steps"), [(0, 568), (100, 473), (500, 300)])
def test_time_counts_what_preparing_took(command, text_file, tmp_path, monkeypatch, preparing_s, steps):
    def timed_step(setup, *_):
        monkeypatch.setattr(length, "time", SimpleNamespace(monotonic=lambda: setup.began + preparing_s))
        return 1.0

    monkeypatch.setattr(run, "timed_step", timed_step)
    code, _, err = command("train", text_file, "--out", tmp_path, "--time", "10m", "--seq", 16, "--stop-at", 1)
    assert (code, f"Recipe  about {steps} steps" in err) == (75, True)


@pytest.mark.usefixtures("nine_tenths")
def test_time_becomes_steps_once_and_the_choice_is_said(command, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "timed_step", lambda *_: 2.0)
    monkeypatch.setattr(run_setup, "product_rate", lambda *_, **__: 1e12)
    arguments = ["train", text_file, "--out", tmp_path, "--time", "9s", "--batch", 2, "--seq", 16]
    code, _, err = command(*arguments, "--stop-at", 2)
    assert (code, "Choosing --model 1m" in err, "4 steps" in err) == (75, True, True)
    monkeypatch.setattr(run, "timed_step", lambda *_: 0.1)
    code, out, err = command(*arguments)
    assert (code, "Finished at step 4" in out, "Choosing" in err) == (0, True, False)


@pytest.mark.usefixtures("nine_tenths")
@pytest.mark.parametrize(("when", "steps"), [("50%", 90), ("150", 160)])
def test_time_counts_each_phase_of_a_growing_run_at_its_own_speed(
    command, text_file, tmp_path, monkeypatch, when, steps
):
    """Steps take one second and then three, in nine tenths of the time."""
    monkeypatch.setattr(run, "timed_step", lambda setup, *_: {64: 1.0, 256: 3.0}[setup.model_shape.shape.width])
    shape = ["--model", "1m", "--width", 64, "--heads", 2, "--layers", 2, "--ff", 192, "--batch", 8, "--seq", 128]
    growth = ["--grow", f"{when}: width 256, 4 layers", "--time", "200.5s", "--stop-at", 1]
    code, _, err = command("train", text_file, "--out", tmp_path, *shape, *growth)
    assert (code, f"Recipe  {steps} steps" in err) == (75, True)


@pytest.mark.usefixtures("nine_tenths")
def test_neither_a_stall_nor_a_gloomy_forecast_shortens_a_brief_run(command, text_file, tmp_path, monkeypatch):
    seconds = itertools.chain([2.0, 0.25, 1.5], itertools.repeat(0.25))
    monkeypatch.setattr(trial, "measure_step", lambda *_: 0.6)
    monkeypatch.setattr(trial, "trial_steps", lambda *_: contextlib.nullcontext({"step_s": s} for s in seconds))
    flags = ["--time", "9s", "--schedule", "cosine", "--seq", 16, "--stop-at", 1]
    code, _, err = command("train", text_file, "--out", tmp_path, *flags)
    assert (code, "Recipe  32 steps" in err) == (75, True)
