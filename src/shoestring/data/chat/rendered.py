"""Conversations that a dataset stores as text, in the chat template of some model."""

import re

from shoestring.data.readers.records import Message

MARKER = re.compile(
    r"<\|(im_start|start_header_id|user|assistant|eot_id)\|>|\[/?INST\]|<start_of_turn>|<\uff5c(User|Assistant)\uff5c>"
)
_OPENING = re.compile(r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*")
_CLOSING = re.compile(r"(\s|</s>|<eos>|<\|end_?of_?text\|>)*")
_ROLE = "(system|user|assistant|model)"
_TURNS = [  # ChatML, Llama 3, Gemma, and Zephyr or Phi
    re.compile(rf"{start}{_ROLE}{middle}\n+(.*?){end}\s*", re.DOTALL)
    for start, middle, end in (
        (r"<\|im_start\|>", "", r"<\|im_end\|>"),
        (r"<\|start_header_id\|>", r"<\|end_header_id\|>", r"<\|eot_id\|>"),
        ("<start_of_turn>", "", "<end_of_turn>"),
        (r"<\|", r"\|>", r"(?:</s>|<\|end\|>)"),
    )
]
_EXCHANGE = re.compile(r"(?:<s>)?\s*\[INST\]\s*(?:<<SYS>>(.*?)<</SYS>>)?(.*?)\[/INST\](.*?)(?:</s>\s*|\Z)", re.DOTALL)


def _turns(match: re.Match[str]) -> list[tuple[str, str]]:
    if match.re is _EXCHANGE:  # of Llama 2 and Mistral
        return [("system", match[1] or ""), ("user", match[2]), ("assistant", match[3])]
    return [(match[1], match[2])]


def parse_rendered(text: str) -> list[Message] | None:
    """None unless the whole text is such a conversation, and ends in an answer."""
    opening = _OPENING.match(text)
    assert opening
    for pattern in (*_TURNS, _EXCHANGE):
        at = opening.end()
        turns = []
        while match := pattern.match(text, at):
            turns += _turns(match)
            at = match.end()
        is_whole = _CLOSING.fullmatch(text, at) and not any(MARKER.search(content) for _, content in turns)
        if len(turns) > 1 and is_whole and turns[-1][0] in ("assistant", "model"):
            return [{"role": role, "content": content.strip()} for role, content in turns]
    return None
