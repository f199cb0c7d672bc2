"""Each architecture's table: a tiny random model goes to GGUF and back, beside transformers and llama.cpp itself."""

import gguf
import numpy as np
import pytest
import torch
from support import llama_cpp, slowly
from support.gguf_files import rewritten
from support.hf_models import publish_hf_model
from support.published import AS_WRITTEN, opened, their_logits, write_faq

import shoestring
from shoestring.data.sampling.batches import Batch, Sample
from shoestring.models.build import build_model
from shoestring.models.gguf.architectures import ARCHITECTURES
from shoestring.models.loading import weight_sources
from shoestring.models.saved import describe

IDS = list(range(5, 300, 7))
ALTERNATING = ["sliding_attention", "full_attention"] * 2
GEMMA = {"query_pre_attn_scalar": 16, "layer_types": ALTERNATING}
STRETCHED = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5}
GEMMA3 = GEMMA | {"rope_parameters": {"full_attention": STRETCHED, "sliding_attention": {"rope_theta": 300.0}}}
GEMMA4 = {"global_head_dim": 32, "layer_types": ALTERNATING}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
GRANITE = {"attention_multiplier": 0.3, "residual_multiplier": 0.5, "logits_scaling": 0.5, "embedding_multiplier": 3.0}
QWEN35 = {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 32}
QWEN35["rope_parameters"] = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
PHI4 = {"original_max_position_embeddings": 256, "max_position_embeddings": 1024, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 32}
# By a name for the case: llama.cpp's architecture, transformers' type, and what differs from its tiny config.
CASES = {
    "gemma2": ("gemma2", "gemma2", GEMMA),
    "gemma3": ("gemma3", "gemma3_text", GEMMA3),
    "gemma4": ("gemma4", "gemma4_text", GEMMA4 | {"use_double_wide_mlp": True}),
    "gemma4 with experts": ("gemma4", "gemma4_text", GEMMA4 | GEMMA4_EXPERTS),
    "granite3": ("granite", "granite", GRANITE),
    "granite4": (
        "granite",
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 4, "num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granite4 with mamba": ("granitehybrid", "granitemoehybrid", GRANITE | {"num_local_experts": 0}),
    "granite4 with mamba and experts": (
        "granitehybrid",
        "granitemoehybrid",
        GRANITE | {"mamba_n_groups": 2, "shared_intermediate_size": 32},
    ),
    "phi3": ("phi3", "phi3", {}),
    "phi4": ("phi3", "phi3", PHI4 | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}}),
    "lfm2": ("lfm2", "lfm2", {"block_multiple_of": 32}),
    "smollm3": ("smollm3", "smollm3", {"no_rope_layers": [1, 1, 1, 0]}),
    "mistral3": (
        "mistral3",
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
    ),
    "gpt-oss": ("gpt-oss", "gpt_oss", {"rope_parameters": YARN | {"truncate": True}}),
    "qwen2moe": ("qwen2moe", "qwen2_moe", {}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", {"norm_topk_prob": True}),
    "qwen35": ("qwen35", "qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen35moe", "qwen3_5_moe_text", QWEN35),
}
QUICK = "qwen35"


def published(case, folder):
    _, model_type, changes = CASES[case]
    return publish_hf_model(folder, model_type, **changes)


def exported(model, path, quant="f32", **options):
    return shoestring.export_model(model, format="gguf", out=path, quant=quant, **options).path


def read_back(path):
    """As transformers runs the weights and the config that we read from the file."""
    return opened(shoestring.export_model(path, format="hf", out=path.with_suffix(".hf")).path)


@pytest.fixture(scope="module", params=[QUICK, *slowly(*(case for case in CASES if case != QUICK))])
def case(request):
    return request.param


@pytest.fixture(scope="module")
def written(case, tmp_path_factory):
    """The model in transformers, and its GGUF file. Its folder is `base`, beside the file."""
    folder = tmp_path_factory.mktemp("case")
    return published(case, folder / "base"), exported(folder / "base", folder / "a.gguf")


def test_every_architecture_has_a_case():
    elsewhere = {"llama", "qwen2", "qwen3", "gpt2", "bert"}  # in test_gguf_base.py and test_gguf_encoders.py
    assert {name for name, _, _ in CASES.values()} | elsewhere == {each.name for each in ARCHITECTURES}


