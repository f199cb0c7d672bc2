"""Factors, changes of rank and growth, in whole runs."""

import contextlib
import json
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from support import (
    TINY,
    all_on_disk,
    assert_same_run,
    events,
    flags,
    forked,
    metrics,
    slowly,
    snapshot,
    tensors_in,
)
from support.launching import together
from support.published import opened, our_logits, publish, their_logits

import shoestring
from shoestring import InputError
from shoestring.engine.step import Engine
from shoestring.growth import factors, reshaper
from shoestring.planning import memory_budget as room
from shoestring.training.engine_factory import EngineFactory

IDS = list(range(5, 290, 10))
QUICK = TINY | {"precision": "fp32", "lr": 0.01, "eval_every": 0}


def told(run, kind):
    return {event["step"]: event["message"] for event in events(run) if event["event"] == kind}


def at(run, step):
    return tensors_in(run / f"checkpoints/step-{step:06}")


def logits(run, step):
    with shoestring.load(run, checkpoint=step) as model:
        return our_logits(model, IDS)


def rank_of(tensors, matrix="model.layers.0.mlp.up_proj"):
    return len(tensors[f"{matrix}.S"])


@pytest.fixture
def stand_still_at(monkeypatch):
    """That step's checkpoint then has the weights just as the change before it left them."""
    update = Engine.update

    def arrange(step):
        def standing(self, outcome, *, count, lr, **rest):
            update(self, outcome, count=count, lr=lr * (count != step), **rest)

        monkeypatch.setattr(Engine, "update", standing)

    return arrange


@pytest.mark.parametrize(
    ("settings", "on_disk"),
    [
        ({"grow": "step 6: width 64"}, False),
        ({"grow": "at 75% of the run: 5 layers", "ternary": True}, False),
        ({"grow": "6: width=80, layers=3, ff=200", "optimizer": "adam-mini", "weight_bits": 16, "vocab": 400}, True),
        ({"grow": "6: width 48", "model": "500m"}, False),  # whose head is its own
        ({"grow": "6: rank 32"}, False),
        ({"grow": "6: width 48, 3 layers, rank 99", "sparse": 0.1}, True),
        ({"grow": "6: width 48, 3 layers", "factor_rank": 8}, False),
        ({"grow": "6: 3 layers", "factor_rank": 8, "sparse": 0.1}, False),
        ({"refactor_every": 6, "factor_rank": 8}, False),
    ],
    ids=str,
)
def test_a_change_keeps_the_logits(small_tiles, stand_still_at, text_file, tmp_path, settings, on_disk):
    stand_still_at(7)
    with all_on_disk() if on_disk else contextlib.nullcontext():
        run = shoestring.train(text_file, out=tmp_path / "run", **QUICK | settings, steps=8, save_every=1).out
    before, after = at(run, 6), at(run, 7)
    assert any(name not in before or not torch.equal(after[name], before[name]) for name in after if "@" not in name)
    torch.testing.assert_close(logits(run, 7), logits(run, 6), rtol=0, atol=1e-4)
    assert not torch.allclose(logits(run, 8), logits(run, 7), atol=1e-3)
    (message,) = (told(run, "growth") | told(run, "rank")).values()
    assert float(message.rpartition(" ")[2]) < 1e-4
    if "ternary" not in settings:
        torch.testing.assert_close(their_logits(opened(run / "model"), IDS), logits(run, 8), rtol=0, atol=1e-4)


@pytest.mark.parametrize("more", [{}, {"factor_rank": 8}], ids=str)
def test_every_new_dimension_learns_something_of_its_own(text_file, tmp_path, more):
    settings = QUICK | more | {"grow": "4: width 64, 3 layers", "warmup": 12, "weight_decay": 0}
    run = shoestring.train(text_file, out=tmp_path / "run", **settings, steps=30).out
    weights = tensors_in(run / "model")
    assert torch.linalg.matrix_rank(weights["model.embed_tokens.weight"][:, 32:]) == 32
    for layer in range(3):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            matrix = weights[f"model.layers.{layer}.{name}.weight"]
            assert matrix.norm(dim=0).min() > 0 < matrix.norm(dim=1).min()
            assert torch.linalg.matrix_rank(matrix[32:], rtol=1e-4) >= more.get("factor_rank", 32)
    rates = [row["lr"] for row in metrics(run)[3:7]]
    assert rates == pytest.approx(
        [0.01 * step / 12 * share for step, share in ((4, 1), (5, 1 / 3), (6, 2 / 3), (7, 1))]
    )


