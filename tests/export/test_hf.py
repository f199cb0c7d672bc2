import contextlib
import errno
import math
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import TINY, all_on_disk, assert_same_bits, prose, snapshot, tensors_in
from support.published import opened, our_logits, their_logits

import shoestring
from shoestring.export.tensors import Tensors
from shoestring.runs.checkpoints import Checkpoints


@pytest.mark.parametrize(
    ("settings", "on_disk"),
    [({}, False), ({"model": "500m"}, True), ({"ternary": True}, False)],
    ids=["tied", "own head, from disk", "ternary"],
)
def test_the_model_folder_opens_in_transformers_and_computes_the_same(text_file, tmp_path, settings, on_disk):
    with all_on_disk() if on_disk else contextlib.nullcontext():
        run = shoestring.train(text_file, out=tmp_path / "run", **TINY | settings, steps=40, lr=0.01).out
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained(run / "model"), shoestring.load(run)
    assert not any(report.values())
    assert (theirs.lm_head.weight is theirs.model.embed_tokens.weight) == ("model" not in settings)

    text = prose(300, seed=9) + " 007\n\nไทย 🙂"
    (tmp_path / "new.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer(text).input_ids, tokenizer.eos_token_id])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        logits = torch.cat([theirs(window[None]).logits[0] for window in ids[:-1].split(32)])
        prompt = tokenizer("The cat", return_tensors="pt")
        greedy = tokenizer.decode(theirs.generate(**prompt, max_new_tokens=20, do_sample=False)[0])
    nats = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()

    found = ours.evaluate(tmp_path / "new.txt")
    assert found.tokens == len(ids) - 1
    assert found.loss == pytest.approx(nats / found.tokens, rel=2e-4)
    assert found.bpb == pytest.approx(nats / math.log(2) / len(text.encode()), rel=2e-4)
    assert "The cat" + ours.generate("The cat", max_tokens=20, temperature=0) == greedy
    assert shoestring.load(run / "model").evaluate(tmp_path / "new.txt") == found


@pytest.mark.slow
def test_a_tokenizer_from_the_hub_is_used_and_shipped(text_file, tmp_path):
    name, settings = "openai-community/gpt2", TINY | {"vocab": None, "steps": 2}
    run = shoestring.train(text_file, out=tmp_path / "run", tokenizer=name, **settings).out
    theirs, shipped = (transformers.AutoTokenizer.from_pretrained(source) for source in (name, run / "model"))
    ids = theirs(text_file.read_text(encoding="utf-8")).input_ids
    assert shipped(text_file.read_text(encoding="utf-8")).input_ids == ids
    assert shoestring.load(run).evaluate(text_file).tokens == len(ids) + 1
    assert transformers.AutoConfig.from_pretrained(run / "model").vocab_size == 50257


@pytest.fixture(scope="module")
def ternary(text_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("ternary") / "run"
    return shoestring.train(text_file, out=out, **TINY, ternary=True, steps=40, lr=0.01).out


def test_a_ternary_export_is_packed_and_computes_the_same_there_and_here(ternary, text_file, tmp_path):
    folder = shoestring.export_model(ternary, format="hf", out=tmp_path / "hf").path
    packed = tensors_in(folder)["model.layers.0.mlp.up_proj.weight"]
    assert (packed.dtype, packed.shape) == (torch.uint8, (48 // 4, 32))
    ids, model = list(range(40, 70)), shoestring.load(ternary)
    with torch.compiler.set_stance("force_eager"):
        theirs = opened(folder)
    # A last-digit difference can round an activation the other way.
    for found in (their_logits(theirs, ids), our_logits(shoestring.load(folder), ids)):
        torch.testing.assert_close(found, our_logits(model, ids), rtol=0, atol=0.02)
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    assert (card.data.library_name, "ternary" in card.text, str(tmp_path.parent) in card.text) == (
        "transformers",
        True,
        False,
    )


@pytest.mark.parametrize(("quant", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_an_export_in_16_bits_is_the_model_rounded(trained, tmp_path, quant, dtype):
    folder = shoestring.export_model(trained, format="hf", out=tmp_path / "hf", quant=quant).path
    expected = {name: tensor.to(dtype) for name, tensor in tensors_in(trained / "model").items()}
    torch.testing.assert_close(tensors_in(folder), expected, rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == dtype


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_an_export_is_whole_or_absent_and_replaces_nothing(trained, tmp_path, monkeypatch, kind):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(shoestring.DiskError, match="No space"):
            shoestring.export_model(trained, format=kind, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
    (tmp_path / "Modelfile").write_text("mine")
    shoestring.export_model(trained, format=kind, out=tmp_path / "out")
    before = snapshot(tmp_path)
    with pytest.raises(shoestring.InputError, match="already exists"):
        shoestring.export_model(trained, format=kind, out=tmp_path / "out")
    assert snapshot(tmp_path) == before
    assert (tmp_path / "Modelfile").read_text() == "mine"


def test_a_checkpoint_is_not_pruned_while_it_is_exported(trained, tmp_path, monkeypatch):
    run, blocks = shutil.copytree(trained, tmp_path / "run"), Tensors.blocks

    def prune_meanwhile(*arguments):
        Checkpoints(run / "checkpoints").prune(keep=1, best=None)
        return blocks(*arguments)

    monkeypatch.setattr(Tensors, "blocks", prune_meanwhile)
    step = Checkpoints(run / "checkpoints").steps()[0]
    folder = shoestring.export_model(run, format="hf", out=tmp_path / "hf", checkpoint=step).path
    assert Checkpoints(run / "checkpoints").steps() == [step, 120]
    assert_same_bits(tensors_in(folder), load_file(run / f"checkpoints/step-{step:06}/weights.safetensors"))
