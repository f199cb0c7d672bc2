"""Embedding models and rerankers as GGUF, beside sentence-transformers."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support import llama_cpp, prose
from support.encoders import queries_with_passages
from support.gguf_files import metadata_of
from support.hf_models import reopened
from support.tiny_models import tiny_model

import shoestring
from shoestring.models.saved import describe, locate

TEXTS = ["The cat sees a red boat.", "Where is the   bread, Señor?", "it's 12345 o'clock (naïve)"]
QUERY = TEXTS[1]
PAIRS = [(QUERY, passage) for passage in TEXTS]


def exported(model, path, quant="f32"):
    return shoestring.export_model(model, format="gguf", out=path, quant=quant).path


def wordpiece(*, lowercase=True):
    backend = tokenizers.BertWordPieceTokenizer()
    backend.train_from_iterator([prose(5000), *TEXTS], vocab_size=300, min_frequency=1, show_progress=False)
    return transformers.BertTokenizer(vocab=backend.get_vocab(), do_lower_case=lowercase)


def byte_level():
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator([prose(5000)], vocab_size=330, special_tokens=special, show_progress=False)
    model = json.loads(backend.to_str())["model"]
    return transformers.RobertaTokenizer(vocab=model["vocab"], merges=[*map(tuple, model["merges"])])


def publish(folder, family, head, tokenizer=None, pooling="mean", **changes):
    """`head` ends the name of the class."""
    stem = {"bert": "Bert", "roberta": "Roberta"}[family]
    model = tiny_model(family, "masked", getattr(transformers, stem + head), num_labels=1, **changes)
    model.save_pretrained(folder)
    (tokenizer or (wordpiece() if family == "bert" else byte_level())).save_pretrained(folder)
    if head == "Model":
        modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling")]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    return reopened(type(model), folder), transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def states(model, tokenizer):
    return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]


@torch.no_grad()
def scores(model, tokenizer):
    inputs = [tokenizer(*pair, return_tensors="pt").input_ids for pair in PAIRS]
    return [float(model(ids).logits) for ids in inputs]


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("bert", "lasttoken"), ("roberta", "cls")])
def test_llama_cpp_gives_an_embedding_models_vectors(tmp_path, family, pooling):
    found = states(*publish(tmp_path / "base", family, "Model", pooling=pooling))
    expected = [each.mean(0) if pooling == "mean" else each[0 if pooling == "cls" else -1] for each in found]
    vectors = llama_cpp.embeddings(exported(tmp_path / "base", tmp_path / "a.gguf"), TEXTS)
    np.testing.assert_allclose(vectors, torch.stack(expected), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_llama_cpp_gives_a_rerankers_scores(tmp_path, family):
    expected = scores(*publish(tmp_path / "base", family, "ForSequenceClassification", type_vocab_size=1))
    found = llama_cpp.rerank_logits(exported(tmp_path / "base", tmp_path / "a.gguf"), QUERY, TEXTS)
    np.testing.assert_allclose(found, expected, atol=2e-3)
    assert np.ptp(expected) > 0.02


@pytest.mark.parametrize(("family", "head"), [("bert", "Model"), ("roberta", "ForSequenceClassification")])
def test_a_file_is_read_as_the_encoder_that_it_was_written_from(tmp_path, family, head):
    model, tokenizer = publish(tmp_path / "base", family, head, pooling="cls", type_vocab_size=1)
    path = exported(tmp_path / "base", tmp_path / "a.gguf")
    back = shoestring.export_model(path, format="hf", out=tmp_path / "back").path
    again = getattr(transformers, f"Bert{head}").from_pretrained(back), transformers.AutoTokenizer.from_pretrained(back)
    compute = states if head == "Model" else scores
    torch.testing.assert_close(compute(*again), compute(model, tokenizer))
    assert metadata_of(exported(path, tmp_path / "b.gguf")).keys() == metadata_of(path).keys()
    if head == "Model":
        pooling = describe(path, "it")[0].pooling
        assert (pooling.mode, pooling.normalizes) == ("cls", False)


@pytest.mark.parametrize(
    ("head", "changes", "obstacle"),
    [
        ("ForSequenceClassification", {}, "token types"),
        ("Model", {"pooling": "max"}, "max pooling"),
        ("Model", {"tokenizer": "cased"}, "keeps case"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, head, changes, obstacle):
    changes = {"tokenizer": wordpiece(lowercase=False)} if "tokenizer" in changes else changes
    publish(tmp_path / "base", "bert", head, **changes)
    with pytest.raises(shoestring.InputError, match=obstacle):
        exported(tmp_path / "base", tmp_path / "a.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "head", "unit"), [("embed", "Model", "vectors"), ("rerank", "ForSequenceClassification", "scores")]
)
def test_a_run_is_compared_with_its_export_and_llama_cpp_agrees_with_it(tmp_path, objective, head, unit):
    publish(tmp_path / "base", "roberta", head, type_vocab_size=1, initializer_range=0.15)
    settings = {"model": tmp_path / "base", "objective": objective, "lora": 4, "steps": 3, "lr": 0.01}
    run = shoestring.train(queries_with_passages(24), out=tmp_path / "run", **settings).out
    whole = shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf")
    assert (whole.quant, whole.fidelity.unit, whole.fidelity.share) == ("f16", unit, 1)
    assert shoestring.export_model(run, format="gguf", out=tmp_path / "b.gguf", quant="q4_0").fidelity.share < 1
    if objective == "embed":
        ours = np.array([each.embedding for each in shoestring.load(run).predict(TEXTS)])
        assert cosines(llama_cpp.embeddings(whole.path, TEXTS), ours).min() > 0.999
    else:
        logits = llama_cpp.rerank_logits(whole.path, QUERY, TEXTS)
        ours = [each.score for each in shoestring.load(run).predict(PAIRS)]
        np.testing.assert_allclose(1 / (1 + np.exp(-logits)), ours, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_llama_cpp_gives_the_vectors_of_sentence_transformers(tmp_path, name):
    from sentence_transformers import SentenceTransformer

    name = f"sentence-transformers/{name}"
    texts = [*TEXTS, prose(400), "Wo ist die Bäckerei? 面包店在哪里 ﬁn", "Où est la boulangerie ?"]
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    path = shoestring.export_model(name, format="gguf", out=tmp_path / "a.gguf").path
    found = cosines(llama_cpp.embeddings(path, texts), expected)
    assert found.min() > 0.999
    assert describe(path, "it")[1].encode_all(texts) == describe(locate(name), "it")[1].encode_all(texts)
