"""`predict` hands back every row and value, in flat memory, and loses nothing to another writer or a full disk."""

import csv
import datetime
import decimal
import io
import json
import re
import shlex
import sys
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from support import TINY, prose, weigh
from support.published import publish

import shoestring
from shoestring.inference.predict import tables
from shoestring.inference.predict.journal import Journal

CASES = Path(__file__).parents[1] / "fixtures/cases"
SHORT = ["--max-tokens", 2]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("writer"))
    return folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    data = tmp_path_factory.mktemp("classifier") / "a.csv"
    data.write_text("text,label\n" + "".join(f"{prose(20, n)},{'ab'[n % 2]}\n" for n in range(8)))
    settings = TINY | {"model": "encoder-small", "kv_heads": 4, "steps": 1, "tokenizer": "bytes"}
    return shoestring.train(data, out=data.with_name("run"), objective="classify", **settings).out


@pytest.fixture(params=["writer", "classifier"])
def model(request):
    """With the flags that keep it quick."""
    return [request.getfixturevalue(request.param), *(SHORT if request.param == "writer" else [])]


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def lines(path, *texts):
    path.write_text("".join(text + "\n" for text in texts), encoding="utf-8")
    return path


def printed(command, *arguments):
    code, out, said = command("predict", *arguments, "--jsonl")
    assert code == 0, said
    return [json.loads(line) for line in out.splitlines()]


def test_a_classifier_keeps_ids_and_the_row_without_text(command, classifier):
    rows = printed(command, classifier, CASES / "classifier-predict-ids-and-gap.csv")
    assert [list(row) for row in rows] == [["ticket_id", "text", "label", "confidence"]] * 3
    assert [(row["ticket_id"], row["label"] is None) for row in rows] == [("T-1", False), ("T-2", True), ("T-3", False)]
    alone = shoestring.load(classifier).predict(["Charged two times"])[0]
    assert (rows[2]["label"], rows[2]["confidence"]) == (alone.label, pytest.approx(alone.confidence))


