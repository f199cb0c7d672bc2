"""Taggers, against seqeval and transformers' pipeline."""

import json
import random

import numpy as np
import pytest
import transformers
from seqeval import metrics as seqeval
from support import assert_same_run, flags, metrics, slowly
from support.encoders import FILLERS, PEOPLE, PLACES, publish_tiny_encoder, write_jsonl
from support.launching import together

import shoestring
from shoestring import InputError
from shoestring.data.entities import spans_of_tags
from shoestring.data.readers.records import Tagged
from shoestring.data.sampling.token_files import write_token_files
from shoestring.data.scan import Part, TextChunk
from shoestring.data.tokenizers.saved import model_tokenizer
from shoestring.models.saved import describe
from shoestring.settings.schema import Settings
from shoestring.tasks import task_named
from shoestring.tasks.task import Tokenization

SETTINGS = {"lr": 0.01, "steps": 40, "batch": 8}


def sentences(count, seed=0):
    """Words with their tags. A person may have two names, of which the second has several pieces."""
    chance = random.Random(seed)
    for _ in range(count):
        parts = [[(word, "O")] for word in chance.sample(FILLERS, 3)]
        parts.append([(chance.choice(PEOPLE).title(), "B-person"), ("Zqx", "I-person")][: chance.randint(1, 2)])
        parts.append([(chance.choice(PLACES).title(), "B-place")])
        chance.shuffle(parts)
        yield [pair for part in parts for pair in part]


def write_conll(path, found):
    path.write_text("".join("".join(f"{word}\t{tag}\n" for word, tag in each) + "\n" for each in found))
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_conll(tmp_path_factory.mktemp("data") / "train.txt", sentences(120))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish_tiny_encoder(folder := tmp_path_factory.mktemp("base"), transformers.AutoModelForMaskedLM, noise=0.02)
    return folder


@pytest.fixture(scope="module")
def tagger(data, base, tmp_path_factory):
    return shoestring.train(data, model=base, out=tmp_path_factory.mktemp("tagger") / "run", **SETTINGS).out


def test_tags_become_entities_as_in_seqeval():
    chance = random.Random(0)
    tags = ["O", *(f"{prefix}-{label}" for prefix in "BIES" for label in ("a", "b-c"))]
    for _ in range(300):
        sequence = chance.choices(tags, k=8)
        expected = seqeval.sequence_labeling.get_entities(sequence)
        assert [(label, start, end - 1) for start, end, label in spans_of_tags(sequence)] == expected


@pytest.mark.parametrize("family", ["bert", *slowly("electra")])
def test_the_f1_is_seqevals_on_transformers_tags(command, tmp_path, family):
    names = ["O", "B-person", "I-person", "B-place", "I-place"]
    auto = transformers.AutoModelForTokenClassification
    model = publish_tiny_encoder(tmp_path / "random", auto, family, noise=0.3, id2label=dict(enumerate(names)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "random")
    asked = [[*each, ("@ada", "B-person"), ("\u200b", "O"), ("it's", "O")] for each in sentences(30)]
    found = []
    for each in asked:
        inputs = tokenizer([word for word, _ in each], is_split_into_words=True, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(1)
        words = inputs.word_ids()
        found.append([names[best[words.index(word)]] if word in words else "O" for word in range(len(each))])
    expected = [[tag for _, tag in each] for each in asked]
    scores = json.loads(command("eval", tmp_path / "random", write_conll(tmp_path / "a.conll", asked), "--json")[1])
    assert 0 < scores["f1"] == pytest.approx(seqeval.f1_score(expected, found))
    assert scores["precision"] == pytest.approx(seqeval.precision_score(expected, found))


def test_a_tagger_is_learned_and_opens_in_the_pipeline(tagger):
    comparison = json.loads((tagger / "comparison.json").read_text())
    assert (comparison["is_held_out"], comparison["before"], comparison["after"]["f1"]) == (True, {}, 1)
    texts = ["Grace Zqx went to  Paris, with Ada", "help Linus"]
    pipeline = transformers.pipeline("token-classification", str(tagger / "model"), aggregation_strategy="first")
    for ours, theirs in zip(shoestring.load(tagger).predict(texts), pipeline(texts), strict=True):
        assert [(each.start, each.end, each.label) for each in ours.entities] == [
            (each["start"], each["end"], each["entity_group"]) for each in theirs
        ]
        np.testing.assert_allclose([e.confidence for e in ours.entities], [e["score"] for e in theirs], atol=1e-5)


def test_spans_are_in_the_users_own_text_however_long(command, tagger, tmp_path):
    """With line breaks as Windows writes them, accents that are stored apart, and many times the model's context."""
    text = "  " + "my Lima\u0301 saw the\r\nAlan in " * 700
    (tmp_path / "a.csv").write_bytes(f'id,text\r\n7,"{text}"\r\n'.encode())
    row = json.loads(command("predict", tagger, tmp_path / "a.csv", "--jsonl")[1])
    assert row["text"] == text
    assert [(text[each["start"] : each["end"]], each["label"]) for each in row["entities"]] == [
        ("Lima\u0301", "place"),
        ("Alan", "person"),
    ] * 700


def test_a_long_text_is_learned_to_its_end(base, tmp_path):
    text = "my the is " * 25 + "Oslo"
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "entities": [[len(text) - 4, len(text), "place"]]}])
    run = shoestring.train(data, model=base, out=tmp_path / "run", lr=0.004, steps=40).out
    assert [each.text for each in shoestring.load(run).predict([text])[0].entities] == ["Oslo"]


