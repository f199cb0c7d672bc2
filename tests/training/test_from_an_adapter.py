"""Runs whose `--model` or `--teacher` is a PEFT adapter."""

import json
import shutil

import pytest
import torch
from support import assert_same_run, metrics
from support.adapters import IDS, assert_same_logits, in_peft, our_logits, publish_adapter
from support.hf_models import publish_hf_model
from support.published import AS_WRITTEN, FAQ, asking, opened, publish, write_faq

import shoestring
from shoestring.data.chat.template import Chat
from shoestring.data.readers.records import Conversation
from shoestring.data.sampling.batches import Batch, Sample
from shoestring.inference.loading import LoadedModel
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.training.start_model import start_model

UNEVEN = {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 2}, "use_rslora": True}
STILL = {"lr": 1e-12, "steps": 1}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("from-an-adapter")
    publish_adapter(folder / "adapter", publish(folder / "base"), **UNEVEN, layers_to_transform=[1])
    write_faq(folder / "faq.csv")
    return folder


def train(folder, out, **settings):
    usual = {"model": folder / "adapter", "steps": 4, "batch": 4, "lr": 0.01, "eval_every": 0, "compare": False}
    return shoestring.train(folder / "faq.csv", out=out, **AS_WRITTEN | usual | {"base_bits": 32} | settings).out


@pytest.mark.parametrize("settings", [{}, {"lora": 16, "lora_alpha": 5, "lora_targets": "q_proj,v_proj,up_proj"}])
def test_a_run_begins_with_pefts_logits_on_the_adapters_own_base(folder, tmp_path, settings):
    run = train(folder, tmp_path / "run", **STILL | settings)
    assert_same_logits(in_peft(opened(folder / "base"), folder / "adapter"), run)
    assert (run / "base/model.safetensors").read_bytes() == (folder / "base/model.safetensors").read_bytes()
    expected = {"lora": 4, "lora_alpha": pytest.approx(4 * 12 / 2**0.5), "lora_targets": "q_proj,v_proj"} | settings
    recipe = json.loads((run / "run.json").read_text())["recipe"]
    assert {name: recipe[name] for name in expected} == expected
    assert recipe["lora_layers"] == 1


def test_it_trains_on_as_peft_would_and_goes_back_to_peft(folder, tmp_path):
    adapter = publish_adapter(tmp_path / "adapter", opened(folder / "base"), target_modules="all-linear")
    plain = {"schedule": "constant", "warmup": 0, "clip": 0, "precision": "fp32"}
    run = train(folder, tmp_path / "run", model=adapter, val=folder / "faq.csv", **plain)
    theirs = in_peft(opened(folder / "base"), adapter)
    factors = [each.requires_grad_() for name, each in theirs.named_parameters() if "lora_" in name]
    optimizer = torch.optim.AdamW(factors, lr=0.01, betas=(0.9, 0.95), weight_decay=0)
    with shoestring.load(run) as loaded:
        chat = Chat(loaded._tokenizer)
    conversations = [Conversation([*asking(q), {"role": "assistant", "content": a}]) for q, a in FAQ.items()]
    examples = [torch.tensor(example) for each in conversations for example in chat.examples(each, 256)]
    losses = []
    for _ in range(4):
        logits = torch.cat([theirs(input_ids=ids[None, :-1]).logits[0, mask[1:] > 0] for ids, mask in examples])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[mask > 0] for ids, mask in examples]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert [row["loss"] for row in metrics(run) if "loss" in row] == pytest.approx(losses, abs=2e-4)
    assert losses[-1] < losses[0] - 0.5
    back = shoestring.export_model(run, format="hf", adapter=True, out=tmp_path / "back").path
    assert_same_logits(in_peft(opened(folder / "base"), back), run)


