"""`--time` from scratch, on a clock that only the steps move."""

import tomllib
from types import SimpleNamespace

import pytest
from support import TINY, assert_same_run, events, slowly

import shoestring
from shoestring.engine.step import Engine
from shoestring.training import length as pacing
from shoestring.training import run
from shoestring.training.setup import settle_length as length

SETTINGS = {name: value for name, value in TINY.items() if name != "steps"}


@pytest.fixture
def train(text_file, monkeypatch):
    """For 100 s, with a forecast of 2 s a step. `step_s` gives the real time of each."""
    clock = SimpleNamespace(began=0.0, seconds=0.0)
    update = Engine.update

    def forecast(setup, *_):
        clock.began = setup.began
        return 2.0

    def train(out, step_s, **settings):
        def timed_update(engine, outcome, *, count, **others):
            clock.seconds += step_s(count)
            update(engine, outcome, count=count, **others)

        monkeypatch.setattr(Engine, "update", timed_update)
        return shoestring.train(text_file, out=out, time="100s", **SETTINGS | settings), clock.seconds

    monkeypatch.setattr(run, "timed_step", forecast)
    for module in (length, pacing):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.began + clock.seconds))
    return train


def paced_at(out):
    return [row["step"] for row in events(out) if row["event"] == "paced"]


@pytest.mark.parametrize(("step_s", "ternary"), [(1.3, False), (3.1, True), *slowly((1.3, True), (3.1, False))])
def test_it_ends_on_time_and_its_config_repeats_it(train, tmp_path, step_s, ternary):
    result, seconds = train(tmp_path / "run", lambda _: step_s, ternary=ternary)
    assert (result.state, bool(paced_at(result.out))) == ("finished", True)
    assert 95 <= seconds <= 100
    assert tomllib.loads((result.out / "config.toml").read_text())["steps"] == result.step
    shoestring.train(config=result.out / "config.toml", out=tmp_path / "again")
    assert_same_run(tmp_path / "again", result.out)


def test_a_stall_is_made_up_for(train, tmp_path):
    _, seconds = train(tmp_path, lambda step: 2.0 if step > 1 else 30.0)
    assert 95 <= seconds <= 100


def test_a_stall_past_the_time_leaves_the_rate_its_fall(train, tmp_path):
    result, _ = train(tmp_path / "run", lambda step: 500.0 if step == 14 else 2.0)
    assert (paced_at(result.out), result.step) == ([14], 20)  # after 5 of warm-up, 9 are level and 6 fall
    shoestring.train(config=result.out / "config.toml", out=tmp_path / "again")
    assert_same_run(tmp_path / "again", result.out)


def test_a_resumed_run_keeps_the_length_that_it_had_found(train, tmp_path):
    stopped, _ = train(tmp_path, lambda _: 3.1, stop_at=25)
    (found_at,) = paced_at(tmp_path)
    steps = tomllib.loads((tmp_path / "config.toml").read_text())["steps"]
    assert found_at < stopped.step < steps
    assert train(tmp_path, lambda _: 0.1)[0].step == steps


@pytest.mark.parametrize("settings", [{"schedule": "cosine"}, *slowly({"warmup": 0.1})])
def test_a_schedule_that_depends_on_the_length_fixes_it(train, tmp_path, settings):
    result, _ = train(tmp_path, lambda _: 3.1, **settings)
    assert (result.step, paced_at(tmp_path)) == (46, [])
