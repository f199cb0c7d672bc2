import json
import logging
import math
import os
import shutil

import pytest
from support import TINY, all_on_disk, assert_same_bits, assert_same_run, learned, metrics, prose, snapshot, tensors_in

import shoestring
from shoestring import InputError
from shoestring.planning.cost_model import Choice, CostModel
from shoestring.planning.governor import Governor
from shoestring.runs.folder import RunFolder
from shoestring.training.setup import prepare

RECIPE = TINY | {"steps": 12, "eval_every": 4, "optimizer": "muon", "ternary": True, "micro_batch": 3, "save_every": 2}


@pytest.fixture(scope="module")
def unbroken(text_file, tmp_path_factory):
    return shoestring.train(text_file, out=tmp_path_factory.mktemp("unbroken") / "run", keep=99, **RECIPE).out


@pytest.fixture
def stopped(text_file, tmp_path):
    """Stopped at step 6, with data of its own."""
    shutil.copy(text_file, tmp_path / "data.txt")
    result = shoestring.train(tmp_path / "data.txt", out=tmp_path / "run", stop_at=6, **RECIPE)
    assert (result.state, result.step) == ("stopped", 6)
    return result.out


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_run_moves_between_ram_and_disk_and_ends_on_the_same_bits(stopped, unbroken, tmp_path):
    with all_on_disk():
        shoestring.resume(stopped, stop_at=9, scratch=tmp_path / "elsewhere")
    assert metrics(stopped)[-1]["disk_wait_s"] > 0
    assert shoestring.resume(stopped).state == "finished"
    assert_same_run(stopped, unbroken)
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_change_of_plan_between_steps_changes_no_bit(text_file, unbroken, tmp_path, monkeypatch):
    placements = iter([0, 40, 5, 20, None, 0, None, 41, 0, 3, 0, 30])

    def review(self):
        resident = next(placements)
        return (
            None
            if resident is None
            else CostModel(self._job, 3).plan(Choice(3, 2**40, 2**16), resident, baseline_rss=0)
        )

    monkeypatch.setattr(Governor, "review", review)
    assert_same_run(shoestring.train(text_file, out=tmp_path / "run", **RECIPE).out, unbroken)


@pytest.mark.parametrize("stop_at", [5, 7])
def test_a_stop_at_or_after_the_end_of_an_epoch_keeps_the_order(tmp_path, stop_at):
    data = tmp_path / "a.txt"
    data.write_text("".join(chr(33 + n * n % 89) for n in range(20 * 32 - 1)))  # and an end token: five batches
    recipe = TINY | {"tokenizer": "bytes", "val": data, "epochs": 2}
    assert shoestring.train(data, out=tmp_path / "whole", **recipe).step == 10
    shoestring.train(data, out=tmp_path / "parts", stop_at=stop_at, **recipe)
    shoestring.train(data, out=tmp_path / "parts", **recipe)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_the_config_is_enough_to_repeat_the_run(unbroken, tmp_path):
    assert_same_run(shoestring.train(config=unbroken / "config.toml", out=tmp_path / "again").out, unbroken)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.safetensors", flip_a_bit),
        ("state.safetensors", lambda path: path.write_bytes(path.read_bytes()[:5000])),
        ("state.safetensors", lambda path: path.unlink()),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace('"samples": 24', '"samples": 25'))),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(stopped, unbroken, caplog, name, damage):
    damage(stopped / "checkpoints/step-000006" / name)
    shoestring.resume(stopped)
    assert "step-000006 is damaged" in caplog.text
    assert "Falling back to the checkpoint of step 4" in caplog.text
    assert_same_run(stopped, unbroken)


def test_with_every_checkpoint_damaged_it_does_not_start_afresh(stopped):
    for path in stopped.glob("checkpoints/*/weights.safetensors"):
        flip_a_bit(path)
    before = snapshot(stopped)
    with pytest.raises(InputError, match="every checkpoint"):
        shoestring.resume(stopped)
    assert snapshot(stopped) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, r"--lr: the run has .*, and you asked for 0\.5"),
        ({"ternary": False, "seed": 1}, r"(?s)--ternary.*--seed"),
        ({"steps": 20}, "--steps: the run has 12"),
        ({"tokenizer": "bytes"}, "--tokenizer"),
        ({"memory": "50MB"}, "needs at least"),
    ],
)
def test_a_refused_resume_shows_the_difference_and_touches_nothing(stopped, change, message):
    before = snapshot(stopped)
    with pytest.raises(InputError, match=message):
        shoestring.train(out=stopped, **change)
    assert snapshot(stopped) == before


def test_a_recipe_edited_in_the_runs_config_is_refused_too(stopped):
    config = stopped / "config.toml"
    config.write_text(config.read_text().replace("clip = 1.0", "clip = 2.0").replace("width = 32", "width = 64"))
    with pytest.raises(InputError, match=r"(?s)--width: the run has 32.*--clip: the run has 1.0"):
        shoestring.resume(stopped)
    assert shoestring.load(stopped).step == 6


def test_edited_data_is_noticed(stopped, tmp_path):
    path = tmp_path / "data.txt"
    path.write_text(path.read_text().replace("cat", "rat", 1))
    with pytest.raises(InputError, match="not what the run began with"):
        shoestring.resume(stopped)


