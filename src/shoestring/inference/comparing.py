"""Asking a fine-tuned model and its base the same questions."""

import json
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.chat.turns import supervised_turns
from shoestring.data.readers.records import BadRecord, Conversation, Labelled
from shoestring.inference.generator import Request
from shoestring.inference.likelihood import Continued, score_continuations
from shoestring.inference.loading import LoadedModel
from shoestring.inference.sampling import Sampling
from shoestring.models.saved import ModelFiles
from shoestring.settings.schema import Settings

_ROOM_TO_ANSWER = 1.5  # times the expected answer's tokens, and a few more; a longer answer is cut
_FEW_MORE = 8


class Example(NamedTuple):
    question: str
    expected: str
    prompt: list[int]
    most_tokens: int
    is_held_out: bool

    @classmethod
    def of(cls, conversation: Conversation, chat: Chat, seq: int, *, is_held_out: bool) -> "Example | None":
        """Its last taught turn. None if that is a tool call, or if the run could not take it either."""
        last = supervised_turns(conversation.messages)[-1]
        *messages, answer = conversation.messages[: last + 1]
        try:
            prompt = chat.prompt(messages, conversation.tools)
        except BadRecord:
            return None
        if answer.get("tool_calls") or len(prompt) >= seq:
            return None
        tokens = len(chat.tokenizer.encode(answer.get("reasoning", "") + answer["content"]))
        most_tokens = min(round(_ROOM_TO_ANSWER * tokens) + _FEW_MORE, seq - len(prompt))
        return cls(messages[-1]["content"], answer["content"], prompt, most_tokens, is_held_out)


class Asked(NamedTuple):
    answers: list[str]
    general_loss: float


def general_examples(chat: Chat) -> list[Continued]:
    """Everyday questions with plain answers, on which a model that has forgotten nothing keeps its loss."""
    lines = resources.files(__package__).joinpath("general_questions.jsonl").read_text(encoding="utf-8").splitlines()
    conversations = (Labelled.of(row["prompt"], row["completion"]) for row in map(json.loads, lines))
    examples = (next(chat.examples(each, 2**30)) for each in conversations)
    return [Continued(ids[: loss_mask.index(True)], ids[loss_mask.index(True) :]) for ids, loss_mask in examples]


def ask(saved: ModelFiles, settings: Settings, examples: Sequence[Example], progress: OnProgress, task: str) -> Asked:
    chat = Chat(saved.tokenizer)
    general = general_examples(chat)
    lengths = [len(each.prompt) + each.most_tokens for each in examples] + [len(a) + len(b) for a, b in general]
    seq = min(max(lengths), saved.config.max_seq_len)
    requests = [
        Request(each.prompt, Sampling(temperature=0, max_tokens=each.most_tokens), chat.stop_ids) for each in examples
    ]
    answers = ["" for _ in examples]
    progress(task, 0, len(examples))
    with LoadedModel(saved, Settings(memory=settings.memory, seq=seq), packs_from=0) as loaded:
        with loaded.running() as runner:
            log_prob = sum(score.log_prob for score in score_continuations(runner, general))
        for count, answer in enumerate(loaded.generate(requests), 1):
            answers[answer.index] = answer.text + ("…" if answer.finish_reason == "length" else "")
            progress(task, count, len(examples))
    return Asked(answers, -log_prob / sum(len(each.ids) for each in general))