def test_a_file_is_read_as_the_model_that_it_was_written_from(case, written):
    model, path = written
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == CASES[case][0]
    torch.testing.assert_close(their_logits(read_back(path), IDS), their_logits(model, IDS), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_llama_cpp_has_transformers_logits(written, text_file):
    model, path = written
    ids, theirs = llama_cpp.log_probabilities(path, text_file, 128)
    expected = their_logits(model, ids)[64:-1].log_softmax(1)
    assert (theirs.exp() * (theirs - expected)).sum(1).mean() < 2e-5


def test_the_blocks_of_a_quantized_file_are_put_in_the_models_order(written):
    path = exported(written[1].with_name("base"), written[1].with_name("q.gguf"), "q4_0")
    config = describe(path, "it")[0]
    floats = weight_sources(build_model(config.standard).weights, [path], config, "it")
    packed = [weight for weight in build_model(config).weights if weight.packing]
    assert len(packed) > 8
    for weight, source in zip(packed, weight_sources(packed, [path], config, "it").values(), strict=True):
        rows = weight.spec.rows[1:-1]
        source.read(rows, blocks := torch.empty(len(rows), weight.spec.shape[1], dtype=torch.int8))
        floats[weight.spec.name].read(rows, expected := torch.empty(len(rows), weight.shape[1]))
        found = gguf.dequantize(blocks.numpy().view(np.uint8), gguf.GGMLQuantizationType[weight.packing.kind])
        is_rounded_again = "linear_attn.out_proj" in weight.spec.name  # to 8 bits, as its columns are reordered
        np.testing.assert_allclose(found, expected, rtol=0, atol=is_rounded_again * float(expected.abs().max()) / 200)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granite4", "qwen35"])
def test_llama_cpp_applies_the_adapter(text_file, tmp_path, name):
    published(name, tmp_path / "base")
    base = exported(tmp_path / "base", tmp_path / "base.gguf")
    settings = {"model": tmp_path / "base", "lora": 4, "base_bits": 32, "steps": 20, "lr": 0.05}
    run = shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / "run", **settings | AS_WRITTEN).out
    adapter = exported(run, tmp_path / "adapter.gguf", adapter=True)
    assert llama_cpp.logit_agreement(base, text_file, 128, adapter, ours=run)[0] < 5e-5
    assert llama_cpp.logit_agreement(base, text_file, 128, ours=run)[0] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"), [("qwen3moe", "q_proj,experts"), ("qwen35", None), ("granite4 with mamba", None)]
)
def test_llama_quantizes_file_is_tuned_and_merged(text_file, tmp_path, name, targets):
    published(name, tmp_path / "base")
    base = llama_cpp.quantize(exported(tmp_path / "base", tmp_path / "base.gguf"), tmp_path / "q8.gguf", "q8_0")
    assert llama_cpp.logit_agreement(base, text_file, 128)[0] < 5e-3
    settings = {"model": base, "lora": 4, "lora_targets": targets, "steps": 20, "lr": 0.05}
    run = shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / "run", **settings | AS_WRITTEN).out
    untuned = llama_cpp.logit_agreement(base, text_file, 128, ours=run)[0]
    merged = llama_cpp.logit_agreement(exported(run, tmp_path / "merged.gguf"), text_file, 128, ours=run)[0]
    assert merged < untuned / 10


@pytest.mark.parametrize(
    ("model_type", "changes", "obstacle"),
    [
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}, "those no_rope_layers"),
        *slowly(
            ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 9}, "that query_pre_attn_scalar"),
            ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ),
    ],
)
def test_an_option_that_llama_cpp_lacks_is_refused(tmp_path, model_type, changes, obstacle):
    publish_hf_model(tmp_path / "base", model_type, **changes)
    with pytest.raises(shoestring.InputError, match=obstacle):
        exported(tmp_path / "base", tmp_path / "a.gguf")


def renaming(*pairs):
    def rename(tensors):
        for old, new in pairs:
            tensors = {name.replace(old, new): data for name, data in tensors.items()}
        return tensors | {"v.patch_embd.weight": np.zeros((4, 8), np.float32)}

    return rename


