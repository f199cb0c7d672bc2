"""Odd values and odd names give a message, and users' text stays text."""

import json
import os

import pytest
from support import TINY, flags, prose
from support.configs import resolved


@pytest.mark.parametrize(("flag", "value"), [("--epochs", "1e308"), ("--steps", "9" * 400), ("--time", "0s")])
def test_an_absurd_length_is_refused(command, text_file, tmp_path, flag, value):
    code, _, said = command("train", text_file, flag, value, "--out", tmp_path / "run")
    assert code == 2
    assert f"{flag} cannot be" in said


def test_the_trainers_names_get_the_right_suggestion(command, tmp_path):
    (tmp_path / "a.toml").write_text("learning_rate = 1e-4\nnum_train_epochs = 3\n")
    said = command("train", "--config", tmp_path / "a.toml")[2]
    assert "Use 'lr'" in said
    assert "Use 'epochs'" in said


def test_warmup_takes_a_fraction():
    assert resolved(model="1m", warmup="0.07", steps=100).lr_schedule.warmup == 7


def test_escapes_in_data_and_in_names_never_reach_the_terminal(command, tmp_path):
    (path := tmp_path / "\x1b[2J.jsonl").write_text(json.dumps({"question": "\x1b]0;x\x07\x9b", "answer": "A"}))
    for more in (["--show", 1], ["--jsonl"], []):
        code, *printed = command("data", path, *more)
        assert code == 0
        assert not set("\x1b\x07\x9b") & set("".join(printed))
    assert json.loads(command("data", path, "--jsonl")[1])["messages"][0]["content"] == "\x1b]0;x\x07\x9b"


def test_a_file_name_that_is_not_utf8(command, tmp_path):
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data" / os.fsdecode(b"caf\xe9.txt")).write_text(prose(20_000))
    assert command("train", tmp_path / "data", *flags(TINY), "--steps", 1, "--out", tmp_path / "a")[0] == 0
    code, _, said = command("train", path, *flags(TINY), "--steps", 1, "--out", tmp_path / "b")
    assert code == 2
    assert "not valid UTF-8" in said


def test_plot_replaces_only_its_own_pictures(command, trained, tmp_path):
    for name in ("a.png", "a.svg"):
        assert [command("plot", trained, "--out", tmp_path / name)[0] for _ in range(2)] == [0, 0]
    (tmp_path / "photo.png").write_bytes(b"mine")
    assert command("plot", trained, "--out", tmp_path / "photo.png")[0] == 2
    assert (tmp_path / "photo.png").read_bytes() == b"mine"
