"""Asking a fine-tuned model and its base the same questions."""

import contextlib
import json
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.chat.turns import taught_turns
from shoestring.data.readers.records import BadRecord, Conversation, Labelled
from shoestring.inference.answering import generate_all
from shoestring.inference.likelihood import Continued, score_continuations
from shoestring.inference.loading import LoadedModel, packed_if_faster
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
        last = taught_turns(conversation.messages)[-1]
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
    return [Continued(ids[: taught.index(True)], ids[taught.index(True) :]) for ids, taught in examples]


def ask(saved: ModelFiles, settings: Settings, examples: Sequence[Example], progress: OnProgress, task: str) -> Asked:
    chat = Chat(saved.tokenizer)
    general = general_examples(chat)
    lengths = [len(each.prompt) + each.most_tokens for each in examples] + [len(a) + len(b) for a, b in general]
    seq = min(max(lengths), saved.config.max_seq_len)
    answers = ["" for _ in examples]
    with contextlib.ExitStack() as stack:
        progress(task, 0, len(examples))
        opened = LoadedModel(packed_if_faster(saved, None), Settings(memory=settings.memory, seq=seq), None, stack)
        log_prob = sum(score.log_prob for score in score_continuations(opened.runner, general))
        if examples:
            prompts = {index: example.prompt for index, example in enumerate(examples)}
            sampling = Sampling(temperature=0, max_tokens=seq)

            def is_enough(index: int, ids: list[int]) -> bool:
                return len(ids) >= examples[index].most_tokens

            generated = generate_all(opened, saved.tokenizer.size, prompts, sampling, chat.stop_ids, is_enough)
            for count, (index, ids, stop) in enumerate(generated, 1):
                answers[index] = saved.tokenizer.decode(ids).removeprefix(" ") + ("…" if stop is None else "")
                progress(task, count, len(examples))
    return Asked(answers, -log_prob / sum(len(each.ids) for each in general))
