"""Tables and conversations, as people save them."""

import csv
import datetime
import gzip
import io
import json
import logging
import sys
import unicodedata

import fsspec
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from support import scan

from shoestring import InputError

PAIRS = [
    ("Où est la gare?", 'À gauche, "tout" droit; voilà.'),
    ("Two\nlines", "007"),
    ("Nothing?", "null"),
    ("?", "NA"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def exchange(question, answer, **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]


EXPECTED = [exchange(*pair) for pair in PAIRS]


def read(path, **settings):
    documents = scan(path, **settings).documents()
    return [found if isinstance(found, str) else found.messages for found in documents]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def table(rows, header=("question", "answer"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([cell[0] if isinstance(cell, tuple) else cell for cell in row])
            if row and isinstance(row[-1], tuple):
                sheet.cell(sheet.max_row, len(row)).number_format = row[-1][1]
    book.save(file)
    return file.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


SAVED = {
    "plain.csv": table(PAIRS),
    "bom.csv": table(PAIRS).encode("utf-8-sig"),
    "utf16.tsv": table(PAIRS, delimiter="\t").encode("utf-16"),
    "windows.csv": table(PAIRS, delimiter=";").encode("cp1252"),
    "hint.csv": "sep=;\r\n" + table(PAIRS, delimiter=";", quoting=csv.QUOTE_ALL),
    "title.csv": "Text,\n,\nOur FAQ, as of 2024,\n\n" + table(PAIRS, (" QUESTION", "Answer ")),
    "blank rows.csv": table([PAIRS[0], (), ("", ""), *PAIRS[1:], (" ", "")]),
    "more columns.csv": table([(n, *pair, "", "") for n, pair in enumerate(PAIRS)], ("id", "Prompt", "Completion", "")),
    "fenced.csv": f"```csv\n{table(PAIRS)}```\n",
    "fenced.txt": f"```json\n{jsonl(ROWS)}```\n",
    "macOS.csv": unicodedata.normalize("NFD", table(PAIRS)),
    "stray spaces.csv": table([(f" {question} ", f" {answer}  ") for question, answer in PAIRS]),
    "joined.csv": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "really json.csv": jsonl(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "mixed fields.jsonl": jsonl([ROWS[0] | {"id": 1}, ROWS[1] | {"id": "x", "m": [0, "y"], "text": None}, *ROWS[2:]]),
    "a.csv.gz": gzip.compress(table(PAIRS).encode("utf-16")),
    "a.jsonl.zst": b"".join(zstandard.compress(jsonl([row]).encode()) for row in ROWS),
    "a.parquet": parquet([row | {"picture": b"\xff"} for row in ROWS]),
    "a.xlsx": workbook(
        Notes=[["read me"]],
        A=[["FAQ"], [], ["Question", "Answer"], list(PAIRS[0])],
        B=[["Q", "A"], [], *map(list, PAIRS[1:])],
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_records_of_a_clean_one(tmp_path, name):
    path = saved(tmp_path, name, SAVED[name])
    assert read(path) == EXPECTED
    assert scan(path).fingerprint == scan(saved(tmp_path, "clean.jsonl", jsonl(ROWS))).fingerprint


cells = st.text('ab ,;\t"\n|é=', min_size=1, max_size=12).filter(lambda cell: cell.strip() and cell == cell.strip(" "))


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path, pairs, delimiter):
    assert read(saved(tmp_path, "a.csv", table(pairs, delimiter=delimiter))) == [exchange(*pair) for pair in pairs]


def test_urls_are_read_as_files_folders_and_globs(caplog):
    system = fsspec.filesystem("memory")
    system.pipe({f"/faq/{name}": SAVED[name] for name in ("a.parquet", "a.csv.gz", "a.xlsx")} | {"/faq/.git/x": b"no"})
    assert read("memory://faq/a.parquet") == read("memory://faq/*.gz") == EXPECTED
    assert read("memory://faq") == 3 * EXPECTED
    for url, message in (("memory://none", "nothing at"), ("nosuch://a", "cannot read nosuch")):
        with pytest.raises(InputError, match=message):
            read(url)


@pytest.mark.parametrize(
    ("value", "pattern", "shown"),
    [
        (7, "000", "007"),
        (5551234, "000-0000", "555-1234"),
        (0.125, "0%", "13%"),
        (0.5, "0.00%", "50.00%"),
        (0.1 + 0.2, "General", "0.3"),
        (12345678901, "General", "12345678901"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (1234.5, "#,##0.0# [$€-407]", "1,234.5 €"),
        (0, "#,##0", "0"),
        (True, "General", "TRUE"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (-0.00099999, "0.0E+0", "-1.0E-3"),
        (12345, "##0.0E+0", "12.3E+3"),
        (1.5, "# ?/?", "1 1/2"),
        (0.3, "# ??/16", "5/16"),
        (2, "# ?/?", "2"),
        (1234567, '#,##0,"k"', "1,235k"),
        (1234567, '0.0,,"M"', "1.2M"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
        (datetime.date(2024, 3, 5), "dd/mm/yyyy", "05/03/2024"),
        (datetime.date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (datetime.datetime(2024, 3, 5, 14, 7), "d mmm yy h:mm AM/PM", "5 Mar 24 2:07 PM"),
        (datetime.time(9, 5, 1), "hh:mm:ss", "09:05:01"),
    ],
)
def test_a_spreadsheet_cell_is_read_as_displayed(tmp_path, value, pattern, shown):
    content = workbook(Sheet=[["id", "question", "answer"], ["#REF!", "When?", (value, pattern)]])
    assert read(saved(tmp_path, "a.xlsx", content)) == [exchange("When?", shown)]


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1.5}}}
SYSTEM, THOUGHT = [{"role": "system", "content": "S"}], exchange("Q", "A", reasoning="R")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Text": "T", "question": "Q", "answer": "A"}, "T"),
        ({"Question": "Q", "Best Answer": "A", "Incorrect Answers": "B"}, exchange("Q", "A")),
        ({"input": "Q", "output": "    return 1\n"}, exchange("Q", "    return 1\n")),
        ({"prompt": exchange("Q", "A")[:1], "context": "C", "completion": "A"}, exchange("Q\n\nC", "A")),
        ({"input": "Q", "output": 1.50}, exchange("Q", "1.5")),
        ({"instruction": "Q", "input": "", "output": "A", "system": "S"}, SYSTEM + exchange("Q", "A")),
        (
            {"instruction": "Q", "input": "I", "output": "A", "history": [["x", "y"]]},
            exchange("x", "y") + exchange("Q\n\nI", "A"),
        ),
        ({"prompt": "Q", "Chain_of_Thought": "R", "completion": "A"}, THOUGHT),
        ({"prompt": "Q", "completion": "<think>\nR\n</think>\n\nA"}, THOUGHT),
        ({"prompt": "Q", "completion": "R</think>\nA"}, THOUGHT),
        ({"prompt": "Q", "reasoning": "<think>R</think>", "completion": "<think>R</think>A"}, THOUGHT),
        ({"prompt": exchange("Q", "A")[:1], "completion": exchange("Q", "A")[1:]}, exchange("Q", "A")),
        (
            {"conversations": [{"from": f, "value": v} for f, v in (("system", "S"), ("Human", "Q"), ("gpt", "A"))]},
            SYSTEM + exchange("Q", "A"),
        ),
        ({"messages": json.dumps(exchange("Q", "A", reasoning_content="R"))}, THOUGHT),
        (
            {
                "messages": [
                    {"role": "developer", "content": "S"},
                    {"role": "user", "content": [{"type": "text", "text": "Q"}], "tool_calls": None},
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1.5}'}}],
                    },
                    {"role": "tool", "content": "3", "tool_call_id": "c1"},
                    {"role": "assistant", "content": "A", "weight": 1},
                ]
            },
            [
                *SYSTEM,
                *exchange("Q", "", tool_calls=[CALL]),
                {"role": "tool", "content": "3", "tool_call_id": "c1"},
                {"role": "assistant", "content": "A"},
            ],
        ),
    ],
)
def test_layouts_are_recognised_by_their_keys(tmp_path, row, expected):
    assert read(saved(tmp_path, "a.jsonl", jsonl([row]))) == [expected]


def test_numbers_in_json_keep_their_digits(tmp_path):
    assert read(saved(tmp_path, "a.jsonl", '{"question": 2, "answer": 1.50}')) == [exchange("2", "1.50")]


def test_columns_settle_the_rest(tmp_path):
    content = table([(1, *pair) for pair in PAIRS], ("id", "Frage", "Antwort, kurz"), delimiter="\t")
    with pytest.raises(
        InputError, match=r'(?s)id, Frage, Antwort, kurz.*--columns "prompt=Frage,response=Antwort, kurz"'
    ):
        read(saved(tmp_path, "a.csv", content))
    for name in ("a.csv", "a.txt"):
        assert read(saved(tmp_path, name, content), columns="prompt=frage, response=Antwort, kurz") == EXPECTED
    assert read(tmp_path / "a.csv", columns={"text": "Frage"}) == [question for question, _ in PAIRS]


GOOD = jsonl(ROWS[:1])
SKIPPABLE = [
    ("a.csv", "q,a\nx,y\nWhy?,\n", 'line 3: "a" is empty'),
    ("a.csv", 'q,a\n"x\n",y\nWhy?,So, well\n', "line 4: the row has 3 cells"),
    ("a.csv", 'q,a\n"Hi" he said,z\nx,y\n', "line 2: a quote is not closed"),
    ("a.xlsx", workbook(S=[["q", "a"], ["x", "y"], ["Why?", "#N/A"]]), "sheet S, row 3: cell B3 shows the error #N/A"),
    ("a.xlsx", workbook(S=[["q", "a"], ["x", "y"], ["Why?", (0.5, "[<1]0.0;0")]]), "B3 has the format"),
    ("a.xlsx", workbook(S=[["q", "a"], ["x", "y"], ["Why?"]]), 'row 3: "a" is empty'),
    ("a.parquet", parquet([ROWS[0], {"question": "Why?", "answer": None}]), 'row 2: "answer" is empty'),
    ("a.jsonl", '{"question": "cut\n' + GOOD, "line 1: the record is not valid JSON"),
    ("a.jsonl", GOOD + '{"question": "cut', "line 2: the record is not valid JSON"),
    ("a.json", '[\n  {\n    "q": oops\n  },\n  ' + GOOD + "]", "line 2: the record is not valid JSON"),
    ("a.jsonl", GOOD + jsonl([{"q": "Q", "answer": "A", "solution": "B"}]), "answer and solution could each be"),
    ("a.jsonl", GOOD + jsonl([{"q": "<image>Q", "a": "A", "images": ["a.png"]}]), "only text can be learned"),
    ("a.jsonl", GOOD + jsonl([{"q": "Q", "a": ["A"]}]), '"a" is not text'),
    ("a.jsonl", GOOD + jsonl([{"q": "Q", "a": "<think>so"}]), "never closes it"),
    ("a.jsonl", GOOD + jsonl([{"q": "Q", "a": "<think>so</think>A", "reasoning": "no"}]), "that differ"),
    ("a.jsonl", GOOD + jsonl([{"messages": exchange("Q", "A")[:1]}]), "no answer to learn"),
    ("a.jsonl", GOOD + jsonl([{"messages": [{"role": "narrator", "content": "x"}]}]), "role 'narrator'"),
    ("a.jsonl", GOOD + jsonl([{"messages": exchange([{"type": "image_url"}], "A")}]), "type 'image_url'"),
    ("a.jsonl", GOOD + jsonl([{"messages": exchange("Q", "A") * 1001}]), "more than 2,000 turns"),
    ("a.jsonl", GOOD + '{"messages": ' + "[" * 100 + "]" * 100 + "}", "nested more than 64"),
]


@pytest.mark.parametrize(("name", "content", "message"), SKIPPABLE, ids=[case[2] for case in SKIPPABLE])
def test_a_bad_record_is_named_or_else_skipped_and_counted(tmp_path, caplog, name, content, message):
    path = saved(tmp_path, name, content)
    with pytest.raises(InputError, match=f"(?s){name}.*{message}.*--skip-bad"):
        read(path)
    assert len(read(path, skip_bad=True)) == 1
    assert "Skipped 1 in" in caplog.text


BROKEN = [
    ("a.csv", 'q,a\nx,"never closed\ny,z\nu,v\n', "line 2: a quote is not closed"),
    ("a.csv", "question,answer,answer\nx,y,z\n", "two columns are named answer"),
    ("a.csv", "q,a\nx," + "y" * 9_000_000, "line 2: it is longer than"),
    ("a.csv", "q,a\nx,\n", "no record that can be used"),
    ("a.csv", "q,a\n", "is empty"),
    ("a.csv", "Satz,Art\nHallo,Gruss\nEin Wort,Text\nMehr,Text\n", "Its columns are: Satz, Art"),
    ("a.json", '[{"q": "x", "a": "y"}, {"q": oops}, {"q": "x", "a": "y"}]', "not valid JSON"),
    ("a.csv.gz", SAVED["a.csv.gz"][:-9], "damaged or cut short"),
    ("a.jsonl.zst", SAVED["a.jsonl.zst"][:-3], "damaged or cut short"),
    ("a.parquet", SAVED["a.parquet"][:-20], "cannot be read as Parquet"),
    ("a.xlsx", SAVED["a.xlsx"][:-200], "cannot be read as a workbook"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_damage_of_unknown_extent_is_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, name, content), skip_bad=True)


def test_what_is_not_used_is_said(tmp_path, caplog, monkeypatch):
    for name in ("a.xlsx", "more columns.csv"):
        saved(tmp_path, name, SAVED[name])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    saved(tmp_path, "a.parquet", SAVED["a.parquet"])
    saved(tmp_path, "prices.csv", "item,price\nbread,2\n")
    with caplog.at_level(logging.INFO, "shoestring"):
        assert read(tmp_path) == 2 * EXPECTED
    assert all(
        words in caplog.text
        for words in ("sheet Notes", "above the header", "not used: id", "prices.csv", "needs the pyarrow")
    )


def test_the_same_question_is_never_on_both_sides(tmp_path):
    rows = [(f"Question {n % 300}" if n < 300 else f" question  {n % 300}", f"answer {n}") for n in range(900)]
    sides = {False: set(), True: set()}
    for piece in scan(saved(tmp_path, "a.csv", table(rows))).pieces():
        sides[piece.held_out].add(piece.conversation.messages[0]["content"].split()[1])
    assert 5 < len(sides[True]) < 30
    assert not sides[True] & sides[False]
