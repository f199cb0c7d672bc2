import io
import itertools
import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from support import TINY, all_on_disk, assert_same_run, flags, metrics, prose, snapshot, tensors_in
from support.published import (
    AS_WRITTEN,
    FAQ,
    asking,
    byte_level_tokenizer,
    opened,
    our_logits,
    publish,
    their_logits,
    transformers_reply,
    write_faq,
)

import shoestring
from shoestring import InputError
from shoestring.training.observer import Observer

IDS = list(range(5, 60))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("base"), dtype=torch.bfloat16, noise=0.02)
    return folder


@pytest.fixture(scope="module")
def faq(tmp_path_factory):
    return write_faq(tmp_path_factory.mktemp("faq") / "faq.csv")


def tune(faq, base, out, **settings):
    return shoestring.train(
        faq,
        **{"val": faq, "model": base, "out": out, "batch": 4, "steps": 6, "lr": 0.01}
        | AS_WRITTEN
        | {"compare": False}
        | settings,
    )


def test_a_first_fine_tune(command, faq, base, tmp_path, monkeypatch):
    run, system = tmp_path / "run", 'Say "yes" {{ or }} no.'
    code, out, err = command("data", faq, "--show", 1, "--model", base, "--system", system)
    assert f"{system}<|im_end|>" in out
    assert "assistant\n⟦My aunt paints it.<|im_end|>⟧" in out
    assert "4 records (prompt=Question, response=Answer)" in err
    records = [json.loads(line)["messages"] for line in command("data", faq, "--jsonl")[1].splitlines()]
    assert {question["content"]: answer["content"] for question, answer in records} == FAQ

    settings = {
        "model": base,
        "val": faq,
        "system": system,
        "batch": 4,
        "steps": 120,
        "lr": 0.01,
        "out": run,
        "augment": 0,
        "replay": 0,
    }
    code, out, err = command("train", faq, *flags(settings))
    assert (code, f"shoestring chat {run}" in err) == (0, True)
    before, *_, after = (row for row in metrics(run) if "val_loss" in row)
    assert (before["step"], after["val_loss"] < 0.02 * before["val_loss"]) == (0, True)
    assert json.loads(command("eval", run, faq, "--json")[1])["loss"] == pytest.approx(after["val_loss"], rel=1e-3)

    monkeypatch.setattr("sys.stdin", io.StringIO("\n/new\n".join(FAQ) + "\n/exit\nignored\n"))
    code, out, err = command("chat", run, "--temperature", 0)
    assert (code, out) == (0, "".join(f"{answer}\n" for answer in FAQ.values()))
    assert "Using the last checkpoint" in err
    assert command("export", run, "--format", "hf", "--out", tmp_path / "hf")[0] == 0
    for folder in (run / "model", tmp_path / "hf"):
        assert [transformers_reply(folder, question) for question in FAQ] == [(answer, True) for answer in FAQ.values()]