def fusing(*triples):
    def fuse(tensors):
        for first, second, fused in triples:
            for name in [name for name in tensors if f".{first}." in name]:
                pair = tensors.pop(name), tensors.pop(name.replace(first, second))
                tensors[name.replace(first, fused)] = np.concatenate(pair)
        return tensors

    return fuse


# What Ollama's converter, and the newest of llama.cpp, write otherwise: the case, the keys and the tensors.
OTHER_CONVERTERS = {
    "qwen35 from Ollama": (
        "qwen35",
        {"qwen35.attention.head_count_kv": [0, 2, 0, 2], "qwen35.rope.dimension_sections": [3, 3, 2]},
        renaming(("ssm_dt.bias", "ssm_dt")),
    ),
    "qwen35 fused": (
        "qwen35",
        {},
        fusing(("attn_qkv", "attn_gate", "attn_qkv_gate"), ("ssm_beta", "ssm_alpha", "ssm_beta_alpha")),
    ),
    "gemma3 from Ollama": (
        "gemma3",
        dict.fromkeys(("gemma3.rope.freq_base", "gemma3.rope.freq_base_swa", "gemma3.attention.layer_norm_rms_epsilon"))
        | dict.fromkeys(("gemma3.rope.scaling.type", "gemma3.rope.scaling.factor"))
        | {"gemma3.rope.global.freq_base": 1e5, "gemma3.rope.local.freq_base": 300.0}
        | {"gemma3.context_length": 131072, "gemma3.final_logit_softcapping": 30.0},
        renaming(),
    ),
    "lfm2 from Ollama": ("lfm2", {"lfm2.feed_forward_length": 96}, renaming(("token_embd_norm", "output_norm"))),
    "mistral3 from Ollama": (
        "mistral3",
        dict.fromkeys(("mistral3.attention.temperature_scale", "mistral3.rope.scaling.yarn_log_multiplier"))
        | {"mistral3.rope.scaling_beta": 0.1, "mistral3.rope.scaling.mscale_all_dim": 1.0},
        renaming(),
    ),
    "gpt-oss from Ollama": (
        "gpt-oss",
        dict.fromkeys(("gpt-oss.rope.scaling.type", "gpt-oss.expert_feed_forward_length")),
        renaming(("attn_output", "attn_out"), ("attn_sinks.weight", "attn_sinks"), ("post_attention_norm", "ffn_norm")),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", OTHER_CONVERTERS)
def test_another_converters_file_is_the_same_model_and_is_written_for_llama_cpp(text_file, tmp_path, variant):
    name, metadata, change = OTHER_CONVERTERS[variant]
    model = published(name, tmp_path / "base")
    usual = exported(tmp_path / "base", tmp_path / "usual.gguf")
    path = rewritten(usual, tmp_path / "other.gguf", metadata, change, "gptoss" if name == "gpt-oss" else None)
    ids, theirs = llama_cpp.log_probabilities(exported(path, tmp_path / "again.gguf"), text_file, 128)
    expected = their_logits(model, ids)[64:-1].log_softmax(1)
    assert (theirs.exp() * (theirs - expected)).sum(1).mean() < 2e-5


@pytest.mark.slow
def test_experts_in_mxfp4_run_from_their_blocks_and_stay_in_them(tmp_path):
    def to_mxfp4(tensors):
        kind = gguf.GGMLQuantizationType.MXFP4
        return {name: (data, kind) if name.endswith("_exps.weight") else data for name, data in tensors.items()}

    def experts(path):
        return {t.name: t.data.tobytes() for t in gguf.GGUFReader(path).tensors if t.tensor_type.name == "MXFP4"}

    published("gpt-oss", tmp_path / "base")
    path = rewritten(exported(tmp_path / "base", tmp_path / "a.gguf"), tmp_path / "b.gguf", tensors=to_mxfp4)
    expected = their_logits(read_back(path), IDS)
    with shoestring.load(path, seq=64) as loaded:
        found = loaded._runner.logits(Batch([Sample.of(np.array([*IDS, 0]))]))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.06  # our products are in 8 bits, which sends a few tokens to other experts
    assert len(experts(path)) == 3 * 4
    assert experts(exported(path, tmp_path / "c.gguf", "q8_0")) == experts(path)
