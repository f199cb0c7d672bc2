"""`predict` and `eval --generate` for models that write text."""

import csv
import json

import openpyxl
import pandas as pd
import pytest
from support import prose
from support.published import AS_WRITTEN, FAQ, asking, publish, transformers_reply, write_faq

import shoestring
from shoestring.inference import generator, loading
from shoestring.inference.predict import journal
from shoestring.tasks.scores import scores

QUESTIONS = [prose(5 + 11 * seed, seed) + "?" for seed in range(9)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    publish(folder / "base")
    data = write_faq(folder / "faq.csv")
    settings = {
        "model": folder / "base",
        "lora": 16,
        "steps": 100,
        "batch": 4,
        "lr": 0.02,
        "eval_every": 0,
    } | AS_WRITTEN
    return shoestring.train(data, val=data, out=folder / "run", **settings).out


def questions_file(folder):
    (path := folder / "q.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in QUESTIONS))
    return path


def predictions(command, *arguments):
    code, out, said = command("predict", *arguments, "--jsonl")
    assert code == 0, said
    return [json.loads(line)["prediction"] for line in out.splitlines()]


@pytest.mark.parametrize("variant", ["qwen3", "gpt2"])
def test_answers_in_floats_are_those_of_transformers(kernel, command, tmp_path, monkeypatch, variant):
    model = publish(tmp_path / "base", variant)
    monkeypatch.setattr(loading, "MOST_SLOTS", 4)
    monkeypatch.setattr(generator, "_PASS_TOKENS", 16)
    found = predictions(command, tmp_path / "base", questions_file(tmp_path), "--base-bits", 32, "--max-tokens", 47)
    for question, answer in list(zip(QUESTIONS, found, strict=True))[::4]:
        assert answer == transformers_reply(tmp_path / "base", question, model)[0].removeprefix(" ")


def test_answers_to_one_prompt_that_part_ways_are_those_written_alone(command, tmp_path, monkeypatch):
    publish(model := tmp_path / "base")
    (file := tmp_path / "q.jsonl").write_text("".join(6 * (json.dumps({"question": q}) + "\n") for q in QUESTIONS[:2]))
    arguments = [model, file, "--max-tokens", 8, "--temperature", 0.1, "--seed", 3]
    together = predictions(command, *arguments)
    assert len({answer[:1] for answer in together}) < len(set(together))
    for slots in (4, 1):
        monkeypatch.setattr(loading, "MOST_SLOTS", slots)
        assert predictions(command, *arguments) == together


@pytest.mark.parametrize("sampling", [[], ["--temperature", 1, "--seed", 3]], ids=["greedy", "sampled"])
@pytest.mark.parametrize("as_gguf", [False, True])
def test_an_answer_does_not_depend_on_the_batch(command, tmp_path, monkeypatch, sampling, as_gguf):
    publish(model := tmp_path / "base")
    if as_gguf:
        model = shoestring.export_model(model, format="gguf", quant="q4_0", out=tmp_path / "a.gguf").path
    arguments = [model, questions_file(tmp_path), "--max-tokens", 30, *sampling]
    together = predictions(command, *arguments)
    monkeypatch.setattr(loading, "MOST_SLOTS", 5)
    assert predictions(command, *arguments) == together
    monkeypatch.setattr(loading, "MOST_SLOTS", 1)
    monkeypatch.setattr(loading, "is_worth_replaying", lambda _: False)
    assert predictions(command, *arguments) == together
    assert len(set(together)) > 3


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "a.jsonl"])
def test_the_same_rows_come_out_with_their_answers(command, tuned, tmp_path, name):
    table = pd.DataFrame({"id": ["007", "=1+1", "x", "y"], "Question": list(FAQ)})
    writers = {
        "a.csv": lambda path: table.to_csv(path, index=False),
        "a.xlsx": lambda path: table.replace("=1+1", "z").to_excel(path, index=False),
        "a.parquet": table.to_parquet,
        "a.jsonl": lambda path: table.to_json(path, orient="records", lines=True),
    }
    writers[name](tmp_path / name)
    assert command("predict", tuned, tmp_path / name, "--out", tmp_path / "out.xlsx")[0] == 0
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == ["id", "Question", "prediction"]
    assert {row[1].value: row[2].value for row in rows} == FAQ
    assert rows[0][0].value == "007"
    assert {cell.data_type for row in rows for cell in row} == {"s"}


def test_conversations_and_lines_are_questions_too(command, tuned, tmp_path):
    (first, answer), (second, other) = list(FAQ.items())[:2]
    records = [{"messages": asking(first)}, {"messages": [*asking(second), {"role": "assistant", "content": "No."}]}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "a.txt").write_text(f"{first}\n\n{second}\n")
    assert predictions(command, tuned, tmp_path / "a.jsonl", tmp_path / "a.txt") == [answer, other, answer, other]


def test_it_goes_on_where_it_was_stopped(command, tuned, tmp_path, monkeypatch):
    arguments = ["predict", tuned, write_faq(tmp_path / "a.csv"), "--out", tmp_path / "out.csv"]
    add = journal.Journal.add

    def add_two(self, index, answer):
        if len(list(self)) == 2:
            with self.path.open("a") as file:
                file.write('[3, "torn')
            raise KeyboardInterrupt
        add(self, index, answer)

    with monkeypatch.context() as patched:
        patched.setattr(journal.Journal, "add", add_two)
        assert command(*arguments)[0] == 130
    assert not (tmp_path / "out.csv").exists()
    assert "Going on after 2 answers of 4" in command(*arguments)[2]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["Question"]: row["prediction"] for row in csv.DictReader(file)} == FAQ
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "out.csv"]


def test_eval_scores_the_answers(command, tuned, tmp_path):
    data = write_faq(tmp_path / "a.csv", FAQ | {"Where is the bread?": "Gone."})
    found = json.loads(command("eval", tuned, data, "--generate", "--json")[1])
    assert (found["exact_match"], found["f1"]) == (0.75, 0.75)
    assert "loss" in found
    code, _, said = command("eval", tuned, questions_file(tmp_path), "--generate")
    assert (code, "line 1 has no answer" in said) == (2, True)


def test_python_answers_and_scores_as_the_commands_do(tuned, tmp_path):
    model = shoestring.load(tuned)
    assert [(each.text, each.finish_reason) for each in model.predict(FAQ)] == [(a, "stop") for a in FAQ.values()]
    assert [each.finish_reason for each in model.predict(FAQ, max_tokens=1)] == ["length"] * len(FAQ)
    assert [each.text for each in model.predict(FAQ, stop=" ")] == [text.split(" ")[0] for text in FAQ.values()]
    data = write_faq(tmp_path / "a.csv", FAQ | {"Where is the bread?": "Gone."})
    assert {each.row["Question"]: each.text for each in model.predict_files(data)} == FAQ
    assert model.score_answers(data)["exact_match"] == 0.75
    several = [{"question": question, "answers": ["Another.", answer]} for question, answer in FAQ.items()]
    (tmp_path / "b.json").write_text(json.dumps(several))
    assert model.score_answers(tmp_path / "b.json")["exact_match"] == 1


def test_scores():
    found = scores(['{"b": 2, "a": 1}', '{"a": true}', "{"], ['{"a": 1, "b": 2}', '{"a": 1}', "[]"])
    assert found == pytest.approx({"exact_match": 1 / 3, "f1": 0.5, "valid_json": 2 / 3})
    found = scores(["<think>7</think> It is $1,200.0.", "10-3", "none"], ["#### 1200", "#### -3", "#### 0"])
    assert found["number_match"] == pytest.approx(1 / 3)
