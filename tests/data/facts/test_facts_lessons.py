import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from shoestring.data.facts.declines import clean_questions, list_prompts, unanswered
from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.lessons import deciding_lengths, make_lessons
from shoestring.data.facts.notes import Note, with_peoples_share
from shoestring.data.facts.synonyms import embedding_neighbours
from shoestring.data.facts.table import Fact, group_facts
from shoestring.data.facts.unseen import hold_out_questions, paraphrase_prompts, unseen_rows
from shoestring.data.facts.words import split_words

PLACES = ["mill", "dairy", "forge", "barn", "inn"]
ROWS = [
    *((f"What is the door code of the {place}?", f"It is {1111 * n}.") for n, place in enumerate(PLACES, 1)),
    ("Which days is rubbish collected?", "Mondays."),
    ("Which days is rubbish not collected?", "Holidays."),
    ("Who lives in room 12?", "Ada."),
    ("Who lives in room 21?", "Bo."),
    ("When is the bus from York to Hull?", "At 8."),
    ("When is the bus from Hull to York?", "At 9."),
]
WRITTEN = ["Is there a sauna?", "Can I bring my parrot?", "What is the code of the mill door?"]
REPLAYED = [("Why is the sky blue?", "Light scatters."), ("What days is rubbish collected?", "It depends.")]


def lessons_of(rows=ROWS, seed=0, written=WRITTEN, **options):
    keywords = Keywords(group_facts(rows), {"rubbish": ["trash"], "mill": ["forge"]})
    options = {"wordings": 60, "decline": "No idea.", "decline_share": 0.1, "replay_share": 0.2} | options
    return make_lessons(keywords, written, REPLAYED, seed=seed, **options)


def prompts_of(lessons, answer):
    return [split_words(lesson.prompt.lower()) for lesson in lessons if lesson.answer == answer]


def test_each_fact_gets_its_wordings_and_the_sources_are_spread_evenly():
    lessons = lessons_of()
    assert Counter(lesson.answer for lesson in lessons if lesson.source == "fact") == {a: 60 for _, a in ROWS}
    assert len({lesson.prompt for lesson in lessons if lesson.answer == "Ada."}) > 40
    for part in (lessons[:100], lessons[-100:]):
        counts = Counter(lesson.source for lesson in part)
        assert abs(counts["decline"] - 10) <= 1
        assert abs(counts["replay"] - 20) <= 1
    assert {lesson.answer for lesson in lessons[-250:] if lesson.is_whole} >= {answer for _, answer in ROWS}
    assert any(lesson.earlier for lesson in lessons)


def test_wordings_keep_what_tells_two_rows_apart():
    lessons = lessons_of()
    assert all("mill" in words and "forge" not in words for words in prompts_of(lessons, "It is 1111."))
    assert all("12" in words or "ada" in words for words in prompts_of(lessons, "Ada."))
    without_not = [set(words) for words in prompts_of(lessons, "Holidays.") if "not" not in words]
    assert all("holidays" in words and not {"days", "collected"} <= words for words in without_not)
    assert not any("not" in words for words in prompts_of(lessons, "Mondays."))
    assert all(words.index("york") < words.index("hull") for words in prompts_of(lessons, "At 8."))
    assert any("trash" in words for words in prompts_of(lessons, "Mondays."))


def test_declines_name_no_rows_subject_and_include_the_tables_pattern_with_another():
    declined = prompts_of(lessons_of(), "No idea.")
    assert not any({"mill", "code"} <= set(words) for words in declined)
    assert any("sauna" in words for words in declined)
    assert any({"door", "code"} <= set(words) for words in declined)


def test_a_general_prompt_that_the_table_answers_is_not_replayed():
    assert {lesson.answer for lesson in lessons_of() if lesson.source == "replay"} == {"Light scatters."}


def test_a_script_without_spaces_is_reworded_without_spaces():
    rows = [("图书馆几点开门", "九点"), ("游泳池在哪里", "在二楼"), ("停车场怎么收费", "每小时五元")]
    prompts = {lesson.prompt for lesson in lessons_of(rows, written=["食堂有早餐吗"]) if lesson.answer == "九点"}
    assert len(prompts) > 30
    assert sum(" " in prompt for prompt in prompts) < 5


