"""Entities and queries, as people and their tools write them."""

import json

import pytest

from shoestring import InputError
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.sources import find_sources
from shoestring.data.scan import DatasetScan
from shoestring.settings.schema import Settings
from shoestring.tasks import recognised_task

TEXT = "Ada Byron saw Oslo"
SPANS = [[0, 9, "PER"], [14, 18, "LOC"]]
NAMED = [{"start": start, "end": end, "label": label} for start, end, label in SPANS]
STUDIO = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in SPANS]
RESULT = [{"type": "labels", "value": value} for value in STUDIO]
TOKENS = {"tokens": TEXT.split(), "ner_tags": ["B-PER", "I-PER", "O", "B-LOC"]}
ENTITIES = {
    "conll": ("a.conll", "Ada\tB-PER\nByron\tI-PER\nsaw\tO\nOslo\tB-LOC"),
    "conll-2003": ("a.txt", "-DOCSTART- -X- O O\n\nAda NNP I-PER\nByron NNP I-PER\nsaw VBD O\nOslo NNP I-LOC\n\n\n"),
    "bioes": ("a.tsv", "word\ttag\r\n# id = 1\r\nAda\tB-PER\r\nByron\tE-PER\r\nsaw\tO\t\r\nOslo\tS-LOC\r\n\t\r\n"),
    "tokens": ("a.jsonl", TOKENS),
    "tokens in cells": ("a.csv", "tokens,tags\n\"['Ada', 'Byron', 'saw', 'Oslo']\",B-PER L-PER O U-LOC\n"),
    "doccano": ("a.jsonl", {"id": 1, "text": TEXT, "label": SPANS[::-1], "Comments": []}),
    "doccano with relations": (
        "a.jsonl",
        {"text": TEXT, "entities": [{"start_offset": a, "end_offset": b, "label": c} for a, b, c in SPANS]},
    ),
    "label studio": (
        "a.json",
        [
            {"data": {"review": TEXT}, "annotations": [{"result": [], "was_cancelled": True}, {"result": RESULT}]},
            {"data": {"review": "Not done yet"}, "annotations": []},
        ],
    ),
    "label studio, one task": ("a.json", {"annotations": [{"result": RESULT}], "data": {"text": TEXT}}),
    "label studio, short": ("a.json", [{"text": TEXT, "label": STUDIO, "annotation_id": 1}]),
    "label studio, csv": ("a.csv", f"""label,text\n"{json.dumps(STUDIO).replace('"', '""')}",{TEXT}\n"""),
    "spacy": ("a.json", [[TEXT, {"entities": SPANS}]]),
    "spacy, a line each": ("a.jsonl", [TEXT, {"entities": SPANS}]),
    "spacy, annotator": ("a.json", {"classes": ["PER", "LOC"], "annotations": [[TEXT, {"entities": SPANS}], None]}),
    "spacy, a doc": ("a.jsonl", {"text": TEXT, "ents": NAMED, "tokens": [{"id": 0, "start": 0, "end": 3}]}),
    "prodigy": ("a.jsonl", {"text": TEXT, "spans": NAMED, "tokens": [{"text": "Ada"}], "answer": "accept"}),
    "spaces and half a word": ("a.jsonl", {"text": TEXT, "entities": [[0, 10, "PER"], [14, 17, "LOC"]]}),
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return str(tmp_path / name)

    return write


def records(path, kind, **settings):
    reading = ReaderOptions.of(Settings(**settings), kind)
    return list(DatasetScan(find_sources([path]), reading, lambda *_: None).documents())


def task_of(path, head=None):
    task = recognised_task(Settings(data=(path,)), head)
    return task and task.name


@pytest.mark.parametrize("tool", ENTITIES)
def test_each_tools_entities_are_recognised_and_read_alike(write, tool):
    path = write(*ENTITIES[tool])
    assert [(each.text, list(map(list, each.entities))) for each in records(path, "tagged")] == [(TEXT, SPANS)]
    assert task_of(path) == "tag"


def test_tags_that_parquet_holds_as_numbers_have_their_names(tmp_path):
    import pyarrow
    import pyarrow.parquet

    features = {"ner_tags": {"feature": {"names": ["O", "B-PER", "I-PER", "B-LOC"], "_type": "ClassLabel"}}}
    table = pyarrow.table({"tokens": [TEXT.split()], "ner_tags": [[1, 2, 0, 3]]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert list(map(list, records(str(tmp_path / "a.parquet"), "tagged")[0].entities)) == SPANS


@pytest.mark.parametrize(
    "span", [[6, 10, "LOC"], [8, 12, "LOC"], {"start": 8, "end": 12, "text": "Oslo", "label": "LOC"}]
)
def test_offsets_that_count_an_emoji_twice_are_noticed(write, span):
    (record,) = records(write("a.jsonl", {"text": "😀😀 in Oslo today", "entities": [span]}), "tagged")
    assert record.entities == ((6, 10, "LOC"),)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "Ada\tB-PER\n\nsaw\tO\nOslo\tLOC\n", "line 4: 'LOC' is not a tag"),
        ("a.conll", "Ada\tB-PER\nsaw\n", "line 2: 'saw' has no tag"),
        ("a.jsonl", TOKENS | {"ner_tags": [1, 2, 0, 3]}, "line 1: '1' is not a tag"),
        ("a.jsonl", TOKENS | {"ner_tags": ["O"]}, "line 1: the record has 4 words and 1 tags"),
        ("a.json", [[TEXT, {"entities": []}], [TEXT, {"entities": [[14, 19, "LOC"]]}]], "record 2: .* is outside"),
        ("a.jsonl", {"text": TEXT, "entities": [[3, 3, "PER"]]}, "line 1: .* is empty"),
        ("a.jsonl", {"text": TEXT, "entities": [[0, 9, "PER"], [4, 9, "X"]]}, "line 1: .*'Byron' .X. overlap"),
        (
            "a.jsonl",
            {"text": TEXT, "entities": [STUDIO[1] | {"start": 13, "end": 17}]},
            "covers ' Osl', and not 'Oslo'",
        ),
        ("a.jsonl", {"text": TEXT, "entities": [["0", 3, "PER"]]}, "line 1: .* no whole numbers"),
    ],
)
def test_bad_entities_name_their_row(write, name, content, message):
    with pytest.raises(InputError, match=message):
        records(write(name, content), "tagged")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Question": "q", "Answer": "p", "label": "billing"}, {}),
        ({"question": "q", "context": "p", "answers": {"text": ["a"]}}, {}),
        ({"prompt": "q", "completion": "a", "source": "p", "written_by": "m"}, {}),
        ({"prompt": "q", "completion": "p", "source": None}, {}),
        ({"query": "q", "passage": "p", "source": "web"}, {}),
        ({"anchor": "q", "positive": "p", "negative_1": "n", "negative_2": "m"}, {"negatives": ("n", "m")}),
        ({"query": "q", "pos": ["p", "r"], "neg": [{"text": "n"}]}, {"positives": ("p", "r"), "negatives": ("n",)}),
        ({"prompt": "q", "chosen": "p", "rejected": "n"}, {"negatives": ("n",)}),
        ({"query": "q", "document": "p", "label": False}, {"score": 0}),
        ({"sentence1": "q", "sentence2": "p", "score": "3.5"}, {"score": 3.5, "is_symmetric": True}),
        ({"query": "q", "passage": '{"a": [1]}'}, {"positives": ('{"a": [1]}',)}),
    ],
    ids=str,
)
def test_the_layouts_of_search_data(write, row, expected):
    (record,) = records(write("a.jsonl", row), "queries")
    assert record.fields() == {"query": "q", "positives": ("p",), "is_symmetric": False} | expected