@pytest.mark.parametrize(("micro_batch", "momentum"), [(1, None), (4, None), (4, 0.5)])
def test_losses_follow_a_plain_transformers_loop(faq, base, tmp_path, micro_batch, momentum):
    settings = {"micro_batch": micro_batch, "momentum": momentum, "schedule": "constant", "warmup": 0}
    settings |= {"precision": "fp32"} if momentum else {}  # less momentum magnifies rounding
    run = tune(faq, base, tmp_path / "run", **settings).out
    model, tokenizer = opened(base), transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = "<|im_end|>"
    wholes = [[*asking(question), {"role": "assistant", "content": answer}] for question, answer in FAQ.items()]
    texts = [text.removesuffix("\n") for text in tokenizer.apply_chat_template(wholes, tokenize=False)]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, question in zip(labels, FAQ, strict=True):
        row[: len(tokenizer.apply_chat_template(asking(question), add_generation_prompt=True).input_ids)] = -100
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(momentum or 0.9, 0.95), weight_decay=0)
    for row in (row for row in metrics(run) if "loss" in row):
        (loss := model(**batch, labels=labels).loss).backward()
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-3)
        assert row["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-2)
        assert row["tokens"] == row["step"] * (batch.attention_mask.sum() - len(FAQ))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("settings", [{}, {"lora": 4}, {"ternary": True}], ids=str)
def test_a_fine_tune_resumes_from_disk_to_the_same_bits_without_its_model(faq, base, tmp_path, settings):
    settings, copy = settings | {"batch": 3, "micro_batch": 2}, shutil.copytree(base, tmp_path / "copy")
    expected, before = tune(faq, base, tmp_path / "a", **settings).out, snapshot(copy)
    with all_on_disk():
        tune(faq, copy, tmp_path / "b", **settings, stop_at=2)
        assert snapshot(copy) == before
        shutil.rmtree(copy)
        found = tune(faq, copy, tmp_path / "b", **settings).out
    assert_same_run(found, expected)


def test_scratch_files_do_not_pile_up_as_examples_vary(base, tmp_path, monkeypatch):
    counts, data = [], write_faq(tmp_path / "a.csv", {f"Q{n}": "1" * n for n in range(1, 60)})
    monkeypatch.setattr(Observer, "recorded", lambda *_: counts.append(len(list(tmp_path.glob("run/scratch/*")))))
    with all_on_disk():
        tune(data, base, tmp_path / "run", steps=25, eval_every=0)
    assert counts[-1] == counts[5]


@pytest.mark.parametrize("variant", ["qwen2", "gpt2"])
def test_lora_saves_only_adapters_and_ships_merged_or_for_peft(faq, tmp_path, variant):
    original = publish(tmp_path / "base", variant, tokenizer=byte_level_tokenizer(None))
    targets = "c_attn,c_fc" if variant == "gpt2" else "v_proj,down_proj"
    run = tune(faq, tmp_path / "base", tmp_path / "run", lora=4, lora_alpha=12, lora_targets=targets, base_bits=32).out
    assert all(".lora_" in name for name in tensors_in(run / "checkpoints/step-000006"))
    expected = our_logits(shoestring.load(run), IDS)
    assert (expected - their_logits(original, IDS)).abs().max() > 0.1
    adapter = shoestring.export_model(run, format="hf", out=tmp_path / "adapter", adapter=True).path
    merged = shoestring.export_model(run, format="hf", out=tmp_path / "merged").path
    for model in (opened(run / "model"), opened(merged), peft.PeftModel.from_pretrained(original, adapter)):
        torch.testing.assert_close(their_logits(model, IDS), expected, rtol=0, atol=2e-4)
    assert "### Assistant" in transformers.AutoTokenizer.from_pretrained(merged).chat_template

    again = tune(faq, run, tmp_path / "again", steps=1).out
    assert metrics(again)[0]["val_loss"] == pytest.approx(metrics(run)[-1]["val_loss"], rel=1e-5)
    branch = shoestring.train(from_=run, out=tmp_path / "branch", steps=8)
    assert branch.val_loss < metrics(run)[-1]["val_loss"]
    with (run / "base/model.safetensors").open("r+b") as file:
        file.write(b"\0")
    with pytest.raises(InputError, match="has changed"):
        shoestring.load(run)


def test_the_best_checkpoint_is_shipped_with_a_warning_if_it_is_no_gain(trained, tmp_path, caplog):
    data = write_faq(tmp_path / "a.csv")
    (tmp_path / "val.txt").write_text(prose(2000, seed=3))
    settings = {"val": tmp_path / "val.txt", "seq": 64, "steps": 20, "eval_every": 2, "keep": 1}
    result = tune(data, trained, tmp_path / "run", **settings)
    losses = {row["step"]: row["val_loss"] for row in metrics(result.out) if "val_loss" in row and row["step"]}
    assert shoestring.load(result.out).step == result.model_step == min(losses, key=losses.get) < 20
    assert "worse than before training" in caplog.text
    best, shipped = (our_logits(shoestring.load(path), IDS[:30]) for path in (result.out, result.out / "model"))
    assert torch.equal(best, shipped)


def test_ternary_rounding_is_blended_in(trained, text_file, tmp_path):
    def losses(name, **settings):
        run = shoestring.train(
            text_file, model=trained, out=tmp_path / name, ternary=True, steps=40, lr=1e-5, **settings
        ).out
        return run, [row["loss"] for row in metrics(run) if "loss" in row]

    (run, blended), (_, abrupt) = losses("a"), losses("b", ternary_ramp=0)
    assert metrics(run)[0]["val_loss"] == pytest.approx(metrics(trained)[-1]["val_loss"], abs=0.1)
    assert blended[0] < abrupt[0] - 0.1
    assert blended[20:] == pytest.approx(abrupt[20:], abs=0.05)
    assert json.loads((run / "model/config.json").read_text())["quantization_config"]["quant_method"] == "bitnet"


@pytest.mark.slow
def test_the_default_is_a_few_epochs_which_time_only_shortens(base, tmp_path):
    data = write_faq(tmp_path / "a.csv", {f"Q{n}": f"A{n}" for n in range(200)})

    def steps(name, **settings):
        shoestring.train(data, val=data, model=base, out=tmp_path / name, stop_at=1, **settings)
        return json.loads((tmp_path / name / "run.json").read_text())["recipe"]["steps"]

    assert steps("a") == steps("b", time="9h") == 200
    assert steps("c", time="0.001s") == 1
    assert shoestring.train(data, out=tmp_path / "b", time="540m", stop_at=2).step == 2
    with pytest.raises(InputError, match="--time: the run has 9h"):
        shoestring.train(data, out=tmp_path / "b", time="8h")


def test_sources_mix_by_weight_and_resume_without_their_files(faq, text_file, tmp_path):
    data = [shutil.copy(path, tmp_path) for path in (text_file, faq)]
    settings = TINY | {"seq": 96, "mix": "1,3", "steps": 8, "tokenizer": "bytes"}
    expected = shoestring.train(data, out=tmp_path / "a", **settings).out
    totals = [0] + [row["tokens"] for row in metrics(expected) if "loss" in row]
    # Each step has one window of text, and three conversations of 49 to 81 tokens.
    assert all(96 + 3 * 49 <= b - a <= 96 + 3 * 81 for a, b in itertools.pairwise(totals))
    shoestring.train(data, out=tmp_path / "b", **settings, stop_at=3)
    for path in data:
        os.remove(path)
    assert_same_run(shoestring.resume(tmp_path / "b").out, expected)


def test_chat_remembers_and_then_forgets_aloud(base, caplog):
    messages, model = [], shoestring.load(base, seq=96)
    for question in FAQ:
        messages += asking(question)
        reply = model.chat(messages, temperature=0, max_tokens=4)
        assert reply == shoestring.load(base, seq=96).chat(messages, temperature=0, max_tokens=4)
        assert ("no longer sees" in caplog.text) == (len(model._chat().prompt(messages)) > 92)
        messages.append({"role": "assistant", "content": reply})
    assert "no longer sees" in caplog.text


def test_plan_counts_the_examples(command, faq, base):
    plan = json.loads(command("plan", faq, "--val", faq, "--model", base, "--epochs", 6, "--json")[1])
    assert (plan["steps"], plan["params"]) == (3, opened(base).num_parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train {faq} --model {base} --width 64", "--width cannot change"),
        ("train {faq} --model {base} --tokenizer bytes", "--tokenizer cannot change"),
        ("train {faq} --model {base} --lora 4 --ternary", "cannot be merged"),
        ("train {faq} --model {base} --lora 4 --lora-targets query", "Choose among q_proj"),
        ("train {faq} --model {base} --lora-alpha 4", "no effect"),
        ("train {faq} --model {base} --replay 0 --replay-weight 2", "no effect"),
        ("train {faq} --model {base} --ternary-ramp 4", "only with --ternary"),
        ("train {faq} --model {base} --seq 8", "would not fit in 8 tokens"),
        ("train {faq} --model {base} --system <|im_end|>", "control token"),
        ("train {faq} --model {base} --columns prompt=x,response=y", "no effect"),
        ("train {faq} --model {base} --columns prompt=x", "no file has x"),
        ("train {faq} --model {base} --mix 1,2", "2 weights for 1 source"),
        ("train {faq} --lora 4", "from scratch"),
        ("train {faq} --model {base}/missing", "does not exist"),
        ("train {text} --model {base} --system Hi", "no conversations"),
        ("export {base} --format onnx", "'hf' or 'gguf'"),
        ("export {base} --format hf --quant q8_0", "Give f32, f16, bf16"),
        ("export {base} --format hf --adapter", "no adapter"),
        ("export {base} --format gguf --quant tq2_0", "is dense"),
        ("export {base} --format gguf --memory 50MB", "Give --memory"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(command, faq, base, text_file, tmp_path, arguments, message):
    code, out, err = command(*arguments.format(faq=faq, base=base, text=text_file).split(), "--out", tmp_path / "out")
    assert (code, out) == (2, "")
    assert message in err.partition("error: ")[2]
    assert not list(tmp_path.iterdir())
