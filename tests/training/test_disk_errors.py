import builtins
import errno
import io
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import TINY, all_on_disk, assert_same_run, slowly

import shoestring
from shoestring.runs.folder import RunFolder
from shoestring.system import uncached

RECIPE = TINY | {"steps": 4, "eval_every": 2, "save_every": 1, "keep": 1}


@pytest.fixture(scope="module")
def unbroken(text_file, tmp_path_factory):
    return shoestring.train(text_file, out=tmp_path_factory.mktemp("unbroken") / "run", **RECIPE).out


def break_disk(monkeypatch, pattern, skip, number):
    """Writes fail from one to a matching path on, that one after half of its bytes.

    A full disk stays full; a faulty one fails only there. Returns the list of the paths that matched.
    """
    matched, real_open, real_transfer, real_link, real_copy = [], io.open, uncached._transfer, os.link, shutil.copyfile

    def strike(path, write_half=lambda: None):
        if re.search(pattern, str(path).replace(os.sep, "/")):
            matched.append(path)
        elif number != errno.ENOSPC:
            return
        if len(matched) > skip:
            write_half()
            raise OSError(number, os.strerror(number), str(path))

    class Failing(io.FileIO):
        def write(self, content):
            strike(self.name, lambda: super(Failing, self).write(content[: len(content) // 2]))
            return super().write(content)

    def open_(path, mode="r", *rest, **options):
        return Failing(path, mode) if mode in ("wb", "ab") else real_open(path, mode, *rest, **options)

    def transfer(path, offset, view, *, write):
        if write:
            strike(path, lambda: real_transfer(path, offset, view[: len(view) // 2], write=True))
        real_transfer(path, offset, view, write=write)

    monkeypatch.setattr(io, "open", open_)
    monkeypatch.setattr(builtins, "open", open_)
    monkeypatch.setattr(uncached, "_transfer", transfer)
    monkeypatch.setattr(os, "link", lambda source, target: strike(target) or real_link(source, target))
    monkeypatch.setattr(shutil, "copyfile", lambda source, target: strike(target) or real_copy(source, target))
    return matched


@pytest.mark.parametrize("number", [errno.ENOSPC, *slowly(errno.EIO)], ids=["full", "faulty"])
@pytest.mark.parametrize(
    ("pattern", "skip"),
    [
        (r"run\.json", 0),
        (r"run\.json", 1),
        (r"run\.json", 3),
        (r"config\.toml", 1),
        (r"bpe-.*/tokenizer\.json", 0),
        (r"\.tokens", 1),
        (r"index\.json", 0),
        (r"run/tokenizer\.json", 0),
        (r"scratch/", 3),  # measuring the disk
        (r"scratch/", 140),  # initial weights
        (r"scratch/", 310),  # from here on: optimizer state, stage inputs and gradients, past a checkpoint
        (r"scratch/", 375),
        (r"scratch/", 420),
        (r"metrics\.jsonl", 3),
        (r"step-000003.*/weights-", 2),
        (r"step-000003.*/state\.safetensors", 2),
        (r"step-000004.*/manifest", 0),
        (r"model/model-", 2),
        (r"model/config\.json", 0),
    ],
)
def test_a_failed_write_of_any_kind_is_resumable(text_file, unbroken, tmp_path, monkeypatch, pattern, skip, number):
    out = tmp_path / "run"
    with monkeypatch.context() as patch, all_on_disk():
        matched = break_disk(patch, pattern, skip, number)
        with pytest.raises(shoestring.DiskError, match=os.strerror(number)):
            shoestring.train(text_file, out=out, **RECIPE)
    assert len(matched) > skip
    if steps := RunFolder(out).checkpoints.steps():
        with RunFolder(out).checkpoints.reading(steps[-1]) as checkpoint:
            assert checkpoint.progress.step == steps[-1]
    shoestring.train(text_file, out=out, **RECIPE)
    assert_same_run(out, unbroken)
    assert not [*out.rglob("*.partial"), *out.glob("scratch")]


def test_free_space_is_checked_before_the_start_and_before_a_save(text_file, unbroken, tmp_path, monkeypatch):
    out, usage = tmp_path / "run", shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        with pytest.raises(shoestring.InputError, match=r"needs .* of disk"):
            shoestring.train(text_file, out=out, **RECIPE)
        patch.setattr(
            shutil, "disk_usage", lambda _: usage._replace(free=0 if RunFolder(out).checkpoints.steps() else 10**9)
        )
        with pytest.raises(shoestring.DiskError, match=r"(?s)a checkpoint needs.*Step 1 is saved"):
            shoestring.train(text_file, out=out, **RECIPE)
    assert_same_run(shoestring.resume(out).out, unbroken)


@pytest.mark.skipif(sys.platform != "linux" or not Path("/dev/shm").is_dir(), reason="needs a file system in RAM")
def test_a_scratch_folder_in_ram_is_warned_of_and_works_across_file_systems(text_file, unbroken, tmp_path, caplog):
    with all_on_disk():
        shoestring.train(text_file, out=tmp_path / "run", scratch="/dev/shm", **RECIPE)
    assert "is held in RAM" in caplog.text
    assert_same_run(tmp_path / "run", unbroken)
