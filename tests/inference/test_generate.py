import json
import shutil
from collections import Counter

import pytest
import torch
from support import TINY, prose

import shoestring
from shoestring import InputError
from shoestring.data.tokenizers.tokenizer import bytes_tokenizer
from shoestring.inference.generate import as_text
from shoestring.inference.sampling import Sampling, sample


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
    counts = Counter(sample(torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), sampling, chance) for _ in range(8000))
    assert [counts[token] / 8000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert [counts[token] == 0 for token in range(4)] == [share == 0 for share in expected]


def test_characters_are_streamed_whole_and_a_cut_one_is_not_hidden():
    assert list(as_text(bytes_tokenizer(), list(b"x"), "a🙂é".encode() + b"\xe0")) == ["a", "🙂", "é", "\ufffd"]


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
        ({"model_type": "gemma"}, "model_type"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ({"intermediate_size": 64}, r"gate_proj.*\(64, 32\)"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(trained, tmp_path, change, message):
    config = shutil.copytree(trained / "model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        shoestring.load(tmp_path / "model")
