"""What several test files share."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shoestring import cli
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.batches import Batch, Sample
from shoestring.data.scan import DatasetScan
from shoestring.engine.step import Engine
from shoestring.kernels import library
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.nn.activations import InputCodec, Int8Codec
from shoestring.planning import memory_budget as room
from shoestring.planning import planner
from shoestring.planning.cost_model import Choice, CostModel
from shoestring.planning.plan import Job
from shoestring.settings.presets import Shape
from shoestring.settings.run_config import OptimizerConfig
from shoestring.settings.schema import HELD_OUT, Settings
from shoestring.store.store import Store

IS_WINDOWS = sys.platform == "win32"
KILLED = -signal.SIGTERM if IS_WINDOWS else -signal.SIGKILL  # as multiprocessing gives the exit code
_TERMINATED = 0x10000  # the code that it reads so on Windows
TINY = {
    "model": "1m",
    "width": 32,
    "layers": 2,
    "heads": 4,
    "kv_heads": 2,
    "ff": 48,
    "vocab": 320,
    "batch": 4,
    "seq": 32,
}


def slowly(*cases):
    """Cases of a quick test that are left to `make test-slow`. A tuple gives several arguments."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]


def use_kernel(monkeypatch, name):
    monkeypatch.setenv(library.VARIABLE, name)
    library.kernel.cache_clear()


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def prose(characters, seed=0):
    """Text with a grammar that a small model can learn."""
    chance = random.Random(seed)
    parts = [
        ["The cat", "A dog", "My aunt", "The old captain", "Every child", "That café"],
        ["sees", "follows", "paints", "remembers", "carries"],
        ["the moon", "a red boat", "some bread", "the garden wall", "its shadow"],
        ["today.", "at night.", "again.\n", "by the river.", "in silence.\n\n"],
    ]
    sentences = (" ".join(chance.choice(part) for part in parts) for _ in range(characters // 25 + 1))
    return " ".join(sentences)[:characters]


def scan(*paths, hold_out=True, **settings):
    reading = ReaderOptions.of(Settings.parse(settings))
    found = DatasetScan(find_sources([str(path) for path in paths]), reading, lambda *_: None)
    found.hold_out(HELD_OUT if hold_out else 0.0)
    return found


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def events(run):
    path = run / "events.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def learned(run):
    """The rows of metrics.jsonl without what depends on the machine's mood."""
    return [{k: v for k, v in row.items() if not k.endswith(("_s", "_bytes"))} for row in metrics(run)]


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_bits(found, expected):
    assert expected
    assert found.keys() == expected.keys()
    for name in expected:
        assert torch.equal(found[name].view(torch.uint8), expected[name].view(torch.uint8)), name


def assert_same_run(found, expected):
    """The same log, the same model, and the same optimizer state at the end."""
    assert learned(found) == learned(expected)
    assert_same_bits(tensors_in(found / "model"), tensors_in(expected / "model"))
    assert_same_bits(*(tensors_in(max((run / "checkpoints").glob("step-*"))) for run in (found, expected)))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@contextlib.contextmanager
def all_on_disk():
    """Have runs put everything on disk. A tiny model never needs to, as Python itself is the larger part."""

    def plan(job, _, micro_batch):
        return planner.Candidate(CostModel(job, micro_batch or job.batch), Choice(len(job.model.body), 2**40, 2**16), 0)

    with mock.patch.object(room, "fastest_within", plan):
        yield


def run_and_die(arguments, on_disk, die_at):
    """With `die_at`, the process dies at that change to the file system: mostly inside a save."""
    changes = itertools.count(1)

    def audit(event, _):
        if event in ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir") and next(changes) == die_at:
            os._exit(_TERMINATED) if IS_WINDOWS else os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    with all_on_disk() if on_disk else contextlib.nullcontext():
        sys.exit(cli.run(arguments))


def forked(arguments, on_disk=False, die_at=None):
    """A command in a real process, forked from a server that has torch loaded, to start quickly."""
    context = multiprocessing.get_context("spawn" if IS_WINDOWS else "forkserver")
    if not IS_WINDOWS:
        context.set_forkserver_preload(["shoestring.cli", "shoestring.training.entry", "pytest"])
    process = context.Process(target=run_and_die, args=([*map(str, arguments)], on_disk, die_at), daemon=True)
    process.start()
    return process


def wait_for_a_step(process, out):
    def size():
        return (out / "metrics.jsonl").stat().st_size if (out / "metrics.jsonl").exists() else 0

    before = size()
    while process.is_alive() and size() <= before:
        before = min(before, size())
        time.sleep(0.002)


def job_of(
    config, batch, seq, optimizer="adamw", precision="fp32", *, weight_bits=32, activation_bits=32, **optimizer_config
):
    model = build_model(config, precision, weight_bits=weight_bits, activation_bits=activation_bits)
    inputs = Int8Codec(model.width) if activation_bits == 8 else InputCodec()
    return Job(model, OptimizerConfig(optimizer, **optimizer_config), batch, seq, inputs=inputs)


def small_job(*, ternary=False, precision="fp32", optimizer="adamw", tied=True, batch=3, seq=20, **lean):
    config = ModelConfig(Shape(width=48, layers=2, heads=4, kv_heads=2, ff=136, vocab=300, tied=tied), seq, ternary)
    return config, job_of(config, batch, seq, optimizer, precision, **lean)


def started_engine(job, folder=None, *, micro_batch=2, choice=None, resident=None):
    cost_model, choice = CostModel(job, micro_batch), choice or Choice(0, 2**40, 0)
    plan = cost_model.plan(
        choice, cost_model.count(choice.recomputed) if resident is None else resident, baseline_rss=0
    )
    engine = Engine(job, Store(folder), plan)
    engine.initialise(seed=1)
    return engine


def random_batch(job, seed, lengths=None):
    ids = np.random.default_rng(seed).integers(300, size=(job.batch, job.seq + 1))
    return Batch(Sample.of(row[: n + 1]) for row, n in zip(ids, lengths or [job.seq] * job.batch, strict=True))


def stored(store, specs):
    return {spec.name: store.read(spec, spec.rows).clone() for spec in specs}
