"""Adapters that PEFT made, as a MODEL. The reference is PEFT itself, reading the same folder."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from support import slowly
from support.adapters import assert_same_logits, in_peft, our_logits, publish_adapter, publish_embedding_model
from support.hf_models import publish_hf_model
from support.published import VARIANTS, byte_level_tokenizer, opened, publish, write_faq

import shoestring
from shoestring import InputError
from shoestring.models.saved import describe

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 7, r"layers\.0.*up_proj": 2}, "alpha_pattern": {"^model.layers.1.*q_proj": 3}}
# Each with whether our LoRA can hold it.
CASES = {
    "plain": ("llama", {"target_modules": "all-linear"}, True),
    "patterns": ("qwen2", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}, True),
    "first layer": ("llama", {"target_modules": ["k_proj"], "layers_to_transform": [0]}, True),
    "fan in fan out": ("gpt2", {"target_modules": ["c_attn", "attn.c_proj"], "fan_in_fan_out": True}, True),
    "dora": ("qwen2", {"target_modules": "all-linear", "use_dora": True}, False),
    "dora on gpt2": ("gpt2", {"target_modules": ["c_fc", "c_proj"], "use_dora": True, "fan_in_fan_out": True}, False),
    "biases": ("qwen2", ATTENTION | {"bias": "all"}, False),
    "saved norms": ("llama", ATTENTION | {"modules_to_save": ["input_layernorm"]}, False),
    "saved tied head": ("llama", ATTENTION | {"modules_to_save": ["lm_head"]}, False),
    "saved tied embedding": ("llama", ATTENTION | {"modules_to_save": ["embed_tokens"]}, False),
    "saved and kept tied": ("llama", ATTENTION | {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, False),
    "on a tied head": ("llama", {"target_modules": ["q_proj", "lm_head"]}, False),
    "on a tied embedding": ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, False),
    "on both, kept tied": ("llama", {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}, False),
    "on an untied embedding": ("qwen2", {"target_modules": ["lm_head", "embed_tokens"]}, False),
    "in transformers' code": ("phi3", {"target_modules": "all-linear"}, True),
    "experts": ("qwen3_moe", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}, True),
    "with a vision tower": ("gemma3", {"target_modules": "all-linear"}, True),
    "saved head in transformers' code": ("gemma3_text", ATTENTION | {"modules_to_save": ["embed_tokens"]}, False),
}
IN_TRANSFORMERS = [name for name, (family, *_) in CASES.items() if family not in VARIANTS]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("adapters") / "base")
    return folder


@pytest.fixture
def adapter(base, tmp_path):
    return publish_adapter(tmp_path / "adapter", opened(base), **ATTENTION)


def configure(adapter, **values):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("case", [*(name for name in CASES if name not in IN_TRANSFORMERS), *slowly(*IN_TRANSFORMERS)])
def test_an_adapter_gives_pefts_logits_and_is_exported_merged(tmp_path, case):
    family, options, is_lora = CASES[case]
    model = (publish if family in VARIANTS else publish_hf_model)(tmp_path / "base", family)
    adapter = publish_adapter(tmp_path / "adapter", model, **options)
    theirs = in_peft(type(model).from_pretrained(tmp_path / "base"), adapter)
    assert not torch.allclose(our_logits(adapter), our_logits(tmp_path / "base"), atol=0.05)
    assert_same_logits(theirs, adapter)
    assert bool(describe(adapter, "it")[0].lora) == is_lora
    merged = shoestring.export_model(adapter, format="hf", out=tmp_path / "merged").path
    assert_same_logits(type(model).from_pretrained(merged), adapter)
    if is_lora:
        again = shoestring.export_model(adapter, format="hf", adapter=True, out=tmp_path / "again").path
        assert_same_logits(in_peft(type(model).from_pretrained(tmp_path / "base"), again), adapter)


def test_an_adapter_brings_its_own_tokens_and_template(base, tmp_path):
    tokenizer = byte_level_tokenizer("{{ messages[0].content }}<extra 15>")
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<extra {index}>" for index in range(16)]})
    (model := opened(base)).resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapter = publish_adapter(tmp_path / "adapter", model, **ATTENTION)
    tokenizer.save_pretrained(adapter)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), adapter)
    ours = describe(adapter, "it")[1]
    assert (ours.size, ours.config["chat_template"]) == (len(tokenizer), tokenizer.chat_template)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_classifier_brings_its_head(tmp_path, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(family, vocab_size=352, pad_token_id=0, initializer_range=0.3, **sizes)
    kind = transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForPreTraining
    kind.from_config(config).save_pretrained(tmp_path / "base")
    (tokenizer := byte_level_tokenizer(None)).add_special_tokens({"cls_token": "[CLS]"})
    tokenizer.save_pretrained(tmp_path / "base")

    def classifier():
        return transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)

    adapter = publish_adapter(tmp_path / "adapter", classifier(), task_type="SEQ_CLS")
    ids = tokenizer("The cat sees a boat.").input_ids
    ids = ids if family == "llama" else [tokenizer.cls_token_id, *ids, tokenizer.eos_token_id]
    expected = in_peft(classifier(), adapter)(input_ids=torch.tensor([ids])).logits[0].softmax(0)
    with shoestring.load(adapter) as loaded:
        (found,) = loaded.predict(["The cat sees a boat."])
    assert found.label == f"LABEL_{expected.argmax()}"
    assert found.confidence == pytest.approx(expected.max().item(), abs=1e-4)


@pytest.mark.slow
def test_an_adapter_that_sentence_transformers_saved_gives_its_vectors(tmp_path):
    from sentence_transformers import SentenceTransformer

    publish_embedding_model(tmp_path / "base")
    model = SentenceTransformer(str(tmp_path / "base"))
    before = model.encode("The cat sees.")
    model.add_adapter(peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False))
    model.save_pretrained(str(tmp_path / "adapter"))
    expected = model.encode("The cat sees.")
    assert abs(expected - before).max() > 0.01
    merged = shoestring.export_model(tmp_path / "adapter", format="hf", out=tmp_path / "merged").path
    assert SentenceTransformer(str(merged)).encode("The cat sees.") == pytest.approx(expected, abs=1e-4)


def test_the_commands_take_an_adapter(adapter, base, tmp_path, command):
    faq = write_faq(tmp_path / "faq.csv")
    tuned, untuned = (json.loads(command("eval", model, faq, "--json")[1])["loss"] for model in (adapter, base))
    assert abs(tuned - untuned) > 0.01
    assert "<|im_start|>" in command("data", faq, "--model", adapter, "--show", 1)[1]
    assert command("chat", adapter, "--prompt", "Why?", "--max-tokens", 2)[0] == 0
    assert command("predict", adapter, faq, "--max-tokens", 2, "--out", tmp_path / "answers.csv")[0] == 0


def test_an_adapter_becomes_one_for_llama_cpp(adapter, tmp_path):
    exported = shoestring.export_model(adapter, format="gguf", adapter=True, out=tmp_path / "a.gguf")
    assert "--lora" in exported.usage[1]
    merged = shoestring.export_model(adapter, format="gguf", quant="f32", out=tmp_path / "merged.gguf").path
    torch.testing.assert_close(our_logits(merged), our_logits(adapter), atol=0.3, rtol=0)  # it multiplies in 8 bits


@pytest.mark.parametrize("named", ["./base", "models/../base", "/on/another/machine/base"])
def test_a_base_is_found_beside_its_adapter(base, adapter, tmp_path, named):
    expected = our_logits(adapter)
    shutil.copytree(base, tmp_path / "base")
    configure(adapter, base_model_name_or_path=named)
    assert torch.equal(our_logits(adapter), expected)


def test_an_adapter_and_its_base_come_from_the_hub_and_16_bits_stand_in_for_bitsandbytes(
    base, adapter, tmp_path, monkeypatch, caplog
):
    expected = our_logits(adapter)
    configure(adapter, base_model_name_or_path="unsloth/tiny-unsloth-bnb-4bit", revision="of-the-quantized-one")
    repositories = {"ada/tuned": adapter, "unsloth/tiny": base}

    def snapshot_download(name, revision, allow_patterns, **_):
        assert revision in (None, "c0ffee")
        (folder := tmp_path / name / "snapshots/c0ffee").mkdir(parents=True, exist_ok=True)
        for file in filter(lambda file: file.name in allow_patterns, repositories[name].iterdir()):
            shutil.copy(file, folder)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    caplog.set_level("INFO")
    assert torch.equal(our_logits("ada/tuned"), expected)
    assert "trained on unsloth/tiny-unsloth-bnb-4bit" in caplog.text
    again = shoestring.export_model("ada/tuned", format="hf", adapter=True, out=tmp_path / "again").path
    written = json.loads((again / "adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["revision"]) == ("unsloth/tiny", "c0ffee")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'.*\n.*merge_and_unload"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "task_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"lora_bias": True}, "lora_bias"),
        ({"use_next_years_lora": True}, "use_next_years_lora"),
        ({"lora_alpha": "much"}, "lora_alpha = 'much'"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/nowhere/at/all"}, "its base /nowhere/at/all does not exist.\n.*adapter_config"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(adapter, values, message):
    configure(adapter, **values)
    with pytest.raises(InputError, match=message):
        shoestring.load(adapter)


def test_an_adapter_of_another_model_or_in_a_pickle_is_refused(adapter, tmp_path):
    publish(tmp_path / "other", "qwen3")
    configure(adapter, base_model_name_or_path=str(tmp_path / "other"))
    with pytest.raises(InputError, match=r"q_proj, which do not fit its base"):
        shoestring.load(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="Pickled"):
        shoestring.load(adapter)