def test_large_data_is_read_again_only_if_a_file_was_touched(text_file, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prepare, "_MOST_READ_TWICE", 1000)
    caplog.set_level(logging.INFO)
    data = shutil.copy(text_file, tmp_path / "data.txt")
    run = shoestring.train(data, out=tmp_path / "run", **TINY, steps=9, stop_at=1).out

    def is_read(stop_at):
        caplog.clear()
        shoestring.resume(run, stop_at=stop_at)
        return f"Read {data}" in caplog.text

    assert not is_read(2)
    os.utime(data, (1, 1))
    assert [is_read(3), is_read(4)] == [True, False]
    data.write_text(data.read_text().replace("cat", "rat", 1))
    with pytest.raises(InputError, match="not what the run began with"):
        shoestring.resume(run)


def test_moved_data_and_a_moved_run_change_nothing(stopped, unbroken, tmp_path):
    data, run = (tmp_path / "data.txt").rename(tmp_path / "moved.txt"), stopped.rename(tmp_path / "renamed")
    shoestring.resume(run, stop_at=8)
    shutil.rmtree(run / "cache")
    with pytest.raises(InputError, match="Say where it is now"):
        shoestring.resume(run)
    shoestring.train(data, out=run)
    assert_same_run(run, unbroken)


def test_a_newer_format_is_refused_untouched(stopped):
    (stopped / "run.json").write_text(json.dumps(json.loads((stopped / "run.json").read_text()) | {"format": 99}))
    before = snapshot(stopped)
    for use in (shoestring.resume, shoestring.load):
        with pytest.raises(InputError, match="Upgrade"):
            use(stopped)
    assert snapshot(stopped) == before


def test_a_finished_run_stays_as_it_is_until_it_is_extended(stopped, unbroken, caplog):
    shoestring.resume(stopped)
    (stopped / "model/notes.txt").write_text("mine")
    assert shoestring.resume(stopped).step == 12
    assert_same_run(stopped, unbroken)
    assert shoestring.resume(stopped, steps=15).step == 15
    assert "from 12 to 15 steps" in caplog.text
    assert learned(stopped)[:15] == learned(unbroken)
    weights = tensors_in(stopped / "checkpoints/step-000015")
    assert_same_bits(tensors_in(stopped / "model"), {name: t for name, t in weights.items() if "@" not in name})
    assert (stopped / "model/notes.txt").read_text() == "mine"


def test_the_latest_few_and_the_best_are_kept(tmp_path):
    (tmp_path / "train.txt").write_text("ab" * 200)
    (tmp_path / "val.txt").write_text(prose(400))  # so that learning only hurts
    recipe = TINY | {"tokenizer": "bytes", "val": tmp_path / "val.txt", "steps": 9, "lr": 0.01}
    run = shoestring.train(
        tmp_path / "train.txt", out=tmp_path / "run", eval_every=1, save_every=1, keep=2, **recipe
    ).out
    best = min((row for row in metrics(run) if "val_loss" in row), key=lambda row: row["val_loss"])["step"]
    assert best < 8
    assert RunFolder(run).checkpoints.steps() == [best, 8, 9]
    assert [shoestring.load(run, checkpoint=which).step for which in (None, "best", 8)] == [9, best, 8]


def test_a_checkpoint_that_is_being_read_is_not_pruned(stopped):
    with shoestring.load(stopped, checkpoint=2):
        shoestring.resume(stopped, stop_at=10, keep=1)
        assert 2 in RunFolder(stopped).checkpoints.steps()
    shoestring.resume(stopped)
    assert 2 not in RunFolder(stopped).checkpoints.steps()


def test_an_unchanged_branch_ends_where_its_parent_did(unbroken, tmp_path):
    before = snapshot(unbroken)
    shoestring.train(out=tmp_path / "branch", from_=f"{unbroken}@6", stop_at=8)
    shoestring.train(out=tmp_path / "branch", from_=f"{unbroken}@6")
    assert learned(tmp_path / "branch") == [row for row in learned(unbroken) if row["step"] > 6]
    assert_same_bits(tensors_in(tmp_path / "branch/model"), tensors_in(unbroken / "model"))
    assert snapshot(unbroken) == before


def test_a_branch_takes_another_optimizer_and_other_data(trained, tmp_path):
    (tmp_path / "new.txt").write_text(prose(9000, seed=5))
    run = shoestring.train(
        tmp_path / "new.txt", out=tmp_path / "b", from_=trained, optimizer="adamw", batch=2, steps=123
    ).out
    first = metrics(run)[0]
    assert (first["step"], first["tokens"]) == (121, 120 * 8 * 32 + 2 * 32)
    assert first["loss"] < 0.5 * math.log(512)
    assert not any(name.endswith("@momentum") for name in tensors_in(run / "checkpoints/step-000123"))


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [("", {}, "--steps 24 trains 12 more"), ("@5", {}, "Its steps are: 2, 4"), ("@4", {"width": 64}, "--width")],
)
def test_an_impossible_branch_leaves_nothing_behind(unbroken, tmp_path, step, change, message):
    with pytest.raises(InputError, match=message):
        shoestring.train(out=tmp_path / "branch", from_=f"{unbroken}{step}", **change)
    assert not list(tmp_path.iterdir())


def test_a_run_that_diverges_stops_and_saves_nothing_broken(text_file, tmp_path):
    with pytest.raises(shoestring.ShoestringError, match="--lr below"):
        shoestring.train(text_file, out=tmp_path / "run", **TINY, steps=30, lr=1e12, save_every=1, keep=1)
    assert RunFolder(tmp_path / "run").record().state == "failed"
    assert all(math.isfinite(value) for row in metrics(tmp_path / "run") for value in row.values())
    (checkpoint,) = tmp_path.glob("run/checkpoints/step-*")
    assert all(tensor.isfinite().all() for tensor in tensors_in(checkpoint).values())
