"""Models that run in transformers' own code, against transformers and PEFT."""

import json
import math
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from support import all_on_disk, assert_same_run, forked, learned, slowly, tensors_in, wait_for_a_step
from support.hf_models import publish_hf_model, reopened
from support.published import FAQ, asking, byte_level_tokenizer, transformers_reply, write_faq
from support.tiny_models import differences, our_engine, random_batch, tiny_model

import shoestring
from benchmarks.quality import all_architectures
from shoestring import InputError, cli
from shoestring.data.sampling.batches import Batch, Sample
from shoestring.data.tokenizers.encoder_tokens import frame_of
from shoestring.data.tokenizers.saved import model_tokenizer

IDS = torch.arange(20, 50)[None]
DECODERS = ("gemma4_text", "qwen3_5_text", "qwen3_moe", "lfm2", "phi3", "smollm3", "olmo3", "gpt_oss", "xlm", "falcon")


def our_logits(model, **options):
    with shoestring.load(model, **options) as loaded:
        return loaded._runner.logits(Batch([Sample(IDS[0].numpy(), IDS[0].numpy())]))


@torch.no_grad()
def assert_same_logits(theirs, model):
    torch.testing.assert_close(our_logits(model), theirs(input_ids=IDS).logits[0], atol=2e-4, rtol=1e-4)


def tuned(tmp_path, name="run", **settings):
    settings = {"model": tmp_path / "base", "steps": 3, "batch": 2, "lr": 0.01, "eval_every": 0} | settings
    return shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / name, **settings).out


@pytest.mark.parametrize(
    ("model_type", "objective"),
    [
        ("gemma3_text", "causal"),
        ("granitemoehybrid", "causal"),
        ("modernbert", "masked"),
        *slowly(("dots3_note_text", "causal")),  # its indexer reads a block's input under no_grad
        *slowly(*((name, "causal") for name in DECODERS)),
        *slowly(*((name, "masked") for name in ("distilbert", "xlm-roberta", "deberta-v2", "albert"))),
    ],
)
def test_loss_and_gradients_equal_transformers(tmp_path, model_type, objective):
    outcome, details = all_architectures.compare(model_type, objective, tmp_path)
    assert outcome == "matches", details


def test_the_routers_loss_is_that_of_the_whole_step(tmp_path):
    model = tiny_model("qwen3_moe", "causal", output_router_logits=True, router_aux_loss_coef=0.5)
    model.save_pretrained(tmp_path)
    batch = random_batch("causal")
    ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(each.ids_S) for each in batch], batch_first=True)
    output = model(input_ids=ids, attention_mask=(ids > 0).long())
    targets = torch.cat([torch.from_numpy(each.targets_S) for each in batch])
    loss = torch.nn.functional.cross_entropy(output.logits[ids > 0], targets, ignore_index=-1) + 0.5 * output.aux_loss
    loss.backward()
    theirs = loss.item(), {name: each.grad for name, each in model.named_parameters()}
    assert max(differences(our_engine(tmp_path), model, batch, theirs)) < 1e-4


@pytest.mark.parametrize(
    "model_type", ["gemma3_text", *slowly("qwen3_5_text", "granitemoehybrid", "gpt_oss", "gemma4_text")]
)
def test_answers_are_those_of_transformers(tmp_path, model_type):
    model = publish_hf_model(tmp_path, model_type)
    with shoestring.load(tmp_path) as loaded:
        for question in list(FAQ)[:2]:
            expected = transformers_reply(tmp_path, question, model)[0]
            assert loaded.chat(asking(question), temperature=0, max_tokens=47) == expected


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("qwen3_moe", "q_proj,experts"), *slowly(("gpt_oss", "v_proj,experts"), ("lfm2", None), ("gemma3", None))],
)
def test_a_lora_run_opens_merged_and_in_peft(tmp_path, model_type, targets):
    base = publish_hf_model(tmp_path / "base", model_type)
    run = tuned(tmp_path, lora=4, lora_targets=targets, base_bits=32)
    assert not torch.allclose(our_logits(run), our_logits(tmp_path / "base"), atol=0.01)
    assert_same_logits(reopened(type(base), run / "model"), run)
    shoestring.export_model(run, format="hf", adapter=True, out=tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval(), run)


def test_a_vision_tower_and_its_processor_are_carried_unchanged(tmp_path):
    base = publish_hf_model(tmp_path / "base", "gemma3")
    (tmp_path / "base/preprocessor_config.json").write_text('{"size": 7}')
    run = tuned(tmp_path)
    before, after = tensors_in(tmp_path / "base"), tensors_in(run / "model")
    assert before.keys() == after.keys()
    assert {name: torch.equal(before[name], after[name]) for name in before} == {
        name: "language_model" not in name for name in before
    }
    assert json.loads((run / "model/preprocessor_config.json").read_text()) == {"size": 7}
    assert_same_logits(reopened(type(base), run / "model"), run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"), [("granitemoehybrid", ["--lora", 4]), ("qwen3_moe", []), ("opt", ["--weight-bits", 16])]
)
def test_a_run_killed_on_disk_ends_on_the_bits_of_one_in_ram(tmp_path, model_type, settings):
    publish_hf_model(tmp_path / "base", model_type)
    command = ["train", write_faq(tmp_path / "a.csv"), "--model", tmp_path / "base", "--steps", 8, "--batch", 4]
    command += ["--micro-batch", 2, "--save-every", 1, "--no-compare", *settings, "--out"]
    processes = [forked([*command, tmp_path / "ram"]), forked([*command, tmp_path / "disk"], on_disk=True)]
    for _ in range(3):
        wait_for_a_step(processes[1], tmp_path / "disk")
    processes[1].kill()
    processes[1].join()
    processes.append(forked([*command, tmp_path / "disk"], on_disk=True))
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, -9, 0]
    assert_same_run(tmp_path / "disk", tmp_path / "ram")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["smollm3", "lfm2"])