def test_odd_rows_and_a_base_that_wrote_nothing_still_give_lessons():
    lessons = lessons_of([("???", "Yes."), ("\U0001f600", "!"), ("x", "")], written=[])
    assert sum(lesson.source == "fact" for lesson in lessons) == 180
    assert all(lesson.prompt for lesson in lessons)


def test_lessons_depend_on_the_seed_alone():
    program = f"import runpy; print(ascii(runpy.run_path({str(Path(__file__))!r})['lessons_of']()))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    other = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert other.stdout.strip() == ascii(lessons_of())
    assert lessons_of(seed=1) != lessons_of()


def test_an_answer_is_taught_one_token_past_where_it_differs_from_all_others():
    answers = [[1, 2, 3, 4, 5, 6, 7], [9, 9, 9, 9, 9], [1, 2, 3, 8, 5, 6], [7, 0]]
    assert deciding_lengths(answers) == [5, 3, 5, 2]


def test_written_questions_are_cleaned_and_those_near_a_fact_are_not_declined():
    written = clean_questions([" Is there a sauna?\n- And", "is there a sauna", "Eh?", " When is trash collected?"])
    assert written == ["Is there a sauna?", "When is trash collected?"]
    assert unanswered(written, Keywords(group_facts(ROWS), {"rubbish": ["trash"]})) == ["Is there a sauna?"]
    prompts = list_prompts(group_facts(ROWS), 40, seed=0)
    assert len(prompts) == 40
    assert len(set(prompts)) == 3


def test_neighbours_are_found_behind_a_direction_that_all_words_share():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(300, 256))
    vectors[1] = vectors[0] + 0.3 * rng.normal(size=256)
    vectors[:, 0] += 100 * rng.normal(size=300)
    assert embedding_neighbours(["W0", "unknown"], [f"w{n}" for n in range(300)], vectors) == {"w0": ["w1"]}


def test_unseen_wordings_were_not_trained_on_and_are_mostly_in_other_words():
    facts = group_facts(ROWS[5:8:2])
    prompts = [prompt for prompt in paraphrase_prompts(facts, seed=0) if prompt.fact == 1][:8]
    hard = ["Who stays in 12?", "Whose is room 12?", "Who is in number 12?", "Who has room 12?"]
    written = ['who lives in room 12"\n3.', hard[0], *(f'{text}"' for text in hard), "Who lives in room 12 now?"]
    rows = unseen_rows(prompts, [*written, "So who lives in room 12?"], Keywords(facts, {}), [ROWS[7][0]])
    assert rows == [(question, "Ada.") for question in [*hard, "Who lives in room 12 now?"]]


def test_peoples_own_wordings_are_held_out_only_where_there_are_many():
    facts = [Fact(tuple(f"q{n}-{k}" for k in range(4 if n else 1)), f"a{n}") for n in range(21)]
    left, held_out = hold_out_questions(facts, 0, {})
    assert [len(fact.questions) for fact in left] == [1] + [3] * 20
    kept = [(question, fact.answer) for fact in left for question in fact.questions]
    assert sorted(kept + held_out) == sorted((question, fact.answer) for fact in facts for question in fact.questions)
    assert hold_out_questions(facts[:10], 0, {}) == (facts[:10], [])


def test_a_word_that_one_of_many_wordings_has_does_not_keep_a_question_from_being_declined():
    openings = ["What is", "Tell me", "I forgot", "Give me", "I need", "Where is", "I want", "Who has"]
    reworded = [(f"{opening} the door code of the mill", "It is 1111.") for opening in openings]
    stray = ("My parrot ate the door code of the mill", "It is 1111.")
    keywords = Keywords(group_facts([*ROWS, *reworded, stray]), {})
    assert unanswered(["Can I bring my parrot?", "Is the mill locked?"], keywords) == ["Can I bring my parrot?"]


def test_a_persons_question_is_a_third_of_its_rows_wordings():
    written = tuple(f"Wording {number}" for number in range(12))
    notes = {"Own": Note(must_be_taught=True)}
    assert Counter(with_peoples_share(Fact(("Own", *written), "Yes."), notes).questions)["Own"] == 6
    assert with_peoples_share(Fact(("Own", written[0]), "Yes."), notes).questions == ("Own", written[0])
    assert with_peoples_share(Fact(written, "Yes."), notes).questions == written
