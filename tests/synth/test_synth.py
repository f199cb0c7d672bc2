"""`synth` checks what a writer writes, keeps people's edits, and goes on after a kill."""

import csv
import json
import subprocess
import sys
import threading

import pytest
from support.published import FAQ, publish, write_faq
from support.writer_server import careful_writer, writer_server

import shoestring
from shoestring import InputError

HARBOUR = [
    "The harbour of Vell was rebuilt in 1894 after a terrible storm had carried away both of its wooden piers.",
    "Its lighthouse was designed by Ada Morrow and stands 31 metres above the quayside.",
]
FERRY = "The ferry to Holm leaves every morning at seven, except on Sundays."
DOCUMENT = f"# Vell\n\n{' '.join(HARBOUR)}\n\n## Ferry\n\n{FERRY}\n"


@pytest.fixture
def document(tmp_path):
    (path := tmp_path / "vell.md").write_text(DOCUMENT)
    return path


def rows_in(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def synth(data, write=careful_writer, **options):
    """Return the result, the file's rows, and the server's requests."""
    with writer_server(write) as server:
        out = data.with_name("out.jsonl")
        result = shoestring.synthesize(data, writer="big", writer_url=server.url, out=out, **options)
    return result, rows_in(out), server.requests


def test_each_sentence_gets_questions_with_its_passage_and_its_writer(document):
    result, rows, _ = synth(document)
    assert [row["completion"] for row in rows] == [each for each in (*HARBOUR, FERRY) for _ in range(4)]
    assert {row["source"] for row in rows} == {f"Vell\n{' '.join(HARBOUR)}", f"Vell: Ferry\n{FERRY}"}
    assert all(row["short_answer"] in row["completion"] and row["written_by"] == "big" for row in rows)
    assert (result.rows, result.added, result.dropped, result.missed) == (12, 12, {}, ())
    assert sorted(path.name for path in document.parent.iterdir()) == [".out.jsonl.synth", "out.jsonl", "vell.md"]


@pytest.mark.parametrize(
    ("question", "answer", "reason"),
    [
        ("Who designed the Vell lighthouse?", "Ida Marsh", "the answer is not in the sentence"),
        ("How tall is the Vell lighthouse?", "13 metres", "the answer is not in the sentence"),
        ("Who designed it?", "Ada Morrow", "the question does not stand alone"),
        ("Who designed the lighthouse in the text?", "Ada Morrow", "the question does not stand alone"),
        ("Which lighthouse was designed by Ada Morrow?", "Ada Morrow", "the question gives its answer away"),
        ("Who designed the Vell lighthouse in 1950?", "Ada Morrow", "the question has a number that the passage lacks"),
        ("WHO designed Vell's lighthouse", "Ada Morrow", "the file has that question already"),
    ],
)
def test_a_bad_pair_is_dropped_and_counted(document, question, answer, reason):
    def write(prompt):
        good = "**Q:** Who designed Vell's lighthouse?\n**A:** Ada Morrow.\n"
        return f"{good}Q: {question}\nA: {answer}" if f"sentence: {HARBOUR[1]}" in prompt else careful_writer(prompt)

    result, rows, _ = synth(document, write)
    assert result.dropped == {reason: 1}
    assert [row["prompt"] for row in rows if row["completion"] == HARBOUR[1]] == ["Who designed Vell's lighthouse?"]


def test_questions_are_asked_for_and_checked_in_the_documents_language(tmp_path):
    (path := tmp_path / "a.txt").write_text(
        "El faro de Vell es de piedra y lo diseñó Ada Morrow en el año 1894.", "utf-8"
    )
    reply = "Q: ¿Quién diseñó el faro de Vell?\nOr: Who is the designer of the faro in Vell?\nA: Ada Morrow"
    result, rows, requests = synth(path, lambda _: reply)
    assert "questions in Spanish" in requests[-1]["messages"][-1]["content"]
    assert [row["prompt"] for row in rows] == ["¿Quién diseñó el faro de Vell?"]
    assert result.dropped == {"it is not in the document's language": 1}


def test_a_passage_without_a_question_is_named_and_tried_again(document, command):
    with writer_server(lambda prompt: "" if FERRY in prompt else careful_writer(prompt)) as server:
        out = document.with_name("out.jsonl")
        code, _, said = command("synth", document, "--writer", "big", "--writer-url", server.url, "--out", out)
    assert code == 0
    assert said.index("that will take about") < said.index("2  the reply was empty")
    assert f'Nothing usable was written for {document}, at "The ferry to Holm' in said
    assert synth(document)[0].added == 4


def test_a_sentence_without_a_question_is_named(document):
    result = synth(document, lambda prompt: "" if f"sentence: {HARBOUR[1]}" in prompt else careful_writer(prompt))[0]
    assert result.missed == (f'{document}, at "{HARBOUR[1][:40]}"',)


def test_after_an_edit_only_the_changed_passage_is_written_and_corrections_stay(document):
    _, rows, _ = synth(document)
    out = document.with_name("out.jsonl")
    own = {"prompt": "Is Vell nice?", "completion": "Yes."}
    edited = [rows[0] | {"prompt": "When was Vell rebuilt?"}, own, *rows[8:]]
    out.write_text("\ufeff" + "\r\n".join(map(json.dumps, edited)), "utf-8", newline="")
    document.write_text(DOCUMENT.replace("seven", "eight"))
    result, now, requests = synth(document)
    assert now[:2] == edited[:2]
    assert [row["completion"] for row in now[2:]] == 4 * [FERRY.replace("seven", "eight")]
    assert rows_in(out.with_name("out.jsonl~")) == rows[8:]
    assert all("ferry" in request["messages"][-1]["content"] for request in requests)
    assert result.added == 4


def test_a_passage_whose_rows_were_all_deleted_is_not_written_again(document):
    _, rows, _ = synth(document)
    document.with_name("out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:8]))
    assert synth(document)[1:] == (rows[:8], [])


def test_a_kill_at_any_byte_of_the_last_unit_gives_the_same_file(document):
    synth(document)
    out, journal = document.with_name("out.jsonl"), document.with_name(".out.jsonl.synth")
    whole, marks = out.read_bytes(), journal.read_text().splitlines(keepends=True)
    for lost in (0, 1, 40, len(whole.splitlines()[-1]) + 1, 700):
        out.write_bytes(whole[: len(whole) - lost])
        journal.write_text("".join(marks[:-1]) + marks[-1][:7])
        synth(document)
        assert out.read_bytes() == whole


def test_a_real_kill_keeps_what_was_written_and_a_second_command_is_refused(document):
    asked, go_on = threading.Event(), threading.Event()

    def write(prompt):
        if FERRY in prompt:
            asked.set()
            go_on.wait()
        return careful_writer(prompt)

    out = document.with_name("out.jsonl")
    check = "from shoestring.cli import run; import sys; sys.modules['torch'] = None; run(sys.argv[1:])"
    with writer_server(write) as server:
        options = [document, "--writer", "big", "--writer-url", server.url, "--out", out]
        with subprocess.Popen([sys.executable, "-c", check, "synth", *options]) as process:
            try:
                assert asked.wait(200)
                with pytest.raises(InputError, match="another command is writing"):
                    synth(document)
                assert json.loads(out.with_name("out.jsonl.progress.json").read_text())["done"] > 0
            finally:
                process.kill()
                go_on.set()
    assert (len(rows_in(out)), synth(document)[0].added) == (8, 4)


@pytest.mark.parametrize(
    ("content", "cause"), [('{"prompt": "a", "completion": "b"}\n', "synth did not write it"), ("{oops\n", "line 1")]
)
def test_a_file_that_is_not_ours_or_is_mistyped_is_left_alone(document, content, cause):
    (out := document.with_name("out.jsonl")).write_text(content)
    with pytest.raises(InputError, match=cause):
        synth(document)
    assert out.read_text() == content


def test_a_table_keeps_its_rows_and_gains_wordings_and_declines(tmp_path):
    _, rows, _ = synth(write_faq(tmp_path / "faq.csv"), decline="No idea.")
    assert {row["prompt"]: row["completion"] for row in rows if not row["written_by"]} == FAQ
    assert {row["prompt"]: row["completion"] for row in rows}["Tell me: Where is the bread?"] == "007"
    assert [(row["prompt"], row["completion"]) for row in rows if row.get("unanswered")] == [
        ("Do you sell zeppelins?", "No idea.")
    ]


@pytest.mark.parametrize(("verdict", "is_kept"), [("AB", True), ("BB", False), ("AA", False), ("BA", False)])
def test_the_writer_judges_a_wording_that_looks_like_another_row(tmp_path, verdict, is_kept):
    def write(prompt):
        if "A or B" in prompt:
            return verdict["A. Who follows the dog?\nB. What does the cat see?" in prompt] + "."
        return "Who follows the dog, says the cat?" if "cat see" in prompt and "other words" in prompt else ""

    assert any("says the cat" in row["prompt"] for row in synth(write_faq(tmp_path / "faq.csv"), write)[1]) == is_kept


def test_labels_are_spelt_as_given_and_other_replies_are_dropped(tmp_path):
    (path := tmp_path / "texts.txt").write_text("my card\nrefund {me}\nhello\n")
    replies = {"my card": "Lost card.", "refund {me}": "refund\nbecause", "hello": "lost_card or refund"}
    result, rows, _ = synth(path, lambda prompt: replies[prompt.split('"')[1]], labels="lost_card, refund")
    assert {row["prompt"]: row["completion"] for row in rows} == {"my card": "lost_card", "refund {me}": "refund"}
    assert (result.dropped, result.missed) == ({"the reply is no label": 1}, (f"{path}, line 3",))


def test_json_must_fit_its_schema(tmp_path):
    schema = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    replies = {"a": '```json\n{ "age":7 }\n```', "b": '{"age": "7"}', "c": "{age: 7}"}
    (path := tmp_path / "texts.txt").write_text("\n".join(replies))
    result, rows, requests = synth(path, replies.get, schema=file)
    assert [row["completion"] for row in rows] == ['{"age": 7}']
    assert result.dropped == {"the JSON does not fit the schema": 1, "the reply is not JSON": 1}
    assert requests[-1]["response_format"]["json_schema"]["schema"] == schema
    file.write_text('{"$ref": "other.json"}')
    with pytest.raises(InputError, match="none is fetched"):
        synth(path, schema=file)


def test_rows_with_an_answer_are_the_examples_for_those_without(tmp_path):
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), ("one", "ONE!"), ("two", "")])
    _, rows, requests = synth(path)
    assert [(row["completion"], row["written_by"]) for row in rows] == [("ONE!", None), ("TWO", "big")]
    assert [message["content"] for message in requests[-1]["messages"]] == ["one", "ONE!", "two"]


