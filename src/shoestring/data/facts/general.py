"""The shipped prompts. All of them are model-written."""

import re
from typing import NamedTuple

from shoestring.data.facts.languages import shipped_text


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


def help_desk_questions() -> list[str]:
    """Return English questions that only a particular business could answer."""
    return _lines("help_desk.txt")


def everyday_questions() -> list[EverydayQuestion]:
    """Return the questions that measure forgetting. None of them is replayed."""
    rows = (line.split(" | ") for line in _lines("everyday.txt"))
    return [EverydayQuestion(prompt, tuple(accepted)) for prompt, *accepted in rows]
