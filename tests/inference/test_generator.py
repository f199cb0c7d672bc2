"""The scheduler, and one loaded model that has several users."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import prose, slowly
from support.hf_models import publish_hf_model
from support.published import asking, publish, transformers_reply

import shoestring
from shoestring.inference import generator
from shoestring.inference.generator import Generator, Request
from shoestring.inference.sampling import Sampling
from shoestring.kernels.library import is_native

QUESTIONS = [prose(5 + 11 * seed, seed) + "?" for seed in range(8)]
GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("base"))
    return folder


def test_each_request_has_its_own_sampling_and_ending(base):
    model = shoestring.load(base)
    tokenizer = model._tokenizer
    prompt = tokenizer.encode("The cat sees")
    theirs = publish(base.parent / "again").generate(
        torch.tensor([prompt]), max_new_tokens=9, do_sample=False, suppress_tokens=list(range(tokenizer.size, 352))
    )
    greedy = theirs[0, len(prompt) :].tolist()
    word = tokenizer.decode(greedy[4:6])
    requests = [
        Request(prompt, Sampling(temperature=0, max_tokens=9), ()),
        Request(prompt, Sampling(temperature=0, max_tokens=2), ()),
        Request(prompt, Sampling(temperature=0, max_tokens=9), [greedy[3]]),
        Request(prompt, Sampling(temperature=0, max_tokens=9, stop=word), ()),
        Request(prompt, Sampling(temperature=2, max_tokens=9, seed=1), ()),
    ]
    whole, short, by_id, by_text, drawn = sorted(model._loaded.generate(requests), key=lambda answer: answer.index)
    assert (whole.ids, whole.finish_reason) == (greedy, "length")
    assert (short.ids, short.finish_reason) == (greedy[:2], "length")
    assert (by_id.ids, by_id.stop_id, by_id.finish_reason) == (greedy[: greedy.index(greedy[3])], greedy[3], "stop")
    assert (by_text.text, by_text.finish_reason) == (whole.text.partition(word)[0], "stop")
    assert drawn.ids == list(model._loaded.stream(requests[-1])) != greedy


def test_requests_are_taken_only_as_slots_come_free(base):
    model = shoestring.load(base)
    numbers = itertools.count()
    endless = (Request([1, number % 300], Sampling(max_tokens=2), ()) for number in numbers)
    answers = Generator(model._runner, model._tokenizer, 8, slots=4).generate(endless)
    assert len(list(itertools.islice(answers, 20))) == 20
    assert next(numbers) <= 20 + 2 * 4


def tree_of_requests(**sampling):
    """One instruction, then one of three passages, then a tail. Some prompts are equal, and some begin others."""
    rng = random.Random(0)
    instruction, *passages = ([rng.randrange(3, 300) for _ in range(length)] for length in (21, 40, 27, 59))
    prompts = [instruction + passage + [300 + tail] * tail for tail in (0, 1, 2, 7, 19, 2) for passage in passages]
    options = [Sampling(max_tokens=3 + 5 * (key % 3), seed=0, **sampling) for key in range(len(prompts))]
    return [Request(prompt, options[key], (), key) for key, prompt in enumerate(prompts)]


def tree_size(requests):
    return len({tuple(each.prompt[: stop + 1]) for each in requests for stop in range(len(each.prompt))})


def written(model, requests, **options):
    """The answers' tokens, and the number of tokens in each pass."""
    writer = Generator(model._runner, model._tokenizer, 128, **options)
    with mock.patch.object(writer, "_forward", wraps=writer._forward) as forward:
        answers = sorted(writer.generate(requests), key=lambda answer: answer.index)
    return [answer.ids for answer in answers], [len(call.args[0]) for call in forward.call_args_list]


@pytest.mark.parametrize("sampling", [*slowly({"temperature": 0}), {"temperature": 0.3}], ids=str)
def test_prompts_are_computed_as_a_tree_for_the_answers_of_each_alone(base, monkeypatch, sampling):
    model = shoestring.load(base, base_bits=8)
    requests = tree_of_requests(**sampling)
    pages = model._runner.model.cache_bytes(16)
    with monkeypatch.context() as patched:
        patched.setattr(generator, "_guess", lambda *_: [])
        alone = [written(model, [request])[0][0] for request in requests]
        for options in ({"slots": 1}, {"slots": 5}, {"slots": 18}, {"slots": 18, "spare_bytes": 3 * pages}):
            answers, passes = written(model, requests, **options)
            assert answers == alone
            assert sum(passes) <= tree_size(requests) + sum(map(len, alone)) + 6
        assert len(passes) < len(written(model, requests)[1]) / 2  # three more pages are room for several sequences
    for options in ({"slots": 1}, {"slots": 7}, {"slots": 18, "spare_bytes": 9 * pages}):
        assert written(model, iter(requests), **options)[0] == alone
        assert written(model, requests, replays=is_native(), **options)[0] == alone