def test_every_cell_of_a_csv_file_comes_back(command, model, tmp_path):
    given = [
        ["note", "", "text", "note", "label", "prediction", ""],
        ["a", "b", "Why?", "c\r\nd", "007", "-1e-5", "last"],
        ["", "", "", "", "", "", ""],
        ["note", "", "text", "note", "label", "prediction", ""],
        [" é ", "1234567890123456789", "How\r\nso?", "NA", "1.50", '"', ""],
    ]
    with (tmp_path / "a.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(given)
    assert command("predict", *model, tmp_path / "a.csv", "--out", tmp_path / "out.csv")[0] == 0
    found = table(tmp_path / "out.csv")
    assert [row[:7] for row in found] == given
    assert found[0][7] in ("predicted_label", "prediction_2")
    assert [bool(row[7]) for row in found[1:]] == [True, False, False, True]
    first = printed(command, *model, tmp_path / "a.csv")[0]
    assert list(first.items())[:7] == list(zip([*given[0][:3], "note_2", *given[0][4:6], "_2"], given[1], strict=True))


def test_an_empty_line_of_a_single_column_is_a_row(command, classifier, tmp_path):
    rows = printed(command, classifier, lines(tmp_path / "a.csv", "text", "one", "", "two", ""))
    assert [row["text"] for row in rows] == ["one", None, "two"]


def test_a_workbooks_values_keep_their_digits_types_and_formats(command, model, tmp_path):
    cells = [
        (3.14159, "0.0"),
        (1.5e-7, "0.00E+00"),
        ("#N/A", "General"),
        (7, "000"),
        (0.255, "0%"),
        (datetime.datetime(2024, 2, 1), "dd.mm.yyyy"),
        (datetime.timedelta(hours=30), "[h]:mm"),
        (True, "General"),
        ("1234567890123456789", "General"),
    ]
    book = openpyxl.Workbook()
    book.active.append(["Tickets"])
    book.active.append(["text", *["x"] * (len(cells) - 1)])
    book.active.append(["Why?", *(value for value, _ in cells)])
    for cell, (_, number_format) in zip(book.active[3][1:], cells, strict=True):
        cell.number_format = number_format
    book.active["A5"] = "After a gap"
    book.active["A9"].number_format = "0.0"
    book.save(tmp_path / "a.xlsx")
    for name in ("out.xlsx", "out.csv"):
        assert command("predict", *model, tmp_path / "a.xlsx", "--out", tmp_path / name)[0] == 0
    header, first, gap, last = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [cell.value for cell in header[:10]] == ["text", *["x"] * 8, None]
    assert [(cell.value, cell.number_format) for cell in first[1:10]] == cells
    assert (first[3].data_type, {cell.value for cell in gap}, last[0].value) == ("e", {None}, "After a gap")
    as_text = ["3.14159", "1.5e-07", "#N/A", "007", "0.255", "2024-02-01", "1 day, 6:00:00", "true", cells[-1][0]]
    assert table(tmp_path / "out.csv")[1][1:10] == as_text


def test_numbers_in_json_and_parquet_keep_every_digit(command, classifier, tmp_path):
    records = [
        '{"id": 1234567890123456789, "text": "a", "x": 0.30000000000000004, "y": 0.12345678901234567890, "z": [1.50]',
        '{"id": 1234567890123456788, "text": "b", "x": 12, "y": 1e999, "z": null',
    ]
    data = lines(tmp_path / "a.jsonl", *(record + "}" for record in records))
    written = command("predict", classifier, data, "--jsonl")[1].splitlines()
    assert [line.partition(', "label"')[0] for line in written] == records
    columns = {"id": [2**62 + 1], "text": ["c"], "x": [decimal.Decimal("1.10")]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert command("predict", classifier, data, tmp_path / "a.parquet", "--out", tmp_path / "out.xlsx")[0] == 0
    rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows(min_row=2, max_col=5, values_only=True)
    assert list(rows) == [
        ("1234567890123456789", "a", 0.1 + 0.2, "0.12345678901234567890", "[1.50]"),
        ("1234567890123456788", "b", 12, "1e999", None),
        (str(2**62 + 1), "c", 1.1, None, None),
    ]


def test_half_a_surrogate_pair_is_refused_in_a_text_and_carried_elsewhere(command, model, tmp_path):
    data = lines(tmp_path / "a.jsonl", r'{"text": "Why?", "k\ud83d": "a\ud83d"}', r'{"text": "Cut \ud83d"}')
    code, _, said = command("predict", *model, data)
    assert (code, "line 2: the text holds half of a surrogate pair" in said, "--skip-bad" in said) == (2, True, True)
    for name in ("out.csv", "out.xlsx", "out.jsonl"):
        assert command("predict", *model, data, "--skip-bad", "--out", tmp_path / name)[0] == 0
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines())
    assert (first["k\ud83d"], second["text"]) == ("a\ud83d", "Cut \ud83d")
    assert second["prediction_note"].startswith("skipped: the text holds half")
    assert table(tmp_path / "out.csv")[1][1] == r"a\ud83d"
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"].value == "a_xD83D_"
    assert r'"a\ud83d"' in command("predict", *model, data, "--skip-bad")[1]


def test_sampling_repeats_itself_only_with_a_seed(writer):
    loaded = shoestring.load(writer)
    free, again, seeded, same = (
        loaded.predict(["Why?"] * 4, temperature=3, max_tokens=8, seed=seed) for seed in (None, None, 1, 1)
    )
    assert (free != again, seeded == same) == (True, True)


@pytest.mark.parametrize(("flags", "note"), [(SHORT, "--max-tokens 2"), (["--seq", 60], "the end of the context")])
def test_an_answer_that_was_cut_off_is_marked(command, writer, tmp_path, flags, note):
    (row,) = printed(command, writer, lines(tmp_path / "a.txt", "Why?"), *flags)
    assert row["prediction_note"] == f"answer cut off at {note}"


def test_a_row_that_does_not_fit_is_an_error_unless_cut_or_skipped(command, model, tmp_path):
    data = lines(tmp_path / "a.txt", "Why?", "A long line. " * 200, "x" * 10**6)
    code, _, said = command("predict", *model, data, "--out", tmp_path / "out.csv")
    assert (code, "line 2 is longer than the model's" in said) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
    cut, skipped = (printed(command, *model, data, *flag.split()) for flag in re.findall(r"--overlong \w+", said))
    for rows, note in ((cut, "input cut"), (skipped, "skipped")):
        assert [next(iter(row.values())) for row in rows] == data.read_text().splitlines()
        assert [(row["prediction_note"] or "").startswith(note) for row in rows] == [False, True, True]
        assert [list(row.values())[1] is None for row in rows] == [False, rows is skipped, rows is skipped]


def test_the_advice_for_unknown_columns_works(command, model, tmp_path):
    data = lines(tmp_path / "a.csv", "ticket_id,Der Text,z", "1,Why?,2")
    code, _, said = command("predict", *model, data)
    advice = shlex.split(re.search(r"--columns .*(?=\.)", said)[0])
    assert (code, advice) == (2, ["--columns", "text=Der Text"])
    assert printed(command, *model, data, *advice)[0]["ticket_id"] == "1"
    other = lines(tmp_path / "b.csv", "text", "Why?")
    assert "--columns has no effect" in command("predict", *model, other, *advice)[2]


@pytest.fixture
def meanwhile(monkeypatch):
    """Call a function once, when the first answer has been saved."""
    calls = []
    add = Journal.add

    def add_and_call(*arguments):
        add(*arguments)
        if calls:
            calls.pop()()

    monkeypatch.setattr(Journal, "add", add_and_call)
    return calls.append


def test_a_second_command_with_the_same_out_is_refused(command, writer, tmp_path, meanwhile):
    first, second = lines(tmp_path / "a.txt", "Why?", "How?"), lines(tmp_path / "b.txt", "When?", "Where?")
    out = ["--out", tmp_path / "out.jsonl"]
    refused = []
    meanwhile(lambda: refused.extend(command("predict", writer, second, *SHORT, *out)))
    assert command("predict", writer, first, *SHORT, *out)[0] == 0
    assert (refused[0], "another command is writing" in refused[2]) == (2, True)
    assert out[1].read_text(encoding="utf-8") == command("predict", writer, first, *SHORT, "--jsonl")[1]


def test_a_file_that_appears_meanwhile_is_left_alone(command, writer, tmp_path, meanwhile):
    arguments = ["predict", writer, lines(tmp_path / "a.txt", "Why?", "How?"), *SHORT, "--out", tmp_path / "out.csv"]
    meanwhile(lambda: arguments[-1].write_text("mine"))
    code, _, said = command(*arguments)
    assert (code, "Move it away" in said, arguments[-1].read_text()) == (2, True, "mine")
    arguments[-1].unlink()
    assert "Going on after 2 answers of 2" in command(*arguments)[2]
    assert len(table(arguments[-1])) == 3


def test_a_journal_of_format_1_is_redone(command, writer, tmp_path):
    lines(tmp_path / ".out.csv.answers", '{"format": 1, "job": "5f0c"}', '[0, "stale"]')
    code, _, said = command("predict", writer, lines(tmp_path / "a.txt", "Why?"), *SHORT, "--out", tmp_path / "out.csv")
    assert (code, "begins anew" in said) == (0, True)
    assert table(tmp_path / "out.csv")[1][1] != "stale"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on a file's size")
@pytest.mark.parametrize(("name", "room"), [("out.csv", 100), ("out.csv", 30_000), ("out.xlsx", 30_000)])
def test_a_full_disk_is_named_and_the_same_command_goes_on(command, classifier, tmp_path, meanwhile, name, room):
    import resource

    data = lines(tmp_path / "a.csv", "text,other", *(f"Why {number}?,{'x' * 2000}" for number in range(40)))
    arguments = ["predict", classifier, data, "--out", tmp_path / name]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    meanwhile(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
    try:
        code, _, said = command(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, "Free some space" in said, "Errno" in said) == (75, True, False)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f".{name}.answers", "a.csv"]
    code, _, said = command(*arguments)
    assert (code, "Going on after" in said) == (0, True)


def test_what_no_sheet_holds_is_refused_before_any_work(command, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_ROWS", 2)
    for rows, cause in (([f"a,{'x' * 40_000}"], "line 2 has a value of over"), (["a,", "b,", "c,"], "over 2 rows")):
        data = lines(tmp_path / "a.csv", "text,other", *rows)
        code, _, said = command("predict", classifier, data, "--out", tmp_path / "out.xlsx")
        assert (code, cause in said, list(tmp_path.iterdir())) == (2, True, [data])


def test_python_gets_the_same_rows(command, classifier):
    data = CASES / "classifier-predict-ids-and-gap.csv"
    loaded = shoestring.load(classifier)
    loaded.write_predictions(data, out=(stream := io.StringIO()))
    assert stream.getvalue() == command("predict", classifier, data)[1]
    found = [(each.row["ticket_id"], each.label or "") for each in loaded.predict_files(data)]
    assert found == [(row["ticket_id"], row["label"]) for row in csv.DictReader(stream.getvalue().splitlines())]


@pytest.mark.slow
def test_twenty_times_the_rows_take_the_same_memory(model, tmp_path):
    peaks = []
    for count in (1000, 20_000):
        data = lines(tmp_path / "a.csv", "text,other", *(f"Why {number}?,{'x' * 2000}" for number in range(count)))
        peaks.append(weigh.shoestring("predict", *model, data, "--out", tmp_path / f"{count}.csv").peak_bytes)
    assert peaks[1] - peaks[0] < 10e6  # the rows have 38 MB more
