"""Encoders, the masked objective, and classifiers."""

import csv
import importlib
import json

import numpy as np
import pytest
import torch
import transformers
from support import (
    TINY,
    all_on_disk,
    assert_same_run,
    flags,
    metrics,
    prose,
    slowly,
    started_engine,
    stored,
    tensors_in,
)
from support.launching import together
from support.published import byte_level_tokenizer, our_logits, publish, their_logits

import shoestring
from shoestring import InputError
from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.data.tokenizers.encoder_tokens import with_encoder_tokens
from shoestring.data.tokenizers.tokenizer import bytes_tokenizer
from shoestring.models.build import build_model
from shoestring.models.saved import describe
from shoestring.planning.cost_model import Choice
from shoestring.planning.plan import Job
from shoestring.settings.run_config import OptimizerConfig
from shoestring.tasks.masked import MaskedPreprocessor

ENCODER = TINY | {"model": "encoder-small", "kv_heads": 4}
IDS = np.random.default_rng(0).integers(3, 340, size=70).tolist()
AUTO = {
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
    "classify": transformers.AutoModelForSequenceClassification,
}


def publish_encoder(folder, family, objective):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80}
    sizes |= {"vocab_size": 352, "max_position_embeddings": 90, "num_labels": 3, "is_decoder": objective == "causal"}
    model = AUTO[objective].from_config(transformers.AutoConfig.for_model(family, **sizes))
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (tokenizer := byte_level_tokenizer(None)).add_special_tokens({"cls_token": "[CLS]", "mask_token": "[MASK]"})
    tokenizer.save_pretrained(folder)
    return model.eval()


def reopened(folder, objective):
    model, report = AUTO[objective].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("objective", AUTO)
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_logits_and_gradients_equal_transformers_in_any_plan(small_tiles, tmp_path, family, objective):
    theirs, is_classifier = publish_encoder(tmp_path, family, objective), objective == "classify"
    found = our_logits(shoestring.load(tmp_path), IDS)
    torch.testing.assert_close(found[0] if is_classifier else found, their_logits(theirs, IDS), rtol=0, atol=1e-4)

    batch = Batch(Sample(np.array(IDS[a:b]), np.full(b - a, IGNORED)) for a, b in ((0, 50), (50, 55), (55, 70)))
    for sample in batch:
        sample.targets_S[:: 99 if is_classifier else 3] = len(sample.ids_S) % 3
    logits = [theirs(torch.from_numpy(sample.ids_S)[None]).logits.flatten(0, -2)[::3] for sample in batch]
    (loss := torch.nn.functional.cross_entropy(torch.cat(logits), torch.from_numpy(batch.targets))).backward()
    job, named = (
        Job(build_model(describe(tmp_path, "")[0]), OptimizerConfig("adamw"), 3, 50),
        dict(theirs.named_parameters()),
    )
    for plan in ({}, {"choice": Choice(5, 0, 0), "resident": 0}):
        engine = started_engine(job, tmp_path / "scratch", micro_batch=1, **plan)
        for weight in job.model.weights:
            engine.store.put(weight.spec.name, named[weight.spec.name].detach().clone())
        assert engine.gradients(batch).loss == pytest.approx(loss.item(), abs=1e-5)
        gradients = stored(engine.store, [weight.gradient for weight in job.model.weights])
        torch.testing.assert_close(gradients, {f"{n}@gradient": p.grad for n, p in named.items()}, rtol=1e-3, atol=2e-5)


def test_masks_are_fresh_and_in_the_published_proportions(tmp_path):
    tokenizer = with_encoder_tokens(bytes_tokenizer())
    first, mask = (tokenizer.controls[name] for name in ("[CLS]", "[MASK]"))
    np.array(2000 * [*range(19), tokenizer.end_id], "<u2").tofile(tmp_path / "tokens")
    file = MaskedPreprocessor(tokenizer, 42).open(tmp_path / "tokens")
    ids, targets = map(np.stack, zip(*(file.sample(index, key=0)[:2] for index in range(file.samples)), strict=True))
    assert ({*ids[:, 0]}, {*ids[:, -1]}) == ({first}, {tokenizer.end_id})
    chosen = targets != IGNORED
    assert chosen.sum() / (38 * len(ids)) == pytest.approx(0.15, abs=0.003)
    assert (ids[chosen] == mask).mean() == pytest.approx(0.8, abs=0.02)
    assert (ids[chosen] == targets[chosen]).mean() == pytest.approx(0.1, abs=0.015)
    assert targets.max() < 19 < ids[chosen & (ids != mask)].max() < 256
    assert np.array_equal(file.sample(0, 0).targets_S, targets[0])
    assert not np.array_equal(file.sample(0, file.tokens - 2 * file.samples).targets_S, targets[0])