def test_every_command_and_objective_takes_it(tmp_path, model_type):
    model = publish_hf_model(base := tmp_path / "base", model_type)
    data = write_faq(tmp_path / "a.csv")
    arguments = ["predict", base, data, "--out", tmp_path / "b.jsonl", "--base-bits=32", "--max-tokens=47"]
    assert cli.run([*map(str, arguments)]) == 0
    answers = [json.loads(line)["prediction"] for line in (tmp_path / "b.jsonl").read_bytes().splitlines()]
    assert [each.strip() for each in answers] == [transformers_reply(base, each, model)[0].strip() for each in FAQ]
    assert cli.run(["plan", str(data), f"--model={base}", "--lora=4"]) == 0

    pairs = [{"prompt": question, "chosen": answer, "rejected": "No."} for question, answer in FAQ.items()]
    first, *_, last = learned(
        shoestring.train(pairs, model=base, lora=4, steps=8, sft_weight=0, eval_every=0, out=tmp_path / "dpo").out
    )
    assert last["loss"] < first["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert (
        learned(tuned(tmp_path, "grpo", lora=4, objective="grpo", reward="exact", max_tokens=4, stop_at=1))[0]["reward"]
        == 0
    )
    # Its own teacher, it has nothing to learn.
    assert learned(tuned(tmp_path, "student", teacher=base, teacher_weight=1, steps=1, replay=0))[0]["grad_norm"] < 1e-4


@pytest.mark.slow
def test_two_processes_learn_what_one_does(tmp_path):
    publish_hf_model(tmp_path / "base", "qwen3_moe")
    alone = tuned(tmp_path, lr=1e-4)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "shoestring"]
    command += ["train", tmp_path / "a.csv", f"--model={tmp_path / 'base'}", "--steps=3", "--batch=2", "--lr=1e-4"]
    subprocess.run([*command, "--eval-every=0", f"--out={tmp_path / 'two'}"], check=True)
    torch.testing.assert_close(our_logits(tmp_path / "two"), our_logits(alone), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("model_type", "lora"), [("modernbert", None), *slowly(("distilbert", 4), ("gemma3_text", 4))])
def test_a_classifier_opens_in_transformers(tmp_path, model_type, lora):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "mask_token": "[MASK]"})
    publish_hf_model(tmp_path / "base", model_type, "masked" if "bert" in model_type else "causal", tokenizer=tokenizer)
    rows = write_faq(tmp_path / "b.csv", dict(zip(FAQ, "abca", strict=True)), ("text", "label"))
    settings = {"model": tmp_path / "base", "objective": "classify", "lora": lora, "steps": 3, "lr": 0.003}
    with all_on_disk():
        run = shoestring.train(rows, out=tmp_path / "run", **settings).out
    reopened(transformers.AutoModelForSequenceClassification, run / "model")
    theirs = transformers.pipeline("text-classification", str(run / "model"))(list(FAQ))
    ours = shoestring.load(run).predict(FAQ)
    assert [each.label for each in ours] == [each["label"] for each in theirs]
    assert [each.confidence for each in ours] == pytest.approx([each["score"] for each in theirs], abs=1e-4)


def test_an_encoders_text_ends_with_its_own_separator(tmp_path):
    """ModernBERT's vocabulary also has <|endoftext|>, which it was never trained on."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]"})
    tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path)
    assert frame_of(model_tokenizer(tmp_path)) == (tokenizer.cls_token_id, tokenizer.sep_token_id)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "t5"}, "neither a decoder nor an encoder"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "a.B"}}, "its own code"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ({"model_type": "xlnet", "n_layer": 1, "d_model": 32, "n_head": 2}, "see the ones that they are to predict"),
        ({"model_type": "reformer", "axial_pos_embds": False, "attn_layers": ["local"]}, "backward pass fails"),
        ({"model_type": "phi3", "num_hidden_layers": "many"}, "makes no sense"),
    ],
)
def test_what_cannot_be_staged_is_refused_from_its_config_alone(tmp_path, config, cause):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        tuned(tmp_path)


def test_without_a_gguf_writer_it_gives_llama_cpps_command(tmp_path):
    publish_hf_model(tmp_path / "base", "olmo3")
    with pytest.raises(InputError, match=r"olmo3(.|\n)*convert_hf_to_gguf"):
        shoestring.export_model(tmp_path / "base", format="gguf", out=tmp_path / "a.gguf")
