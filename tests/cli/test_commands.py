import json
import os
import subprocess
import sys

import pytest
from support import TINY, flags, metrics, slowly, snapshot

from shoestring.kernels.library import kernel


def test_a_first_session(command, text_file, tmp_path):
    run = tmp_path / "run"
    train = ["train", text_file, "--out", run, "--ternary", *flags(TINY), "--steps", 30]
    code, out, err = command(*train, "--stop-at", 10)
    assert (code, out) == (75, "")
    assert all(word in err for word in ("step 1/30", "loss", "tokens/s", "MB of", "left", f"shoestring resume {run}"))
    status = json.loads(command("status", run, "--json")[1])
    assert (status["state"], status["step"], status["tokens"]) == ("stopped", 10, 10 * 4 * 32)

    assert command("resume", run, "--memory", "4GB")[0] == 0
    rows = metrics(run)
    assert {"step", "tokens", "loss", "lr", "grad_norm", "step_s", "peak_bytes"} <= rows[0].keys()
    assert rows[-1].keys() == {"step", "val_loss", "val_bpb"}
    assert rows[-1]["val_loss"] < rows[0]["loss"] - 1
    assert json.loads((run / "run.json").read_text())["kernel"] == kernel()
    assert json.loads(command("status", run, "--json")[1])["best_val_loss"] == rows[-1]["val_loss"]
    assert "finished" in command("status", run)[1]

    code, out, err = command("generate", run, "--prompt", "[red]-{x}", "--max-tokens", 5, "--seed", 1)
    assert code == 0
    assert out.startswith("[red]-{x}")
    assert "last checkpoint" in err
    assert json.loads(command("eval", run, text_file, "--json")[1]).keys() == {
        "accuracy_normalized",
        "overlong",
        "loss",
        "perplexity",
        "bpb",
        "tokens",
        "accuracy",
    }
    assert "Bits per byte" in command("eval", run / "model", text_file, "--eval-tokens", "1k")[1]


@pytest.mark.slow
def test_with_no_data_it_learns_from_the_standard_library(command, tmp_path):
    settings = TINY | {"tokenizer": "bytes", "steps": 1, "eval_every": 0, "out": tmp_path / "run"}
    code, _, err = command("train", *flags(settings))
    assert code == 0
    assert "standard library" in err
    assert len(metrics(tmp_path / "run")) == 1