@pytest.fixture(scope="module")
def masked(text_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("masked") / "run"
    return shoestring.train(text_file, out=out, **ENCODER | {"batch": 16, "vocab": 450}, steps=40).out


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Sentences, labelled by how they begin."""
    path = tmp_path_factory.mktemp("table") / "labelled.csv"
    texts = [
        text.strip() for text in prose(12_000).split(".") if text.strip().startswith(("The cat", "A dog", "My aunt"))
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "Text", "Category"), *((n, t, t.split()[1]) for n, t in enumerate(texts))])
    return path


def test_a_masked_run_opens_in_transformers_and_writes_no_text(masked, text_file):
    theirs, tokenizer = reopened(masked / "model", "masked")
    ids = tokenizer(f"The cat {tokenizer.mask_token} the moon").input_ids
    assert (ids[0], ids[-1], tokenizer.mask_token_id in ids) == (tokenizer.cls_token_id, tokenizer.sep_token_id, True)
    torch.testing.assert_close(
        our_logits(ours := shoestring.load(masked), ids), their_logits(theirs, ids), rtol=0, atol=1e-4
    )
    assert ours.evaluate(text_file) == shoestring.load(masked / "model").evaluate(text_file)
    assert ours.evaluate(text_file).loss < metrics(masked)[0]["loss"] - 1
    with pytest.raises(InputError, match="cannot write text"):
        ours.generate("The cat")


@pytest.mark.parametrize("more", [{"factor_rank": 8, "tokenizer": "bytes"}, {"objective": "causal"}], ids=str)
def test_an_encoder_resumes_on_disk_to_the_same_bits(text_file, tmp_path, more):
    whole = shoestring.train(text_file, out=tmp_path / "a", **ENCODER | more, steps=4).out
    shoestring.train(text_file, out=tmp_path / "b", **ENCODER | more, steps=4, stop_at=2)
    with all_on_disk():
        assert_same_run(shoestring.train(text_file, out=tmp_path / "b", **ENCODER | more).out, whole)
    theirs, ours = reopened(whole / "model", more.get("objective", "masked"))[0], shoestring.load(whole)
    torch.testing.assert_close(our_logits(ours, [5, 6, 7]), their_logits(theirs, [5, 6, 7]), rtol=0, atol=1e-4)
    if "objective" in more:
        assert ours.generate("The", max_tokens=50, temperature=0)


@pytest.mark.parametrize("origin", ["encoder", "lora", *slowly("roberta", "gpt2", "scratch", "ternary")])
def test_a_classifier_learns_and_labels_as_it_does_in_transformers(table, tmp_path, origin):
    settings = {"model": tmp_path / "base", "lora": 4 if origin == "lora" else None}
    if origin in ("encoder", "scratch", "ternary"):
        settings = ENCODER | {"init_std": 0.15} if origin == "encoder" else TINY | {"ternary": origin == "ternary"}
    elif origin == "roberta":
        publish_encoder(tmp_path / "base", "roberta", "classify")
    else:
        publish(tmp_path / "base", "gpt2" if origin == "gpt2" else "qwen2", noise=0.02)
    settings = settings | {
        "objective": "classify",
        "steps": 60,
        "lr": 0.015,
        "batch": 16,
        "val": table,
        "eval_every": 30,
    }
    result = shoestring.train(table, out=tmp_path / "run", **settings, optimizer="muon")
    assert (result.val_accuracy > 0.9, result.val_bpb) == (True, None)

    theirs, tokenizer = reopened(shoestring.export_model(result.out, format="hf", out=tmp_path / "hf").path, "classify")
    texts = ["A dog sees the moon", "My aunt", "The cat paints a red boat at night"]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        chances = torch.cat([theirs(**tokenizer(text, return_tensors="pt")).logits for text in texts]).softmax(1)
    for folder in (result.out, tmp_path / "hf"):
        found = shoestring.load(folder).predict(texts)
        assert [each.label for each in found] == [theirs.config.id2label[n] for n in chances.argmax(1).tolist()]
        assert [each.confidence for each in found] == pytest.approx(chances.amax(1).tolist(), abs=1e-3)
    assert sorted(theirs.config.label2id) == ["aunt", "cat", "dog"]


@pytest.fixture(scope="module")
def classifier(masked, table, tmp_path_factory):
    settings = {"model": masked, "objective": "classify", "steps": 6, "lr": 0.003, "eval_every": 3, "precision": "fp32"}
    return settings, shoestring.train(table, out=tmp_path_factory.mktemp("classifier") / "run", **settings).out


def test_a_classifier_takes_over_all_but_the_head(masked, classifier):
    before, after = (tensors_in(run / "model") for run in (masked, classifier[1]))
    assert {name.split(".")[-2] for name in after.keys() - before} == {"dense", "classifier"}
    assert all(
        0 < (after[name] - before[name]).abs().max() < 0.03
        for name in before
        if name.endswith("dense.weight") and name in after
    )


@pytest.mark.slow
def test_a_classifier_resumes_and_trains_on_two_processes(classifier, table, tmp_path):
    settings, whole = classifier
    shoestring.train(table, out=tmp_path / "a", **settings, stop_at=4)
    assert_same_run(shoestring.resume(tmp_path / "a").out, whole)
    assert together(2, "train", table, *flags(settings), "--out", tmp_path / "b") == [0, 0]
    assert metrics(tmp_path / "b")[-1] == pytest.approx(metrics(whole)[-1], abs=1e-3)


def test_eval_and_predict_agree_and_the_csv_is_safe(command, classifier, table, tmp_path):
    run, rows = classifier[1], list(csv.DictReader(table.open(encoding="utf-8")))
    found = [json.loads(line) for line in command("predict", run, table, "--jsonl")[1].splitlines()]
    right = sum(each["label"] == row["Category"] for each, row in zip(found, rows, strict=True))
    score = json.loads(command("eval", run, table, "--json")[1])
    assert (score["accuracy"], score["tokens"]) == (right / len(rows), len(rows))
    listed = command("data", table, "--objective", "classify", "--jsonl")[1].splitlines()
    assert [*map(json.loads, listed)] == [{"text": row["Text"], "label": row["Category"]} for row in rows]

    texts = ["=1+1", "+cmd|' /C calc'!A0", "@SUM(A1)", " -2+3", "-2.5", 'a;=1 "é"', 40 * "long "]
    (tmp_path / "new.txt").write_text("\n\n".join(texts), encoding="utf-8")
    code, _, err = command("predict", run, tmp_path / "new.txt", "--out", tmp_path / "out.csv", "--overlong", "cut")
    assert (code, "4 cells" in err, "1 row had to be cut" in err) == (0, True, True)
    written = [row["text"] for row in csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig"))]
    assert written == [f"'{text}" for text in texts[:4]] + texts[4:]
    assert command("predict", run, tmp_path / "new.txt", "--out", tmp_path / "out.csv")[0] == 2


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("text,label\nA dog,dog\nA cow,\n", r"line 3: \"label\" is empty"),
        ("text,label\nA dog,dog\nMy dog,dog\n", "only the label 'dog'"),
        ("text,colour\nA dog,red\nMy dog,blue\n", "needs a label for every text"),
        ("text,class,category\nA dog,a,b\n", "could each be the label"),
    ],
)
def test_bad_labels_are_named(masked, tmp_path, content, complaint):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=complaint):
        shoestring.train(tmp_path / "a.csv", model=masked, objective="classify", out=tmp_path / "run")


def test_what_a_kind_of_model_cannot_do_is_refused(classifier, masked, text_file, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "A dog", "label": "dogs"}\n')
    with pytest.raises(InputError, match=r"(?s)line 1: the model has no label 'dogs'.*nearest is 'dog'"):
        shoestring.load(classifier[1]).evaluate(tmp_path / "a.jsonl")
    with pytest.raises(InputError, match="no labels to give"):
        shoestring.load(masked).predict(["A dog"])
    with pytest.raises(InputError, match="GGUF is written only"):
        shoestring.export_model(classifier[1], format="gguf", out=tmp_path / "a.gguf")
    for settings, complaint in (
        (TINY | {"objective": "masked"}, "needs an encoder"),
        (ENCODER | {"ternary": True}, "cannot be"),
    ):
        with pytest.raises(InputError, match=complaint):
            shoestring.train(text_file, out=tmp_path / "run", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_real_encoder_computes_what_it_does_in_transformers(name):
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(name), shoestring.load(name)
    text = "The capital of France is Paris, and its river isn't the Thames."
    ids = tokenizer(text).input_ids
    assert ids[1:-1] == ours._tokenizer.encode(text)
    ids[5] = tokenizer.mask_token_id
    expected = their_logits(AUTO["masked"].from_pretrained(name).eval(), ids)
    torch.testing.assert_close(our_logits(ours, ids), expected, rtol=0, atol=1e-3)


def test_a_masked_adapter_opens_with_the_class_that_export_names(text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish_encoder(tmp_path / "base", "bert", "masked")
    run = shoestring.train(
        text_file, model=tmp_path / "base", lora=4, steps=4, seq=32, lr=0.02, out=tmp_path / "run"
    ).out
    logits = []
    for adapter in (True, False):
        exported = shoestring.export_model(run, format="hf", adapter=adapter, out=tmp_path / str(adapter))
        library, name = exported.loader.split(".")
        logits.append(their_logits(getattr(importlib.import_module(library), name).from_pretrained(exported.path), IDS))
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)
