"""Any one damaged file of a run folder is made again from the rest, or the message names it and the way back."""

import json
import shutil
from pathlib import Path

import pytest
from support import TINY, assert_same_bits, flags, tensors_in

import shoestring

SETTINGS = TINY | {"steps": 6, "save_every": 2}
DAMAGES = {"gone": Path.unlink, "empty": lambda path: path.write_bytes(b"")}


@pytest.fixture(scope="module")
def whole(text_file, tmp_path_factory):
    return shoestring.train(text_file, out=tmp_path_factory.mktemp("whole") / "run", **SETTINGS).out


@pytest.fixture(scope="module")
def halfway(text_file, tmp_path_factory):
    return shoestring.train(text_file, out=tmp_path_factory.mktemp("half") / "run", **SETTINGS, stop_at=4).out


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["run.json", "config.toml", "tokenizer.json", "metrics.jsonl"])
def test_a_run_goes_on_and_mends_the_file(whole, halfway, tmp_path, command, name, damage):
    run = shutil.copytree(halfway, tmp_path / "run")
    DAMAGES[damage](run / name)
    assert json.loads(command("status", run, "--json")[1])["step"] == 4
    assert command("resume", run)[0] == 0
    assert (run / name).stat().st_size
    assert_same_bits(tensors_in(run / "model"), tensors_in(whole / "model"))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_the_same_command_writes_a_truncated_model_again(whole, text_file, tmp_path, command, name):
    run = shutil.copytree(whole, tmp_path / "run")
    (run / "model" / name).write_bytes((whole / "model" / name).read_bytes()[:100])
    code, _, said = command("train", text_file, *flags(SETTINGS), "--out", run)
    assert code == 0
    assert f"{name} is missing or has changed" in said
    assert (run / "model" / name).read_bytes() == (whole / "model" / name).read_bytes()


def test_without_a_copy_the_advice_leads_back(whole, halfway, text_file, tmp_path, command):
    run = shutil.copytree(halfway, tmp_path / "an older run")
    shutil.rmtree(run / ".copies")
    (run / "config.toml").unlink()
    code, _, said = command("resume", run)
    assert code == 2
    assert f"shoestring train DATA --out '{run}'" in said
    assert command("train", text_file, "--out", run)[0] == 0
    assert_same_bits(tensors_in(run / "model"), tensors_in(whole / "model"))

    shutil.rmtree(run / ".copies")
    (run / "run.json").write_text("")
    for arguments in (["status", run], ["resume", run], ["train", text_file, "--out", run], ["generate", run]):
        code, _, said = command(*arguments)
        assert code == 2
        assert "run.json is missing or damaged" in said
        assert f"--model '{run / 'model'}'" in said
