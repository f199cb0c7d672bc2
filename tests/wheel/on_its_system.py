"""An installed wheel. `make test-wine` and `make test-arm` run this, and so does the release workflow."""

import json
import os
import re
import subprocess
import sys
import threading
import time

import gguf
import pytest
import torch

from shoestring.errors import InputError
from shoestring.kernels import library, rows
from shoestring.runs.folder import RunFolder
from shoestring.system import files, power

IS_WINDOWS = sys.platform == "win32"
PROGRAM = [sys.executable, "-m", "shoestring"]


def shoestring(*arguments, code=0):
    result = subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, encoding="utf-8", errors="replace")
    assert result.returncode == code, result.stderr
    return result


def test_the_native_kernels_run_on_torchs_threads():
    assert library.is_native()
    assert library.has_threads()
    torch.set_num_threads(2)
    x = torch.randn(2000, 256)
    torch.testing.assert_close(rows.rms_norm(x, torch.ones(256), 1e-5), torch.rms_norm(x, [256], eps=1e-5))


def test_a_run_on_disk_survives_a_kill_and_is_exported(tmp_path):
    (text := tmp_path / "ชื่อ.txt").write_text("The café is open at night. " * 3000, encoding="utf-8")
    command = ["train", text, "--model=6m", "--tokenizer=bytes", "--seq=16", "--batch=2", "--micro-batch=2"]
    command += ["--steps=4", "--threads=2", "--save-every=1", "--eval-every=0", "--optimizer=adamw"]
    shoestring(*command, "--out", tmp_path / "whole")
    refusal = shoestring(*command, "--memory=100MB", "--out", tmp_path / "refused", code=2).stderr
    budget = int(re.search(r"at least (\d+)MB", refusal)[1]) + 10
    command += [f"--memory={budget}MB", "--out", (run := tmp_path / "killed")]
    process = subprocess.Popen([*PROGRAM, *map(str, command)])
    while process.poll() is None and not list(run.glob("checkpoints/step-*1")):
        time.sleep(0.02)
    process.kill()
    assert process.wait() != 0
    shoestring(*command)
    record = json.loads((run / "run.json").read_text(encoding="utf-8"))
    assert record["plan"]["scratch_bytes"] > 0
    assert record["device"] == "cpu"  # on a Mac too, where torch finds MPS
    assert record["kernel"] != "torch"
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert max(row["peak_bytes"] for row in rows) <= budget * 1e6
    for name in ("whole", "killed"):
        shoestring("export", tmp_path / name, "--format=gguf", "--quant=f32", "--out", tmp_path / f"{name}.gguf")
    whole, killed = (gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors for name in ("whole", "killed"))
    assert len(whole) > 50
    assert all(a.data.tobytes() == b.data.tobytes() for a, b in zip(whole, killed, strict=True))


@pytest.mark.skipif(not IS_WINDOWS, reason="only Windows limits paths to 260 characters")
def test_a_run_in_a_deep_folder_is_written_and_read(tmp_path):
    (text := tmp_path / "a.txt").write_text("The shop is open at night. " * 300)
    run = tmp_path.joinpath(*["a folder with a long name"] * 10)
    flags = ["--model=1m", "--tokenizer=bytes", "--seq=16", "--batch=2", "--steps=2", "--out", run]
    shoestring("train", text, *flags, "--stop-at=1", code=75)
    shoestring("resume", run)
    assert str(RunFolder(run).model).startswith("\\\\?\\")
    assert shoestring("generate", run, "--prompt=The", "--max-tokens=2").stdout.startswith("The")


@pytest.mark.skipif(not IS_WINDOWS, reason="elsewhere an open file can be replaced")
def test_a_rename_waits_for_a_program_that_holds_the_file(tmp_path):
    files.write_text(path := tmp_path / "a.json", "old")
    held = path.open()
    (other := tmp_path / "b").touch()
    with pytest.raises(PermissionError):
        os.replace(other, path)
    threading.Timer(0.4, held.close).start()
    files.write_text(path, "new")
    assert path.read_text() == "new"


def test_only_one_process_has_a_run(tmp_path):
    with power.staying_awake(), RunFolder(tmp_path / "a").claim(), pytest.raises(InputError):
        RunFolder(tmp_path / "a").claim().__enter__()
