"""Real processes, killed and signalled. They are forked from a server that has torch loaded, to start quickly."""

import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
from support import TINY, assert_same_run, flags, metrics, run_and_die

from shoestring.runs.folder import RunFolder
from shoestring.runs.status import read_status

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")
STEPS = 24


@pytest.fixture(scope="module")
def start(text_file):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shoestring.cli", "shoestring.training.entry", "pytest"])

    def start(out, *, on_disk=False, die_at=None, save_every=2):
        settings = TINY | {"out": out, "steps": STEPS, "eval_every": 3, "save_every": save_every, "keep": 2}
        arguments = ["train", str(text_file), "--ternary", "--optimizer", "muon", *flags(settings)]
        process = context.Process(target=run_and_die, args=(arguments, on_disk, die_at), daemon=True)
        process.start()
        return process

    return start


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    assert exit_code(start(out)) == 0
    return out


def exit_code(process):
    process.join(120)
    return process.exitcode


def wait_for_a_step(process, out):
    def size():
        return (out / "metrics.jsonl").stat().st_size if (out / "metrics.jsonl").exists() else 0

    before = size()
    while process.is_alive() and size() <= before:
        before = min(before, size())
        time.sleep(0.002)


@pytest.mark.parametrize("on_disk", [False, True], ids=["in RAM", "on disk"])
def test_kills_at_random_moments_lose_nothing(start, unbroken, tmp_path, on_disk):
    chance, out, kills = random.Random(on_disk), tmp_path / "run", 0
    for attempt in range(150):
        if attempt % 3:
            process = start(
                out, on_disk=on_disk, die_at=chance.randint(1, 100 + 40 * attempt if on_disk else 8 + attempt)
            )
        else:
            process = start(out, on_disk=on_disk)
            if attempt:
                wait_for_a_step(process, out)
            time.sleep(chance.uniform(0, 0.1))
            process.kill()
        if (code := exit_code(process)) == 0:
            break
        assert code == -signal.SIGKILL
        kills += 1
    assert (code, kills >= 6) == (0, True)
    assert_same_run(out, unbroken)
    assert {path.name for path in out.iterdir()} == {path.name for path in unbroken.iterdir()}
    assert sorted(os.listdir(out / "checkpoints")) == sorted(os.listdir(unbroken / "checkpoints"))


@pytest.mark.parametrize("on_disk", [False, True], ids=["in RAM", "on disk"])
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
    os.kill(first.pid, signal.SIGSTOP)
    try:
        assert exit_code(start(out)) == 2
        assert read_status(RunFolder(out))["state"] == "running"
    finally:
        first.kill()
        first.join()
    assert read_status(RunFolder(out))["state"] == "interrupted"