@pytest.mark.parametrize("bits", [32, 8])
def test_moments_keep_their_places(small_tiles, monkeypatch, text_file, tmp_path, bits):
    seen, engine_factory = [], EngineFactory.engine

    def watching(self, job_spec, plan, found, loss_scale):
        param_updaters = {weight.spec.name: each for weight, each in job_spec.job.param_updaters.items()}
        moments = {name: [rows(p.spec.rows) for _, rows in found.moments(p)] for name, p in param_updaters.items()}
        seen.append(moments)
        return engine_factory(self, job_spec, plan, found, loss_scale)

    monkeypatch.setattr(EngineFactory, "engine", watching)
    settings = QUICK | {"ff": 160, "grow": "3: width 48, 4 layers", "optimizer": "adamw", "state_bits": bits}
    run = shoestring.train(text_file, out=tmp_path / "run", **settings, steps=4, stop_at=3).out
    shoestring.resume(run)
    _, before, after = seen
    assert after["model.layers.1.mlp.up_proj.weight"] == []
    for old_name, new_name in (
        2 * ["model.embed_tokens"],
        ("model.layers.1.mlp.up_proj", "model.layers.2.mlp.up_proj"),
    ):
        for old, new in zip(before[f"{old_name}.weight"], after[f"{new_name}.weight"], strict=True):
            kept = new[: len(old), : old.shape[1]]
            assert (kept - old).norm() <= 0.02 * (bits == 8) * old.norm()
            assert new.count_nonzero() == kept.count_nonzero() > 0


@pytest.mark.parametrize(
    ("kind", "first", "final", "expected"),
    [
        ("linear", 4, 12, [4, 6, 8, 10, 12, 12]),
        *slowly(
            ("cosine", 4, 12, [4, 5, 8, 11, 12, 12]),
            ("doubling", 3, 10, [3, 3, 6, 6, 10, 10]),
            ("linear", 12, 4, [12, 10, 8, 6, 4, 4]),
        ),
    ],
)
def test_ranks_follow_their_schedule_as_planned(command, text_file, tmp_path, kind, first, final, expected):
    settings = QUICK | {
        "factor_rank": first,
        "rank_schedule": kind,
        "final_rank": final,
        "review_every": 2,
        "steps": 16,
    }
    run = shoestring.train(text_file, out=tmp_path / "run", **settings, save_every=1, keep=16).out
    assert [rank_of(at(run, step)) for step in range(1, 12, 2)] == expected
    phases = json.loads(command("plan", text_file, *flags(settings), "--json")[1])["phases"]
    assert len(phases) == len(set(expected))
    for phase in phases:
        assert phase["params"] == sum(t.numel() for name, t in at(run, phase["first_step"]).items() if "@" not in name)
    if final > first:
        assert all(float(message.rpartition(" ")[2]) < 0.05 for message in told(run, "rank").values())


@pytest.mark.slow
def test_a_plateau_brings_growth_after_a_cooldown_and_progress_does_not(text_file, tmp_path):
    settings = QUICK | {
        "factor_rank": 2,
        "rank_schedule": "plateau",
        "grow": "on a plateau: 3 layers",
        "review_every": 3,
    }
    stalled = shoestring.train(text_file, out=tmp_path / "a", **settings | {"lr": 1e-7}, steps=26).out
    assert (list(told(stalled, "growth")), list(told(stalled, "rank"))) == ([6], [12, 18])
    assert rank_of(at(stalled, 26)) == 8
    assert events(shoestring.train(text_file, out=tmp_path / "b", **settings, steps=13).out) == []


def test_only_a_flat_spectrum_gets_more_rank(monkeypatch, text_file, tmp_path):
    u, v = torch.linalg.qr(torch.randn(9, 3))[0], torch.linalg.qr(torch.randn(7, 3))[0].T
    assert factors.is_flat(factors.Triple(u, torch.tensor([1.0, 0.8, 0.6]), v))
    assert not factors.is_flat(factors.Triple(u[:, [0, 1, 1]], torch.ones(3), v))
    monkeypatch.setattr(factors, "is_flat", lambda triple: len(triple.u_NR) == TINY["ff"])
    settings = QUICK | {"factor_rank": 4, "rank_schedule": "spectrum", "final_rank": 12, "review_every": 2}
    last = at(run := shoestring.train(text_file, out=tmp_path / "run", **settings, steps=7).out, 7)
    assert (rank_of(last), rank_of(last, "model.layers.0.mlp.down_proj"), list(told(run, "rank"))) == (12, 4, [2, 4])
    torch.testing.assert_close(their_logits(opened(run / "model"), IDS), logits(run, 7), rtol=0, atol=1e-4)


def test_idle_and_repeated_directions_are_found_and_the_matrix_stays():
    torch.manual_seed(0)
    u, v = torch.randn(40, 5), torch.randn(5, 30)
    u[:, 1], v[1] = -2 * u[:, 0], v[0]
    whole = factors.Triple(u, torch.tensor([1.0, 0.2, 1.0, 1e-4, 1e-4]), v)
    scales, gone = factors.superfluous(whole, torch.tensor([0, 0, 0, 0.1, -0.9]))
    assert sorted(gone) == [1, 3]
    torch.testing.assert_close(whole._replace(s_R=scales).take([0, 2, 4]).dense(), whole.dense(), rtol=0, atol=2e-3)


