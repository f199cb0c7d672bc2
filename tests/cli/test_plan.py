"""What `plan` says of a model that is not here yet."""

import json
import os
import subprocess
import sys

import huggingface_hub
import pytest

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_plan_gives_the_size_of_the_weights_and_does_not_fetch_them(tmp_path):
    (data := tmp_path / "a.csv").write_text("text,label\nGood,yes\nBad,no\n")
    command = [sys.executable, "-m", "shoestring", "plan", data, "--model", MODEL, "--objective", "classify", "--json"]
    empty_cache = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    plan = json.loads(subprocess.run(command, env=empty_cache, capture_output=True, check=True).stdout)
    assert plan["download_bytes"] == os.path.getsize(huggingface_hub.hf_hub_download(MODEL, "model.safetensors"))
    assert not list(tmp_path.rglob("*.safetensors"))
