import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, prose, tensors_in
from support.published import byte_level_tokenizer, publish
from torch import nn

from shoestring import InputError, loop, optim
from shoestring.system import machine

ROOT = Path(__file__).parents[2]


def objects():
    model = nn.Sequential(nn.Linear(80, 80), nn.BatchNorm1d(80), nn.Dropout(), nn.Linear(80, 80))
    model[3].weight = model[0].weight
    optimizer = optim.AdamW(model.parameters(), state_bits=8)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
    }


def run(folder, last, seed, **options):
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)
    own = objects()
    model, optimizer, scheduler, scaler = own.values()
    with loop.Checkpointer(folder, keep=2, **own, **options) as saved:
        for step in range(saved.step + 1, last + 1):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4, 80) * random.gauss(1, 1) + np.random.randn()).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            saved.save(step, tokens=saved.tokens + 4, val_loss=abs(step - 2))
    return saved, {name: tensor.flatten().clone() for name, tensor in model.state_dict().items()}, scaler.get_scale()


def test_everything_resumes_exactly_from_the_folder_or_the_mirror(tmp_path):
    _, expected, scale = run(tmp_path / "a", 7, seed=0)
    run(tmp_path / "b", 3, seed=0, mirror=str(tmp_path / "m"))
    run(tmp_path / "c", 5, seed=1, mirror=str(tmp_path / "m"))
    os.truncate(tmp_path / "c/checkpoints/step-000005/weights-model.safetensors", 100)
    saved, found, found_scale = run(tmp_path / "c", 7, seed=2)
    assert_same_bits(found, expected)
    assert (found_scale, saved.step, saved.tokens, saved.best_step) == (scale, 7, 28, 2)
    assert sorted(path.name[-1] for path in tmp_path.glob("c/checkpoints/step-*")) == ["2", "6", "7"]


def test_a_loop_can_go_back_to_its_best_and_on_from_there(tmp_path):
    best, own = run(tmp_path / "a", 2, seed=0)[1], objects()
    run(tmp_path / "b", 6, seed=0)
    with loop.Checkpointer(tmp_path / "b", **own) as saved:
        saved.restore("best")
        assert_same_bits({name: tensor.flatten() for name, tensor in own["model"].state_dict().items()}, best)
        saved.save(3)
        with pytest.raises(InputError, match="another process"), loop.Checkpointer(tmp_path / "b", **own):
            pass
    assert run(tmp_path / "b", 0, seed=0)[0].step == 3
    with (
        pytest.raises(InputError, match="holds model, optimizer"),
        loop.Checkpointer(tmp_path / "b", model=own["model"]),
    ):
        pass


@given(st.integers(2, 60), st.integers(1, 9))
def test_the_sampler_sees_everything_once_an_epoch_and_the_split_keeps_copies_together(size, batch):
    order = [index for indices in loop.Sampler(size, batch, seed=3).batches(0, 2 * size) for index in indices]
    assert sorted(order[:size]) == sorted(order[size : 2 * size]) == list(range(size))
    training, validation = loop.split([index % size for index in range(3 * size)], share=batch / 10)
    assert sorted(training + validation) == list(range(3 * size))
    assert {index % size for index in training}.isdisjoint(index % size for index in validation)
    assert training
    assert validation


def test_a_probe_is_greedy_and_leaves_no_trace(tmp_path):
    model = publish(tmp_path)
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, do_sample=False)[0, 2:].tolist()
    model.train().model.norm.eval()
    state = torch.get_rng_state()
    assert loop.probe(model, [5, 6], 4) == expected
    assert (model.training, model.model.norm.training, torch.equal(state, torch.get_rng_state())) == (True, False, True)


def test_a_clean_stop_only_takes_note_of_a_signal():
    before = signal.getsignal(signal.SIGTERM)
    with loop.CleanStop() as stop:
        assert not stop.requested
        signal.raise_signal(signal.SIGTERM)
    assert (stop.requested, stop.exit_code, signal.getsignal(signal.SIGTERM)) == (True, 143, before)


def test_the_memory_guard_warns_before_the_budget_is_reached():
    guard = loop.MemoryGuard(int(1.06 * machine.resident_bytes()) + 150_000_000)
    assert not guard.is_short()
    held = torch.ones((guard.limit - machine.resident_bytes()) // 4)
    assert guard.is_short()
    del held
    assert not guard.is_short()


TUNING = """
import json, sys, torch
from shoestring import loop

def make_step(micro_batch):
    print(micro_batch, file=sys.stderr)
    return lambda: [torch.ones(micro_batch, 25_000_000).sum() for _ in range(16 // micro_batch)]

if __name__ == "__main__":
    results = loop.autotune(make_step, 16, memory="900MB", seconds=0)
    print(json.dumps({size: vars(found) for size, found in results.items()}))
"""


@pytest.mark.slow
def test_autotune_never_tries_what_would_not_fit(tmp_path):
    (tmp_path / "tune.py").write_text(TUNING)
    result = subprocess.run([sys.executable, tmp_path / "tune.py"], capture_output=True, text=True, check=True)
    found = json.loads(result.stdout)
    assert sorted(found) == result.stderr.split() == ["1", "2", "4"]
    assert found["4"]["peak_bytes"] - found["2"]["peak_bytes"] == pytest.approx(2e8, rel=0.1)
    assert list(found) == sorted(found, key=lambda size: found[size]["step_s"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain_loop.py", "accelerate_loop.py"])
def test_an_example_that_is_killed_and_restarted_matches_its_unbroken_run(tmp_path, name):
    def start(folder):
        return subprocess.Popen([sys.executable, ROOT / "examples" / name, tmp_path / folder], stdout=subprocess.PIPE)

    with start("a") as process:
        assert process.stdout.read().count(b"\n") == 10
    for number, code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 143), (0, 0)):
        with start("b") as process:
            process.stdout.readline()
            process.send_signal(number)
            process.stdout.read()
        assert process.returncode == code
    found, expected = (tensors_in(tmp_path / folder / "checkpoints/step-000200") for folder in "ba")
    names = [name for name in expected if not name.startswith("0.")]  # Python's and NumPy's random state is not seeded
    assert_same_bits(
        {name: found[name].flatten() for name in names}, {name: expected[name].flatten() for name in names}
    )


@pytest.mark.slow
@pytest.mark.gpu
def test_the_notebook_runs_and_goes_on_from_its_mirror(tmp_path, capsys):
    cells = [cell["source"] for cell in json.loads((ROOT / "examples/colab_t4.ipynb").read_text())["cells"]]
    byte_level_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text(prose(9000))
    tiny = {
        "TEXT": tmp_path / "a.txt",
        "FOLDER": tmp_path / "run",
        "MIRROR": str(tmp_path / "m"),
        "TOKENIZER": tmp_path / "tokenizer",
    }
    tiny |= {"SHAPE": {"hidden_size": 40, "num_hidden_layers": 1, "intermediate_size": 16}, "BATCH": 6, "SEQ": 16}
    for steps in (3, 4):
        exec("".join(cells[2]), scope := {})
        exec("\n".join(map("".join, cells[3:])), scope | tiny | {"STEPS": steps})
        shutil.rmtree(tmp_path / "run")
    assert [line[:6] for line in capsys.readouterr().out.splitlines() if "validation loss" in line] == [
        "step 3",
        "step 4",
    ]
