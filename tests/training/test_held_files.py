"""Files that another program holds open, as virus scanners do on Windows."""

import os

import pytest
from support import TINY, assert_same_run

import shoestring
from shoestring.system import files


def hold(monkeypatch, name, times):
    replace, refusals = os.replace, iter(range(times))

    def refusing(source, target):
        if source.name == name and next(refusals, None) is not None:
            raise PermissionError(13, "Access is denied", str(source))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(files, "_RENAME_WAITS_S", (0, 0, 0))


@pytest.fixture
def train(text_file, tmp_path):
    return lambda name: shoestring.train(text_file, out=tmp_path / name, **TINY, steps=6, save_every=2, keep=1).out


@pytest.mark.parametrize(("name", "times"), [("step-000004.partial", 3), ("step-000002", 99)])
def test_a_run_goes_on_past_a_held_checkpoint(train, monkeypatch, name, times):
    expected = train("a")
    hold(monkeypatch, name, times)
    assert_same_run(train("b"), expected)


def test_a_checkpoint_that_stays_held_is_used_by_the_next_start(train, monkeypatch, tmp_path):
    expected = train("a")
    hold(monkeypatch, "step-000004.partial", 4)
    with pytest.raises(shoestring.DiskError):
        train("b")
    taken = (tmp_path / "b/metrics.jsonl").read_bytes()
    assert_same_run(train("b"), expected)
    assert (tmp_path / "b/metrics.jsonl").read_bytes().startswith(taken)  # with their times: no step was taken again
