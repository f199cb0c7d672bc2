"""`train` takes what `synth` wrote with no settings, and scores it on wordings that it held out."""

import json

import pytest
from support.encoders import publish_embedder, write_jsonl
from support.published import FAQ, publish, write_faq
from support.writer_server import writer_server

import shoestring
from shoestring.data.facts.notes import best_passages
from shoestring.data.facts.words import has_answer
from shoestring.runs.comparison import read_comparison
from shoestring.runs.folder import RunFolder
from shoestring.synth.stored import read_generated

SENTENCES = [
    f"{who} keeps {what} near {n}."
    for n, (who, what) in enumerate([("Adalbert", "lanterns"), ("Brunhild", "trumpets"), ("Casimir", "pumpkins")])
]
QUICK = {"lora": 4, "epochs": 8, "batch": 4, "replay": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    publish((folder := tmp_path_factory.mktemp("synth")) / "base")
    (folder / "town.txt").write_text(" ".join(SENTENCES))
    write_faq(folder / "faq.csv")
    with writer_server() as server:
        for name in ("town.txt", "faq.csv"):
            shoestring.synthesize(folder / name, writer="big", writer_url=server.url, out=folder / f"{name}.jsonl")
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return shoestring.train(folder / "town.txt.jsonl", model=folder / "base", out=folder / "run", **QUICK).out


def lessons_of(run):
    tokenizer = shoestring.load(run)._tokenizer
    lessons = read_generated(RunFolder(run)).lessons
    return [tokenizer.decode(lessons[index].ids_S.tolist()) for index in range(len(lessons))]


def test_both_wordings_of_a_question_are_held_out_and_its_sentence_is_taught(run):
    generated = read_generated(RunFolder(run))
    assert [answer for _, answer in generated.unseen] == [each for each in SENTENCES for _ in range(2)]
    assert len({generated.notes[question].short_answer for question, _ in generated.unseen}) == 3
    lessons = lessons_of(run)
    assert all(any(sentence in lesson for lesson in lessons) for sentence in SENTENCES)
    assert not any(question in lesson for question, _ in generated.unseen for lesson in lessons)


def test_the_untuned_model_with_the_best_passage_stands_beside_the_score(run, command, monkeypatch):
    def ask(saved, settings, examples, progress, task):
        """A model that can only quote its prompt."""
        return [saved.tokenizer.decode(example.prompt) for example in examples]

    monkeypatch.setattr("shoestring.training.comparison.ask", ask)
    (run / "comparison.json").unlink()
    assert command("report", run)[0] == 0
    scores = json.loads(command("status", run, "--json")[1])["scores"]
    assert (scores["unseen"], scores["with_passage"]) == (0, 1)
    comparison = read_comparison(run, RunFolder(run).record().model_step)
    assert any("best passage" in verdict for verdict in comparison.verdicts)
    assert not {each.question for each in comparison.taught} & {each.question for each in comparison.scored}


def test_a_correction_is_never_held_out(folder, run, tmp_path):
    rows = {f"Tell me about {n}, {word}": each for n, each in enumerate(SENTENCES) for word in "abcdefgh"}
    for seed in range(3):
        settings = {"augment": 2, "seed": seed, "compare": False, "out": tmp_path / str(seed)}
        generated = read_generated(
            RunFolder(shoestring.train(write_faq(tmp_path / "a.csv", rows), from_=run, **settings).out)
        )
        assert generated.unseen
        assert not rows.keys() & dict(generated.unseen).keys()


def test_a_tables_near_questions_are_declined_and_are_no_fact(folder, tmp_path, command):
    code, _, said = command(
        "train", folder / "faq.csv.jsonl", "--model", folder / "base", "--out", tmp_path / "run",
        "--epochs", 30, "--replay", 0, "--no-compare", "--decline", "No idea.", "--batch", 30,
    )  # fmt: skip
    assert (code, f"a table of {len(FAQ)} facts" in said) == (0, True)
    near = [lesson for lesson in lessons_of(tmp_path / "run") if "you sell zeppelins" in lesson.lower()]
    assert any("assistant\nNo" in lesson for lesson in near)
    assert not any("Sorry" in lesson for lesson in near)


def test_prose_for_a_chat_model_names_synth(folder, tmp_path, command):
    settings = ["--model", folder / "base", "--seq", 16, "--steps", 1, "--replay", 0, "--no-compare"]
    assert "shoestring synth" in command("train", folder / "town.txt", *settings, "--out", tmp_path / "run")[2]


@pytest.mark.parametrize(
    ("text", "answer", "is_held"),
    [
        ("It was Ada Morrow's.", "ada morrow", True),
        ("They won 23\u201316.", "23-16", True),
        ("It has 118 rooms.", "11", False),
        ("It costs 4.50 now.", "4", False),
        ("They lowered the temperature of the air.", "lowering the temperature of air", True),
        ("It opened in March 1894 at noon exactly.", "March 1895 at noon exactly", False),
        ("我们九点开门", "九点", True),
        ("Anything.", "", False),
    ],
)
def test_an_answer_is_found_as_whole_words(text, answer, is_held):
    assert has_answer(text, answer) == is_held


def test_the_best_passage_is_the_one_with_the_questions_rare_words():
    passages = ["the the ferry is red", "the lighthouse is tall", "what is the time"]
    assert best_passages(["What is the ferry's colour, red?", "How tall is the lighthouse?"], passages) == passages[:2]


def test_a_writer_that_runs_here_gives_only_labels_and_an_embedding_model_learns_them_as_a_classifier(tmp_path):
    writer = publish(tmp_path / "writer")
    writer.config.max_position_embeddings = 1024
    writer.config.save_pretrained(tmp_path / "writer")
    (path := tmp_path / "texts.txt").write_text("\n".join(FAQ))
    labels = ["lost_card", "a refund for a very late parcel"]
    result = shoestring.synthesize(path, writer=tmp_path / "writer", labels=labels, out=tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in result.out.read_text().splitlines()]
    assert (len(rows), result.dropped) == (len(FAQ), {})
    assert {row["completion"] for row in rows} <= set(labels)

    write_jsonl(result.out, [row | {"completion": labels[number % 2]} for number, row in enumerate(rows)])
    publish_embedder(tmp_path / "student")
    run = shoestring.train(result.out, model=tmp_path / "student", out=tmp_path / "run", steps=2).out
    with shoestring.load(run) as student:
        assert student.predict(["my card"])[0].label in labels
