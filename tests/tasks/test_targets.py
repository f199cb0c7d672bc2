"""Classifiers of several labels, of numbers and of pairs, against transformers and scikit-learn."""

import csv
import itertools
import json
import random

import numpy as np
import pytest
import scipy.stats
import transformers
from sklearn.metrics import f1_score
from support import metrics, slowly
from support.encoders import TOPICS, labelled_texts, publish_tiny_encoder, sentence, write_jsonl
from support.published import publish

import shoestring
from shoestring import InputError
from shoestring.runs.folder import RunFolder

SETTINGS = {"lr": 0.004, "steps": 50, "batch": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish_tiny_encoder(folder := tmp_path_factory.mktemp("base"), transformers.AutoModelForMaskedLM, noise=0.1)
    return folder


def pipeline_of(run):
    return transformers.pipeline("text-classification", str(run / "model"), top_k=None)


def test_several_labels_in_a_cell_are_each_learned(command, base, tmp_path):
    chance = random.Random(0)
    sets = [chance.sample(list(TOPICS)[:3], chance.randint(0, 2)) for _ in range(60)]
    texts = [" ".join(["help", *(TOPICS[topic][0] for topic in topics)]) for topics in sets]
    with (data := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "labels"), *zip(texts, map("; ".join, sets), strict=True)])
    run = shoestring.train(data, model=base, out=tmp_path / "run", **SETTINGS).out
    ours = shoestring.load(run).predict(texts)
    for own, theirs in zip(ours, pipeline_of(run)(texts), strict=True):
        given = {each["label"]: each["score"] for each in theirs if each["score"] > 0.5}
        assert dict(zip(own.labels, own.confidences, strict=True)) == pytest.approx(given, abs=1e-5)
    expected, found = (
        [[topic in each for topic in TOPICS] for each in rows] for rows in (sets, [p.labels for p in ours])
    )
    f1 = json.loads(command("eval", run, data, "--json")[1])["f1"]
    assert 0.7 < f1 == pytest.approx(f1_score(expected, found, average="micro"))


@pytest.mark.parametrize("model", ["bert", *slowly("decoder", "electra", "bert with lora")])
def test_numbers_of_any_size_are_learned_and_exported_in_their_own_units(base, tmp_path, model):
    if model == "decoder":
        publish(base := tmp_path / "base")
    elif model == "electra":
        publish_tiny_encoder(base := tmp_path / "base", transformers.AutoModelForMaskedLM, "electra", noise=0.1)
    prices = dict(zip(TOPICS, (120_000, 250_000, 310_000, 480_000), strict=True))
    rows = [row | {"label": prices[row["label"]] + number} for number, row in enumerate(labelled_texts(80))]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    settings = (
        SETTINGS | {"objective": "classify"} | ({"lora": 8, "steps": 100, "lr": 0.006} if "lora" in model else {})
    )
    run = shoestring.train(data, model=base, out=tmp_path / "run", **settings).out
    texts, expected = zip(*(row.values() for row in rows), strict=True)
    found = [each.score for each in shoestring.load(run).predict(texts)]
    np.testing.assert_allclose([each[0]["score"] for each in pipeline_of(run)(list(texts))], found, rtol=1e-4)
    np.testing.assert_allclose([each.score for each in shoestring.load(run / "model").predict(texts)], found, rtol=1e-4)
    scores = shoestring.load(run).evaluate(data).scores
    assert scores["spearman"] == pytest.approx(scipy.stats.spearmanr(expected, found).statistic, abs=1e-3)
    assert 70_000 > scores["mae"] == pytest.approx(np.abs(np.subtract(expected, found)).mean(), rel=1e-3)


