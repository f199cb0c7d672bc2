"""What a fine-tune holds out, which checkpoint it ships, and how it shows that it worked."""

import json

import bs4
import datasets
import pandas as pd
import pytest
import torch
from support import assert_same_run, flags, metrics
from support.published import FAQ, asking, publish, transformers_reply, write_faq

import shoestring
from shoestring import InputError
from shoestring.data import scan
from shoestring.training.estimate import forecast

HOSTILE = "<script>alert(1)</script> {{ 7*7 }} \x1b[2J"
NUMBERED = {f"Q{n}": f"A{n}" for n in range(200)}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    settings = {"model": base, "lora": 16, "steps": 160, "batch": 4, "lr": 0.02, "augment": 0, "replay": 0}
    return shoestring.train(write_faq(folder / "faq.csv"), out=folder / "run", **settings).out


def recorded(run, name="run.json"):
    return json.loads((run / name).read_text())


def test_every_row_is_taught_and_answered_exactly(command, tuned, base):
    assert recorded(tuned)["model_step"] == 160
    found = recorded(tuned, "comparison.json")
    assert (found["is_held_out"], found["before"]["exact_match"], found["after"]["exact_match"]) == (False, 0, 1)
    assert {answer["question"]: answer["after"] for answer in found["answers"]} == FAQ
    for question, answer in FAQ.items():
        assert command("chat", tuned, "--prompt", question)[1] == f"{answer}\n"
    assert recorded(tuned, "model/generation_config.json")["do_sample"] is False
    code, out, said = command("resume", tuned)
    assert (code, "on 4 taught examples" in said, "loss on taught examples" in out) == (0, True, True)


@pytest.mark.parametrize(("steps", "temperature"), [(2, 0.6), (120, 0)])
def test_the_bases_sampling_is_kept_unless_answers_were_learned_by_heart(tmp_path, steps, temperature):
    publish(tmp_path / "base", noise=0.02)
    (tmp_path / "base/generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    settings = {"model": tmp_path / "base", "steps": steps, "batch": 4, "lr": 0.01, "compare": False, "augment": 0}
    run = shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / "run", **settings).out
    exported = shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf")
    assert f"PARAMETER temperature {temperature}" in exported.modelfile.read_text()
    assert shoestring.load(exported.path)._tokenizer.sampling["temperature"] == pytest.approx(temperature)


def test_even_a_short_run_ends_with_the_bases_answers_and_its_own(command, base, tmp_path, monkeypatch):
    monkeypatch.setattr("shoestring.inference.loading._in_bits", lambda saved, *_: saved)
    settings = {"model": base, "steps": 1, "lr": 0.02, "augment": 0, "out": (run := tmp_path / "run")}
    said = command("train", write_faq(tmp_path / "a.csv"), *flags(settings))[2]
    assert "It was trained on those examples" in said
    first = recorded(run, "comparison.json")["answers"][0]
    for model, text in ((base, first["before"]), (run / "model", first["after"])):
        assert transformers_reply(model, first["question"])[0].strip().startswith(text[:10].strip())
    assert json.loads(command("status", run, "--json")[1])["scores"]["unseen"] is None


@pytest.mark.parametrize(("option", "is_said"), [("--no-compare", False), ("--deadline=1h", True)])
def test_it_is_left_out_only_on_request_or_aloud(command, base, tmp_path, option, is_said):
    run = tmp_path / "run"
    said = command("train", write_faq(tmp_path / "a.csv"), option, *flags({"model": base, "steps": 1, "out": run}))[2]
    assert not (run / "comparison.json").exists()
    assert ("were not compared" in said) == is_said


@pytest.mark.parametrize(
    ("few", "settings", "taught", "chooses"),
    [(2000, {}, [200], False), (100, {}, range(180, 200), False), (2000, {"hold_out": 0.3}, range(120, 160), True)],
)
def test_rows_are_held_out_only_of_many_or_on_request(base, tmp_path, monkeypatch, few, settings, taught, chooses):
    monkeypatch.setattr(scan, "_FEW_EXAMPLES", few)
    data = write_faq(tmp_path / "a.csv", NUMBERED)
    run = shoestring.train(
        data, model=base, out=tmp_path / "run", epochs=1, batch=1, stop_at=1, augment=0, **settings
    ).out
    assert recorded(run)["recipe"]["steps"] in taught
    assert recorded(run)["ships_last"] is not chooses
    monkeypatch.setattr(scan, "_FEW_EXAMPLES", 0)
    assert shoestring.resume(run, stop_at=2).step == 2


