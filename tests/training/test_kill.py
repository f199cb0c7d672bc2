"""Real processes, killed and signalled."""

import os
import random
import signal
import time

import psutil
import pytest
from support import IS_WINDOWS, KILLED, TINY, assert_same_run, flags, forked, metrics, slowly, wait_for_a_step

import shoestring
from shoestring.runs.folder import RunFolder
from shoestring.runs.status import read_status
from shoestring.store.tensor_files import TensorWriter
from shoestring.system import signals
from shoestring.training.observer import Observer

posix_only = pytest.mark.skipif(IS_WINDOWS, reason="needs POSIX signals")
STEPS = 24
STRIDE = 5 if IS_WINDOWS else 1  # fewer kills, as each start imports torch anew


@pytest.fixture(scope="module")
def start(text_file):
    def start(out, *, on_disk=False, die_at=None, save_every=2):
        settings = TINY | {"out": out, "steps": STEPS, "eval_every": 3, "save_every": save_every, "keep": 2}
        arguments = ["train", str(text_file), "--ternary", "--optimizer", "muon", *flags(settings)]
        return forked(arguments, on_disk, die_at)

    return start


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    assert exit_code(start(out)) == 0
    return out


def exit_code(process):
    process.join(120)
    return process.exitcode


@pytest.mark.parametrize("on_disk", [False, *slowly(True)], ids=["in RAM", "on disk"])
def test_kills_at_random_moments_lose_nothing(start, unbroken, tmp_path, on_disk):
    chance, out, kills = random.Random(on_disk), tmp_path / "run", 0
    for attempt in range(150):
        if attempt % 3:
            changes = 100 + 40 * attempt if on_disk else (8 + attempt) * STRIDE
            process = start(out, on_disk=on_disk, die_at=chance.randint(1, changes))
        else:
            process = start(out, on_disk=on_disk)
            if attempt:
                wait_for_a_step(process, out)
            time.sleep(chance.uniform(0, 0.1))
            process.kill()
        if (code := exit_code(process)) == 0:
            break
        assert code == KILLED
        kills += 1
    assert (code, kills >= 6) == (0, True)
    assert_same_run(out, unbroken)
    assert {path.name for path in out.iterdir()} == {path.name for path in unbroken.iterdir()}
    assert sorted(os.listdir(out / "checkpoints")) == sorted(os.listdir(unbroken / "checkpoints"))


@posix_only
@pytest.mark.parametrize("on_disk", [False, *slowly(True)], ids=["in RAM", "on disk"])
def test_signals_save_the_last_step_and_set_the_exit_code(start, unbroken, tmp_path, on_disk):
    out = tmp_path / "run"
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        process = start(out, on_disk=on_disk, save_every=0)
        wait_for_a_step(process, out)
        os.kill(process.pid, number)
        assert exit_code(process) == 128 + number
        status = read_status(RunFolder(out))
        assert (status["state"], status["checkpoints"][-1]) == ("stopped", metrics(out)[-1]["step"])
    assert exit_code(start(out, on_disk=on_disk)) == 0
    assert_same_run(out, unbroken)


def test_a_second_process_is_kept_out_and_a_dead_one_is_noticed(start, tmp_path):
    out = tmp_path / "run"
    first = start(out)
    wait_for_a_step(first, out)
    psutil.Process(first.pid).suspend()
    try:
        assert exit_code(start(out)) == 2
        assert read_status(RunFolder(out))["state"] == "running"
    finally:
        first.kill()
        first.join()
    assert read_status(RunFolder(out))["state"] == "interrupted"


def test_after_sigterm_a_save_that_takes_too_long_is_given_up(text_file, tmp_path, monkeypatch):
    def slow_append(self, tensor):
        for _ in range(6000):
            time.sleep(0.01)
        pytest.fail("the save was waited for")

    def terminate_at_step_5(_, row):
        if row["step"] == 5:
            patch.setattr(TensorWriter, "append", slow_append)
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(signals, "_SAVING_S", 0.2)
        patch.setattr(Observer, "recorded", terminate_at_step_5)
        with pytest.raises(shoestring.Interrupted) as stop:
            shoestring.train(text_file, out=tmp_path / "run", **TINY, steps=9, save_every=3)
    assert stop.value.exit_code == 143
    assert "Step 3 is saved; steps 4 to 5 will be taken again" in stop.value.__notes__[0]
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000003"]