def test_named_columns_and_unanswered_questions(write):
    path = write("a.csv", "Frage,Antwort,Falsch,unanswered\nq,p,n,\nr,Sorry.,,true\n")
    (record,) = records(path, "queries", columns="query=Frage,passage=Antwort,negative=Falsch")
    assert (record.query, record.positives, record.negatives) == ("q", ("p",), ("n",))


@pytest.mark.parametrize(
    ("row", "alone", "with_an_encoder", "with_an_embedder"),
    [
        ({"text": "a", "label": "b"}, "classify", "classify", None),
        ({"text": "a", "labels": ["b", "c"]}, "classify", "classify", None),
        ({"premise": "a", "hypothesis": "b", "label": 2}, "classify", "classify", None),
        ({"prompt": "a", "completion": "lost card", "source": None}, "classify", "classify", None),
        ({"sentence1": "a", "sentence2": "b", "score": 2}, "embed", "embed", None),
        ({"question": "a", "answer": "b"}, None, "embed", None),
        ({"prompt": "a", "completion": "b", "source": "c"}, None, "embed", None),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "dpo", "embed", None),
        (TOKENS, "tag", "tag", "tag"),
        ({"text": "a"}, None, None, None),
    ],
    ids=str,
)
def test_the_task_follows_from_the_data_and_the_model(write, row, alone, with_an_encoder, with_an_embedder):
    path = write("a.jsonl", row)
    assert [task_of(path, head) for head in (None, "masked_lm", "embedding")] == [
        alone,
        with_an_encoder,
        with_an_embedder,
    ]