def test_no_checkpoint_is_chosen_on_a_handful(base, tmp_path):
    val = write_faq(tmp_path / "val.csv", {"Why?": "Zq jx!"})
    result = shoestring.train(
        write_faq(tmp_path / "a.csv"),
        val=val,
        model=base,
        out=tmp_path / "run",
        steps=30,
        lr=0.02,
        eval_every=5,
        augment=0,
    )
    losses = {row["step"]: row["val_loss"] for row in metrics(result.out) if "val_loss" in row and row["step"]}
    assert min(losses, key=losses.get) < result.model_step == 30


def test_the_report_has_every_held_out_answer_with_the_wrong_first(command, tuned, tmp_path):
    asked = dict(list(FAQ.items())[:1]) | {f"{HOSTILE}{n}": HOSTILE for n in range(24)}
    settings = {"from_": tuned, "val": write_faq(tmp_path / "val.csv", asked), "steps": 161, "lr": 1e-6}
    run = shoestring.train(out=tmp_path / "run", **settings).out
    assert command("report", run)[:2] == (0, f"Wrote {run / 'report.html'}.\n")
    page = bs4.BeautifulSoup((run / "report.html").read_text(encoding="utf-8"), "html.parser")
    rows = [[cell.text for cell in row("td")] for row in page.select_one(".answers")("tr")[1:]]
    assert [row[0] for row in rows] == 24 * ["wrong"] + ["right"]
    assert rows[0][2] == HOSTILE.replace("\x1b", "\\x1b")
    assert rows[-1][1:4] == ["Who paints the moon?", "My aunt paints it.", "My aunt paints it."]
    assert "on 25 held-out examples" in page.text
    assert not page.select("script, link, img, [src], [href]")
    titles = [title.text for title in page.select(".chart strong")]
    assert titles == ["Loss", "Learning rate", "Tokens per second", "Peak memory (MB)"]


def test_the_report_replaces_only_a_report_and_does_without_the_data(command, trained, base, tmp_path):
    (other := tmp_path / "index.html").write_text("mine")
    assert (command("report", trained, "--out", other)[0], other.read_text()) == (2, "mine")
    assert [command("report", trained, "--out", tmp_path / "a.html")[0] for _ in range(2)] == [0, 0]
    run = shoestring.train(data := write_faq(tmp_path / "a.csv"), model=base, out=tmp_path / "run", steps=2).out
    data.unlink()
    code, _, said = command("report", run)
    assert (code, "a.csv does not exist" in said) == (0, True)
    assert "was not asked" in (run / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_records_in_memory_are_learned_as_their_file_is(base, tmp_path, kind):
    records = [{"Question": question, "Answer": answer, "n": None} for question, answer in FAQ.items()]
    records[0]["n"] = 1.5
    settings = {"model": base, "steps": 3, "batch": 2}
    expected = shoestring.train(write_faq(tmp_path / "a.csv"), out=tmp_path / "a", **settings).out
    shoestring.train(kind(records), out=tmp_path / "b", stop_at=1, **settings)
    shoestring.resume(tmp_path / "b", stop_at=2)
    assert_same_run(shoestring.train(kind(records), out=tmp_path / "b", **settings).out, expected)
    with pytest.raises(InputError, match="not what the run began with"):
        shoestring.train(kind(records[1:]), out=tmp_path / "b")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"messages": asking("a"), "x": object()}], "record 0 cannot be used: it holds a object"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), "has the splits train"),
        ([{"question": "a", "answer": torch.ones(1)}, 7], "line 2"),
        (pd.DataFrame({"question": [], "answer": []}), "empty"),
        ([], "empty"),
    ],
)
def test_bad_records_are_named(base, tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        shoestring.train(data, model=base, out=tmp_path / "run")


def test_a_much_faster_setting_is_named_with_both_times(command, base, tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "measure_step", lambda setup, *_: 1.0 if setup.model_config.is_packed else 3.0)
    arguments = ["plan", write_faq(tmp_path / "a.csv"), "--model", base, "--steps", 10]
    assert "with --lora 16, about 10s in place of 30s" in command(*arguments)[1]
    assert "with --base-bits 8" in command(*arguments, "--lora", 4, "--base-bits", 32)[1]
    assert "Faster" not in command(*arguments, "--lora", 4)[1]
