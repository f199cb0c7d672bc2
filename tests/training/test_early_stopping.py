"""A fine-tune on a few examples goes on until it knows them."""

import json
import shutil
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_run, events, flags, metrics
from support.published import AS_WRITTEN, FAQ, publish, write_faq

import shoestring
from shoestring.runs.folder import RunFolder
from shoestring.settings.schedule import Schedule
from shoestring.tasks import causal

MOST_STEPS = 150


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """So small a model needs more epochs than a real one."""
    folder = tmp_path_factory.mktemp("few")
    publish(folder / "base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(causal._FEW_EXAMPLES, "epochs", MOST_STEPS // 2)
        yield (
            write_faq(folder / "faq.csv"),
            {"model": folder / "base", "batch": 2, "lr": 0.01, "compare": False} | AS_WRITTEN,
        )


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    faq, others = settings
    return shoestring.train(faq, out=tmp_path_factory.mktemp("unbroken") / "run", **others)


def learned_at(run):
    (step,) = (row["step"] for row in events(run) if row["event"] == "learned")
    return step


def test_it_ends_early_with_every_answer_right(command, unbroken):
    assert learned_at(unbroken.out) < unbroken.step < MOST_STEPS
    status = json.loads(command("status", unbroken.out, "--json")[1])
    assert (status["state"], status["steps"]) == ("finished", unbroken.step)
    with shoestring.load(unbroken.out) as model:
        assert {question: model.chat([{"role": "user", "content": question}]) for question in FAQ} == FAQ


def test_its_config_repeats_it(unbroken, tmp_path):
    shoestring.train(config=unbroken.out / "config.toml", out=tmp_path / "run")
    assert_same_run(tmp_path / "run", unbroken.out)


@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_a_stop_around_that_moment_changes_nothing(settings, unbroken, tmp_path, offset):
    faq, others = settings
    shoestring.train(faq, out=tmp_path / "run", stop_at=learned_at(unbroken.out) + offset, **others)
    shoestring.train(faq, out=tmp_path / "run", **others)
    assert_same_run(tmp_path / "run", unbroken.out)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_nor_does_a_crash_while_the_new_length_is_written(settings, unbroken, tmp_path, monkeypatch, is_recorded):
    faq, others = settings
    shoestring.train(faq, out=tmp_path / "run", stop_at=3, **others)
    write_settings = RunFolder.write_settings

    def crashing(folder, values):
        """Just before run.json has the new length, or just after."""
        if is_recorded and values.steps == unbroken.step:
            raise SystemError
        write_settings(folder, values)
        if not is_recorded and values.steps is None:
            raise SystemError

    with monkeypatch.context() as patch, pytest.raises(SystemError):  # noqa: PT012
        patch.setattr(RunFolder, "write_settings", crashing)
        shoestring.resume(tmp_path / "run")
    shoestring.resume(tmp_path / "run")
    assert_same_run(tmp_path / "run", unbroken.out)


def test_it_can_be_extended_to_any_length(unbroken, tmp_path):
    shutil.copytree(unbroken.out, tmp_path / "run")
    assert shoestring.resume(tmp_path / "run", steps=unbroken.step + 3).step == unbroken.step + 3


def test_what_it_cannot_learn_takes_all_the_steps_and_so_does_an_extension(command, settings, tmp_path, monkeypatch):
    faq, others = settings
    monkeypatch.setitem(causal._FEW_EXAMPLES, "epochs", 3)
    arguments = [faq, "--model", others["model"], "--batch", 2, "--lr", 0.01]
    arguments += flags(AS_WRITTEN)
    assert "at most 6 steps" in command("plan", *arguments)[1]
    assert "Finished at step 6" in command("train", *arguments, "--out", tmp_path / "run")[1]
    assert shoestring.resume(tmp_path / "run", steps=MOST_STEPS, compare=False).step == MOST_STEPS


@pytest.mark.parametrize(("own", "steps"), [({"epochs": 2}, 4), ({"schedule": "linear"}, 20), ({"warmup": 1}, 20)])
def test_a_schedule_gives_the_usual_recipe(command, settings, tmp_path, own, steps):
    faq, others = settings
    arguments = flags({"model": others["model"], "batch": 2, "lora": 4, "out": tmp_path / "run"} | AS_WRITTEN | own)
    assert "at most" not in command("train", faq, *arguments)[2]
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (metrics(tmp_path / "run")[-1]["step"], config["lora_alpha"], "momentum" in config) == (steps, 8, False)


def test_its_adapters_are_recorded_so_that_it_resumes(settings, tmp_path, monkeypatch):
    faq, others = settings
    monkeypatch.setattr(causal, "_ADAPTED_SHARE", 0.5)
    monkeypatch.setitem(causal._FEW_EXAMPLES, "epochs", 3)
    expected = shoestring.train(faq, out=tmp_path / "a", lora=4, **others).out
    shoestring.train(faq, out=tmp_path / "b", lora=4, stop_at=3, **others)
    assert_same_run(shoestring.resume(tmp_path / "b").out, expected)
    shoestring.export_model(expected, format="hf", adapter=True, out=tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["lora_alpha"], config["layers_to_transform"]) == (32, [1])


@given(st.integers(0, 10), st.integers(1, 200), st.sampled_from([None, 0.25, 0.4, 0.5]))
def test_cutting_a_schedule_short_keeps_the_rates_so_far(warmup, step, cooldown):
    long = Schedule(1000, 0.003, 0.0003, warmup, "wsd", 0.0, 1000, cooldown=cooldown)
    short = long.decaying_after(step)
    assert [short.lr_at(s) for s in range(1, step + 1)] == [long.lr_at(s) for s in range(1, step + 1)]
    assert short.lr_at(max(step, warmup) + 2) < long.lr
    assert short.lr_at(short.steps) == pytest.approx(long.min_lr)
