"""Embedding models and rerankers, against sentence-transformers and scikit-learn."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sklearn.metrics import ndcg_score
from support import KILLED, assert_same_run, flags, forked, metrics, slowly, started_engine, stored
from support.encoders import labelled_texts, publish_embedder, publish_tiny_encoder, queries_with_passages, write_jsonl
from support.launching import together

import shoestring
from shoestring import InputError
from shoestring.data.keyword_search import KeywordSearch
from shoestring.data.readers.records import Query
from shoestring.data.sampling.batches import COMPANIONS, Batch
from shoestring.data.sampling.queries import Draw, Text, key_of
from shoestring.data.sampling.token_files import write_token_files
from shoestring.data.scan import Part, TextChunk
from shoestring.models.build import build_model
from shoestring.models.saved import describe
from shoestring.objectives.contrastive import Contrastive, contrastive_losses
from shoestring.objectives.pointwise import BinaryCrossEntropy
from shoestring.planning.cost_model import Choice
from shoestring.planning.plan import Job
from shoestring.settings.run_config import OptimizerConfig
from shoestring.settings.schema import Settings
from shoestring.tasks import task_named
from shoestring.tasks.heads.metrics import ranking_of
from shoestring.tasks.task import Tokenization

PROMPTS = {"query": "find: ", "document": "doc: "}
TEXTS = ["where is my card?", "Zebra 42, lost!", "box " * 70]  # the last is cut
QUERIES = ["my card", "lost the parcel box", "help with password", "train"]
PASSAGES = ["ada went to paris.", "the courier saw oslo", "code 7", "a seat in the station is new"]
FAST = {"lr": 0.003, "steps": 40, "batch": 8}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return folder, publish_embedder(folder, prompts=PROMPTS)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    auto = transformers.AutoModelForSequenceClassification
    return folder, publish_tiny_encoder(folder, auto, num_labels=1, noise=0.2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "queries.jsonl", queries_with_passages(120))


@pytest.fixture(scope="module")
def tuned(embedder, data, tmp_path_factory):
    return shoestring.train(data, model=embedder[0], out=tmp_path_factory.mktemp("tuned") / "run", **FAST).out


def vectors(model, texts, **options):
    with shoestring.load(model) as loaded:
        return np.array([each.embedding for each in loaded.predict(texts, **options)])


def tokenization_of(folder, **settings):
    config, tokenizer = describe(folder, "")
    return Tokenization(tokenizer, Settings(**settings), 48, config)


def assert_gradients(folder, objective, batch, loss, named, tmp_path):
    """In one micro-batch, and in many that are recomputed from disk."""
    loss.backward()
    job = Job(build_model(describe(folder, "")[0]), OptimizerConfig("adamw"), len(batch), 32, objective=objective)
    for plan in ({"micro_batch": len(batch)}, {"micro_batch": 1, "choice": Choice(5, 0, 0), "resident": 0}):
        engine = started_engine(job, tmp_path / "scratch", **plan)
        for weight in job.model.weights:
            engine.store.put(weight.spec.name, named[weight.spec.name].detach().clone())
        assert engine.gradients(batch).loss == pytest.approx(loss.item(), rel=1e-4)
        expected = {f"{weight.spec.name}@gradient": named[weight.spec.name].grad for weight in job.model.weights}
        found = stored(engine.store, [weight.gradient for weight in job.model.weights])
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=3e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls", "normalizes": False, "default_prompt_name": "query"},
        {"include_prompt": False},
        *slowly({"pooling": "max"}, {"pooling": "lasttoken"}, {"family": "roberta"}, {"family": "mpnet"}),
    ],
    ids=str,
)
def test_vectors_are_those_of_sentence_transformers_before_and_after_tuning(tmp_path, data, options):
    publish_embedder(tmp_path / "base", prompts=PROMPTS, **options)
    run = shoestring.train(data, model=tmp_path / "base", out=tmp_path / "run", steps=2, lr=0.01, eval_every=0).out
    for ours, folder in ((tmp_path / "base",) * 2, (run, run / "model")):
        theirs = SentenceTransformer(str(folder), device="cpu")
        for name, encode in (
            (None, theirs.encode),
            ("query", theirs.encode_query),
            ("passage", theirs.encode_document),
        ):
            np.testing.assert_allclose(vectors(ours, TEXTS, prompt_name=name), encode(TEXTS), atol=2e-5)
    assert np.abs(vectors(run, TEXTS) - vectors(tmp_path / "base", TEXTS)).max() > 0.01


@pytest.mark.parametrize("family", ["bert", *slowly("xlm-roberta", "modernbert")])
def test_a_plain_encoder_becomes_an_embedding_model_with_lora(command, tmp_path, data, family):
    ids = dict.fromkeys(("cls_token_id", "sep_token_id", "bos_token_id", "eos_token_id"), 2)
    publish_tiny_encoder(tmp_path / "base", transformers.AutoModelForMaskedLM, family, **ids)
    options = ["--lora", 4, "--steps", 3, "--lr", 0.01, "--query-prompt", "q: ", "--out", tmp_path / "run"]
    code, _, said = command("train", data, "--model", tmp_path / "base", *options)
    assert (code, "The data has queries and their passages, so the objective is embed." in said) == (0, True)
    exported = shoestring.export_model(tmp_path / "run", format="hf", out=tmp_path / "hf").path
    expected = SentenceTransformer(str(exported), device="cpu").encode(TEXTS, prompt="q: ")
    np.testing.assert_allclose(vectors(tmp_path / "run", TEXTS, prompt_name="query"), expected, atol=2e-5)
    np.testing.assert_allclose(vectors(exported, TEXTS, prompt_name="query"), expected, atol=2e-5)


@pytest.mark.parametrize("is_scored", [False, True], ids=["in-batch negatives", "scored pairs"])
def test_the_loss_and_gradients_are_sentence_transformers_in_any_micro_batch(embedder, tmp_path, is_scored):
    folder, model = embedder
    encoder = task_named("embed").encoder(tokenization_of(folder))
    scores = [0.1, 0.9, 0.5, 0.5]
    wrong = [f"new {query} in lima" for query in QUERIES]
    samples = []
    for query, passage, negative, score in zip(QUERIES, PASSAGES, wrong, scores, strict=True):
        texts = Text(passage, key_of(passage)), [Text(negative, key_of(negative))]
        draw = Draw(Query.of(query, [passage]), *texts, np.array([key_of(passage)]), score if is_scored else None)
        samples += encoder.samples(draw)
    columns = [
        ["find: " + text for text in QUERIES],
        *(["doc: " + text for text in each] for each in (PASSAGES, wrong)),
    ]
    features = [model.preprocess(column) for column in columns]
    model.zero_grad()
    if is_scored:
        loss = losses.CoSENTLoss(model)(features[:2], torch.tensor(scores))
    else:
        loss = losses.MultipleNegativesRankingLoss(model)(features, None)
    named = {f"bert.{name}": value for name, value in model.transformers_model.named_parameters()}
    assert_gradients(folder, Contrastive(12, 4), Batch(samples), loss, named, tmp_path)


def test_two_right_passages_are_not_each_others_negatives():
    logits = torch.tensor([[3.0, 9.0, 1.0]])
    is_right = torch.tensor([[True, True, False]])
    expected = (math.log(1 + math.exp(1 - 3)) + math.log(1 + math.exp(1 - 9))) / 2
    assert contrastive_losses(logits, is_right, ~is_right).item() == pytest.approx(expected)


def test_hard_negatives_are_near_the_query_and_never_known_to_be_right(embedder, tmp_path):
    records = [Query.of("lost card", ["card lost, the first answer"]), Query.of("Lost  card", ["lost card, a second"])]
    records += [Query.of(f"q{n}", [f"card {'box ' * n}"]) for n in range(12)]
    records += [Query.of(f"far{n}", [f"train {n}"]) for n in range(30)]
    preprocessor = task_named("embed").preprocessor(Part(True), tokenization_of(embedder[0], negatives=2))
    pieces = (("q", TextChunk(record.text, False, True, True, record)) for record in records)
    write_token_files(tmp_path, ["q"], pieces, preprocessor)
    file = preprocessor.open(tmp_path / "q")
    samples = [file.sample(0, key) for key in range(40)]
    assert set(samples[0].extras["relevant"]) == {key_of(record.positives[0]) for record in records[:2]}
    drawn = {each.extras["key"] for sample in samples for each in sample.extras[COMPANIONS][1:]}
    assert drawn == {key_of(record.positives[0]) for record in records[3:13]}  # but for the very nearest


def test_keyword_search_is_bm25():
    found = KeywordSearch(["a b b", "b c", "d"]).scores("B, c? e")
    idf = {"b": math.log(1 + 1.5 / 2.5), "c": math.log(1 + 2.5 / 1.5)}
    first = idf["b"] * 2 * 2.2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2))
    np.testing.assert_allclose(found, [first, idf["b"] + idf["c"], 0], rtol=1e-6)
    assert KeywordSearch(["我的银行卡丢了", "包裹还没有到"]).scores("包裹在哪里").argmax() == 1


def test_ndcg_is_scikit_learns_and_a_tie_is_a_miss():
    chance = np.random.default_rng(0)
    for count in (1, 3, 14):
        logits = chance.normal(size=25)
        is_relevant = np.arange(25) < count
        assert ranking_of(logits, is_relevant).ndcg_at_10 == pytest.approx(ndcg_score([is_relevant], [logits], k=10))
    assert ranking_of(np.zeros(4), np.arange(4) == 0)[:2] == (1, 4)


def test_a_run_ends_with_held_out_scores_and_ships_the_best(tuned):
    comparison = json.loads((tuned / "comparison.json").read_text())
    assert comparison["is_held_out"]
    assert comparison["after"]["recall_at_1"] > 0.9
    assert max(comparison["before"]["recall_at_1"], comparison["keyword"]["recall_at_1"]) < 0.6
    right = [answer["after"] == answer["expected"] for answer in comparison["answers"]]
    assert np.mean(right) == comparison["after"]["recall_at_1"] == comparison["scores"]["unseen"]


def test_a_run_that_makes_search_worse_says_so(command, tuned, tmp_path):
    rows = queries_with_passages(40)
    wrong = [row | {"passage": other["passage"]} for row, other in zip(rows, rows[1:] + rows[:1], strict=True)]
    val = write_jsonl(tmp_path / "val.jsonl", queries_with_passages(20, seed=1))
    options = ["--val", val, "--model", tuned / "model", *flags(FAST), "--out", tmp_path / "run"]
    code, _, said = command("train", write_jsonl(tmp_path / "wrong.jsonl", wrong), *options)
    assert (code, "The run made the model worse" in said) == (0, True)


def test_eval_and_predict_search_as_the_vectors_do(command, embedder, tmp_path):
    folder, model = embedder
    known = labelled_texts(40)
    asked = labelled_texts(12, seed=1)
    files = [write_jsonl(tmp_path / name, rows) for name, rows in (("known.jsonl", known), ("asked.jsonl", asked))]
    queries, passages = (model.encode_query([row["text"] for row in rows]) for rows in (asked, known))
    cosines = queries @ passages.T
    is_right = np.array([[row["label"] == other["label"] for other in known] for row in asked])
    ranks = 1 + np.take_along_axis(is_right, np.argsort(-cosines), 1).argmax(1)
    scores = json.loads(command("eval", folder, files[1], "--passages", files[0], "--json")[1])
    expected = {"recall_at_1": (ranks == 1).mean(), "mrr": (1 / ranks).mean()}
    expected["ndcg_at_10"] = ndcg_score(is_right, cosines, k=10)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)

    lines = command("predict", folder, files[1], "--passages", files[0], "--top", 2, "--jsonl")[1].splitlines()
    for line, row, own in zip(map(json.loads, lines), asked, cosines, strict=True):
        best = own.argmax()
        first = known[best] | {"place": f"{files[0]}, line {best + 1}", "score": pytest.approx(own[best], abs=1e-5)}
        assert (line["text"], len(line["passages"]), line["passages"][0]) == (row["text"], 2, first)


def test_a_rerankers_gradients_are_transformers_with_token_types(reranker, tmp_path):
    folder, model = reranker
    encoder = task_named("rerank").encoder(tokenization_of(folder))
    wrong = [Text(text, 0) for text in PASSAGES[1:]]
    batch = Batch(encoder.samples(Draw(Query.of(QUERIES[0], PASSAGES[:1]), Text(PASSAGES[0], 1), wrong, None, None)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = model(**tokenizer(QUERIES[:1] * 4, PASSAGES, padding=True, return_tensors="pt")).logits[:, 0]
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3))(logits, torch.tensor([1.0, 0, 0, 0]))
    assert_gradients(folder, BinaryCrossEntropy(), batch, loss, dict(model.named_parameters()), tmp_path)


@pytest.mark.parametrize(
    ("family", "activation"),
    [("bert", "linear.Identity"), *slowly(("bert", None), ("electra", None), ("roberta", None))],
)
def test_a_tuned_rerankers_scores_are_cross_encoders(command, data, tmp_path, family, activation):
    stated = {"sbert_ce_default_activation_function": f"torch.nn.modules.{activation}"} if activation else {}
    auto = transformers.AutoModelForSequenceClassification
    publish_tiny_encoder(tmp_path / "base", auto, family, num_labels=1, noise=0.2, **stated)
    code, _, said = command("train", data, "--model", tmp_path / "base", "--steps", 2, "--out", tmp_path / "run")
    assert (code, "The model is a reranker, so the objective is rerank." in said) == (0, True)
    pairs = [*zip(QUERIES, PASSAGES, strict=True), ("my card", "box " * 90), ("pin " * 50, "box " * 50)]
    theirs = CrossEncoder(str(tmp_path / "run/model"), device="cpu")
    assert isinstance(theirs.activation_fn, torch.nn.Identity if activation else torch.nn.Sigmoid)
    with shoestring.load(tmp_path / "run") as model:
        np.testing.assert_allclose([each.score for each in model.predict(pairs)], theirs.predict(pairs), atol=2e-5)
        (found,) = model.predict(QUERIES[:1], passages=PASSAGES, top=3)
        assert [each.text for each in found.passages] == [
            PASSAGES[each["corpus_id"]] for each in theirs.rank(QUERIES[0], PASSAGES, top_k=3)
        ]
        with pytest.raises(InputError, match="text 1: the query has no passage"):
            model.predict(QUERIES)


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "rows"), [("embed", "labelled"), ("embed", "scored"), ("rerank", "scored")])
def test_labelled_texts_and_scored_pairs_are_learned(tmp_path, objective, rows):
    publish_tiny_encoder(tmp_path / "base", transformers.AutoModelForMaskedLM)
    records = labelled_texts(200)
    if rows == "scored":  # from 1 to 5, by the passage
        records = queries_with_passages(200)
        records = [row | {"score": 5 if row["passage"] < "b" else 1} for row in records]
    settings = {"model": tmp_path / "base", "objective": objective, "lr": 0.003, "steps": 100, "batch": 8}
    run = shoestring.train(write_jsonl(tmp_path / "a.jsonl", records), out=tmp_path / "run", **settings).out
    losses = [row["loss"] for row in metrics(run) if "loss" in row]
    assert np.mean(losses[-20:]) < 0.7 * np.mean(losses[:20])
    assert metrics(run)[-1]["val_score"] > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["embed", "rerank"])
def test_kills_the_disk_and_a_second_process_change_nothing(embedder, data, tmp_path, objective):
    settings = {"model": embedder[0], "objective": objective, "lr": 0.001, "steps": 6, "batch": 6, "micro_batch": 2}
    settings |= {"save_every": 2, "precision": "fp32", "threads": 1}
    whole = shoestring.train(data, out=tmp_path / "whole", **settings).out
    arguments = ["train", data, *flags(settings), "--out", tmp_path / "killed"]
    (process := forked(arguments, on_disk=True, die_at=45)).join()
    assert process.exitcode == KILLED
    assert_same_run(shoestring.resume(tmp_path / "killed").out, whole)
    assert together(2, "train", data, *flags(settings), "--out", tmp_path / "two") == [0, 0]
    losses = [[row["loss"] for row in metrics(run) if "loss" in row] for run in (tmp_path / "two", whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"query": "a", "passage": "b"}, {"query": "c", "passage": " "}], "line 2: the query has no passage"),
        ([{"query": "a", "passage": "b", "score": "high"}], "line 1: the score \"score\" is 'high'"),
        ([{"query": "a", "passage": "b"}, {"query": "c", "passage": "b"}], "every row has the same passage"),
        ([{"query": "a", "passage": "b"}, {"text": "c", "label": "d"}], "labelled texts .*line 2"),
        ([{"text": "Only a text."}], "line 1: the record has only the keys text.\nA query needs its passage"),
    ],
)
def test_bad_search_data_is_named(embedder, tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        shoestring.train(write_jsonl(tmp_path / "a.jsonl", rows), model=embedder[0], out=tmp_path / "run")


def test_a_module_that_is_not_implemented_is_refused(tmp_path):
    publish_tiny_encoder(tmp_path)
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling", "Dense")]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match="has a Dense module"):
        shoestring.load(tmp_path)