@pytest.mark.skipif(not is_native(), reason="only native kernels guess")
@pytest.mark.parametrize("options", [{"streaming": True, "replays": True}, {"slots": 3}], ids=str)
def test_guesses_spare_passes_and_change_no_token(base, monkeypatch, options):
    model = shoestring.load(base, base_bits=8)
    request = Request(model._tokenizer.encode("The cat sees"), Sampling(temperature=0, max_tokens=30), ())
    monkeypatch.setattr(generator, "_guess", lambda *_: [])
    (expected,), passes = written(model, [request], **options)
    assert len(passes) == 30
    text = request.prompt + expected
    for wrong_from, most_passes in ((3, 9), (1, 16), (0, 30)):

        def guess(ids, most, wrong_from=wrong_from):
            return [token + (place >= wrong_from) for place, token in enumerate(text[len(ids) :][:most])]

        monkeypatch.setattr(generator, "_guess", guess)
        answers, passes = written(model, [request], **options)
        assert (answers, len(passes)) == ([expected], most_passes)


@pytest.mark.skipif(not is_native(), reason="only native kernels keep a hybrid's states")
@pytest.mark.parametrize("model_type", ["lfm2", *slowly("qwen3_5_text", "granitemoehybrid", "mamba2")])
def test_a_hybrid_writes_in_batches_what_transformers_writes(tmp_path, model_type):
    theirs = publish_hf_model(tmp_path, model_type)
    model = shoestring.load(tmp_path)
    requests = tree_of_requests(temperature=0)
    answers, passes = written(model, requests, slots=7)
    assert len(passes) < sum(map(len, answers)) / 2
    at_once, passes = written(model, requests, slots=len(requests))
    assert at_once == answers
    assert sum(passes) <= tree_size(requests) + sum(map(len, answers)) + 3 * generator._WORTH_WAITING
    for request, answer in zip(requests, answers, strict=True):
        with torch.no_grad():
            logits = theirs(torch.tensor([request.prompt + answer[:-1]]), use_cache=False).logits[0]
        assert logits[-len(answer) :, : model._tokenizer.size].argmax(1).tolist() == answer


def test_a_guess_is_what_followed_the_longest_match():
    assert generator._guess([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 3) == [4, 5, 9]
    assert generator._guess([2, 3, 7, 8, 2, 3], 1) == [7]
    assert generator._guess([1, 2, 3, 2], 3) == generator._guess([5], 3) == []


def test_a_chats_next_turn_takes_in_only_its_new_tokens(base):
    model = shoestring.load(base)
    messages = asking(prose(200))
    messages += [{"role": "assistant", "content": model.chat(messages, **GREEDY)}, *asking("Why?")]
    with mock.patch.object(model._runner, "continued", wraps=model._runner.continued) as continued:
        reply = model.chat(messages, **GREEDY)
    assert int(continued.call_args_list[0].args[1].positions_T[0]) > len(model._tokenizer.encode(prose(200)))
    assert reply == shoestring.load(base).chat(messages, **GREEDY)


def test_threads_share_loaded_models(base, tmp_path):
    (text := tmp_path / "a.txt").write_text(prose(2000))
    models = shoestring.load(base), shoestring.load(base, base_bits=8, threads=1)
    calls = [
        *(lambda model, each=each: model.generate(each, **GREEDY) for each in QUESTIONS[:3]),
        *(lambda model, each=each: model.chat(asking(each), **GREEDY) for each in QUESTIONS[:3]),
        lambda model: model.predict(QUESTIONS, **GREEDY),
        lambda model: model.evaluate(text),
    ]
    jobs = list(itertools.product(calls, models))
    alone = [call(model) for call, model in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda job: job[0](job[1]), jobs)) == alone
    assert [call(model) for call, model in jobs] == alone


def test_streams_may_be_interleaved_and_abandoned(base):
    model = shoestring.load(base)
    expected = [transformers_reply(base, question)[0] for question in QUESTIONS[:3]]
    forgotten, closed = (model.stream(text, max_tokens=most, seed=0) for text, most in (("A", 20), ("The", 10**9)))
    next(forgotten)
    next(closed)
    closed.close()
    streams = [model.stream_chat(asking(question), max_tokens=47, temperature=0) for question in QUESTIONS[:3]]
    parts = zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)
    assert ["".join(each) for each in parts] == expected
    model.close()
    with pytest.raises(shoestring.InputError, match="closed"):
        list(forgotten)
