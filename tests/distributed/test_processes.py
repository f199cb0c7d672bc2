"""Runs on several processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support import TINY, assert_same_run, flags, job_of, learned, metrics, slowly, tensors_in, wait_for_a_step
from support.hosts import two_hosts
from support.launching import exit_codes, start_commands, together
from support.published import FAQ, publish, write_faq

import shoestring
from shoestring.models.config import ModelConfig
from shoestring.planning.planner import fastest_within
from shoestring.planning.sharing import World
from shoestring.settings.presets import PRESETS


def losses(run):
    return [row.get("loss") or row["val_loss"] for row in metrics(run)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Answers of unequal length, in a batch that neither two nor three divide."""
    folder = tmp_path_factory.mktemp("alone")
    faq = write_faq(folder / "faq.csv")
    settings = TINY | {"batch": 5, "seq": 96, "steps": 8, "precision": "fp32", "optimizer": "muon", "eval_every": 4}
    settings |= {"val": faq, "tokenizer": "bytes"}
    return ["train", faq, *flags(settings)], shoestring.train(faq, out=folder / "run", **settings).out


@pytest.mark.parametrize(("count", "on_disk"), [(2, False), *slowly((3, True))])
def test_several_processes_give_the_losses_of_one(alone, tmp_path, count, on_disk):
    assert together(count, *alone[0], "--out", tmp_path / "run", on_disk=on_disk) == [0] * count
    assert losses(tmp_path / "run") == pytest.approx(losses(alone[1]), abs=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("kind", ["dpo", *slowly("kto", "grpo")])
@pytest.mark.slow
def test_feedback_on_two_processes_gives_the_metrics_of_one(command, tmp_path, kind):
    publish(tmp_path / "base")
    rows = [
        {"prompt": question, "chosen": answer, "rejected": "No.", "answer": answer} for question, answer in FAQ.items()
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "r.py").write_text("def f(completions, **_): return list(map(len, completions))")
    settings = {"model": tmp_path / "base", "objective": kind, "batch": 3, "steps": 3, "precision": "fp32"}
    settings |= {"reward": f"{tmp_path}/r.py:f", "group": 3, "max_tokens": 6} if kind == "grpo" else {}
    arguments = ["train", tmp_path / "a.jsonl", *flags(settings), "--out"]
    assert command(*arguments, tmp_path / "one")[0] == 0
    assert together(2, *arguments, tmp_path / "two") == [0, 0]
    for found, expected in zip(learned(tmp_path / "two")[1:], learned(tmp_path / "one")[1:], strict=True):
        unsteady = {"accuracy": 0} if found["step"] == 1 else {}  # margins of zero, up to rounding
        assert found | unsteady == pytest.approx(expected | unsteady, rel=1e-3, abs=1e-4)


def test_a_run_goes_from_one_process_to_two_and_back(alone, command, tmp_path):
    arguments = [*alone[0], "--out", tmp_path / "run"]
    assert command(*arguments, "--stop-at", 2)[0] == 75
    assert together(2, *arguments, "--stop-at", 5) == [75, 75]
    assert command(*arguments)[0] == 0
    assert losses(tmp_path / "run") == pytest.approx(losses(alone[1]), abs=1e-4)


def test_each_process_keeps_only_its_share_of_the_state():
    job = job_of(ModelConfig(PRESETS["135m"].shape, 64), 4, 64)
    whole, *shares = (
        fastest_within(replace(job, world=world), 10**12, 1).plan(0).pooled["optimizer state"]
        for world in (World(), *(World(rank, 4) for rank in range(4)))
    )
    assert sum(shares) == whole
    assert max(shares) < 0.26 * whole


@pytest.mark.parametrize(
    ("number", "more"), [(signal.SIGKILL, []), *slowly((signal.SIGTERM, ["--compression", "powersgd"]))]
)
@pytest.mark.slow
def test_a_lost_process_stops_the_other_and_the_run_ends_on_the_same_bits(text_file, tmp_path, number, more):
    """Each has a folder of its own, and the second time their ranks are swapped."""
    arguments = ["train", text_file, *flags(TINY), "--steps", 16, "--save-every", 3, "--eval-tokens", 99, *more]
    assert together(2, *arguments, "--out", tmp_path / "whole") == [0, 0]
    each = [[*arguments, "--out", tmp_path / name] for name in "ab"]
    coordinator, other = start_commands(each)
    for _ in range(5):
        wait_for_a_step(coordinator, tmp_path / "a")
    os.kill(other.pid, number)
    assert exit_codes([coordinator, other]) == ([75, -9] if number == signal.SIGKILL else [143, 143])
    if number == signal.SIGTERM:
        assert (tmp_path / f"a/checkpoints/step-{metrics(tmp_path / 'a')[-1]['step']:06}").exists()
    assert exit_codes(start_commands(each[::-1], on_disk=True)) == [0, 0]
    assert_same_run(tmp_path / "a", tmp_path / "whole")
    assert not (tmp_path / "b").exists()


def test_another_number_of_processes_resets_the_residuals_and_says_so(command, text_file, tmp_path):
    arguments = ["train", text_file, *flags(TINY), "--steps", 4, "--compression", "sign", "--out", tmp_path / "run"]
    assert command(*arguments)[0] == 2
    assert together(2, *arguments, "--stop-at", 2) == [75, 75]
    saved = tensors_in(tmp_path / "run/checkpoints/step-000002")
    first, second = (saved[f"model.embed_tokens.weight@process-{rank}-of-2-residual"] for rank in (0, 1))
    assert 0 < first.norm() != second.norm()
    code, _, err = command(*arguments)
    assert (code, "start from zero" in err) == (0, True)


def test_a_refusal_in_any_process_ends_them_all(text_file, tmp_path):
    arguments = ["train", text_file, *flags(TINY), "--steps", 2, "--out", tmp_path / "run"]
    assert together(2, *arguments, "--batch", 1) == [2, 2]
    assert exit_codes(start_commands([arguments, [*arguments, "--memory", "20MB"]])) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        ["torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29617"],
        ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=29618"],
    ],
    ids=lambda words: words[0],
)
def test_the_real_launchers(alone, tmp_path, launcher):
    command = [sys.executable, "-m", *launcher, "-m", "shoestring", *alone[0], "--out", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.returncode, done.stderr.count("2 processes"), done.stdout.count("Finished")) == (0, 1, 1), done.stderr
    assert losses(tmp_path / "run") == pytest.approx(losses(alone[1]), abs=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="network namespaces need root and iproute2")
