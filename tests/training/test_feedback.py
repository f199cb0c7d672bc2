"""Whole runs of DPO, ORPO, KTO and GRPO."""

import json
import shutil

import pytest
import torch
from support import all_on_disk, assert_same_run, events, flags, learned, metrics, slowly, tensors_in
from support.published import FAQ, asking, publish, write_faq

import shoestring
from shoestring import InputError
from shoestring.engine.step import Engine
from shoestring.tasks import reward_functions as rewards
from shoestring.training import reference

PAIRS = [{"prompt": f"{n} {q}", "chosen": a, "rejected": "No idea."} for n in range(3) for q, a in FAQ.items()]
REWARDS = """
import time
def letters(completions, **kwargs): return [text.count("e") for text in completions]
async def later(completions): return [1 for _ in completions]
def skips(completions, **_): return [None for _ in completions]
def same(completions, **_): return [1.0 for _ in completions]
def raises(trainer_state, completions, **_): return [1 / (2 - trainer_state.global_step) * len(x) for x in completions]
def words(completions, **_): return ["good" for _ in completions]
def nan(completions, **_): return [float("nan") for _ in completions]
def hangs(completions, **_):
    try: time.sleep(60)
    except Exception: pass
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("feedback")
    publish(folder / "base")
    write_rows(folder / "pairs.jsonl", PAIRS)
    (folder / "r.py").write_text(REWARDS)
    return folder


def settings_of(folder, kind, reward="letters", **more):
    own = {"reward": f"{folder}/r.py:{reward}", "group": 4, "max_tokens": 8} if kind == "grpo" else {}
    return {"model": folder / "base", "objective": kind, "batch": 4, "steps": 6, "lr": 0.01} | own | more


def train(folder, out, kind, reward="letters", **more):
    data = write_faq(out.parent / "faq.csv") if kind == "grpo" else folder / "pairs.jsonl"
    return shoestring.train(data, out=out, **settings_of(folder, kind, reward, **more)).out


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("dpo", 4), ("grpo", 4), *slowly(("dpo", None), ("kto", None), ("orpo", 4), ("kto", 4), ("grpo", None))],
)
def test_a_stopped_run_on_disk_ends_on_the_bits_of_one_in_ram(folder, tmp_path, kind, lora):
    expected = train(folder, tmp_path / "a", kind, lora=lora, micro_batch=2)
    with all_on_disk():
        train(folder, tmp_path / "b", kind, lora=lora, micro_batch=2, stop_at=2)
        assert_same_run(train(folder, tmp_path / "b", kind, lora=lora, micro_batch=2), expected)


def test_pairs_train_dpo_and_the_model_comes_to_prefer_the_chosen(command, folder, tmp_path):
    def preferred(model):
        return json.loads(command("eval", model, folder / "pairs.jsonl", "--json")[1])["accuracy"]

    settings = settings_of(folder, "dpo", steps=40, lora=8, out=(run := tmp_path / "run"))
    del settings["objective"]
    code, _, said = command("train", folder / "pairs.jsonl", *flags(settings))
    assert (code, "so the objective is dpo" in said) == (0, True)
    first = next(row for row in metrics(run) if "loss" in row)
    assert (first["margin"], first["distance"], first["reward"]) == (0, 0, 0)
    assert preferred(folder / "base") < 0.6 < preferred(run)
    assert metrics(run)[-1]["val_accuracy"] == 1
    assert "Distance from the reference" in command("status", run)[1]
    assert "Margin" in command("plot", run)[1]
    assert [command(name, run, "--out", tmp_path / out)[0] for name, out in (("plot", "a.png"), ("report", "a"))] == [
        0,
        0,
    ]


@pytest.mark.parametrize("kind", ["dpo", "orpo", "kto", "grpo"])
@pytest.mark.slow
def test_a_frozen_head_gives_the_gradients_of_the_general_way(folder, tmp_path, monkeypatch, kind):
    settings = {"lora": 4, "base_bits": 32, "precision": "fp32", "steps": 3, "eval_every": 0}
    expected = metrics(train(folder, tmp_path / "a", kind, **settings))
    monkeypatch.setattr("shoestring.objectives.sequences.all", lambda _: False, raising=False)
    found = metrics(train(folder, tmp_path / "b", kind, **settings))
    assert [row["grad_norm"] for row in found] == pytest.approx([row["grad_norm"] for row in expected], rel=1e-3)


def test_the_reference_is_computed_once_and_survives_a_kill(folder, tmp_path, monkeypatch):
    expected, added, add = train(folder, tmp_path / "a", "dpo"), [], reference.Reference.add

    def dying(self, *arguments):
        added.append(arguments)
        add(self, *arguments)
        if len(added) == 2:
            with (tmp_path / "b/reference.bin").open("ab") as file:
                file.write(b"torn")
            raise KeyboardInterrupt

    monkeypatch.setattr(reference.Reference, "add", dying)
    with pytest.raises(KeyboardInterrupt):
        train(folder, tmp_path / "b", "dpo")
    assert_same_run(train(folder, tmp_path / "b", "dpo"), expected)
    assert (tmp_path / "b/reference.bin").read_bytes() == (expected / "reference.bin").read_bytes()
    (tmp_path / "b/reference.bin").unlink()
    with pytest.raises(InputError, match=r"reference\.bin is missing"):
        shoestring.resume(tmp_path / "b", steps=8)


def test_a_branch_of_a_supervised_run_has_that_as_its_reference(folder, tmp_path):
    parent = shoestring.train(write_faq(tmp_path / "a.csv"), model=folder / "base", lora=4, steps=9, out=tmp_path / "a")
    arguments = {"from_": parent.out, "out": tmp_path / "b", "lr": 1e-12}
    assert shoestring.train(folder / "pairs.jsonl", **arguments, stop_at=1).step == 1
    assert shoestring.train(folder / "pairs.jsonl", **arguments).step == 5
    assert learned(tmp_path / "b")[1]["distance"] == 0
    before, after = (tensors_in(tmp_path / name / "model") for name in "ab")
    torch.testing.assert_close(after, before)


def test_grpo_raises_the_reward_and_keeps_some_answers(command, folder, tmp_path):
    run = train(folder, tmp_path / "run", "grpo", steps=30, group=8)
    found = [row["reward"] for row in metrics(run) if "reward" in row]
    assert sum(found[-5:]) > 2 * sum(found[:5])
    samples = [row for row in events(run) if row["event"] == "sample"]
    assert samples
    assert all(row["prompt"] in FAQ and float(row["reward"]) == row["text"].count("e") for row in samples)
    assert "Validation reward" in command("status", run)[1]


def test_equal_rewards_cost_no_backward_pass_and_end_the_run_early(folder, tmp_path, monkeypatch):
    monkeypatch.delattr(Engine, "gradients")
    monkeypatch.setattr("shoestring.tasks.rewards._PATIENCE", 3)
    names = [f"{folder}/r.py:{name}" for name in ("same", "later", "skips")]
    settings = settings_of(folder, "grpo", out=(run := tmp_path / "run")) | {"reward": [*names, "json"], "steps": 50}
    with pytest.raises(shoestring.InputError, match=r"(?s)in 3 steps.*same reward.*--from"):
        shoestring.train(write_faq(tmp_path / "a.csv"), **settings)
    assert [row["reward"] for row in metrics(run) if "reward" in row] == [2, 2]
    assert json.loads((run / "run.json").read_text())["state"] == "stopped"


def test_a_run_goes_on_after_its_reward_is_mended_but_only_if_it_is_named(command, folder, tmp_path):
    file = shutil.copy(folder / "r.py", tmp_path)
    settings = settings_of(folder, "grpo", out=(run := tmp_path / "run")) | {"reward": f"{file}:raises"}
    code, _, said = command("train", data := write_faq(tmp_path / "a.csv"), *flags(settings))
    assert (code, "ZeroDivisionError" in said, "(line 7)" in said, "a.csv, " in said) == (2, True, True, True)
    assert json.loads(command("status", run, "--json")[1])["checkpoints"] == [2]
    (tmp_path / "r.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{REWARDS}\nraises = letters")
    for arguments in (
        ["resume", run],
        ["train", data, "--out", run],
        ["train", "--from", run, "--out", tmp_path / "b", "--steps", 9],
        ["train", "--config", run / "config.toml", "--out", tmp_path / "c"],
    ):
        code, _, said = command(*arguments)
        assert (code, f"If you trust it, add: --reward {file}:raises" in said) == (2, True)
    assert not (tmp_path / "ran").exists()
    assert command("resume", run, "--reward", f"{file}:raises")[0] == 0


@pytest.mark.parametrize(
    ("name", "answer", "expected", "reward"),
    [
        ("exact", ' {"a": 1}', '{"a":1}', 1),
        ("number", "So 1,200.", "#### 1200", 1),
        ("number", "x", "3", 0),
        ("json", "{", "", 0),
    ],
)
def test_built_in_rewards(name, answer, expected, reward):
    assert rewards.Rewards([name]).of({"expected": expected}, [answer], [[]], 1) == [reward]


def turn(role, text):
    return {"from": role, "value": text}


def saying(text):
    return [{"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"prompt": asking("Why?"), "chosen": saying("So."), "rejected": saying("No.")},
        {"chosen": asking("Why?") + saying("So."), "rejected": asking("Why?") + saying("No.")},
        {
            "prompt": "Why?",
            "messages": [],
            "chosen": asking("Why?") + saying("So."),
            "rejected": asking("Why?") + saying("No."),
        },
        {"chosen": "Why? So.", "rejected": "Why? No."},
        {"chosen": "\n\nHuman: Why?\n\nAssistant: So.", "rejected": "\n\nHuman: Why?\n\nAssistant: No."},
        {"instruction": "Why?", "input": "", "output": "Other.", "chosen": "So.", "rejected": "No."},
        {"conversations": [turn("human", "Why?")], "chosen": turn("gpt", "So."), "rejected": turn("gpt", "No.")},
        {"messages": asking("Why?") + saying("So."), "rejected_response": "No."},
        {
            "input": {"messages": asking("Why?")},
            "preferred_output": saying("So."),
            "non_preferred_output": saying("No."),
        },
    ],
)
def test_every_layout_of_a_pair_shows_both_answers(command, folder, tmp_path, row):
    arguments = "data", write_rows(tmp_path / "a.jsonl", [row]), "--objective", "dpo"
    expected = {"messages": asking("Why?") + saying("So."), "rejected": saying("No.")[0]}
    assert json.loads(command(*arguments, "--jsonl")[1] or "null") == expected
    shown = command(*arguments, "--show", 1, "--model", folder / "base")[1]
    assert shown.index(", chosen") < shown.index("⟦So.<|im_end|>⟧") < shown.index(", rejected") < shown.index("⟦No.")


@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"prompt": "Why?", "completion": "So.", "label": False}, False),
        ({"prompt": asking("Why?"), "completion": saying("So."), "label": True}, True),
        ({"instruction": "Why?", "output": "So.", "kto_tag": "true"}, True),
        ({"messages": asking("Why?") + saying("So."), "label": 0}, False),
    ],
)
def test_every_layout_of_a_rated_answer(command, tmp_path, row, label):
    found = command("data", write_rows(tmp_path / "a.jsonl", [row]), "--objective", "kto", "--jsonl")[1]
    assert json.loads(found) == {"messages": asking("Why?") + saying("So."), "label": label}


def test_pairs_with_a_plain_answer_are_still_pairs(command, folder, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [row | {"output": "So."} for row in PAIRS])
    code, _, said = command("train", data, "--model", folder / "base", "--steps", 1, "--out", tmp_path / "run")
    assert (code, "not used: output" in said, "margin" in metrics(tmp_path / "run")[1]) == (0, True, True)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ([{"prompt": "a", "completion": "b"}], "--objective dpo", "needs prompt, chosen and rejected"),
        ([{"prompt": "a", "completion": "b"}], "--objective kto", "nothing says whether"),
        ([{"prompt": "a", "completion": "b", "label": 3}], "--objective kto", '"label" is 3'),
        ([{"prompt": "a", "chosen": "b", "rejected": "b"}], "", "two answers are the same"),
        ([{"prompt": "a", "completion": "b"}], "--objective grpo", "needs a reward"),
        ([{"prompt": "a"}], "--objective grpo --reward rm", "FILE.py:FUNCTION"),
        ([{"prompt": "a"}], "--objective grpo --reward no.py:f", "does not exist"),
        ([{"prompt": "a"}], "--objective grpo --reward json --beta 1", "--beta has no effect"),
        (PAIRS, "--group 4", "--group has no effect"),
    ],
)
def test_bad_input_leaves_nothing(command, folder, tmp_path, data, arguments, message):
    data = write_rows(tmp_path / "a.jsonl", data)
    code, _, said = command("train", data, "--model", folder / "base", *arguments.split(), "--out", tmp_path / "run")
    assert (code, message in said, (tmp_path / "run").exists()) == (2, True, False), said
