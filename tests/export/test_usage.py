"""An export names no folder of this machine, and the commands that `export` prints work."""

import json
import os
import shlex
import subprocess

import gguf
import peft
import pytest
import torch
import transformers
from support.published import AS_WRITTEN, FAQ, opened, publish, their_logits, write_faq

import shoestring

IDS = list(range(5, 300, 7))
SYSTEM = "Be brief."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a run on a folder, and one on a GGUF file."""
    folder = tmp_path_factory.mktemp("private-project")
    publish(folder / "my base")
    shoestring.export_model(folder / "my base", format="gguf", quant="q8_0", out=folder / "base.gguf")
    data = write_faq(folder / "faq.csv")
    settings = {"lora": 16, "steps": 4, "batch": 4, "lr": 0.02, "eval_every": 0, "val": data, "system": SYSTEM}
    for name, base in {"on-folder": "my base", "on-gguf": "base.gguf"}.items():
        shoestring.train(data, model=folder / base, out=folder / name, **settings | AS_WRITTEN)
    return folder


def follow(command, said):
    """Run the step that comes first, if there is one, and return the other lines by their titles."""
    lines = dict(line.split(": ", 1) for line in said.splitlines() if ": " in line)
    if "First export its base" in lines:
        assert command(*shlex.split(lines["First export its base"])[1:])[0] == 0
    return lines


@pytest.mark.parametrize("run", ["on-folder", "on-gguf"])
def test_no_exported_file_names_the_projects_folder(folder, run):
    out = folder / f"exports-{run}"
    for format in ("hf", "gguf"):
        for adapter in (False, True):
            shoestring.export_model(folder / run, format=format, adapter=adapter, out=out / f"{format}{adapter}")
    for path in (*out.rglob("*"), *(folder / run / "model").iterdir()):
        assert path.is_dir() or b"private-project" not in path.read_bytes(), path


@pytest.mark.parametrize("run", ["on-folder", "on-gguf"])
def test_the_python_that_opens_an_adapter_works(folder, tmp_path, command, run):
    lines = follow(command, command("export", folder / run, "--format=hf", "--adapter", "--out", tmp_path / "a")[2])
    model = eval(lines["Open it with"], {"peft": peft, "transformers": transformers})
    merged = shoestring.export_model(folder / run, format="hf", out=tmp_path / "merged").path
    torch.testing.assert_close(their_logits(model, IDS), their_logits(opened(merged), IDS), atol=1e-4, rtol=1e-4)


def test_nothing_recommends_autopeftmodel_for_a_gguf_base(folder, tmp_path):
    exported = shoestring.export_model(folder / "on-gguf", format="hf", adapter=True, out=tmp_path / "a")
    assert "AutoPeft" not in " ".join([exported.loader, *exported.usage, (exported.path / "README.md").read_text()])


def test_an_adapter_names_a_base_below_the_current_folder_as_peft_would(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    adapter = shoestring.export_model("on-folder", format="hf", adapter=True, out=tmp_path / "a").path
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == "./my base"


def test_a_merge_into_a_gguf_base_has_the_runs_system_prompt_and_sampling(folder, tmp_path):
    path = shoestring.export_model(folder / "on-gguf", format="gguf", out=tmp_path / "a.gguf", check=False).path
    fields = gguf.GGUFReader(path).fields
    assert SYSTEM in fields["tokenizer.chat_template"].contents()
    assert fields["general.sampling.temp"].contents() == 0


@pytest.mark.parametrize("run", ["on-folder", "on-gguf"])
def test_an_adapter_gets_no_modelfile_but_a_command_that_merges_it_for_ollama(folder, tmp_path, command, run):
    said = command("export", folder / run, "--format=gguf", "--adapter", "--out", tmp_path / "a.gguf")[2]
    assert not list(tmp_path.glob("*Modelfile"))
    merging = shlex.split(said.partition("Ollama takes no adapter, so merge it for that: ")[2])
    assert "ollama create" in command(*merging[1:], "--no-check")[2]
    text = (tmp_path / "Modelfile").read_text()
    assert text.startswith("FROM ./a-ollama.gguf\n")
    assert f'\nSYSTEM """{SYSTEM}"""\n' in text
    assert "\nPARAMETER temperature 0.0\nPARAMETER repeat_penalty 1\n" in text


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--adapter"]])
@pytest.mark.parametrize("run", ["on-folder", "on-gguf"])
def test_the_llama_cpp_command_gives_the_runs_answer(folder, tmp_path, command, run, options):
    run = shoestring.train(from_=folder / run, out=tmp_path / "run", steps=100).out
    said = command("export", run, "--format=gguf", *options, "--out", tmp_path / "my model.gguf")[2]
    program, *arguments = shlex.split(follow(command, said)["With llama.cpp"])
    question, answer = next(iter(FAQ.items()))
    once = ["-p", question, "--single-turn", "-n", "32", "-t", "1"]
    program = os.path.join(os.environ.get("LLAMA_CPP", ""), program)
    result = subprocess.run([program, *arguments, *once], capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert answer.encode() in result.stdout, result.stderr
