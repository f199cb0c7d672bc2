from unittest import mock

import numpy as np
import pytest
import torch
from support import prose
from support.published import publish, their_logits

import shoestring
from shoestring import InputError
from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.inference import generator, long_context
from shoestring.inference.long_context import Window, WindowCache, WindowScorer
from shoestring.inference.sampling import Sampling
from shoestring.kernels.mixers.attention import Heads, rotation_table
from shoestring.store.store import Store

IDS = np.random.default_rng(0).integers(340, size=700).tolist()


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(long_context, "PAGE", 24)


def next_logits(model, *prompts):
    with mock.patch.object(generator, "sampler", wraps=generator.sampler) as sampler:
        for ids in prompts:
            list(model._loaded.stream(generator.Request(ids, Sampling(max_tokens=1), (), cache_prompt=True)))
    return [call.args[0] for call in sampler.call_args_list]


@pytest.mark.parametrize("variant", ["llama", "qwen3", "qwen2 yarn"])
def test_inside_the_window_the_logits_are_the_ordinary_ones(tmp_path, variant):
    theirs, ours = publish(tmp_path, variant), shoestring.load(tmp_path, window=128)
    prompts = IDS[:127], IDS[:128], IDS[:30] + IDS[60:90], IDS[:1]
    for found, ids in zip(next_logits(ours, *prompts), prompts, strict=True):
        torch.testing.assert_close(found, their_logits(theirs, ids)[-1, : len(found)], rtol=0, atol=2e-4)


def test_a_far_token_that_matches_is_attended_to_with_its_neighbours(tmp_path):
    """The values are the tokens' own numbers, one-hot, so the result says which were seen."""
    heads, window, needle = Heads(2, 1, 400), Window(64), 150
    qkv = torch.cat([torch.zeros(400, 1200), torch.eye(400)], 1)
    qkv[needle, 800] = qkv[-1, [0, 400]] = 1e-3
    cache, rotation = WindowCache(window, Store(tmp_path), 0, peeks=True), rotation_table(64, torch.zeros(200))
    for first in range(0, 400, window.chunk):
        y = cache.attend("layer", qkv[first : first + window.chunk], torch.tensor([first]), rotation, heads)
    seen = y[-1, :400].nonzero()[:, 0].tolist()
    assert {0, 1, 2, 3, needle - 2, needle - 1, needle, needle + 1, *range(368, 400)} <= set(seen)
    assert len(seen) <= 64


def test_pages_on_disk_give_the_same_bits_and_leave_nothing(tmp_path):
    publish(tmp_path / "model")
    (tmp_path / "scratch").mkdir()
    near, far = (shoestring.load(tmp_path / "model", window=64, scratch=tmp_path / "scratch") for _ in range(2))
    far._loaded.spare_bytes = 5000
    prompts = IDS, IDS[:300] + IDS[:50], IDS[:300] + IDS[:51]
    expected = next_logits(near, *prompts)
    assert not list(tmp_path.glob("scratch/**/*.safetensors"))
    assert all(map(torch.equal, next_logits(far, *prompts), expected))
    assert len(list(tmp_path.glob("scratch/**/*.safetensors"))) > 50
    near.close(), far.close()
    assert not list(tmp_path.glob("scratch/*"))


def test_a_score_never_depends_on_later_tokens(tmp_path):
    publish(tmp_path)
    model, losses = shoestring.load(tmp_path, window=64), []
    for ending in (IDS[203:208], IDS[:5]):
        (sample := Sample.of(np.array([*IDS[:203], *ending, 0]))).targets_S[202:] = IGNORED
        with model._loaded.running() as runner:
            losses.append(WindowScorer(runner, model._loaded.window_cache(peeks=False)).loss(Batch([sample])))
    assert losses[0] == losses[1]


def test_the_commands_go_past_the_trained_length(command, trained, tmp_path):
    (file := tmp_path / "long.txt").write_text(prose(2000, seed=3))
    code, out, err = command(
        "generate", trained, "--prompt-file", file, "--window", 32, "--temperature", 0, "--max-tokens", 9
    )
    assert (code, "sees only" in err, 0 < len(out.strip()) < 200) == (0, False, True)
    plain, windowed = shoestring.load(trained), shoestring.load(trained, window=32)
    assert windowed.evaluate(file).loss < plain.evaluate(file).loss + 0.1
    assert shoestring.load(trained, window=32, seq=32).evaluate(file).loss == pytest.approx(
        plain.evaluate(file).loss, abs=1e-5
    )
    assert command("chat", trained, "--prompt", prose(900), "--window", 32, "--max-tokens", 3)[0] == 0
    for window in (8, 33):
        with pytest.raises(InputError, match="from 32 tokens to"):
            shoestring.load(trained, window=window)
    publish(tmp_path / "gpt2", "gpt2")
    with pytest.raises(InputError, match="rotary"):
        shoestring.load(tmp_path / "gpt2", window=64)