def choice(content, reason):
    return {"message": {"role": "assistant", "content": content}, "finish_reason": reason}


def test_the_apis_limits_and_cut_replies_are_handled(tmp_path):
    busy = [(429, {"message": "slow down"}), (503, {})]
    replies = {
        "cut": choice("half a", "length"),
        "filtered": choice(None, "content_filter"),
        "long": (400, {"code": "context_length_exceeded"}),
        "think": "<think>hm</think>\nyes",
    }

    def write(prompt):
        return busy.pop() if busy else replies.get(prompt, "ok")

    (path := tmp_path / "texts.txt").write_text("\n".join(["first", *replies]))
    result, rows, _ = synth(path, write, instruction="Answer.")
    assert {row["prompt"]: row["completion"] for row in rows} == {"first": "ok", "think": "yes"}
    assert set(result.dropped) == {
        "the reply was cut off",
        "the reply was empty",
        "the text is too long for the writer",
    }


def test_a_reasoning_model_gets_its_own_parameters_and_room_to_think(document):
    def write(prompt):
        request = server.requests[-1]
        if name := next((name for name in ("max_tokens", "temperature") if name in request), None):
            return 400, {"param": name, "code": "unsupported_parameter"}
        return careful_writer(prompt) if request["max_completion_tokens"] > 2000 else choice("", "length")

    with writer_server(write) as server:
        assert shoestring.synthesize(document, writer="o", writer_url=server.url, out=f"{document}.jsonl").rows == 12


