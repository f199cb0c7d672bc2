import gc
from dataclasses import replace

import numpy as np
import pytest
from support import job_of, random_batch, slowly, small_job, started_engine

from shoestring.engine.step import Engine
from shoestring.kernels.buffers import POOL
from shoestring.models.config import ModelConfig
from shoestring.planning import governor
from shoestring.planning.cost_model import Choice, CostModel, Rates
from shoestring.planning.planner import fastest_within, min_tensor_bytes
from shoestring.settings.growth.model_shape import Factors
from shoestring.settings.presets import PRESETS, Shape
from shoestring.store.store import Store
from shoestring.system import machine

MB = 10**6


def job_for(shape, batch, seq, optimizer="adamw", ternary=False, precision="int", factors=None, **lean):
    return job_of(ModelConfig(shape, seq, ternary, factors=factors), batch, seq, optimizer, precision, **lean)


@pytest.mark.parametrize("name", ["30m", "1b"])
def test_every_plan_fits_and_more_memory_is_never_much_slower(name):
    job = job_for(PRESETS[name].shape, 4, 512)
    least, seconds = min_tensor_bytes(job, None), []
    assert fastest_within(job, least - 1, None) is None
    for room in (least, 2 * least, 5 * least, 30 * least, 10**12):
        candidate = fastest_within(job, room, None)
        assert candidate.plan(baseline_rss=0).peak_bytes <= room
        seconds.append(candidate.step_s(Rates()))
        assert seconds[-1] <= 1.1 * min(seconds)
    assert (candidate.plan(0).on_disk, candidate.plan(0).recomputed) == (frozenset(), 0)


@pytest.mark.parametrize(("batch", "micro_batch"), [(8, 4), (80, 20)])
def test_a_micro_batch_has_room_for_a_shared_prefix_only_once(batch, micro_batch):
    """A batch of 8 has 60 + 8 x 40 tokens. A large one fills micro-batches of the usual size."""
    job = replace(job_for(PRESETS["30m"].shape, batch, 100), shared_prefix=60)
    assert fastest_within(job, 10**12, None).plan(0).micro_batch == micro_batch


@pytest.mark.parametrize("share", [0.0, *slowly(0.3, 1.0)])
@pytest.mark.parametrize(
    ("tied", "kv_heads", "recipe"),
    [
        (True, 4, {}),
        (True, 4, {"precision": "fp32", "optimizer": "muon"}),
        (False, 4, {"precision": "bf16", "optimizer": "muon"}),
        (False, 1, {"optimizer": "muon", "ternary": True}),
        (True, 2, {"precision": "int8"}),
        (True, 2, {"activation_bits": 16}),
        (False, 4, {"precision": "int8", "ternary": True}),
        (False, 2, {"factors": Factors(32, 0.03)}),
        (True, 2, {"ternary": True, "precision": "fp32"}),
        (True, 4, {"state_bits": 8, "weight_bits": 16, "activation_bits": 8}),
        (False, 4, {"optimizer": "galore-mini", "rank": 64, "error_feedback": True, "state_bits": 8}),
        (False, 2, {"optimizer": "apollo", "rank": 128, "weight_bits": 16, "ternary": True}),
    ],
)
def test_tensors_stay_within_what_was_planned(fastest_kernel, tmp_path, share, tied, kv_heads, recipe):
    job = job_for(Shape(128, 2, 4, kv_heads, 512, 1000, tied), 4, 128, **recipe)
    least, most = min_tensor_bytes(job, 2), fastest_within(job, 10**12, 2).plan(0).peak_bytes
    plan = fastest_within(job, int(least + share * (most - least)), 2).plan(0)
    gc.collect()
    POOL.set_limit(0)
    before = POOL.most_in_use = POOL.mapped
    engine = Engine(job, Store(tmp_path), plan)
    engine.initialise(seed=0)
    for count in (1, 2):
        engine.step(random_batch(job, count), count=count, lr=0.01, decay=0.1, clip=1.0)
    engine.loss(random_batch(job, 0))
    planned = sum(plan.pooled.values())
    assert 0.5 * planned < POOL.most_in_use - before <= planned + 200_000  # pages are rounded up


def test_the_governor_gives_way_to_other_programs_and_takes_memory_back(monkeypatch):
    job = job_for(PRESETS["30m"].shape, 4, 256)
    first = fastest_within(job, 2000 * MB, 2).plan(300 * MB)
    watch, now = governor.Governor(job, first, limit=2300 * MB), {"plan": first, "others": 0, "own": 300 * MB}

    def review():
        monkeypatch.setattr(POOL, "mapped", sum(now["plan"].pooled.values()))
        monkeypatch.setattr(machine, "resident_bytes", lambda: now["own"] + POOL.mapped)
        monkeypatch.setattr(machine, "free_bytes", lambda: 3000 * MB - now["others"] - machine.resident_bytes())
        now["plan"] = watch.review() or now["plan"]
        return now["plan"]

    assert review() is first
    now["others"] = 2400 * MB
    assert review().peak_bytes <= 500 * MB
    assert (bool(now["plan"].on_disk), now["plan"].micro_batch) == (True, 2)
    now["others"] = 0
    assert review() is not first  # it waits, lest it swing to and fro
    assert [review() for _ in range(5)][-1] is first
    now["own"] = 2000 * MB
    assert review().peak_bytes <= 2300 * MB


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/docker/x",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_limit_on_a_parent_control_group_is_found(tmp_path, membership, folder, names):
    (tmp_path / "cgroup").write_text(membership)
    assert machine.container_free_bytes(tmp_path / "cgroup", tmp_path) is None
    for path, limit in ((tmp_path / folder, "1000\n"), (tmp_path / folder / "b", "max\n")):
        path.mkdir()
        (path / names[0]).write_text(limit)
        (path / names[1]).write_text("400\n")
        (path / "memory.stat").write_text(f"anon 5\n{names[2]} 150\n")
    assert machine.container_free_bytes(tmp_path / "cgroup", tmp_path) == 750


@pytest.mark.parametrize("hold_limit", [0, 2**40])
@pytest.mark.parametrize("tied", [True, False])
def test_the_planned_disk_traffic_is_what_the_store_moves(tmp_path, hold_limit, tied):
    _, job = small_job(tied=tied, batch=4)
    choice = Choice(len(job.model.body), hold_limit, 0)
    engine = started_engine(job, tmp_path, choice=choice, resident=0)
    disk, moved = engine.store.disk, []
    for count in (1, 2, 3):
        engine.step(random_batch(job, count), count=count, lr=1e-3, decay=0.1, clip=1.0)
        moved.append(np.array([disk.bytes_read, disk.bytes_written]))
    planned = CostModel(job, 2).traffic(choice, 0).sum(axis=1).reshape(2, 2).sum(axis=0)
    assert planned == pytest.approx(moved[2] - moved[1], rel=0.06)