def test_a_run_inside_its_data_folder_does_not_read_itself(command, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_bytes(text_file.read_bytes())
    train = ["train", ".", "--out", "runs/a", "--cache", "shared", *flags(TINY), "--steps", 2]
    assert command(*train, "--stop-at", 1)[0] == 75
    assert command(*train)[0] == 0


@pytest.mark.slow
def test_plan_trains_nothing_and_warns_of_wear(command, text_file, tmp_path):
    settings = {"model": "135m", "batch": 1, "seq": 64, "tokens": "100M", "out": tmp_path / "run"}
    budget = json.loads(command("plan", text_file, *flags(settings), "--json")[1])["memory_bytes"]["Python and PyTorch"]
    budget += 500 * 10**6
    code, out, err = command("plan", text_file, *flags(settings), "--memory", budget, "--json")
    plan = json.loads(out)
    assert (code, plan["params"]) == (0, 134_515_008)
    assert plan["peak_bytes"] <= budget
    assert plan["disk_bytes"] > 16 * plan["params"]
    assert plan["seconds_by_part"]["steps"] == pytest.approx(1e8 / plan["tokens_per_s"])
    assert plan["disk_writes_per_day_bytes"] > 10 * plan["params"] * 86400 * plan["tokens_per_s"] / 64
    assert "A larger --batch" in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt", "missing.txt does not exist"),
        ("empty.txt", "empty.txt is empty"),
        ("binary.txt", "binary.txt is binary"),
        ("nothing", "nothing holds no text"),
        ("good.txt --val missing.txt", "missing.txt does not exist"),
        ("good.txt --stepz 3", "--steps"),
        ("good.txt --steps 0", "--steps cannot be '0'"),
        ("good.txt --steps 3 --epochs 1", "Give only one"),
        ("good.txt --steps 3 --warmup 5", "--warmup 5 is longer"),
        ("good.txt --steps 3 --stop-at 5", "past the last step"),
        ("good.txt --lr nan", "--lr cannot be"),
        ("good.txt --lr 0.001 --min-lr 0.01", "above the peak"),
        ("good.txt --min-lr 0 --schedule constant", "no effect"),
        ("good.txt --precision int4", "--precision cannot be"),
        ("good.txt --model 2m", "1m, 3m, 6m"),
        ("good.txt --width 100", "multiple of 8"),
        ("good.txt --kv-heads 3", "divisor of 4"),
        ("good.txt --layers 100000", "or equal to 256"),
        ("good.txt --batch 1000000 --seq 1000000", "needs at least"),
        ("good.txt --vocab 100", "257"),
        ("good.txt --batch 2 --micro-batch 3", "larger than the batch"),
        ("good.txt --optimizer sgd", "'adamw', 'muon'"),
        ("good.txt --optimizer-rank 8", "no effect on muon"),
        ("good.txt --optimizer galore --error-feedback", "Use galore-mini"),
        ("good.txt --state-bits 16", "32 or 8"),
        ("good.txt --memory 800", "with its unit"),
        ("good.txt --memory lots", "such as 700MB"),
        ("good.txt --model 7b --memory 100MB", "Give --memory"),
        ("good.txt --config missing.toml", "cannot read missing.toml"),
        ("good.txt --cache good.txt", "Choose another --cache"),
        ("good.txt --scratch good.txt", "Choose another --scratch"),
        ("good.txt --from nothing", "is not a run"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_harms_nothing(
    command, text_file, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    contents = {"good": text_file.read_bytes(), "empty": b"", "binary": bytes(range(256)) * 99, "short": b"hello there"}
    for name, content in contents.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    (tmp_path / "nothing").mkdir()
    before = set(tmp_path.rglob("*"))
    code, out, err = command("train", *arguments.split(), "--out", "runs/a")
    assert (code, out) == (2, "")
    assert message in err.partition("error: ")[2]
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["thesis.tex", "run.json", "config.toml", "checkpoints/a"])
def test_an_out_folder_with_other_files_is_left_alone(command, text_file, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    before = snapshot(tmp_path), set(tmp_path.rglob("*"))
    for out in (tmp_path, tmp_path / name):
        code, _, err = command("train", text_file, "--out", out)
        assert code == 2
        assert "is not a Shoestring run" in err
    assert (snapshot(tmp_path), set(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "Add --out"),
        ("status nowhere", "does not exist"),
        ("resume nowhere", "does not exist"),
        ("generate nowhere", "does not exist"),
        ("generate {run} --temperature -1", "--temperature cannot be"),
        ("generate {run} --top-p 1.5", "--top-p cannot be"),
        ("generate {run} --checkpoint 7", "Its steps are"),
        ("generate {run}/model --checkpoint best", "no effect"),
        ("eval {run}", "nothing to evaluate"),
        ("trian", "train"),
    ],
)
def test_the_other_commands_explain_bad_input_too(command, trained, arguments, message):
    code, out, err = command(*arguments.format(run=trained).split())
    assert (code, out) == (2, "")
    assert message in err.partition("error: ")[2]


@pytest.mark.parametrize("arguments", ["--help", "train --help", "status {run}"])
def test_help_and_status_do_without_torch(trained, arguments):
    python = [sys.executable, "-X", "importtime", "-m", "shoestring"]
    result = subprocess.run(
        [*python, *arguments.format(run=trained).split()], capture_output=True, text=True, check=True
    )
    assert result.stdout
    assert "shoestring.cli" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("connect", ["pipe", *slowly("openpty")])
@pytest.mark.slow
def test_a_run_outlives_its_terminal(text_file, tmp_path, connect):
    ours, theirs = getattr(os, connect)()
    arguments = ["train", text_file, *flags(TINY | {"steps": 60, "out": tmp_path / "run"})]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(
        [sys.executable, "-m", "shoestring", *arguments], stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as screen:
        shown = b""
        while b"step 1/60" not in shown:
            shown += screen.read(100) or pytest.fail(shown.decode())
    assert process.wait(120) == 0
    assert (b"\x1b[" in shown) == (connect == "openpty")
    assert metrics(tmp_path / "run")[-1]["step"] == 60