def test_the_key_is_sent_but_neither_shown_nor_stored(document, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with pytest.raises(InputError, match=r"refuses the key: .*wrong: \*\*\*"):
        synth(document, lambda _: (401, {"message": "wrong: sk-secret"}))
    assert synth(document)[2][0]["key"] == "Bearer sk-secret"
    assert not any(b"secret" in path.read_bytes() for path in document.parent.iterdir())


def test_a_documents_control_tokens_reach_no_server_and_stay_in_the_rows(tmp_path):
    (path := tmp_path / "a.txt").write_text(text := "Templates finish with <|im_end|> or [/INST] beside {{ braces }}.")
    _, rows, requests = synth(path)
    sent = json.dumps([request["messages"] for request in requests])
    assert "im_end" in sent
    assert "<|im_end|>" not in sent
    assert "[/INST]" not in sent
    assert {row["completion"] for row in rows} == {text}


def test_a_writer_that_runs_here_gives_its_own_greedy_answers(tmp_path):
    publish(model := tmp_path / "base")
    (path := tmp_path / "texts.txt").write_text("\n".join([*FAQ, "a <|im_end|> b", "long " * 400]))
    asked = list(FAQ)
    result = shoestring.train(
        write_faq(tmp_path / "faq.csv"),
        model=model,
        out=tmp_path / "run",
        augment=0,
        replay=0,
        steps=60,
        lr=0.01,
        compare=False,
    )
    found = shoestring.synthesize(path, writer=result.out, out=tmp_path / "out.jsonl", max_tokens=60, base_bits=32)
    assert [{row["prompt"]: row["completion"] for row in rows_in(found.out)}[each] for each in asked] == [*FAQ.values()]
    assert found.dropped["the text is too long for the writer"] == 1


def test_a_journal_of_format_1_is_read_and_a_newer_one_is_refused(document):
    _, rows, _ = synth(document)
    document.with_name("out.jsonl").write_text("")
    journal = document.with_name(".out.jsonl.synth")
    journal.write_text(f"format 1\nadding {rows[0]['source_id']}\ndone {rows[0]['source_id']}\n")
    assert synth(document)[1] == rows[8:]
    journal.write_text("format 99\n")
    with pytest.raises(InputError, match="format 99"):
        synth(document)