def test_a_host_is_killed_and_torchrun_ends_on_the_unbroken_result(text_file, tmp_path):
    arguments = ["-m", "shoestring", "train", text_file, *flags(TINY), "--steps", 150, "--save-every", 7]
    arguments += ["--compression", "top-k", "--threads", 1]
    with two_hosts() as hosts:
        try:
            runs = [host.torchrun(*arguments, "--out", tmp_path / f"whole-{host.number}") for host in hosts]
            assert [run.wait(200) for run in runs] == [0, 0]
            first, second = (h.torchrun(*arguments, "--out", tmp_path / str(h.number), restarts=3) for h in hosts)
            while not list(tmp_path.glob("0/checkpoints/step-00002?")):
                assert first.poll() is None
                time.sleep(0.01)
            for process in hosts[1].processes():
                os.kill(process, signal.SIGKILL)
            assert (second.wait(), metrics(tmp_path / "0")[-1]["step"] < 150) == (-9, True)
            second = hosts[1].torchrun(*arguments, "--out", tmp_path / "1")
            assert [first.wait(300), second.wait(300)] == [0, 0]
        finally:
            for process in (process for host in hosts for process in host.processes()):
                os.kill(process, signal.SIGKILL)
    assert_same_run(tmp_path / "0", tmp_path / "whole-0")
