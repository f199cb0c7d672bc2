"""General prompts, to replay and to measure forgetting with. The shipped ones are model-written."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from shoestring.data.facts.languages import detect_language, shipped_text
from shoestring.data.facts.words import is_unspaced
from shoestring.randomness import derive_seed

_OPENINGS = 64


class EverydayQuestion(NamedTuple):
    prompt: str
    accepted: tuple[str, ...]

    def is_right(self, answer: str) -> bool:
        """Whether the answer holds an accepted one as whole words, in any case."""
        return any(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", answer, re.IGNORECASE) for each in self.accepted)


def _lines(name: str) -> list[str]:
    return [line for line in shipped_text(name).splitlines() if line and not line.startswith("#")]


def general_prompts() -> list[str]:
    """Return the prompts to replay: general knowledge, small talk, sums and short instructions."""
    return _lines("general.txt")


def prompt_openings(prompts: Sequence[str], seed: int) -> list[str]:
    """Return first words of the data's prompts, or none if the data is in English, as the shipped prompts are.

    The base continues a user's turn from each, which gives general prompts in the data's language (Xu et al. 2024).
    """
    first_words = [words[0] for prompt in prompts if (words := prompt.split())]
    if not first_words or detect_language(prompts).code == "en":
        return []
    chosen = random.Random(derive_seed(seed, "openings")).choices(first_words, k=_OPENINGS)
    return [word[:2] if is_unspaced(word) else word for word in chosen]


def help_desk_questions() -> list[str]:
    """Return English questions that only a particular business could answer."""
    return _lines("help_desk.txt")


def everyday_questions() -> list[EverydayQuestion]:
    """Return the questions that measure forgetting. None of them is replayed."""
    rows = (line.split(" | ") for line in _lines("everyday.txt"))
    return [EverydayQuestion(prompt, tuple(accepted)) for prompt, *accepted in rows]