@pytest.mark.slow
def test_sleepers_are_saved_and_revived_first_and_a_removal_that_hurts_is_undone(monkeypatch, text_file, tmp_path):
    settings = QUICK | {"factor_rank": 4, "rank_schedule": "doubling", "final_rank": 8, "elastic": True, "steps": 12}
    settings |= {"review_every": 2, "save_every": 1, "keep": 12, "optimizer": "adamw", "grow": "4: width 48"}
    monkeypatch.setattr(factors, "superfluous", lambda triple, _: (triple.s_R, [3] * (len(triple.s_R) == 4)))
    monkeypatch.setattr(reshaper, "_HARM", 9.0)
    run, u = shoestring.train(text_file, out=tmp_path / "a", **settings).out, "model.layers.0.mlp.up_proj.U"
    for name in (u, f"{u}@square"):
        asleep = at(run, 6)[f"{name}@asleep"]
        assert torch.equal(asleep[:48], at(run, 2)[name][:, 3:])
    assert (rank_of(at(run, 6)), rank_of(at(run, 7)), f"{u}@asleep" in at(run, 7)) == (3, 7, False)
    assert "42 new, 14 revived" in told(run, "rank")[6]
    assert torch.cosine_similarity(at(run, 7)[u][:48, 3], at(run, 2)[u][:, 3], dim=0) > 0.99

    monkeypatch.setattr(reshaper, "_HARM", 1e-4)
    monkeypatch.setattr(factors, "superfluous", lambda triple, _: (triple.s_R, [1, 2, 3]))
    run = shoestring.train(
        text_file, out=tmp_path / "b", **settings | {"steps": 30, "review_every": 20, "grow": None}
    ).out
    assert (list(told(run, "undone")), rank_of(at(run, 30))) == ([20], 8)


CHANGING = TINY | {"steps": 14, "eval_every": 7, "save_every": 5, "keep": 1, "state_bits": 8, "lr": 0.02}
CHANGING |= {"grow": "3: width 48, 3 layers, rank 6", "rank_schedule": "linear", "review_every": 4, "refactor_every": 6}


@pytest.fixture(scope="module")
def unbroken(text_file, tmp_path_factory):
    arguments, out = ["train", text_file, *flags(CHANGING), "--elastic"], tmp_path_factory.mktemp("unbroken") / "run"
    (process := forked([*arguments, "--out", out])).join(120)
    assert process.exitcode == 0
    assert "put to sleep" in "".join(told(out, "rank").values())
    return arguments, out


@pytest.mark.slow
def test_kills_before_during_and_after_changes_lose_nothing(unbroken, tmp_path):
    """Every change to the file system is a moment to die at, and most of them belong to a change of form."""
    out, caught = tmp_path / "run", set()
    for attempt in range(1, 99):
        (process := forked([*unbroken[0], "--out", out], die_at=37 * attempt - 20)).join(120)
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        caught.add((bool(list(out.glob("scratch/changed-*"))), bool(told(out, "growth"))))
    assert caught == {(False, False), (True, False), (True, True)} | caught & {(False, True)}
    assert_same_run(out, unbroken[1])


@pytest.mark.slow
def test_stops_around_each_change_and_the_disk_alter_no_bit(command, unbroken, tmp_path):
    for step in (2, 3, 4, 5, 8, 9):
        with all_on_disk() if step in (4, 9) else contextlib.nullcontext():
            assert command(*unbroken[0], "--out", tmp_path / "run", "--stop-at", step)[0] == 75
    assert command("resume", tmp_path / "run")[0] == 0
    assert_same_run(tmp_path / "run", unbroken[1])


@pytest.mark.slow
def test_two_processes_go_through_the_same_changes(text_file, tmp_path):
    settings = QUICK | {"steps": 7, "grow": "2: width 48, rank 6", "rank_schedule": "linear", "review_every": 4}
    assert together(2, "train", text_file, *flags(settings), "--out", tmp_path / "two") == [0, 0]
    expected = [row["loss"] for row in metrics(shoestring.train(text_file, out=tmp_path / "one", **settings).out)]
    assert [row["loss"] for row in metrics(tmp_path / "two")] == pytest.approx(expected, abs=1e-3)


