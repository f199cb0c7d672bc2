"""LoRA on a packed base: its gradients against PEFT's, and the work that it leaves out."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from support import assert_same_bits, stored
from support.published import publish
from torch.nn import functional

from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.engine.step import Engine
from shoestring.models.build import build_model
from shoestring.models.loading import weight_sources
from shoestring.models.packed_base import packed_sources
from shoestring.models.saved import describe
from shoestring.planning.cost_model import Choice, CostModel
from shoestring.planning.plan import FROZEN_OUTPUTS, Job
from shoestring.settings.run_config import Lora, OptimizerConfig
from shoestring.store.store import Store


def examples(seed, prefixes=(0, 0, 0, 0), own=(9, 30, 17, 55)):
    """Each begins with so many tokens of one common text, which have no targets."""
    chance, common = np.random.default_rng(seed), np.random.default_rng(0).integers(300, size=200)
    samples = []
    for shared, length in zip(prefixes, own, strict=True):
        sample = Sample.of(np.concatenate([common[:shared], chance.integers(300, size=length + 1)]))
        sample.targets_S[: shared + 2] = IGNORED
        samples.append(sample)
    return Batch(samples)


def engine_on(folder, lora, *, shares=True, micro_batch=4, choice=None, resident=None, frozen_outputs=0):
    config = describe(folder, "")[0]
    model = replace(build_model(replace(config, lora=lora, base_bits=8)), shares_prefixes=shares)
    job = Job(model, OptimizerConfig("adamw"), 4, 160)
    cost_model, choice = CostModel(job, micro_batch), choice or Choice(0, 2**40, 0)
    plan = cost_model.plan(
        choice, cost_model.count(choice.recomputed) if resident is None else resident, baseline_rss=0
    )
    if frozen_outputs:
        plan = replace(plan, pooled={**plan.pooled, FROZEN_OUTPUTS: frozen_outputs})
    floats = weight_sources(build_model(config).weights, folder.glob("*.safetensors"), config, folder)
    options = {"checksums": {}, "transposed": config.stores_transposed, "progress": lambda *_: None}
    store = Store(folder / "scratch")
    for source in (floats | packed_sources(model.weights, floats, folder / "cache", model="tiny", **options)).values():
        store.adopt(*source)
    engine = Engine(job, store, plan)
    for weight in model.trained:
        replace(weight, std=0.1).initialise(store, seed=1)
    return engine


def gradients(engine, batch):
    loss = engine.gradients(batch, step=1).loss
    found = stored(engine.store, [weight.gradient for weight in engine.model.trained])
    for name in found:
        engine.store.delete(name)
    return loss, found


def cosine(found, expected):
    a, b = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
    return float(functional.cosine_similarity(a, b, dim=0)), float(a.norm() / b.norm())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("variant", "lora"),
    [
        ("llama", Lora(16, 32, ())),
        ("llama with biases", Lora(4, 4, ("k_proj", "up_proj", "down_proj"))),
        ("qwen3", Lora(20, 10, (), layers=1)),
        ("gpt2", Lora(8, 8, ())),
    ],
)
def test_gradients_are_pefts_on_the_float_base_up_to_rounding(kernel, small_tiles, tmp_path, variant, lora):
    base = publish(tmp_path, variant, noise=0.08)
    engine, batch = engine_on(tmp_path, lora), examples(0, prefixes=(20, 20, 7, 0))
    targets = sorted({weight.spec.name.rsplit(".", 2)[0] for weight in engine.model.trained})
    model = peft.get_peft_model(base, peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets))
    theirs = {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    for name, values in stored(engine.store, [weight.spec for weight in engine.model.trained]).items():
        theirs[name].data = values
    logits = torch.cat([model(torch.from_numpy(sample.ids_S)[None]).logits[0] for sample in batch])
    labels = torch.from_numpy(np.concatenate([sample.targets_S for sample in batch]))
    (expected_loss := functional.cross_entropy(logits, labels, ignore_index=IGNORED)).backward()

    loss, found = gradients(engine, batch)
    assert loss == pytest.approx(expected_loss.item(), abs=5e-3)
    for name, parameter in theirs.items():
        alike, size = cosine(found, {f"{name}@gradient": parameter.grad})
        assert alike > 0.99, name
        assert size == pytest.approx(1, abs=0.04), name
    if lora.layers:
        assert all(".layers.1." in name for name in theirs)


def test_a_shared_prefix_is_computed_once_for_the_same_gradients(kernel, tmp_path):
    publish(tmp_path, noise=0.08)
    batch = examples(1, prefixes=(100, 100, 61, 100))
    sharing, plain = (engine_on(tmp_path, Lora(16, 16, ()), shares=shares) for shares in (True, False))
    assert sum(len(micro.ids_T) for micro in sharing._split(batch)) == batch.tokens - 261
    (loss, found), (expected_loss, expected) = gradients(sharing, batch), gradients(plain, batch)
    assert loss == pytest.approx(expected_loss, abs=1e-3)
    alike, size = cosine(found, expected)
    assert alike > 0.9995
    assert size == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(
    "plan",
    [
        {"choice": Choice(0, 2**40, 0, depth_first=True)},
        {"choice": Choice(5, 2**40, 0, depth_first=True)},
        {"choice": Choice(5, 0, 2**16), "resident": 0},
    ],
    ids=["depth first", "recomputed", "on disk"],
)
def test_no_plan_changes_a_bit(small_tiles, tmp_path, plan):
    publish(tmp_path)
    batch = examples(2, prefixes=(100, 100, 61, 100))
    results = [gradients(engine_on(tmp_path, Lora(8, 8, ()), micro_batch=1, **each), batch) for each in ({}, plan)]
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-12)
    assert_same_bits(results[0][1], results[1][1])


@pytest.mark.parametrize(("size", "second_runs"), [(2**20, 0), (2**12, 1)], ids=["room for all", "too little room"])
def test_frozen_layers_run_once_a_sample_and_give_the_same_bits(tmp_path, size, second_runs):
    publish(tmp_path)
    lora = Lora(8, 8, (), layers=1)
    first, second = examples(3, prefixes=(40, 40, 40, 3)), examples(4, prefixes=(40, 35, 0, 40))
    regrouped = Batch([first[2], second[0], first[3], second[1]])
    keeping = engine_on(tmp_path, lora, frozen_outputs=size)
    for batch in (first, second):
        gradients(keeping, batch)
    runs = []
    keeping.model.body[2].register_forward_hook(lambda *_: runs.append(1))
    found = gradients(keeping, regrouped)[1]
    assert len(runs) == second_runs
    assert_same_bits(found, gradients(engine_on(tmp_path, lora), regrouped)[1])
