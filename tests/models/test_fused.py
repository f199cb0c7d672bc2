"""Layers of transformers' models that run as stages of our own, against transformers' code."""

import gc
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, random_batch, slowly, started_engine, stored, tiny_models
from support.hf_models import publish_hf_model
from support.published import asking, transformers_reply
from support.tiny_models import differences, our_engine, their_gradients, tiny_model

import shoestring
from shoestring.kernels.buffers import POOL
from shoestring.kernels.library import is_native
from shoestring.models.build import build_model
from shoestring.models.hf import build, fusing
from shoestring.models.hf.config import staging_of
from shoestring.models.hf.stages import HFStage
from shoestring.models.saved import describe
from shoestring.planning.cost_model import Choice
from shoestring.planning.plan import Job
from shoestring.settings.run_config import Lora, OptimizerConfig

pytestmark = pytest.mark.skipif(not is_native(), reason="hybrids are fused only with native kernels")

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [9.0] * 6, "rope_theta": 100.0}
GRANITE = {"attention_multiplier": 0.1, "residual_multiplier": 0.3, "logits_scaling": 4.0, "embedding_multiplier": 12.0}
DENSE_GRANITE_4 = GRANITE | {"layer_types": ["attention"] * 4, "num_local_experts": 0}
CASES = {
    "Granite 4": ("granitemoehybrid", DENSE_GRANITE_4 | {"position_embedding_type": "rope"}),
    "Qwen3.5": ("qwen3_5_text", {}),
    "Granite 4 without positions": ("granitemoehybrid", DENSE_GRANITE_4 | {"position_embedding_type": "nope"}),
    "Granite 3 with biases": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "Gemma 3": ("gemma3_text", {"query_pre_attn_scalar": 24}),
    "Phi-4": (
        "phi3",
        {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 128},
    ),
    "SmolLM3": ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
    "LFM2": ("lfm2", {}),
    "Qwen3.5 with thin matrices": ("qwen3_5_text", {"hidden_size": 160}),
}
FAMILIES = ["Granite 4", "Qwen3.5", "Gemma 3", "LFM2"]


def stages_of_transformers(model):
    return sum(isinstance(stage, HFStage) for stage in model.body)


def assert_matches(folder, model, objective="causal", *, left=1):
    """`left` stages, the embedding among them, stay in transformers' code."""
    model.save_pretrained(folder)
    engine = our_engine(folder)
    assert stages_of_transformers(engine.model) == left
    batch = tiny_models.random_batch(objective)
    assert max(differences(engine, model, batch, their_gradients(model, batch))) < 1e-4


@pytest.mark.parametrize("case", [*list(CASES)[:2], *slowly(*list(CASES)[2:])])
def test_loss_and_gradients_equal_transformers(tmp_path, case):
    model_type, changes = CASES[case]
    assert_matches(tmp_path, tiny_model(model_type, "causal", **changes))


@pytest.mark.slow
def test_modernberts_first_layer_lacks_a_norm_and_the_others_are_fused(tmp_path):
    assert_matches(tmp_path, tiny_model("modernbert", "masked", norm_bias=True), "masked", left=3)


def test_a_layer_that_computes_something_else_keeps_its_own_code(tmp_path, monkeypatch):
    swapped = fusing.Family(mlp_matrices=("up_proj", "gate_proj", "down_proj"))
    monkeypatch.setitem(fusing._FAMILIES, "SmolLM3DecoderLayer", swapped)
    assert_matches(tmp_path, tiny_model("smollm3", "causal", rms_norm_eps=3e-6), left=5)


@pytest.mark.slow
@pytest.mark.parametrize("case", FAMILIES)
def test_adapters_have_the_names_and_gradients_that_they_have_in_transformers_code(tmp_path, monkeypatch, case):
    model_type, changes = CASES[case]
    publish_hf_model(tmp_path, model_type, **changes)
    config = replace(describe(tmp_path, "")[0], lora=Lora(4, 8.0, (), layers=3))
    results = []
    for staging in (found := staging_of(config), replace(found, fused={})):
        monkeypatch.setattr(build, "staging_of", lambda _, staging=staging: staging)
        job = Job(build_model(config), OptimizerConfig("adamw"), batch=2, seq=24)
        engine = started_engine(job)
        for weight in job.model.weights:
            chance = torch.Generator().manual_seed(len(weight.spec.name))
            engine.store.put(weight.spec.name, 0.1 * torch.randn(weight.shape, generator=chance) + weight.is_vector)
        engine.gradients(random_batch(job, 1))
        results.append((set(job.model.weights), stored(engine.store, [each.gradient for each in job.model.trained])))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("case", [FAMILIES[0], *slowly("Phi-4", "LFM2")])
def test_a_reply_is_that_of_transformers(tmp_path, case):
    model_type, changes = CASES[case]
    model = publish_hf_model(tmp_path, model_type, **changes)
    with shoestring.load(tmp_path) as loaded:
        assert loaded._runner.model.whole_body is None
        assert (
            loaded.chat(asking("Who?"), temperature=0, max_tokens=47) == transformers_reply(tmp_path, "Who?", model)[0]
        )


@pytest.mark.slow
@pytest.mark.parametrize("change", [{}, {"lora": Lora(16, 16.0, ()), "base_bits": 8}], ids=["full", "lora"])
@pytest.mark.parametrize("case", FAMILIES)
def test_the_plan_covers_the_memory_that_a_step_takes_and_changes_no_bit(tmp_path, case, change):
    model_type, changes = CASES[case]
    wider = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "head_dim": 64} if case == "Qwen3.5" else {}
    publish_hf_model(tmp_path, model_type, **changes | wider | {"hidden_size": 256, "mamba_d_head": 64})
    model = build_model(replace(describe(tmp_path, "")[0], **change), "int")
    job = Job(model, OptimizerConfig("adamw"), batch=2, seq=256)
    gradients = []
    for recomputed in (1, len(model.body)):
        gc.collect()
        POOL.set_limit(0)
        before = POOL.most_in_use = POOL.mapped
        engine = started_engine(
            job, tmp_path / f"scratch {recomputed}", choice=Choice(recomputed, 2**40, 0), resident=0
        )
        outcome = engine.gradients(random_batch(job, 1), 1)
        assert POOL.most_in_use - before <= sum(engine.plan.pooled.values())
        gradients.append(
            {name: x.clone() for name, x in stored(engine.store, [w.gradient for w in model.trained]).items()}
        )
        POOL.most_in_use = before
        engine.update(outcome, count=1, lr=1e-3, decay=0, clip=1)
        engine.flush()
        assert POOL.most_in_use - before <= sum(engine.plan.pooled.values())
        engine.store.close()
        del engine
    assert_same_bits(*gradients)
