"""Documents of every kind become the same passages, and an edit changes only those near it."""

import random
import textwrap

import docx
import hypothesis
import matplotlib.figure
import pytest
from hypothesis import strategies
from matplotlib.backends.backend_pdf import PdfPages

from shoestring.data.passages import passages_of, passages_of_text, split_statements
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import identify

LEAVE = [
    "Staff at the café get 25 days of paid leave in each calendar year, and may carry five of them over.",
    "Requests go to Dr. J. Okafor at least 2.5 weeks ahead.",
]
PAY = ["Wages are paid on the last working day of each month, into the account that the office has on file."]
EXPECTED = [("Staff handbook: Leave", tuple(LEAVE)), ("Staff handbook: Pay", tuple(PAY))]


def read(path):
    return [passage[:2] for passage in passages_of(identify(str(path), ReaderOptions(), named=True))]


def write_pdf(path, pages):
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(path) as file:
        for number, lines in enumerate(pages, 1):
            figure = matplotlib.figure.Figure()
            for row, line in enumerate(["Acme Ltd", *lines, f"Page {number} of {len(pages)}"]):
                figure.text(0.05, 0.9 - 0.05 * row, line)
            file.savefig(figure)


@pytest.mark.parametrize("kind", ["md", "html", "docx", "pdf", "txt"])
def test_each_kind_of_file_gives_the_same_passages(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    leave, pay = " ".join(LEAVE), PAY[0]
    wrapped = ["Staff handbook", "Leave", *textwrap.wrap(leave, 60), "Pay", *textwrap.wrap(pay, 60)]
    if kind == "md":
        marked = leave.replace("25 days", "**25 days**").replace("Requests", "[Requests](http://a.example)")
        path.write_text(f"\ufeff# Staff handbook\n\n## Leave\n\n{marked}\n\nPay\n---\n{pay}\n", "utf-8", newline="\r\n")
    elif kind == "html":
        path.write_text(f"<h1>Staff handbook</h1><h2>Leave</h2><p>{leave}<h2>Pay</h2><p>{pay}", "utf-8")
    elif kind == "docx":
        document = docx.Document()
        document.add_heading("Staff handbook", 0)
        for heading, text in (("Leave", leave), ("Pay", pay)):
            document.add_heading(heading)
            document.add_paragraph(text)
        document.save(path)
    elif kind == "pdf":
        write_pdf(path, [wrapped[:3], wrapped[3:]])  # the page ends inside a sentence
    else:
        path.write_text("\n".join(wrapped).replace("é", "e\u0301"), "utf-16")
    assert read(path) == EXPECTED


def test_a_row_gets_its_columns_names_and_a_list_stays_with_its_opening(tmp_path):
    table = "| Plan | Price | Users |\n|---|---|---|\n| Basic | $10 | 5 |\n| Team | $40 | 50 |\n"
    (path := tmp_path / "price_list.md").write_text(f"All plans have these:\n\n- email support\n- backups\n\n{table}")
    rows = "Plan: Basic; Price: $10; Users: 5", "Plan: Team; Price: $40; Users: 50"
    assert read(path) == [("price list", ("All plans have these: email support; backups", *rows))]


def test_sentences_end_in_scripts_without_spaces_or_capitals():
    assert split_statements("我们每天早上九点开门。星期天我们全天休息。") == [
        "我们每天早上九点开门。",
        "星期天我们全天休息。",
    ]
    assert split_statements("दुकान नौ बजे खुलती है। रविवार को दुकान बंद है।")[1] == "रविवार को दुकान बंद है।"


@hypothesis.given(
    strategies.lists(strategies.sampled_from(["Ab", "cd", "7.", "e; ", ". ", ": ", "\n", " ", "x" * 300]))
)
def test_no_word_is_lost_and_no_statement_is_very_long(parts):
    text = "The text begins here.\n\n" + "".join(parts)
    passages = list(passages_of_text(text, "a"))
    found = "".join(passage.source for passage in passages)
    assert all(found.count(letter) >= text.count(letter) for letter in "bd7x")
    assert all(len(statement) < 450 for passage in passages for statement in passage.statements)


def test_a_new_sentence_in_a_long_paragraph_leaves_the_other_passages_alone():
    rng = random.Random(0)
    sentences = [f"Room {n} holds {'very ' * rng.randint(1, 20)}many boxes." for n in range(150)]
    before, after = (
        {passage.text for passage in passages_of_text(" ".join(each), "a")}
        for each in (sentences, [*sentences[:9], "The cellar is dry all year round.", *sentences[9:]])
    )
    assert len(before) > 10
    assert len(after - before) <= 3
