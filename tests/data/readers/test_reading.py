import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import prose, scan

from shoestring import InputError
from shoestring.data.readers import reading as readers

TEXT = "Le cœur a ses raisons, que la raison ne connaît point.\n\n“C’est déjà l’été”, dit-elle.\n" * 300


def documents(*paths, held_out=None, **options):
    found = []
    for piece in scan(*paths, hold_out=held_out is not None, **options).pieces():
        if piece.held_out == bool(held_out):
            found += [""] * piece.starts
            found[-1] += piece.text
    return found


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, caplog, encoding, newline):
    saved = write(tmp_path / "saved.txt", TEXT.replace("\n", newline).encode(encoding))
    assert documents(saved) == [TEXT]
    assert scan(saved).fingerprint == scan(write(tmp_path / "clean.txt", TEXT)).fingerprint
    assert ("reading it as cp1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1251", "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n"),
        ("cp932", "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n"),
    ],
)
def test_other_code_pages_are_guessed(tmp_path, encoding, line):
    assert documents(write(tmp_path / "a.txt", (line * 20).encode(encoding))) == [line * 20]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"text": "one"}\r\n\r\n{"text": "two\\nlines"}\r\n'),
        ("a.jsonl", '{"text":"one","id":1}\n{"Text":"two\\nlines","id":"x","m":[0,"y"]}'),
        ("a.jsonl", json.dumps([{"text": "one"}, {"text": "two\nlines"}], indent=2)),
        ("a.json", '{"text": "one"}\n{"text": " "}\n{"text": null}\n{"text": "two\\nlines"}\n'),
        ("a.txt", '{"text": "one"}\n{"text": "two\\nlines"}\n'),
    ],
)
def test_records_are_read_by_their_content(tmp_path, name, content):
    assert documents(write(tmp_path / name, content)) == ["one", "two\nlines"]


def test_text_that_only_looks_like_json_stays_text(tmp_path):
    assert documents(write(tmp_path / "a.txt", "{ a block }\nof prose")) == ["{ a block }\nof prose"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.txt", bytes(range(256)), "is binary"),
        ("a.txt", "é è\nà ü\n".encode() + b"cut \xc3\n", "line 3: the file is UTF-8"),
        ("a.csv", "x,y\n1,2\n", "has no columns"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n{"text": "c"}\n', "line 3: the record is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"x": "b", "y": "c"}\n', "line 2: the record has only the keys x, y"),
        ("a.jsonl", '{"text": 7}\n', 'line 1: "text" is not a string'),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: the text holds half of a surrogate"),
        ("a.json", '[{"text": "a"},\n', "line 2: the record is not valid JSON"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"text": "' + "a" * 9_000_000 + '"}', "longer than 8,388,608"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        scan(write(tmp_path / name, content))


def test_a_folder_gives_its_text_and_names_what_it_skips(tmp_path, caplog, trained):
    for name, content in {
        "b.txt": "second",
        "a/deep.md": "first",
        "c.jsonl": '{"text": "third"}',
        "photo.png": b"\x89PNG\0\0",
        "package.json": '{"name": "x"}',
        "~$draft.txt": "lock",
        ".git/config": "hidden",
        "cache/CACHEDIR.TAG": "Signature",
    }.items():
        write(tmp_path / name, content)
    (tmp_path / "run").symlink_to(trained)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    with caplog.at_level(logging.INFO, "shoestring"):
        assert documents(tmp_path) == ["first", "second", "third"]
    for skipped in ("photo.png", "package.json", "~$draft.txt", ".git", "cache", "run", "loop"):
        assert f"/{skipped}" in caplog.text
    assert documents(tmp_path / "*.txt") == ["second"]


def test_validation_takes_a_share_of_every_source_and_nothing_is_lost(tmp_path):
    long, short = prose(60_000), prose(900, seed=1)
    lines = [f"record {number}" for number in range(3)]
    records = write(tmp_path / "c.jsonl", "\n".join(json.dumps({"text": line}) for line in lines))
    paths = (write(tmp_path / "a.txt", long), write(tmp_path / "b.txt", short), records)
    train, val = documents(*paths, held_out=False), documents(*paths, held_out=True)
    assert [train[0] + val[0], train[1] + val[1]] == [long, short]
    assert len(val[0]) == pytest.approx(3000, abs=64)
    assert val[2:]
    assert sorted(train[2:] + val[2:]) == lines


def test_a_repeated_record_is_never_on_both_sides(tmp_path):
    path = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"text": f"question {n % 500}"}) for n in range(1500)))
    train, val = set(documents(path, held_out=False)), set(documents(path, held_out=True))
    assert 10 < len(val) < 50
    assert not train & val


@given(st.lists(st.text("ab \né", max_size=40)))
def test_pieces_are_bounded_and_join_to_the_text(monkeypatch, chunks):
    monkeypatch.setattr(readers, "PIECE", 7)
    pieces = list(readers.pieces(chunks))
    assert "".join(pieces) == "".join(chunks)
    assert all(0 < len(piece) <= 7 for piece in pieces)