def test_the_later_parts_of_a_listed_word_are_learned_only_in_an_entity(tagger, tmp_path):
    config, tokenizer = describe(tagger, "")
    preprocessor = task_named("tag").preprocessor(Part(True), Tokenization(tokenizer, Settings(), 64, config))
    record = Tagged.of("@ada saw o'slo", [(9, 14, "place")], [(0, 4), (5, 8), (9, 14)])
    write_token_files(tmp_path, ["t"], [("t", TextChunk(record.text, False, True, True, record))], preprocessor)
    ids, targets, *_ = preprocessor.open(tmp_path / "t").sample(0)
    found = [(tokenizer.decode([a]), config.labels[b]) for a, b in zip(ids.tolist(), targets, strict=True) if b >= 0]
    assert found == [("@", "O"), ("saw", "O"), ("o", "B-place"), ("'", "I-place"), ("s", "I-place")]


def test_a_label_that_the_model_lacks_names_its_row(tagger, tmp_path):
    data = write_conll(tmp_path / "a.conll", [[("Ada", "B-person")], [("to", "O"), ("Oslo", "B-palce")]])
    with pytest.raises(InputError, match=r"line 3: the model has no tag for 'palce'.\n.*nearest is 'place'"):
        shoestring.load(tagger).evaluate(data)


@pytest.mark.slow
def test_a_tagger_keeps_its_tags_resumes_and_trains_on_two_processes(tagger, tmp_path):
    data = write_conll(tmp_path / "a.conll", [[*each, ("pin", "S-thing")] for each in sentences(40, seed=1)])
    settings = {"model": tagger, "lora": 2, "steps": 4, "lr": 1e-4, "threads": 1}
    whole = shoestring.train(data, out=tmp_path / "whole", **settings).out
    tags = list(json.loads((whole / "model/config.json").read_text())["id2label"].values())
    assert tags == ["O", "B-person", "I-person", "B-place", "I-place", "B-thing", "I-thing"]
    assert [each.label for each in shoestring.load(whole).predict(["Ada saw Oslo"])[0].entities] == ["person", "place"]
    shoestring.train(data, out=tmp_path / "a", **settings, stop_at=2)
    assert_same_run(shoestring.resume(tmp_path / "a").out, whole)
    assert together(2, "train", data, *flags(settings), "--out", tmp_path / "b") == [0, 0]
    assert metrics(tmp_path / "b")[-1] == pytest.approx(metrics(whole)[-1], abs=1e-3)


@pytest.mark.parametrize("lowercases", [True, False])
def test_a_tagger_that_has_only_a_vocab_txt_is_tokenized_as_in_transformers(tmp_path, lowercases):
    publish_tiny_encoder(tmp_path, transformers.AutoModelForTokenClassification)
    vocab = transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab()
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("".join(f"{name}\n" for name in sorted(vocab, key=vocab.get)))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lowercases}))
    text = "Ada's café in oslo, 北京!"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert model_tokenizer(tmp_path).encode(text) == expected