def test_the_same_command_resumes_to_the_same_bits_without_the_adapter(folder, tmp_path):
    adapter = shutil.copytree(folder / "adapter", tmp_path / "adapter")
    settings = {"model": adapter, "base_bits": 8}
    whole = train(folder, tmp_path / "whole", **settings)
    train(folder, tmp_path / "broken", **settings, stop_at=1)
    shutil.rmtree(adapter)
    train(folder, tmp_path / "broken", **settings, stop_at=2)
    assert_same_run(train(folder, tmp_path / "broken", **settings), whole)


def test_replay_and_the_comparison_start_from_the_adapter_and_not_its_base(folder, tmp_path):
    with (
        LoadedModel(start_model(RunFolder(train(folder, tmp_path / "run"))), Settings()) as loaded,
        loaded.running() as runner,
    ):
        found = runner.logits(Batch([Sample(IDS[0].numpy(), IDS[0].numpy())]))
    torch.testing.assert_close(found, our_logits(folder / "adapter"))


@pytest.mark.parametrize(
    ("options", "settings"), [({"use_dora": True, "modules_to_save": ["lm_head"]}, {}), ({}, {"lora": 2})]
)
def test_what_the_runs_lora_cannot_hold_is_merged_first(folder, tmp_path, caplog, options, settings):
    adapter = publish_adapter(tmp_path / "adapter", opened(folder / "base"), **options)
    caplog.set_level("INFO")
    still = train(folder, tmp_path / "still", model=adapter, **STILL | settings)
    assert "The adapter is merged into its base" in caplog.text
    assert_same_logits(in_peft(opened(folder / "base"), adapter), still)
    run = train(folder, tmp_path / "run", model=adapter, **settings)
    on_an_adapter = shoestring.export_model(run, format="hf", adapter=True, out=tmp_path / "second").path
    torch.testing.assert_close(our_logits(on_an_adapter), our_logits(run), atol=2e-4, rtol=1e-4)


def test_our_own_adapter_on_a_gguf_file_opens_and_trains_on(folder, tmp_path):
    file = shoestring.export_model(folder / "base", format="gguf", quant="q8_0", out=tmp_path / "base.gguf").path
    run = train(folder, tmp_path / "run", model=file, lora=4, base_bits=None, system="Be brief.")
    exported = shoestring.export_model(run, format="hf", adapter=True, out=tmp_path / "adapter").path
    second = train(folder, tmp_path / "second", model=exported, base_bits=None, **STILL)
    for model in (exported, run / "model", second):
        torch.testing.assert_close(our_logits(model), our_logits(run), atol=1e-4, rtol=0)
        assert "Be brief." in shoestring.load(model)._tokenizer.config["chat_template"]


def test_an_adapter_teaches_as_its_merged_model_does(folder, tmp_path):
    in_peft(opened(folder / "base"), folder / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / "base" / name, tmp_path / "merged")
    teachers = [folder / "adapter", tmp_path / "merged", folder / "base"]
    runs = [
        train(folder, tmp_path / f"by-{each.name}", model=folder / "base", teacher=each, lora=2, precision="fp32")
        for each in teachers
    ]
    adapter, merged, base = map(our_logits, runs)
    torch.testing.assert_close(adapter, merged, atol=2e-3, rtol=0)
    assert not torch.allclose(adapter, base, atol=0.02)


@pytest.mark.slow
def test_an_adapter_in_transformers_code_trains_on_and_branches_with_replay(folder, tmp_path):
    model = publish_hf_model(tmp_path / "base", "gemma3_text")
    adapter = publish_adapter(tmp_path / "adapter", model, target_modules="all-linear")
    run = train(folder, tmp_path / "run", model=adapter, **STILL)
    assert_same_logits(in_peft(opened(tmp_path / "base"), adapter), run)
    branch = shoestring.train(from_=run, out=tmp_path / "branch", steps=3, lr=0.01, replay=0.2).out
    back = shoestring.export_model(branch, format="hf", adapter=True, out=tmp_path / "back").path
    assert_same_logits(in_peft(opened(tmp_path / "base"), back), branch)
