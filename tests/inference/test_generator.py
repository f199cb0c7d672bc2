"""The scheduler, and one loaded model that has several users."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import prose
from support.published import asking, publish, transformers_reply

import shoestring
from shoestring.inference.generator import Generator, Request
from shoestring.inference.sampling import Sampling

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
