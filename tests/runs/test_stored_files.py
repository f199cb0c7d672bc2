"""A run's base, the shared cache, and what killed commands leave behind."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import IS_WINDOWS, all_on_disk, assert_same_run, flags
from support.published import AS_WRITTEN, publish, write_faq

import shoestring
from shoestring.engine.step import Engine
from shoestring.system.files import remedy
from shoestring.system.temporary import temporary_folder

TUNING = {"lora": 4, "base_bits": 8, "steps": 4, "batch": 4, "eval_every": 0} | AS_WRITTEN


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    publish(folder / "base")
    return shoestring.train(write_faq(folder / "faq.csv"), model=folder / "base", out=folder / "run", **TUNING).out


@pytest.fixture
def train(whole, tmp_path):
    shutil.copytree(whole.parent / "base", tmp_path / "base")
    settings = TUNING | {"model": tmp_path / "base", "out": tmp_path / "run"}
    return lambda **more: shoestring.train(whole.parent / "faq.csv", **settings | more).out


def overwrite(path):
    """In place, as `cp` does."""
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def test_writing_over_the_base_leaves_the_run_as_it_was(whole, train, tmp_path):
    (tmp_path / "base/model.safetensors").chmod(0o600)
    run = train(stop_at=2)
    overwrite(tmp_path / "base/model.safetensors")
    assert_same_run(shoestring.resume(run).out, whole)
    assert IS_WINDOWS or (run / "base/model.safetensors").stat().st_mode & 0o077 == 0


def test_writing_over_the_teacher_or_the_model_leaves_the_run_as_it_was(train, tmp_path):
    run = train(lora=None, base_bits=None, teacher=tmp_path / "base")
    kept = [run / "teacher/model.safetensors", *run.glob("checkpoints/*/weights*")]
    before = [path.read_bytes() for path in kept]
    overwrite(tmp_path / "base/model.safetensors")
    overwrite(run / "model/model.safetensors")
    assert [path.read_bytes() for path in kept] == before


def test_a_changed_base_in_the_run_is_noticed_and_the_advice_leads_back(whole, train, tmp_path, command):
    run = train(stop_at=2)
    overwrite(run / "base/model.safetensors")
    for arguments in (["resume"], ["generate"], ["export", "--format=hf", "--out", tmp_path / "a"]):
        code, _, said = command(*arguments, run)
        assert (code, "model.safetensors is missing or has changed" in said) == (2, True)
    shutil.copy(tmp_path / "base/model.safetensors", run / "base")
    assert_same_run(shoestring.resume(run).out, whole)


@pytest.mark.skipif(IS_WINDOWS, reason="it deletes no file that is open")
def test_the_packed_base_may_be_deleted_while_it_is_streamed(whole, train, tmp_path, monkeypatch, command):
    step = Engine.step

    def clearing(*arguments, **more):
        command("cache", "--clear", "--cache", tmp_path / "cache")
        assert not list(tmp_path.glob("cache/base-*"))
        return step(*arguments, **more)

    monkeypatch.setattr(Engine, "step", clearing)
    with all_on_disk():
        assert_same_run(train(cache=tmp_path / "cache"), whole)


def test_the_cache_is_private_and_is_shown_and_cleared(train, tmp_path, command):
    train(cache=(cache := tmp_path / "my cache"))
    (cache / "base-notes.txt").write_text("mine")
    (entry,) = json.loads(command("cache", "--cache", cache, "--json")[1])["entries"]
    packed = Path(entry["path"], "packed.safetensors")
    assert entry["model"] == str(tmp_path / "base")
    assert entry["size_bytes"] >= packed.stat().st_size
    assert IS_WINDOWS or (packed.stat().st_mode | packed.parent.stat().st_mode) & 0o077 == 0
    _, shown, said = command("cache", "--cache", cache)
    assert str(tmp_path / "base") in shown
    assert "holds 0 packed bases" in command(*shlex.split(said.partition("shoestring ")[2]))[1]
    assert (packed.parent.exists(), (cache / "base-notes.txt").exists()) == (False, True)


def test_a_read_only_cache_is_named_as_such(whole, train, tmp_path, monkeypatch, command):
    (cache := tmp_path / "read-only").mkdir()
    mkdir = os.mkdir

    def refusing(path, *arguments, **more):  # root ignores a folder's mode
        if cache in Path(path).parents:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        mkdir(path, *arguments, **more)

    monkeypatch.setattr(os, "mkdir", refusing)
    settings = TUNING | {"model": tmp_path / "base", "out": tmp_path / "run"}
    code, _, said = command("train", whole.parent / "faq.csv", *flags(settings), "--cache", cache)
    assert code == 2
    assert "Choose another --cache" in said
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: cache)
    assert_same_run(train(), whole)
    assert list(tmp_path.glob("run/cache/base-*/packed.safetensors"))


def test_only_a_full_disk_is_met_with_advice_to_free_space():
    numbers = (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.ENOENT, errno.EIO)
    assert [number for number in numbers if "space" in remedy(OSError(number, ""))] == [errno.ENOSPC]


KILLED = """
import os, pathlib, sys
from shoestring.system.temporary import temporary_folder
with temporary_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half.gguf").write_text("x")
    os._exit(9)
"""


def test_the_next_command_removes_what_a_killed_one_left_and_nothing_in_use(whole, tmp_path):
    with temporary_folder(tmp_path) as in_use:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path])
        assert list(tmp_path.rglob("half.gguf"))
        shoestring.export_model(whole, format="hf", out=tmp_path / "a")
        assert not list(tmp_path.rglob("half.gguf"))
        assert in_use.is_dir()
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
