"""Both layouts of Ollama's store, laid out as manifest/paths.go and manifest/manifest.go of its source have them."""

import hashlib
import json

import pytest
from support.published import AS_WRITTEN, publish, write_faq

import shoestring
from shoestring.errors import InputError
from shoestring.models.gguf import ollama

ABSENT = {"digest": "sha256:" + "0" * 64}


@pytest.fixture
def store(tmp_path, monkeypatch):
    (tmp_path / "store/blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def blob(store, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / f"blobs/sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}"}


def manifest(store, data, kind="model"):
    return {"layers": [{"mediaType": f"application/vnd.ollama.image.{kind}", **blob(store, data)}]}


def name_it(store, place, content):
    """The newer layout has a link to a blob in place of a file."""
    (path := store / place).parent.mkdir(parents=True, exist_ok=True)
    if place.startswith("manifests-v2"):
        path.symlink_to(f"../../../../blobs/{blob(store, content)['digest'].replace(':', '-')}")
    else:
        path.write_text(json.dumps(content))


@pytest.mark.parametrize("place", ["manifests/registry.ollama.ai", "manifests-v2/ollama.com"])
def test_a_run_trains_on_a_name_and_links_its_file(store, tmp_path, place):
    publish(tmp_path / "base")
    data = shoestring.export_model(tmp_path / "base", format="gguf", quant="q8_0", out=tmp_path / "a.gguf").path
    name_it(store, f"{place}/library/tiny/1b", manifest(store, data.read_bytes()))
    faq = write_faq(tmp_path / "faq.csv")
    settings = AS_WRITTEN | {"model": "tiny:1b", "lora": 4, "steps": 2, "compare": False, "out": tmp_path / "run"}
    shoestring.train(faq, **settings, stop_at=1)
    (kept,) = (shoestring.train(faq, **settings).out / "base").iterdir()
    assert kept.samefile(store / "blobs" / kept.name)
    with pytest.raises(InputError, match="ollama list"):
        shoestring.train(faq, **settings | {"model": "tiny:2b", "out": tmp_path / "other"})


def test_names_are_found_and_listed_as_ollama_does(store):
    name_it(store, "manifests/registry.ollama.ai/library/old/latest", manifest(store, b"old"))
    name_it(store, "manifests/registry.ollama.ai/library/both/1b", manifest(store, b"before"))
    name_it(store, "manifests-v2/ollama.com/library/both/1b", manifest(store, b"after"))
    name_it(store, "manifests-v2/ollama.com/ada/own/latest", manifest(store, b"own"))
    name_it(store, "manifests-v2/hf.co/Owner/Repo/Q4_K_M", manifest(store, b"hub"))
    name_it(store, "manifests-v2/ollama.com/library/remote/cloud", {"layers": []})
    expected = {"ada/own:latest": b"own", "both:1b": b"after", "hf.co/Owner/Repo:Q4_K_M": b"hub", "old:latest": b"old"}
    assert ollama.names() == list(expected)
    expected |= {"OLD": b"old", "ollama.com/library/old": b"old", "registry.ollama.ai/library/both:1b": b"after"}
    assert {name: ollama.find(name).path.read_bytes() for name in expected} == expected


def test_of_a_list_of_manifests_the_gguf_file_that_is_here_is_taken(store):
    mlx = {"runner": "mlx", **blob(store, manifest(store, b"tensor", "tensor"))}
    own = {"runner": "ggml", **manifest(store, b"own")}  # a child may be written out in the list
    theirs = {"runner": "llamacpp", **blob(store, manifest(store, b"theirs"))}
    absent = {"runner": "llamacpp", **ABSENT}
    for tag, children in {"all": [mlx, own, theirs], "own": [mlx, absent, own], "mlx": [mlx, absent]}.items():
        name_it(store, f"manifests-v2/ollama.com/library/m/{tag}", {"manifests": children})
    assert [ollama.find(f"m:{tag}").path.read_bytes() for tag in ("all", "own")] == [b"theirs", b"own"]
    with pytest.raises(InputError, match="only in the format of MLX"):
        ollama.find("m:mlx")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"layers": "none"}, "damaged manifest"),
        ({"manifests": [{"digest": "../x"}]}, "damaged manifest"),
        ({"layers": [{"mediaType": "application/vnd.ollama.image.model", **ABSENT}]}, "lacks its weights"),
    ],
)
def test_a_broken_model_is_to_be_pulled_again(store, content, cause):
    name_it(store, "manifests-v2/ollama.com/library/m/latest", content)
    with pytest.raises(InputError, match=f"{cause}.*\n.*ollama pull m"):
        ollama.find("m")
    assert ollama.names() == []
