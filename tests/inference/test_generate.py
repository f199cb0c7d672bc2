import json
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from support import TINY, prose
from support.published import publish, write_faq

import shoestring
from shoestring import InputError
from shoestring.data.tokenizers.tokenizer import Tokenizer, bytes_tokenizer
from shoestring.inference import loading
from shoestring.inference.sampling import Sampling, as_text, sampler
from shoestring.kernels.graph import Graph


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"top_k": 3}, [0, 0.556, 0.167, 0.278]),
        ({"top_p": 0.7}, [0, 0.667, 0, 0.333]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(options, expected):
    sampling, chance = Sampling.parse({"temperature": 1, "top_p": 1} | options), torch.Generator().manual_seed(0)
    counts = Counter(sampler(torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), sampling)(chance) for _ in range(8000))
    assert [counts[token] / 8000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert [counts[token] == 0 for token in range(4)] == [share == 0 for share in expected]


def test_characters_are_streamed_whole_and_a_cut_one_is_not_hidden():
    assert list(as_text(bytes_tokenizer(), list(b"x"), "a🙂é".encode() + b"\xe0")) == ["a", "🙂", "é", "\ufffd"]


@pytest.mark.parametrize(
    ("stops", "expected"), [(["é b", "ba"], "a🙂"), (["bar!", "z"], "a🙂é bar"), (["🙂", "a"], ""), (["r"], "a🙂é ba")]
)
def test_no_part_of_a_stop_string_is_streamed(stops, expected):
    assert "".join(as_text(bytes_tokenizer(), list(b"x"), "a🙂é bar".encode(), stops)) == expected


def test_the_model_keeps_its_grammar_far_past_its_context(trained):
    words = shoestring.load(trained).generate("The cat", max_tokens=150, temperature=0).split()
    assert len(words) > 100
    assert set(words[:-1]) <= set(prose(40_000).split())


def test_a_seed_repeats_the_text_and_streaming_gives_the_same(trained):
    model = shoestring.load(trained)
    text = model.generate(max_tokens=30, seed=1, temperature=3.0)
    assert "".join(model.stream(max_tokens=30, seed=1, temperature=3.0)) == text
    assert model.generate(max_tokens=30, seed=2, temperature=3.0) != text


def test_generation_stops_at_the_end_of_a_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abc def"}\n' * 200)
    data = tmp_path / "a.jsonl"
    run = shoestring.train(data, val=data, out=tmp_path / "run", tokenizer="bytes", **TINY, steps=60, lr=0.01).out
    assert shoestring.load(run).generate("abc", temperature=0) == " def"


def test_a_prompt_longer_than_the_context_is_cut_aloud(trained, caplog):
    assert shoestring.load(trained).generate(prose(2000), max_tokens=2)
    assert "it sees only the last" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma99"}, "model_type"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ({"intermediate_size": 64}, r"gate_proj.*\(64, 32\)"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(trained, tmp_path, change, message):
    config = shutil.copytree(trained / "model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        shoestring.load(tmp_path / "model")


@pytest.mark.parametrize("variant", ["qwen3", "qwen2", "gpt2"])
@pytest.mark.parametrize("held_as", ["floats", "packed", "lora", "gguf"])
def test_a_replayed_pass_writes_what_python_would(tmp_path, monkeypatch, variant, held_as):
    publish(model := tmp_path / "base", variant)
    if held_as == "lora":
        model = shoestring.train(write_faq(tmp_path / "a.csv"), model=model, lora=4, steps=2, out=tmp_path / "run").out
    if held_as == "gguf" and variant != "gpt2":
        model = shoestring.export_model(model, format="gguf", quant="q8_0", out=tmp_path / "a.gguf").path
    loaded = shoestring.load(model, seq=32, base_bits=8 if held_as in ("packed", "lora") else None)
    monkeypatch.setattr(Tokenizer, "stop_ids", [])
    replay = mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay)
    with replay as replayed:
        text = loaded.generate("The cat", max_tokens=60, temperature=1, seed=1)
    assert replayed.call_count > 50
    monkeypatch.setattr(loading, "can_replay", lambda _: False)
    loaded._loaded._streamer = None
    with replay as replayed:
        assert loaded.generate("The cat", max_tokens=60, temperature=1, seed=1) == text
    assert not replayed.called


@pytest.mark.parametrize("top_k", [0, 40])
def test_what_may_be_sampled_is_what_transformers_leaves(top_k):
    logits, seen = torch.randn(2000, generator=torch.Generator().manual_seed(0)), list(range(0, 2000, 3))
    steps = [transformers.RepetitionPenaltyLogitsProcessor(1.5), transformers.TemperatureLogitsWarper(0.7)]
    steps += [transformers.TopKLogitsWarper(top_k or 2000), transformers.TopPLogitsWarper(0.9)]
    steps += [transformers.MinPLogitsWarper(0.02)]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor([seen]), logits[None].clone())[0].softmax(0)
    sampling = Sampling(temperature=0.7, top_k=top_k, top_p=0.9, min_p=0.02, repetition_penalty=1.5)
    draw, points = sampler(logits, sampling, seen), 20_000
    with mock.patch("torch.rand", new=lambda *_, generator, dtype: (generator + 0.5) / points):  # evenly, not by chance
        shares = torch.tensor([draw(point) for point in range(points)]).bincount(minlength=2000) / points
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=1.01 / points)


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        ({}, {}, (0.8, 0, 0.95, 1)),
        ({"do_sample": False, "temperature": 0.6}, {}, (0, 0, 0.95, 1)),
        ({"do_sample": True, "top_k": -1, "top_p": 0.8, "repetition_penalty": 1.1}, {"top_p": 0.5}, (1, 50, 0.5, 1.1)),
        ({"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1}, {"temperature": 0}, (0, 50, 1, 1)),
    ],
)
def test_a_models_own_sampling_is_the_default(own, given, expected):
    tokenizer = bytes_tokenizer()
    tokenizer.config["sampling"] = own
    found = Sampling.of_model(tokenizer.sampling, given)
    assert (found.temperature, found.top_k, found.top_p, found.repetition_penalty) == expected
