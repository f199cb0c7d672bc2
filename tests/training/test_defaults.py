"""No default does harm, or nothing, in silence; and each piece of advice can be followed."""

import json
import re
import shlex

import pytest
from support import assert_same_bits, flags, metrics, prose, tensors_in
from support.published import FAQ, publish, write_faq

import shoestring
from shoestring.training.config import resolve

QUICK = {"replay": 0, "augment": 0, "compare": False}
PAIRS = [{"prompt": question, "chosen": answer, "rejected": answer + " Or not."} for question, answer in FAQ.items()]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("base"))
    return folder


def recorded(run):
    return json.loads((run / "run.json").read_text())


def context_of(base):
    return json.loads((base / "config.json").read_text())["max_position_embeddings"]


def test_the_length_follows_the_data(base, tmp_path, monkeypatch):
    monkeypatch.setattr(resolve, "_TUNING_SEQ", 24)
    rows = [{"prompt": "Why?", "completion": "So."}, {"prompt": prose(100), "completion": prose(60, seed=1)}]
    run = shoestring.train(rows, model=base, out=tmp_path / "run", batch=2, steps=2, stop_at=1, **QUICK).out
    whole = shoestring.train(
        rows, model=base, out=tmp_path / "whole", batch=2, steps=2, seq=context_of(base), **QUICK
    ).out
    assert recorded(run)["recipe"]["seq"] > 24
    assert [row.get("tokens") for row in metrics(shoestring.resume(run).out)] == [
        row.get("tokens") for row in metrics(whole)
    ]


@pytest.mark.parametrize(("objective", "key"), [("causal", "completion"), ("dpo", "chosen"), ("classify", "text")])
def test_what_does_not_fit_is_refused_or_counted_everywhere(command, base, tmp_path, objective, key):
    rows = [pair | {"completion": pair["chosen"]} for pair in PAIRS]
    if objective != "dpo":
        rows = [
            {"prompt": a, "completion": b} if objective == "causal" else {"text": a, "label": b[0]}
            for a, b in FAQ.items()
        ]
    rows[0] = rows[0] | {key: prose(20 * context_of(base))}
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["train", data, "--no-compare", *flags({"model": base, "objective": objective, "steps": 1, "batch": 2})]
    code, _, said = command(*arguments, "--out", tmp_path / "refused")
    assert (code, "1 training record would not fit" in said) == (2, True)
    for choice, counts in (("cut", (1, 0)), ("skip", (0, 1))):
        code, _, said = command(*arguments, "--overlong", choice, "--out", run := tmp_path / choice)
        remark = f"{counts[0]} were cut off at {context_of(base):,} tokens and {counts[1]} left out"
        assert (code, remark in said.splitlines()[-1]) == (0, True)
        status = json.loads(command("status", run, "--json")[1])
        assert (status["records_cut"], status["records_left_out"]) == counts
    command("report", run)
    assert remark in (run / "report.html").read_text(encoding="utf-8")


def test_a_rate_of_the_users_own_gets_the_alpha_that_it_was_meant_for(base, tmp_path):
    def recipe(name, **settings):
        faq = write_faq(tmp_path / "faq.csv")
        run = shoestring.train(faq, model=base, out=tmp_path / name, lora=16, steps=1, compare=False, **settings).out
        return [recorded(run)["recipe"][name] for name in ("lora_alpha", "clip")]

    assert recipe("default", replay=0) == [2, 0.05]
    assert recipe("own", replay=0, lr=2e-4) == [32, 1]


def test_a_short_document_is_trained_whole(base, tmp_path):
    (data := tmp_path / "a.txt").write_text(prose(150))
    run = shoestring.train(data, model=base, out=tmp_path / "run", **QUICK).out
    tokens = shoestring.load(base).evaluate(data).tokens
    assert [row["tokens"] for row in metrics(run) if "loss" in row] == [tokens * step for step in range(1, 11)]


@pytest.mark.parametrize("settings", [{"augment": 0}, {"augment": 3}], ids=str)
def test_val_changes_nothing_that_is_learned(base, tmp_path, settings):
    data = write_faq(tmp_path / "a.csv")
    val = write_faq(tmp_path / "val.csv", {f"Q{n}?": "Zq." for n in range(40)})
    settings = settings | {"model": base, "lora": 2, "compare": False}
    plain = shoestring.train(data, out=tmp_path / "plain", **settings).out
    measured = shoestring.train(data, val=val, out=tmp_path / "measured", eval_every=2, **settings).out
    assert_same_bits(tensors_in(measured / "model"), tensors_in(plain / "model"))


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_keep_the_chosen_answers(base, tmp_path, objective):
    data = write_faq(tmp_path / "a.csv")
    settings = {"model": base, "objective": objective, "steps": 12, "lr": 0.003, "replay": 0, "compare": False}
    losses = [
        shoestring.load(shoestring.train(PAIRS, out=tmp_path / str(weight), sft_weight=weight, **settings).out)
        .evaluate(data)
        .loss
        for weight in (None, 0)
    ]
    assert losses[0] < min(losses[1], shoestring.load(base).evaluate(data).loss)


def test_a_damaged_reference_is_noticed_and_the_advice_works(command, base, tmp_path):
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    run = shoestring.train(data, model=base, out=tmp_path / "run", steps=2, stop_at=1, replay=0).out
    content = bytearray((run / "reference.bin").read_bytes())
    content[-3] ^= 1
    (run / "reference.bin").write_bytes(content)
    code, _, said = command("resume", run)
    assert (code, "reference.bin is missing or damaged" in said) == (2, True)
    advice = (
        re.search(r"shoestring (train .*)", said)[1].replace("DATA", str(data)).replace("NEW", str(tmp_path / "new"))
    )
    assert command(*shlex.split(advice), "--no-compare")[0] == 0


@pytest.mark.parametrize("key", ["files", "shards"])
def test_a_token_index_without_a_key_is_made_again(base, tmp_path, key):
    run = shoestring.train(
        write_faq(tmp_path / "a.csv"), model=base, out=tmp_path / "run", steps=2, stop_at=1, **QUICK
    ).out
    (path,) = run.glob("cache/tokens-*/index.json")
    path.write_text(json.dumps({name: value for name, value in json.loads(path.read_text()).items() if name != key}))
    assert shoestring.resume(run).state == "finished"


def test_after_the_data_is_edited_both_ways_to_go_on_work(command, base, tmp_path):
    data = write_faq(tmp_path / "a.csv")
    arguments = ["train", data, "--no-compare", *flags({"model": base, "augment": 0, "replay": 0})]
    assert command(*arguments, "--out", tmp_path / "run")[0] == 0
    write_faq(data, FAQ | {"Why?": "So."})
    code, _, said = command(*arguments, "--out", tmp_path / "run")
    assert (code, "another --out" in said) == (2, True)
    assert command(*arguments, "--out", tmp_path / "anew")[0] == 0
    assert command(*arguments, "--from", tmp_path / "run", "--out", tmp_path / "branch")[0] == 0
    assert next(row["step"] for row in metrics(tmp_path / "branch") if "loss" in row) == 1
