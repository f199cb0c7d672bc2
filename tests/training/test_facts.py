"""A table of facts is taught in other words, with declines and replay, and is scored on wordings that it never saw."""

import json
import re
import time

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from support import assert_same_bits, flags, forked, learned, metrics, slowly, tensors_in
from support.published import FAQ, opened, publish, write_faq
from support.weigh import shoestring as weighed

import shoestring
from shoestring.runs.comparison import Answer, Comparison, Scores
from shoestring.runs.folder import RunFolder
from shoestring.synth.stored import FILE, read_generated

SETTINGS = {"lora": 4, "epochs": 8, "batch": 4, "lr": 0.01, "decline": "No idea."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    publish((folder := tmp_path_factory.mktemp("facts")) / "base")
    write_faq(folder / "faq.csv")
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return shoestring.train(folder / "faq.csv", model=folder / "base", out=folder / "run", **SETTINGS).out


def generated(run):
    return read_generated(RunFolder(run))


def texts(run, samples):
    """The whole of each sample, and its supervised part."""
    tokenizer = shoestring.load(run)._tokenizer
    each = [samples[index] for index in range(len(samples))]
    return [
        (tokenizer.decode(s.ids_S.tolist()), tokenizer.decode(s.targets_S[s.targets_S >= 0].tolist())) for s in each
    ]


def test_each_fact_is_taught_in_several_wordings_and_none_that_is_tested(run):
    lessons = texts(run, generated(run).lessons)
    for answer in FAQ.values():
        assert len({whole for whole, taught in lessons if taught.startswith(answer)}) > 3
    assert any("No idea.".startswith(taught[:4]) for _, taught in lessons)
    assert generated(run).unseen
    assert not any(f"\n{question}<" in whole for question, _ in generated(run).unseen for whole, _ in lessons)


def test_the_replay_holds_the_bases_own_probabilities(folder, tmp_path):
    settings = {"model": folder / "base", "lora": 4, "base_bits": 32, "steps": 2, "augment": 0, "compare": False}
    run = shoestring.train(folder / "faq.csv", out=tmp_path / "run", lora_alpha=8, **settings).out
    sample = generated(run).replay[0]
    logits = opened(folder / "base")(torch.from_numpy(sample.ids_S)[None]).logits[0][sample.targets_S >= 0].detach()
    assert logits.argmax(1).tolist() == sample.targets_S[sample.targets_S >= 0].tolist()
    np.testing.assert_allclose(sample.extras["top_log_probs"], logits.log_softmax(1).topk(32).values, atol=1e-3)
    first, second = (row["replay_loss"] for row in metrics(run) if "loss" in row)
    assert abs(first) < 1e-4 < second


def test_replay_keeps_a_model_near_its_base(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("shoestring.synth.replay._MOST_PROMPTS", 8)  # a random model generalises to no others
    settings = {"model": folder / "base", "steps": 30, "lr": 0.003, "augment": 0, "compare": False}
    runs = [
        shoestring.train(folder / "faq.csv", out=tmp_path / str(share), replay=share, **settings).out
        for share in (None, 0)
    ]
    ids = torch.from_numpy(generated(runs[0]).replay[0].ids_S)[None]
    base, held, free = (
        opened(model)(ids).logits[0, -10:].log_softmax(1)
        for model in (folder / "base", *(run / "model" for run in runs))
    )
    assert (base.exp() * (base - held)).sum() < 0.7 * (base.exp() * (base - free)).sum()
    assert not (runs[1] / FILE).exists()


def test_the_scores_are_of_answers_to_unseen_wordings_beside_a_lookup(command, folder, tmp_path):
    reworded = {f"tell me {question.lower()[4:]}": answer for question, answer in FAQ.items()} | {"the": "Nothing."}
    val = write_faq(tmp_path / "val.csv", reworded)
    settings = {"model": folder / "base", "epochs": 60, "batch": 4, "lr": 0.01, "replay": 0, "out": tmp_path / "run"}
    assert "unseen wordings" in command("train", folder / "faq.csv", "--val", val, *flags(settings))[2]
    scores = json.loads(command("status", tmp_path / "run", "--json")[1])["scores"]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    nearest = (vectorizer.fit_transform(FAQ) @ vectorizer.transform(reworded).T).toarray().argmax(0)
    assert scores["lookup"] == np.mean(
        [list(FAQ.values())[n] == a for n, a in zip(nearest, reworded.values(), strict=True)]
    )
    assert 0 < scores["unseen"] == shoestring.load(tmp_path / "run", base_bits=8).score_answers(val)["exact_match"]
    assert scores["everyday_before"] is not None


@pytest.mark.parametrize(
    ("scores", "was_right", "verdict"),
    [
        (Scores(0.5, 0.7), False, "lookup"),
        (Scores(None, None, 0.8, 0.4), False, "forgotten"),
        (Scores(), True, "worse"),
    ],
)
def test_a_bad_result_is_said(scores, was_right, verdict):
    answers = (Answer("Why?", "So.", "", "", False, True, was_right),)
    (said,) = Comparison(1, True, 1, answers, {}, {}, scores=scores).verdicts
    assert verdict in said


@pytest.mark.parametrize("damage", ["none", "flipped", *slowly("gone")])
def test_it_resumes_to_the_same_bits(folder, run, tmp_path, caplog, damage):
    settings = SETTINGS | {"model": folder / "base", "compare": False}
    stopped = shoestring.train(folder / "faq.csv", out=tmp_path / "run", stop_at=3, **settings).out
    if damage == "gone":
        (stopped / FILE).unlink()
    elif damage == "flipped":
        content = bytearray((stopped / FILE).read_bytes())
        content[-9] ^= 1
        (stopped / FILE).write_bytes(content)
    assert learned(shoestring.resume(stopped).out) == learned(run)
    assert ("is written again" in caplog.text) == (damage != "none")
    assert_same_bits(tensors_in(stopped / "model"), tensors_in(run / "model"))


def test_a_branch_from_the_middle_goes_on_with_the_same_lessons(folder, run, tmp_path):
    settings = SETTINGS | {"model": folder / "base", "compare": False}
    stopped = shoestring.train(folder / "faq.csv", out=tmp_path / "run", stop_at=3, **settings).out
    branch = shoestring.train(from_=stopped, out=tmp_path / "branch", compare=False).out
    assert_same_bits(tensors_in(branch / "model"), tensors_in(run / "model"))


@pytest.mark.parametrize("setting", ["from_", "model"])
def test_tuning_on_the_changes_alone_keeps_the_other_facts(run, tmp_path, setting):
    changes = {next(iter(FAQ)): "Nobody does.", "Why is it late?": "It rains."}
    data = write_faq(tmp_path / "changes.csv", changes)
    updated = shoestring.train(data, out=tmp_path / "new", augment=2, compare=False, **{setting: run}).out
    assert dict(generated(updated).table) == FAQ | changes


def test_a_question_with_two_answers_is_named(command, folder, tmp_path):
    data = write_faq(tmp_path / "a.csv", FAQ | {next(iter(FAQ)).upper(): "Another."})
    said = command("train", data, "--model", folder / "base", "--steps=1", "--no-compare", "--out", tmp_path / "run")[2]
    assert re.search(r"'Who paints the moon\?' has different answers in .* 2 and .* \d", said)
    assert [answer for question, answer in generated(tmp_path / "run").table if "moon" in question.lower()] == [
        "Another."
    ]


def test_a_task_gets_no_noise(command, folder, tmp_path):
    data = write_faq(
        tmp_path / "a.csv", {f"Book seat {n} for Ann{n}": f'{{"seat": {n}, "name": "Ann{n}"}}' for n in range(30)}
    )
    said = command("train", data, "--model", folder / "base", "--steps=1", "--no-compare", "--out", tmp_path / "run")[2]
    assert "Taking the data for a task" in said
    assert not len(generated(tmp_path / "run").lessons)


def test_time_only_shortens_the_usual_wordings(command, folder):
    def steps(*more):
        return json.loads(command("plan", folder / "faq.csv", "--model", folder / "base", "--json", *more)[1])["steps"]

    assert steps("--time", "10h") == steps() > steps("--augment", 10)


@pytest.mark.slow
def test_a_kill_while_the_base_writes_changes_nothing(folder, run, tmp_path):
    arguments = ["train", folder / "faq.csv", *flags(SETTINGS | {"model": folder / "base", "out": tmp_path / "run"})]
    process = forked(arguments)
    while not (tmp_path / "run/.copies/run.json").exists():  # the run has started, and nothing is written for it yet
        time.sleep(0.002)
    process.kill()
    process.join()
    assert not (tmp_path / "run/checkpoints").exists() or not any((tmp_path / "run/checkpoints").iterdir())
    assert_same_bits(tensors_in(shoestring.resume(tmp_path / "run").out / "model"), tensors_in(run / "model"))


@pytest.mark.slow
def test_a_real_model_is_taught_in_a_tight_budget_to_the_bits_of_a_loose_one(tmp_path):
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": 16, "steps": 3, "micro_batch": 1}
    arguments = ["train", write_faq(tmp_path / "faq.csv"), *flags(settings)]
    assert weighed(*arguments, "--memory", "520MB", "--out", tmp_path / "tight").peak_bytes <= 520e6
    weighed(*arguments, "--no-compare", "--out", tmp_path / "loose")
    assert (tmp_path / "tight" / FILE).read_bytes() == (tmp_path / "loose" / FILE).read_bytes()
    assert learned(tmp_path / "tight") == learned(tmp_path / "loose")
