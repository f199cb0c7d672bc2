"""GGUF files of models outside our own families, run by llama.cpp itself."""

import pytest
from support import llama_cpp
from support.hf_models import publish_hf_model
from support.published import AS_WRITTEN, write_faq

import shoestring

pytestmark = pytest.mark.slow
ALTERNATING = ["sliding_attention", "full_attention"] * 2
QWEN35 = {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 32}
QWEN35["rope_parameters"] = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
CASES = {
    "gemma2": {"query_pre_attn_scalar": 16, "layer_types": ALTERNATING},
    "gemma3_text": {"query_pre_attn_scalar": 16, "layer_types": ALTERNATING},
    "granite": {"attention_multiplier": 0.3, "residual_multiplier": 0.5, "logits_scaling": 0.5},
    "granitemoehybrid": {"layer_types": ["attention"] * 4, "num_local_experts": 0, "position_embedding_type": "rope"},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256, "max_position_embeddings": 1024},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "qwen2_moe": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_5_text": QWEN35,
    "qwen3_5_moe_text": QWEN35,
}


def exported(model, path, **options):
    return shoestring.export_model(model, format="gguf", out=path, quant="f32", **options).path


@pytest.mark.parametrize("family", CASES)
def test_llama_cpp_has_our_logits(text_file, tmp_path, family):
    publish_hf_model(tmp_path / "base", family, **CASES[family])
    path = exported(tmp_path / "base", tmp_path / "a.gguf")
    divergence, same = llama_cpp.logit_agreement(path, text_file, 128, ours=tmp_path / "base")
    assert divergence < 2e-5
    assert same > 0.9


@pytest.mark.parametrize("family", ["granitemoehybrid", "qwen3_5_text"])
def test_llama_cpp_applies_the_adapter(text_file, tmp_path, family):
    publish_hf_model(tmp_path / "base", family, **CASES[family])
    settings = {"model": tmp_path / "base", "lora": 4, "base_bits": 32, "steps": 20, "lr": 0.05}
    run = shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / "run", **settings | AS_WRITTEN).out
    base = exported(tmp_path / "base", tmp_path / "base.gguf")
    adapter = exported(run, tmp_path / "adapter.gguf", adapter=True)
    assert llama_cpp.logit_agreement(base, text_file, 128, adapter, ours=run)[0] < 5e-5
    assert llama_cpp.logit_agreement(base, text_file, 128, ours=run)[0] > 0.01


def test_a_mixture_of_experts_is_tuned_from_its_gguf_file_and_merged(text_file, tmp_path):
    publish_hf_model(tmp_path / "base", "qwen3_moe", **CASES["qwen3_moe"])
    base = llama_cpp.quantize(exported(tmp_path / "base", tmp_path / "base.gguf"), tmp_path / "q8.gguf", "q8_0")
    assert llama_cpp.logit_agreement(base, text_file, 128)[0] < 5e-3
    settings = {"model": base, "lora": 4, "lora_targets": "q_proj,experts", "steps": 20, "lr": 0.05}
    run = shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / "run", **settings | AS_WRITTEN).out
    untuned = llama_cpp.logit_agreement(base, text_file, 128, ours=run)[0]
    merged = llama_cpp.logit_agreement(exported(run, tmp_path / "merged.gguf"), text_file, 128, ours=run)[0]
    assert merged < untuned / 10  # our products are in 8 bits, which sends a few tokens to other experts
