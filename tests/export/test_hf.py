import contextlib
import math

import pytest
import torch
import transformers
from support import TINY, all_on_disk, prose

import shoestring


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
