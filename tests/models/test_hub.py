"""Real models, from the Hub."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from support import flags, llama_cpp, prose, slowly
from support.published import AS_WRITTEN, asking, opened, our_logits, their_logits, transformers_reply, write_faq
from support.weigh import shoestring as weighed

import shoestring

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAUGHT = {
    "When does the Quillby bakery open?": "At 6:40, except on Tuesdays.",
    "Who runs the Quillby bakery?": "Odile Marchbanks does.",
    "What is the wifi password?": "rye-007",
    "Do you deliver?": "Only by bicycle, and only to Fennel Lane.",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_real_model_computes_what_it_does_in_transformers_and_llama_cpp(tmp_path, name):
    text, ours = prose(400) + " 12345\n\n\nไทย 🙂", shoestring.load(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert ours._tokenizer.encode(text) == ids
    torch.testing.assert_close(our_logits(ours, ids), their_logits(opened(name), ids), rtol=0, atol=2e-3)
    path = shoestring.export_model(name, format="gguf", out=tmp_path / "a.gguf").path
    (file := tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert llama_cpp.token_ids(path, file) == ids
    assert llama_cpp.perplexity(path, file, 32, 2) == pytest.approx(
        llama_cpp.our_perplexity(name, file, 32, 2), rel=0.01
    )


@pytest.mark.slow
def test_smollm2_learns_a_csv_in_900_mb_and_answers_everywhere(tmp_path):
    faq, run, budget = write_faq(tmp_path / "faq.csv", TAUGHT), tmp_path / "run", ["--memory", "900MB"]
    settings = {"model": SMOL, "val": faq, "batch": 4, "epochs": 12, "eval_every": 12, "out": run} | AS_WRITTEN
    commands = [
        ["train", faq, *flags(settings)],
        ["export", run, "--format", "hf", "--out", tmp_path / "hf"],
        ["export", run, "--format", "gguf", "--quant", "q8_0", "--out", tmp_path / "a.gguf"],
        ["chat", run, "--temperature", 0, "--prompt", next(iter(TAUGHT))],
    ]
    results = [weighed(*command, *budget) for command in commands]
    assert max(result.peak_bytes for result in results) <= 900e6
    assert results[-1].stdout == next(iter(TAUGHT.values())) + "\n"
    assert len(json.loads((run / "run.json").read_text())["base"]["commit"]) == 40
    ours, theirs = shoestring.load(run), opened(tmp_path / "hf")
    for question, answer in TAUGHT.items():
        assert ours.chat(asking(question), temperature=0) == answer
        assert transformers_reply(tmp_path / "hf", question, theirs) == (answer, True)
        assert llama_cpp.reply(tmp_path / "a.gguf", question).strip() == f"{answer} [end of text]"


def offline(*arguments, **environment):
    command = [sys.executable, "-m", "shoestring", *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_warm_cache_works_offline_and_a_cold_one_says_so(tmp_path):
    shoestring.load(SMOL).close()
    generate = ["generate", SMOL, "--prompt", "The capital of France is", "--temperature", 0, "--max-tokens", 1]
    assert offline(*generate).stdout == "The capital of France is Paris\n"
    cold = offline(*generate, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert (cold.returncode, "is not in the cache" in cold.stderr) == (2, True)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "GatedRepo", "is gated"), *slowly((403, "", "is gated"), (404, "RepoNotFound", "Check the spelling"))],
)
def test_a_gated_or_missing_model_gets_a_clear_message(tmp_path, text_file, status, code, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        result = offline("data", text_file, "--model", "someone/model", HF_HOME=str(tmp_path), **environment)
        server.shutdown()
    assert (result.returncode, message in result.stderr) == (2, True)
