"""The length follows the data up to the model's context, and what still does not fit is never cut in silence."""

import json
import re

import pytest
from support import prose
from support.published import asking, publish, transformers_reply, write_faq

import shoestring
from shoestring.inference import loading

MEDIUM = prose(200)  # past the usual length, and within the context of 256 tokens
LONG = prose(2000)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(autouse=True)
def short_usual_length(monkeypatch):
    monkeypatch.setattr(loading, "_USUAL_SEQ", 32)


def conversations(path, texts):
    return write_faq(path.with_suffix(".csv"), {"Why?" + "?" * number: text for number, text in enumerate(texts)})


def records(layout):
    def write(path, texts):
        path.with_suffix(".jsonl").write_text("".join(json.dumps(layout(text)) + "\n" for text in texts))
        return path.with_suffix(".jsonl")

    return write


pairs = records(lambda text: {"prompt": "Why?", "chosen": "Yes.", "rejected": text})
choices = records(lambda text: {"question": text, "choices": ["yes", "no"], "answer": 1})


def scores(command, *arguments):
    code, out, said = command("eval", *arguments, "--json")
    assert code == 0, said
    return json.loads(out)


@pytest.mark.parametrize("write", [conversations, pairs, choices], ids=["conversations", "pairs", "choices"])
def test_eval_takes_a_record_whole_or_says_what_it_did(command, base, tmp_path, write):
    fitting, all_of_it = write(tmp_path / "a", ["So.", MEDIUM]), write(tmp_path / "b", ["So.", MEDIUM, LONG])
    whole = scores(command, base, fitting, "--seq", 256)
    assert scores(command, base, fitting) == pytest.approx(whole)
    code, _, said = command("eval", base, fitting, "--seq", 64)
    assert (code, "Leave out --seq" in said) == (2, True)
    code, _, said = command("eval", base, all_of_it)
    assert (code, "longer than the model's 256 tokens" in said) == (2, True)
    cut, skipped = (scores(command, base, all_of_it, *flag.split()) for flag in re.findall(r"--overlong \w+", said))
    assert skipped == pytest.approx(whole | {"overlong": 1})
    assert (cut["overlong"], cut["tokens"] > whole["tokens"]) == (1, True)
    only_long = write(tmp_path / "c", [LONG])
    assert "nothing to evaluate" in command("eval", base, only_long, "--overlong", "skip")[2]
    assert re.search(r"Records cut +1", command("eval", base, all_of_it, "--overlong", "cut")[1])


def test_answers_are_not_scored_on_a_record_that_does_not_fit(base, tmp_path):
    loaded = shoestring.load(base)
    reply = loaded.predict(["Why?"], max_tokens=4)[0].text
    data = conversations(tmp_path / "a", [reply, LONG])
    with pytest.raises(shoestring.InputError, match="line 3 is longer"):
        loaded.score_answers(data, max_tokens=4)
    assert loaded.score_answers(data, max_tokens=4, overlong="skip")["exact_match"] == 1


def test_chat_and_predict_see_a_prompt_whole_up_to_the_models_context(base, caplog):
    loaded = shoestring.load(base)
    expected = transformers_reply(base, MEDIUM)[0]
    assert loaded.chat(asking(MEDIUM), max_tokens=47, temperature=0) == expected
    assert "sees" not in caplog.text
    assert loaded.predict([MEDIUM], max_tokens=47)[0].text == expected.removeprefix(" ")


def test_a_chat_that_the_budget_cannot_hold_forgets_aloud(base, caplog):
    loaded = shoestring.load(base)
    loaded._loaded.spare_bytes = 0
    loaded.chat([*asking(MEDIUM), {"role": "assistant", "content": "So."}, *asking("Why?")], max_tokens=1)
    assert "the budget has room for 32 tokens, it no longer sees the first 2 turns" in caplog.text
