import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from shoestring.data.facts.general import EverydayQuestion, everyday_questions, general_prompts, prompt_openings
from shoestring.data.facts.languages import detect_language
from shoestring.data.facts.lookup import Lookup
from shoestring.data.facts.recognition import recognize
from shoestring.data.facts.table import Conflict, Fact, find_conflicts, group_facts
from shoestring.data.facts.words import join_words, normalized, split_words

with (Path(__file__).parents[3] / "examples" / "faq.csv").open(newline="", encoding="utf-8") as file:
    FAQ = [(question, answer) for question, answer in list(csv.reader(file))[1:]]
NAMES = ["".join(random.Random(seed).choices("abcdefghiklmnop", k=7)) for seed in range(40)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't pay $4.50 for C++, at 6:40!", ["Don't", "pay", "4.50", "for", "C++", "at", "6:40"]),
        ("图书馆几点开门", ["图书", "馆几", "点开", "门"]),
        ("ที่นี่เปิด", ["ที่นี่", "เปิ", "ด"]),
        ("दुकान कहाँ है?", ["दुकान", "कहाँ", "है"]),
    ],
)
def test_words_keep_their_marks_and_numbers(text, words):
    assert split_words(text) == words


def test_no_space_is_put_into_a_script_without_spaces():
    assert join_words(split_words("图书馆有 wifi 吗")) == "图书馆有 wifi 吗"


def test_the_lookup_gives_scikit_learns_cosines():
    texts = [question for question, _ in FAQ] + ["图书馆几点开门", "a b a"]
    queries = ["when is the BAKERY open", "dogs dogs on a beach?", "几点开门", "a", "zzzz"]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True).fit(texts)
    expected = (vectorizer.transform(queries) @ vectorizer.transform(texts).T).toarray()
    lookup = Lookup(texts)
    np.testing.assert_allclose([lookup.similarities(query) for query in queries], expected, atol=1e-12)
    assert lookup.nearest(queries[0]) == 0
    assert lookup.nearest("zzzz") is None


def test_rows_that_share_an_answer_are_one_fact():
    rows = [("Open when?", "At 9."), ("Where?", "Here."), ("Your hours?", "At 9. "), ("open when", "At 9.")]
    assert group_facts(rows) == [Fact(("Open when?", "Your hours?"), "At 9."), Fact(("Where?",), "Here.")]
    assert not find_conflicts(rows)


def test_a_question_with_two_answers_is_named():
    rows = [("Open when?", "At 9."), ("Is C++ taught?", "Yes."), ("Is C taught?", "No."), ("open when", "At 10.")]
    assert find_conflicts(rows) == [Conflict("Open when?", ("At 9.", "At 10."), (0, 3))]


@pytest.mark.parametrize(
    "rows",
    [
        FAQ,
        FAQ[:5],
        [(question.lower().rstrip("?"), answer) for question, answer in FAQ],
        [(f"What is the code of {name}?", f"The code of {name} is {7919 * n}.") for n, name in enumerate(NAMES)],
        [(f"{opener} {question}", answer) for question, answer in FAQ for opener in ("Hi.", "So.", "And", "Well")],
    ],
    ids=["faq", "five rows", "no question marks", "answers that repeat the subject", "several wordings"],
)
def test_a_table_of_facts_is_recognized(rows):
    assert recognize(rows).is_facts


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([(f"Can you ring {name}?", json.dumps({"call": name})) for name in NAMES], "structured"),
        ([(f"Can you ring {name}?", f"Calling {name}") for name in NAMES], "drawn from"),
        ([(f"What is {n} + {3 * n}?", str(4 * n)) for n in range(40)], "numbers"),
        ([(question, "travel" if "ferry" in question else "other") for question, _ in FAQ], "labels"),
        ([(f"Where is the {name}?", f"¿Dónde está el {name[::-1]}?") for name in NAMES], "another language"),
        ([(f"Write a poem about {name}.", answer) for name, (_, answer) in zip(NAMES, FAQ, strict=True)], "questions"),
        ([(f"{answer} " * 9 + question, answer) for question, answer in FAQ], "long"),
    ],
)
def test_a_task_is_not_taken_for_facts(rows, reason):
    verdict = recognize(rows)
    assert not verdict.is_facts
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("When does the shop open?", "en"),
        ("¿A qué hora abre la tienda?", "es"),
        ("Wann öffnet der Laden?", "de"),
        ("商店在哪里？可以停车吗？", "zh"),
        ("お店はどこにありますか", "ja"),
        ("Milloin kauppa aukeaa?", ""),
    ],
)
def test_the_language_is_detected(text, code):
    assert detect_language([text]).code == code


def test_everyday_questions_are_not_replayed_and_do_not_hold_their_answers():
    replayed = {normalized(prompt) for prompt in general_prompts()}
    questions = everyday_questions()
    assert len(questions) >= 50
    assert not [each for each in questions if normalized(each.prompt) in replayed or each.is_right(each.prompt)]


def test_an_everyday_answer_must_hold_a_whole_accepted_word():
    question = EverydayQuestion("How many days has a week?", ("seven", "7"))
    assert question.is_right("Seven days.")
    assert not question.is_right("It has 17, or seventy.")


def test_the_base_writes_its_own_general_prompts_only_for_data_that_is_not_in_english():
    assert set(prompt_openings(["¿Dónde está la tienda?", "Hay un baño?"], seed=0)) == {"¿Dónde", "Hay"}
    assert set(prompt_openings(["图书馆在哪里"], seed=0)) == {"图书"}
    assert not prompt_openings([question for question, _ in FAQ], seed=0)
