"""Probes, trackers, plots and the notebook display."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import image
from support import TINY, all_on_disk, assert_same_run, events, flags, metrics
from support.published import FAQ, write_faq
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shoestring
from shoestring.monitoring import trackers

RECIPE = TINY | {"steps": 8, "eval_every": 4, "save_every": 4, "ternary": True}


def test_probes_are_the_greedy_text_and_change_no_bit(text_file, tmp_path):
    expected = shoestring.train(text_file, out=tmp_path / "a", **RECIPE).out
    with all_on_disk():
        found = shoestring.train(text_file, out=tmp_path / "b", **RECIPE, probe=["The cat", "A"]).out
    assert_same_run(found, expected)
    greedy = [(4, "The cat"), (4, "A"), (8, "The cat"), (8, "A")]
    texts = [
        shoestring.load(found, checkpoint=step).generate(prompt, max_tokens=40, temperature=0)
        for step, prompt in greedy
    ]
    assert [(row["step"], row["prompt"], row["text"]) for row in events(found)] == [
        (*g, t) for g, t in zip(greedy, texts, strict=True)
    ]


@pytest.mark.slow
def test_in_a_run_on_conversations_a_probe_is_a_question(command, tmp_path):
    faq, question = write_faq(tmp_path / "faq.csv"), next(iter(FAQ))
    settings = TINY | {"seq": 96, "steps": 150, "lr": 0.01, "eval_every": 150, "val": faq, "out": tmp_path / "run"}
    assert (
        f"probe: {question!r} -> {FAQ[question]!r}" in command("train", faq, *flags(settings), "--probe", question)[2]
    )


def replay_from_step_4(text_file, out, track):
    shoestring.train(text_file, out=out, **RECIPE, track=track, stop_at=6)
    shutil.rmtree(out / "checkpoints/step-000006")
    return [(row["step"], pytest.approx(row["loss"])) for row in metrics(shoestring.resume(out).out) if "loss" in row]


def test_tensorboard_reads_back_one_curve_across_a_resume(text_file, tmp_path):
    expected = replay_from_step_4(text_file, tmp_path / "run", "tensorboard")
    log = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(point.step, point.value) for point in log.Scalars("loss")] == expected
    assert [point.step for point in log.Scalars("val_loss")] == [4, 8]


@pytest.mark.slow
def test_wandb_reads_back_one_run_across_a_resume(text_file, tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    expected, ids, losses = replay_from_step_4(text_file, tmp_path / "run", "wandb"), set(), {}
    for file in sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb")):
        content, at = file.read_bytes(), 7  # LevelDB's log format: a checksum, a length and a type before each record
        assert len(content) < 2**15
        while at < len(content):
            record = Record.FromString(
                content[at + 7 : (at := at + 7 + int.from_bytes(content[at + 4 : at + 6], "little"))]
            )
            ids |= {record.run.run_id} - {""}
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            losses |= {row["step"]: row["loss"]} if "loss" in row else {}
    assert list(losses.items()) == expected
    assert ids == {json.loads((tmp_path / "run/run.json").read_text())["id"]}


def test_a_failing_tracker_only_warns(text_file, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "_tensorboard", lambda *_: SimpleNamespace(write=lambda *_: 1 / 0))
    assert shoestring.train(text_file, out=tmp_path / "run", **RECIPE, track="tensorboard").state == "finished"
    assert caplog.text.count("Tracking with tensorboard failed") == 1


def test_status_and_plot_show_the_curves(command, trained, tmp_path):
    curve = command("status", trained)[1].partition("Curve")[2].split()[1]
    assert (curve[0], curve[-1], len(curve)) == ("█", "▁", 48)
    code, out, _ = command("plot", trained, trained / ".." / trained.name)
    assert (code, "\x1b" in out) == (0, False)
    assert all(
        words in out for words in ("Loss", "Learning rate", "Tokens per second", "Peak memory", f"x {trained}", "120")
    )
    assert command("plot", trained, "--out", tmp_path / "a.png")[0] == 0
    red, _, blue, _ = image.imread(tmp_path / "a.png").transpose(2, 0, 1)
    assert all(
        corner.sum() > 300 for half in np.array_split(blue - red > 0.3, 2) for corner in np.array_split(half, 2, 1)
    )
    assert command("plot", trained, "--out", tmp_path / "a.txt")[0] == 2


def test_in_a_notebook_one_line_is_rewritten(text_file, tmp_path, monkeypatch, capsys):
    shown = []
    handle = SimpleNamespace(update=lambda content, raw: shown.append(content["text/plain"]))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=True)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: handle))
    shoestring.train(text_file, out=tmp_path / "run", **RECIPE, progress=True)
    assert shown[-1].startswith(f"[{'#' * 20}] step 8/8")
    assert "step 8/8" not in capsys.readouterr().err
