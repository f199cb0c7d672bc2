"""An export is compared with its run by answers. transformers, reading the same file, is the reference."""

import contextlib
import re
import shutil

import pytest
import torch
import transformers
from support import TINY, slowly
from support.hf_models import publish_hf_model
from support.published import AS_WRITTEN, opened, publish, transformers_reply, write_faq

import shoestring
from shoestring.export.gguf.read_back import WrittenWeights
from shoestring.export.tensors import Tensors
from shoestring.models.saved import open_saved

FACTS = {f"Door {n}?": f"{n * 7919 * 104729 % 10**7}" for n in range(12)}


def tune(folder, base, **settings):
    data = write_faq(folder / "facts.csv", FACTS)
    settings = {"batch": 12, "steps": 50, "lr": 0.02, "eval_every": 0, "val": data, "lora": 16} | settings
    settings["activation_bits"] = 32  # which answers q4_0 loses depends on every bit of the run
    return shoestring.train(data, model=base, out=folder / "run", **settings | AS_WRITTEN).out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fidelity")
    publish(folder / "base")
    return tune(folder, folder / "base")


def kept_in_transformers(run, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    own = opened(run / "model")
    return sum(transformers_reply(run / "model", q, model) == transformers_reply(run / "model", q, own) for q in FACTS)


def test_lost_answers_are_counted_and_the_type_that_is_named_keeps_them(run, tmp_path, command):
    code, _, said = command("export", run, "--format", "gguf", "--quant", "q4_0", "--out", tmp_path / "small.gguf")
    kept = kept_in_transformers(run, tmp_path / "small.gguf")
    assert (code, kept < len(FACTS)) == (0, True)
    assert f"warning: q4_0 keeps only {kept} of the run's 12 answers" in said
    advised = re.search(r"keeps them is: --quant (\w+)", said)[1]
    better = shoestring.export_model(run, format="gguf", quant=advised, out=tmp_path / "better.gguf")
    assert better.fidelity.kept == better.survival.total == kept_in_transformers(run, better.path) == len(FACTS)
    assert {path.name for path in tmp_path.iterdir()} == {"small.gguf", "better.gguf", "Modelfile", "better.Modelfile"}


@pytest.mark.parametrize("lost", ["facts.csv", "run/cache"])
def test_either_the_data_or_the_stored_tokens_will_do(run, tmp_path, lost):
    (run.parent / lost).rename(tmp_path / "aside")
    try:
        assert shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf").fidelity.total == len(FACTS)
    finally:
        (tmp_path / "aside").rename(run.parent / lost)


@pytest.mark.parametrize(("format", "quant", "adapter"), [("hf", "bf16", False), ("gguf", "f16", True)])
def test_folders_and_adapters_are_compared_too(run, tmp_path, format, quant, adapter):
    options = {"format": format, "quant": quant, "adapter": adapter}
    fidelity = shoestring.export_model(run, **options, out=tmp_path / "a").fidelity
    assert (fidelity.kept, fidelity.total, fidelity.unit) == (12, 12, "answers")
    assert shoestring.export_model(run, **options, out=tmp_path / "b", check=False).fidelity is None


def test_the_default_type_gives_way_to_one_that_keeps_the_answers(run, tmp_path, monkeypatch):
    monkeypatch.setattr("shoestring.export.gguf.quants.choose_quant", lambda *_: "q4_0")  # q8_0 loses none here
    exported = shoestring.export_model(run, format="gguf", out=tmp_path / "a.gguf")
    assert exported.quant != "q4_0"
    assert exported.fidelity.kept == kept_in_transformers(run, exported.path) == len(FACTS)


def test_a_default_that_cannot_be_checked_is_f16(run, tmp_path, caplog):
    base = shoestring.export_model(run.parent / "base", format="gguf", quant="q8_0", out=tmp_path / "base.gguf").path
    other = tune(tmp_path, base, steps=1)
    (tmp_path / "facts.csv").unlink()
    shutil.rmtree(other / "cache")
    exported = shoestring.export_model(other, format="gguf", out=tmp_path / "a.gguf")
    assert (exported.quant, exported.fidelity) == ("f16", None)
    assert "was not compared" in caplog.text


def test_a_run_on_text_is_compared_by_its_likeliest_tokens(trained, text_file, tmp_path):
    exported = shoestring.export_model(trained, format="gguf", quant="q4_0", out=tmp_path / "a.gguf")
    ids = transformers.AutoTokenizer.from_pretrained(trained / "model")(text_file.read_text()).input_ids
    ids = torch.tensor(ids[: len(ids) // TINY["seq"] * TINY["seq"]]).view(-1, TINY["seq"])
    with torch.no_grad():
        own = opened(trained / "model")(ids).logits
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="a.gguf")(ids).logits
    is_kept = own.gather(2, theirs.argmax(2, keepdim=True))[..., 0] >= own.amax(2) - 0.05
    assert exported.fidelity.unit == "tokens"
    assert exported.fidelity.kept < exported.fidelity.total
    assert exported.fidelity.share == pytest.approx(float(is_kept.float().mean()), abs=0.01)


QWEN35 = {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 32}
HF_MODELS = {"qwen3_5_moe_text": QWEN35, "granite": {}, "gemma2": {"query_pre_attn_scalar": 16}}


@pytest.mark.parametrize("family", ["llama", "gpt2", *slowly(*HF_MODELS)])
def test_a_file_is_read_back_in_the_models_own_order(tmp_path, family):
    if family in HF_MODELS:
        publish_hf_model(tmp_path / "base", family, **HF_MODELS[family])
    else:
        publish(tmp_path / "base", family)
    path = shoestring.export_model(tmp_path / "base", format="gguf", quant="f16", out=tmp_path / "a.gguf").path
    with open_saved(str(tmp_path / "base")) as saved, contextlib.closing(Tensors(saved)) as tensors:
        written = WrittenWeights(path, saved.config, tensors)
        for weight in tensors.weights:
            rows = weight.spec.rows
            found = torch.cat([written(weight)(rows[start : start + 5]) for start in range(0, len(rows), 5)])
            torch.testing.assert_close(found, tensors.reader(weight)(rows), atol=1e-7, rtol=1e-3)


RECORDS = {
    "dpo": [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in FACTS.items()],
    "classify": [{"text": q, "label": str(int(a) % 2)} for q, a in FACTS.items()],
    "grpo": [{"prompt": q, "answer": a} for q, a in FACTS.items()],
}


@pytest.mark.slow
@pytest.mark.parametrize("objective", RECORDS)
def test_each_kind_of_records_is_compared(run, tmp_path, objective):
    settings = {"model": run, "objective": objective, "steps": 2, "batch": 2, "eval_every": 0, "hold_out": 0}
    (reward := tmp_path / "reward.py").write_text("def turns(completions):\n    return range(len(completions))\n")
    settings |= {"reward": f"{reward}:turns"} if objective == "grpo" else {}
    other = shoestring.train(RECORDS[objective], out=tmp_path / "run", **settings).out
    fidelity = shoestring.export_model(other, format="hf", quant="f16", out=tmp_path / "a").fidelity
    assert (fidelity.kept, fidelity.total) == (12, 12)
    assert fidelity.unit == ("labels" if objective == "classify" else "answers")