@pytest.mark.parametrize(
    ("labels", "problem_type"),
    [
        ([n % 5 + 1 for n in range(40)], "single-label"),
        ([n % 30 for n in range(90)], "single-label"),
        ([n / 4 for n in range(8)], "regression"),
        ([["a", "b"], [], ["a"]], "multi-label"),
        (["Food, drink", "Travel"], "single-label"),
    ],
)
def test_the_kind_of_label_is_recognised(base, tmp_path, labels, problem_type):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": f"a {n}", "label": label} for n, label in enumerate(labels)])
    run = shoestring.train(data, model=base, out=tmp_path / "run", steps=1, eval_every=0, compare=False).out
    assert RunFolder(run).config().problem_type == problem_type


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["n/a" if n == 6 else n / 4 for n in range(20)], "line 7: the label 'n/a' is not a number"),
        ([f"{n * 250:,}" for n in range(9)], "line 5: the label '1,000' is not a number"),
        ([f"{n},5" for n in range(9)], "the labels are such as '0,5'.\nWrite them like 1234.5"),
    ],
)
def test_numbers_that_cannot_be_read_do_not_become_classes(base, tmp_path, labels, message):
    rows = [{"text": f"a {n}", "label": label} for n, label in enumerate(labels)]
    with pytest.raises(InputError, match=message):
        shoestring.train(write_jsonl(tmp_path / "a.jsonl", rows), model=base, out=tmp_path / "run")


@pytest.mark.parametrize("model", ["bert", *slowly("decoder", "from scratch")])
def test_pairs_of_texts_are_learned_as_the_pipeline_reads_them(command, base, tmp_path, model):
    """Only the second text has the label."""
    chance = random.Random(0)
    rows = [
        {"premise": sentence("cards", chance), "hypothesis": r["text"], "label": r["label"]} for r in labelled_texts(60)
    ]
    settings = SETTINGS | {"model": base, "objective": "classify"}
    if model == "decoder":
        publish(tmp_path / "base")
        settings["model"] = tmp_path / "base"
    elif model == "from scratch":
        sizes = {"width": 32, "layers": 1, "heads": 4, "ff": 64, "vocab": 320, "seq": 64, "optimizer": "adamw"}
        settings |= sizes | {"model": "encoder-small", "hold_out": 0}
    run = shoestring.train(data := write_jsonl(tmp_path / "a.jsonl", rows), out=tmp_path / "run", **settings).out
    assert metrics(run)[-1]["val_accuracy"] > 0.6
    ours = [json.loads(line) for line in command("predict", run, data, "--jsonl")[1].splitlines()]
    theirs = pipeline_of(run)([{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows])
    assert [each["predicted_label"] for each in ours] == [each[0]["label"] for each in theirs]
    np.testing.assert_allclose([each["confidence"] for each in ours], [each[0]["score"] for each in theirs], atol=1e-4)
    assert np.mean([each["predicted_label"] == each["label"] for each in ours]) == metrics(run)[-1]["val_accuracy"]


def test_a_classifier_ends_with_its_confusions_beside_a_keyword_search(base, tmp_path):
    val = [{"text": "my card pin", "label": "cards"}, *[{"text": "parcel box stamp", "label": "trains"}] * 3]
    files = write_jsonl(tmp_path / "a.jsonl", labelled_texts(60)), write_jsonl(tmp_path / "val.jsonl", val)
    run = shoestring.train(files[0], val=files[1], model=base, out=tmp_path / "run", **SETTINGS).out
    comparison = json.loads((run / "comparison.json").read_text())
    assert comparison["confusions"] == [["trains", "parcels", 3]]
    assert comparison["after"] == comparison["keyword"] == {"accuracy": 0.25}


def test_the_best_checkpoint_is_that_of_the_best_score_not_of_the_lowest_loss(base, tmp_path):
    """Some held-out labels are wrong, so the loss rises as the model grows sure."""
    val = labelled_texts(40, seed=1)
    val[:8] = [row | {"label": other["label"]} for row, other in itertools.pairwise(val[:9])]
    files = write_jsonl(tmp_path / "a.jsonl", labelled_texts(60)), write_jsonl(tmp_path / "val.jsonl", val)
    result = shoestring.train(files[0], val=files[1], model=base, out=tmp_path / "run", eval_every=4, **SETTINGS)
    rows = [row for row in metrics(result.out) if "val_loss" in row]
    best = max(rows, key=lambda row: (row["val_accuracy"], -row["val_loss"]))
    assert best != min(rows, key=lambda row: row["val_loss"])
    assert result.model_step == best["step"] == shoestring.load(result.out).step
