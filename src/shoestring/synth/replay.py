"""Replay: general prompts with the base's own answers, on which a fine-tune is held to the base."""

import random
from collections.abc import Sequence

import numpy as np

from shoestring.data.chat.template import Chat
from shoestring.data.facts.general import general_prompts
from shoestring.data.facts.languages import detect_language
from shoestring.data.facts.table import Row
from shoestring.data.facts.words import normalized, split_words
from shoestring.data.readers.records import Message
from shoestring.data.sampling.batches import IGNORED, REPLAY, Sample
from shoestring.inference.generator import shared_prefix
from shoestring.inference.sampling import Sampling
from shoestring.randomness import derive_seed
from shoestring.settings.run_config import RunConfig
from shoestring.synth.writer import Writer

MAX_REPLAY_TOKENS = 64  # of a prompt and its answer, beside the template's
_ANSWER_TOKENS = 20
_PROMPT_TOKENS = 24
_MOST_PROMPTS = 256
_OWN_LANGUAGE_SHARE = 0.4  # of the prompts, if the data is not in English


def replayed_prompts(config: RunConfig) -> int:
    """How many different prompts a run replays."""
    return min(_MOST_PROMPTS, config.replayed * (config.steps or _MOST_PROMPTS))


def turns(prompt: str, earlier: Sequence[Row] = ()) -> list[Message]:
    """A chat that ends with that prompt. The earlier answers are not learned."""
    messages: list[Message] = []
    for question, answer in earlier:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "weight": 0}]
    return [*messages, {"role": "user", "content": prompt}]


def replay_sample(chat: Chat, messages: list[Message], answer: Sequence[int]) -> Sample:
    prompt = chat.prompt(messages)
    sample = Sample.of(np.array([*prompt, *answer]))._replace(source=REPLAY)
    sample.targets_S[: len(prompt) - 1] = IGNORED
    return sample


def _prompts_in_its_language(writer: Writer, texts: Sequence[str], count: int, seed: int) -> list[str]:
    """A chat model writes a prompt if it is sampled from a user's turn (Magpie, Xu et al. 2024).

    Each turn opens with the first word of one of the data's texts, which settles the language and no more.
    """
    rng = random.Random(derive_seed(seed, "openings"))
    user_turn = shared_prefix(writer.chat.prompt(turns(text)) for text in ("a", "b"))
    openings = [rng.choice(texts).partition(" ")[0][:12] for _ in range(count)]
    sampling = Sampling(max_tokens=_PROMPT_TOKENS, temperature=1, seed=seed, stop=("\n",))
    prompts = [list(user_turn) + ids for ids in writer.tokenizer.encode_all(openings)]
    answers = writer.write("Writing prompts to replay", prompts, sampling)
    written = (writer.tokenizer.decode(each.request.prompt[len(user_turn) :] + each.ids) for each in answers if each)
    known = set(map(normalized, texts))
    lines = (text.partition("\n")[0].strip() for text in written)
    return [line for line in dict.fromkeys(lines) if len(split_words(line)) > 1 and normalized(line) not in known]


def write_answers(writer: Writer, texts: Sequence[str], config: RunConfig) -> dict[str, list[int]]:
    """The start of the model's greedy answer to each general prompt. `texts` are some of the data's own prompts."""
    count = replayed_prompts(config)
    prompts = []
    if texts and detect_language(texts).code != "en":
        prompts = _prompts_in_its_language(writer, texts, round(_OWN_LANGUAGE_SHARE * count), config.seed)
    shipped = general_prompts()
    prompts += random.Random(derive_seed(config.seed, "replay")).sample(
        shipped, min(len(shipped), count - len(prompts))
    )
    encoded = [writer.chat.prompt(turns(prompt)) for prompt in prompts]
    answers = writer.write("Writing answers to replay", encoded, Sampling(max_tokens=_ANSWER_TOKENS, temperature=0))
    return {
        prompt: answer.ids + ([] if answer.stop_id is None else [answer.stop_id])
        for prompt, answer in zip(prompts, answers, strict=True)
        if answer
    }
