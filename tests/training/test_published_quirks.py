"""Models as they are really published, and what must arrive in their exports."""

import json
import shutil

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.published import (
    AS_WRITTEN,
    FAQ,
    asking,
    opened,
    our_logits,
    publish,
    sentencepiece_tokenizer,
    their_logits,
    transformers_reply,
    write_faq,
)

import shoestring

IDS = list(range(3, 60))
TUNING = {"lora": 16, "steps": 60, "batch": 4, "lr": 0.02, "eval_every": 0, "compare": False} | AS_WRITTEN


@pytest.mark.parametrize("quirk", ["a head of its own", "only the head", "a stale index"])
def test_a_tied_model_opens_as_in_transformers(tmp_path, quirk):
    publish(tmp_path / "base")
    tensors = load_file(file := tmp_path / "base/model.safetensors")
    if quirk == "a head of its own":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0).contiguous()
    elif quirk == "only the head":
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    else:
        index = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00002.safetensors")}
        (tmp_path / "base/model.safetensors.index.json").write_text(json.dumps(index))
    save_file(tensors, file, {"format": "pt"})
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), IDS)
    torch.testing.assert_close(our_logits(shoestring.load(tmp_path / "base"), IDS), expected, atol=1e-4, rtol=1e-4)
    settings = {"model": tmp_path / "base", "steps": 1, "lr": 1e-9, "eval_every": 0}
    run = shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / "run", **settings).out
    torch.testing.assert_close(their_logits(opened(run / "model"), IDS), expected, atol=1e-4, rtol=1e-4)


def test_a_base_model_with_an_untrained_end_of_turn_learns_to_stop_under_lora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = publish(tmp_path / "base", "qwen2")
    end_of_turn = transformers.AutoTokenizer.from_pretrained(tmp_path / "base").convert_tokens_to_ids("<|im_end|>")
    model.lm_head.weight.data[end_of_turn - 1 :] = model.lm_head.weight.data.mean(0)  # as unused rows end up
    model.save_pretrained(tmp_path / "base")
    run = shoestring.train(write_faq(tmp_path / "a.csv"), model=tmp_path / "base", out=tmp_path / "run", **TUNING).out
    adapter = shoestring.export_model(run, format="hf", adapter=True, out=tmp_path / "adapter").path
    question, answer = next(iter(FAQ.items()))
    assert shoestring.load(run).chat(asking(question), temperature=0) == answer
    assert transformers_reply(adapter, question, peft.AutoPeftModelForCausalLM.from_pretrained(adapter)) == (
        answer,
        True,
    )


def test_sampling_settings_reach_every_export_and_an_adapter_on_a_run_finds_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(tmp_path / "base")
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(sampling))
    data, quick = write_faq(tmp_path / "a.csv"), {"steps": 2, "eval_every": 0} | AS_WRITTEN
    first = shoestring.train(data, model=tmp_path / "base", out=tmp_path / "first", **quick).out
    second = shoestring.train(data, model=first, out=tmp_path / "second", lora=4, **quick).out
    shutil.rmtree(tmp_path / "base")
    assert json.loads((second / "model/generation_config.json").read_text()).items() >= sampling.items()
    exported = shoestring.export_model(second, format="gguf", out=tmp_path / "a.gguf")
    assert (
        "PARAMETER temperature 0.5\nPARAMETER top_k 20\nPARAMETER repeat_penalty 1.25" in exported.modelfile.read_text()
    )
    assert shoestring.load(exported.path)._tokenizer.config["sampling"] == sampling
    adapter = shoestring.export_model(second, format="hf", adapter=True, out=tmp_path / "adapter").path
    found = their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), IDS)
    torch.testing.assert_close(found, their_logits(opened(second / "model"), IDS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("template", "adds_start", "adds_space"),
    [
        ("{% for m in messages %}{{ '<|user|>\n' + m.content + eos_token }}{% endfor %}", False, True),
        ("{{ bos_token }}{% for m in messages %}{{ ' [INST] ' + m.content + ' [/INST]' }}{% endfor %}", True, False),
    ],
    ids=["as TinyLlama", "as Mistral 0.2"],
)
def test_llama_cpp_is_told_to_add_only_what_transformers_adds_to_a_chat(tmp_path, template, adds_start, adds_space):
    publish(tmp_path / "base", "mistral", tokenizer=sentencepiece_tokenizer(template))
    fields = gguf.GGUFReader(
        shoestring.export_model(tmp_path / "base", format="gguf", out=tmp_path / "a.gguf").path
    ).fields
    assert fields["tokenizer.ggml.add_bos_token"].contents() == adds_start
    assert fields["tokenizer.ggml.add_space_prefix"].contents() == adds_space
