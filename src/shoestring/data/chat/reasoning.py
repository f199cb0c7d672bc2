"""The tags between which each family of models writes its reasoning."""

from collections.abc import Collection
from typing import NamedTuple


class ReasoningTags(NamedTuple):
    """With the white space that the family has around them."""

    opening: str
    closing: str

    def around(self, reasoning: str) -> str:
        return self.opening + reasoning + self.closing

    def is_left_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
OWN_TAGS = (
    ReasoningTags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    ReasoningTags("[THINK]", "[/THINK]"),  # Ministral and Magistral
    ReasoningTags("<seed:think>", "</seed:think>"),  # Seed-OSS
)
_HARMONY_ANSWER = "<|channel|>final<|message|>"  # gpt-oss; its template has a place for reasoning


def reasoning_tags(template: str, control_tokens: Collection[str]) -> ReasoningTags:
    """The template of an instruct model may not name them, while its vocabulary has them. A base model knows none."""
    if not template or THINK.opening.strip() in template:
        return THINK
    return next(
        (tags for tags in OWN_TAGS if (end := tags.closing.strip()) in template or end in control_tokens), THINK
    )


def without_reasoning(answer: str) -> str:
    """What a model of any family has written after its reasoning."""
    for end in (*(tags.closing.strip() for tags in (THINK, *OWN_TAGS)), _HARMONY_ANSWER):
        answer = answer.rpartition(end)[2]
    return answer.strip()
