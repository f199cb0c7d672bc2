"""Asking a fine-tuned model and its base the same questions."""

from collections.abc import Sequence
from typing import NamedTuple

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.chat.turns import supervised_turns
from shoestring.data.readers.records import BadRecord, Conversation, Prompt
from shoestring.inference.generator import Request
from shoestring.inference.loading import LoadedModel
from shoestring.inference.sampling import Sampling
from shoestring.models.saved import ModelFiles
from shoestring.settings.schema import Settings

_ROOM_TO_ANSWER = 1.5  # times the expected answer's tokens, and a few more; a longer answer is cut
_FEW_MORE = 8
FEWEST_SLOTS = 16  # answers written at once, even if the weights must then be streamed from disk
_OPEN_ANSWER = 128


class ComparedExample(NamedTuple):
    question: str
    expected: str
    prompt: list[int]
    most_tokens: int
    is_held_out: bool
    accepted: tuple[str, ...] = ()  # all the right answers, if there are several

    @classmethod
    def of(cls, conversation: Conversation, chat: Chat, seq: int, *, is_held_out: bool) -> "ComparedExample | None":
        """Its last taught turn. None if that is a tool call, or if the run could not take it either."""
        if isinstance(conversation, Prompt):
            messages = conversation.messages
            answer = {"content": conversation.expected or ""}
        else:
            *messages, answer = conversation.messages[: supervised_turns(conversation.messages)[-1] + 1]
        try:
            prompt = chat.prompt(messages, conversation.tools)
        except BadRecord:
            return None
        if answer.get("tool_calls") or len(prompt) >= seq:
            return None
        tokens = len(chat.tokenizer.encode(answer.get("reasoning", "") + answer["content"]))
        is_open = isinstance(conversation, Prompt)  # its answer may be a working, of which only the result is given
        most_tokens = min(
            max(round(_ROOM_TO_ANSWER * tokens) + _FEW_MORE, _OPEN_ANSWER if is_open else 0), seq - len(prompt)
        )
        return cls(messages[-1]["content"], answer["content"], prompt, most_tokens, is_held_out, conversation.accepted)


def ask(
    saved: ModelFiles, settings: Settings, examples: Sequence[ComparedExample], progress: OnProgress, task: str
) -> list[str]:
    """The model's greedy answers. One that was cut off ends in an ellipsis."""
    stop_ids = Chat(saved.tokenizer).stop_ids
    requests = [
        Request(each.prompt, Sampling(temperature=0, max_tokens=each.most_tokens), stop_ids) for each in examples
    ]
    answers = ["" for _ in examples]
    progress(task, 0, len(examples))
    budget = Settings(memory=settings.memory)
    with LoadedModel(saved, budget, packs_from=0, slots=FEWEST_SLOTS, has_tokenized=True) as loaded:
        for count, answer in enumerate(loaded.generate(requests), 1):
            answers[answer.index] = answer.text + ("…" if answer.finish_reason == "length" else "")
            progress(task, count, len(examples))
    return answers
