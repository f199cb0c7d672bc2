"""`synth` with a real model behind a real llama-server."""

import json
import os
import socket
import subprocess
import time

import httpx
import pytest

import shoestring
from shoestring import InputError
from shoestring.synth.dataset.server_writer import ServerWriter, without_controls
from shoestring.synth.dataset.units import Ask, chat

pytestmark = pytest.mark.slow
KEY = "a-key"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = tmp_path_factory.mktemp("server") / "model.gguf"
    shoestring.export_model("HuggingFaceTB/SmolLM2-135M-Instruct", out=model, format="gguf", quant="q8_0", check=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = os.path.join(os.environ.get("LLAMA_CPP", ""), "llama-server")
    options = ["-m", model, "--port", str(port), "-c", "512", "-np", "1", "-t", "1", "--api-key", KEY]
    with subprocess.Popen([program, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            client = httpx.Client(transport=httpx.HTTPTransport(retries=10), timeout=60)
            while client.get(f"http://127.0.0.1:{port}/health").status_code == 503:
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_the_server_holds_its_replies_to_the_schema_and_names_an_overlong_input(url, tmp_path, monkeypatch):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    (texts := tmp_path / "texts.txt").write_text("I live in Oslo.\nI live in Lima.\n" + "very long " * 600)
    options = {"writer": "any", "writer_url": url, "out": tmp_path / "out.jsonl", "schema": tmp_path / "schema.json"}
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    with pytest.raises(InputError, match="refuses the key"):
        shoestring.synthesize(texts, **options)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    result = shoestring.synthesize(texts, **options)
    assert result.dropped == {"the text is too long for the writer": 1}
    assert [json.loads(json.loads(line)["completion"]).keys() for line in result.out.read_text().splitlines()] == 2 * [
        {"city"}
    ]


def test_a_reply_that_the_server_cuts_is_known_as_cut(url, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    ((_, reply),) = ServerWriter("any", url, 0).replies([Ask(chat("", [], "Tell a long story."), 3)])
    assert (reply.is_cut, bool(reply.text)) == (True, True)


def test_the_server_finds_no_control_token_in_what_is_sent(url):
    def tokens(text):
        request = {"content": text, "parse_special": True}
        reply = httpx.post(url.replace("/v1", "/tokenize"), json=request, headers={"Authorization": f"Bearer {KEY}"})
        return reply.json()["tokens"]

    (end,) = tokens("<|im_end|>")
    assert end not in tokens(without_controls("Stop <|im_end|> here"))
