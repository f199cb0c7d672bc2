"""Replay: general prompts with the base's own answers, on which a fine-tune is held to the base."""

import random
from collections.abc import Sequence

import numpy as np

from shoestring.data.chat.template import Chat
from shoestring.data.facts.declines import clean_questions
from shoestring.data.facts.general import general_prompts, prompt_openings
from shoestring.data.facts.table import Row
from shoestring.data.facts.words import normalized
from shoestring.data.readers.records import Message
from shoestring.data.sampling.batches import IGNORED, REPLAY, Sample
from shoestring.inference.generator import shared_prefix
from shoestring.inference.sampling import Sampling
from shoestring.randomness import derive_seed
from shoestring.settings.run_config import RunConfig
from shoestring.synth.writer import Writer

MAX_REPLAY_TOKENS = 64  # of a prompt and its answer, beside the template's
_ANSWER_TOKENS = 16
_MOST_PROMPTS = 256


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


def _prompts_in_its_language(writer: Writer, texts: Sequence[str], most: int, seed: int) -> list[str]:
    """A chat model writes a prompt if it is sampled from a user's turn. None are needed if the texts are English."""
    openings = prompt_openings(texts, seed)[:most]
    user_turn = shared_prefix(writer.chat.prompt(turns(text)) for text in ("a", "b"))
    rests = writer.continue_texts("Writing prompts to replay", openings, seed, before=user_turn)
    known = set(map(normalized, texts))
    written = clean_questions([opening + rest for opening, rest in zip(openings, rests, strict=True)])
    return [prompt for prompt in written if normalized(prompt) not in known]


def write_answers(writer: Writer, texts: Sequence[str], config: RunConfig) -> dict[str, list[int]]:
    """The start of the model's greedy answer to each general prompt. `texts` are some of the data's own prompts."""
    count = replayed_prompts(config)
    prompts = _prompts_in_its_language(writer, texts, count // 2, config.seed)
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
