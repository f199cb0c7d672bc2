"""OWNER/REPO:QUANT, against a Hub of our own."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub
import pytest
from support.published import AS_WRITTEN, publish, write_faq

import shoestring
from shoestring.data import hub

COMMIT = "c" * 40
OTHERS = ("BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "m-F16.gguf", "m-Q8_0.gguf")
OTHERS += ("a-mmproj-F16.gguf", "m-IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    publish(folder / "hf")
    return shoestring.export_model(folder / "hf", format="gguf", out=folder / "a.gguf", quant="q4_0").path


@pytest.fixture
def downloads(model, tmp_path, monkeypatch):
    """The files that the Hub has served. Its one repository is someone/m-GGUF."""
    files = {name: name.encode() for name in OTHERS} | {"m.Q4_K_M.gguf": model.read_bytes(), "config.json": b"{}"}
    served = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            if "/tree/" in path:
                listed = [(name, len(data), hashlib.sha1(data).hexdigest()) for name, data in files.items()]
                body = json.dumps([{"type": "file", "path": n, "size": size, "oid": oid} for n, size, oid in listed])
                body = body.encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": "someone/m-GGUF", "sha": COMMIT}).encode()
            else:
                body = files[name := path.partition(f"/{COMMIT}/")[2]]
                served.extend([name] if self.command == "GET" and name.endswith(".gguf") else [])
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        huggingface_hub.close_session()  # the client's session remembers its proxies
        yield served
        huggingface_hub.close_session()
        server.shutdown()


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (":q8_0", ["m-Q8_0.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":BF16", list(OTHERS[:2])),
        (":UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("", ["m.Q4_K_M.gguf"]),
    ],
)
def test_only_the_file_that_llama_cpp_would_take_is_fetched(downloads, tag, expected):
    path = hub.locate(f"someone/m-GGUF{tag}", weights=True)
    assert path.as_posix().endswith(f"{COMMIT}/{expected[0]}")
    assert sorted(downloads) == expected


def test_a_type_that_the_repository_lacks_gets_the_list(downloads):
    with pytest.raises(shoestring.InputError, match=r"no file in Q4_K\.\nGive one of: BF16, F16, IQ4_XS, Q8_0"):
        shoestring.load("someone/m-GGUF:Q4_K")
    assert not downloads


def test_a_run_starts_from_it_and_it_opens_offline_afterwards(downloads, model, tmp_path, monkeypatch):
    settings = {"model": "someone/m-GGUF:Q4_K_M", "lora": 4, "steps": 1, "compare": False} | AS_WRITTEN
    run = shoestring.train(write_faq(tmp_path / "faq.csv"), out=tmp_path / "run", **settings).out
    assert (run / "base" / "m.Q4_K_M.gguf").read_bytes() == model.read_bytes()
    assert json.loads((run / "run.json").read_text())["base"]["commit"] == COMMIT
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    expected = shoestring.load(model).generate("the cat", temperature=0, max_tokens=4)
    assert shoestring.load(settings["model"]).generate("the cat", temperature=0, max_tokens=4) == expected
    assert downloads == ["m.Q4_K_M.gguf"]