def test_an_adaptive_growth_without_room_is_declined_and_stays_so(monkeypatch, text_file, tmp_path):
    settings = QUICK | {"lr": 1e-7, "grow": "plateau: 3 layers", "review_every": 3, "steps": 8}
    fastest = room.fastest_within
    with monkeypatch.context() as patch:
        patch.setattr(
            room, "fastest_within", lambda job, *rest: fastest(job, *rest) if len(job.model.body) < 7 else None
        )
        run = shoestring.train(text_file, out=tmp_path / "a", **settings).out
    assert (list(told(run, "declined")), told(run, "growth")) == ([6], {})
    again = shutil.copytree(run, tmp_path / "b")
    shutil.rmtree(again / "checkpoints/step-000008")
    assert_same_run(shoestring.resume(again).out, run)
    assert list(told(shoestring.train(text_file, out=tmp_path / "c", **settings).out, "growth")) == [6]


@pytest.mark.slow
def test_a_branch_can_grow_and_a_grown_run_can_be_fine_tuned_and_extended(trained, text_file, tmp_path):
    run = shoestring.train(from_=trained, out=tmp_path / "a", grow="122: width 48, rank 16", steps=124).out
    assert list(told(run, "growth")) == [122]
    tuned = shoestring.train(text_file, model=run, out=tmp_path / "b", steps=1, seq=32).out
    assert tensors_in(tuned / "model")["model.layers.0.mlp.up_proj.weight"].shape == (72, 48)
    assert rank_of(at(shoestring.resume(run, steps=126).out, 126)) == 16


@pytest.mark.parametrize("variant", ["llama with biases", "qwen3", "gpt2"])
def test_a_published_model_is_factorized_with_the_errors_of_its_svd(
    stand_still_at, command, text_file, tmp_path, variant
):
    theirs, settings = (
        publish(tmp_path / "base", variant),
        {"model": tmp_path / "base", "steps": 1, "seq": 32, "batch": 2},
    )
    stand_still_at(1)
    run = shoestring.train(text_file, out=tmp_path / "full", factor_rank=999, **settings).out
    for found in (logits(run, 1), their_logits(opened(run / "model"), IDS)):
        torch.testing.assert_close(found, their_logits(theirs, IDS), rtol=0, atol=1e-4)

    code, _, err = command("train", text_file, "--out", tmp_path / "cut", "--factor-rank", 4, *flags(settings))
    assert (code, len(re.findall(r"layer \d: \S+ 0\.\d\d", err))) == (0, 2)
    errors = json.loads((tmp_path / "cut/run.json").read_text())["factorized"]["errors"]
    for name, error in errors.items():
        spectrum = torch.linalg.svdvals(theirs.state_dict()[name].double())
        assert error == pytest.approx(float(spectrum[4:].norm() / spectrum.norm()), abs=1e-4)

    run = shoestring.train(text_file, out=tmp_path / "sparse", factor_rank=4, sparse=0.2, **settings).out
    exported = shoestring.export_model(run, format="hf", out=tmp_path / "hf").path
    torch.testing.assert_close(their_logits(opened(exported), IDS), logits(run, 1), rtol=0, atol=1e-4)
    for name, matrix in load_file(exported / "model.safetensors").items():
        if name in errors:
            assert (matrix - theirs.state_dict()[name]).norm() / theirs.state_dict()[name].norm() < errors[name]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"sparse": 0.1}, "without factors"),
        ({"factor_rank": 4, "ternary": True}, "cannot be ternary"),
        ({"factor_rank": 4, "final_rank": 8}, "without a --rank-schedule"),
        ({"factor_rank": 4, "rank_schedule": "doubling", "final_rank": 2}, "cannot lead"),
        ({"factor_rank": 4, "review_every": 2}, "has no effect"),
        ({"factor_rank": 4, "refactor_every": 9}, "has no effect in a run of 9"),
        ({"factor_rank": 4, "elastic": True, "optimizer": "galore"}, "projected state"),
        ({"factor_rank": 4, "grow": "3: rank 8"}, "once"),
        ({"factor_rank": 4, "sparse": 0.1, "grow": "3: width 48"}, "would move the entries"),
        ({"ternary": True, "grow": "3: ff 64"}, "scale of every ternary"),
        ({"grow": "3: width 40"}, "multiple of 16"),
        ({"grow": "3: 1 layers"}, "would lower layers"),
        ({"grow": "3: 2 layers"}, "would change nothing"),
        ({"grow": "9: 3 layers"}, "too late"),
        ({"grow": ["5: 3 layers", "20%: 4 layers"]}, "not in the order"),
        ({"grow": ["plateau: 3 layers", "5: 4 layers"]}, "follows one on a plateau"),
        ({"grow": "soon: 3 layers"}, "write it as"),
        ({"grow": "3: 8 heads"}, "it can set"),
        ({"grow": "100%: 3 layers"}, "before the last"),
        ({"grow": "3: width 65536", "memory": "3GB", "optimizer": "muon"}, "width 65536"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_before_training(text_file, tmp_path, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        shoestring.train(text_file, out=tmp_path / "run", **QUICK | settings, steps=9)
    assert snapshot(tmp_path) == {}
