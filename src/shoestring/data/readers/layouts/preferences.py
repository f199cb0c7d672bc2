"""Records to learn from by feedback: preference pairs, answers marked good or bad, and prompts without answers."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shoestring.data.chat.values import is_blank, tidied
from shoestring.data.readers.layouts.columns import Columns, Layout, choose_keys, keys_by_name, named_keys, recognise
from shoestring.data.readers.layouts.conversations import VERDICT, Row, is_about_quality, rejected_is_a_flag, says_bad
from shoestring.data.readers.records import BadRecord, Conversation, LeftOut, Message, PreferenceExample, Prompt, Record

_UNANSWERED = "\0"  # stands in for the answer while a row is read
_OF_A_PAIR = ("context", "system", "history", "tools", "chosen", "rejected")
_SPEAKERS = re.compile(r"\n\n(Human|Assistant): ?")  # of Anthropic's HH-RLHF


def _without_verdicts(keys: Mapping[str, str]) -> dict[str, str]:
    return {part: key for part, key in keys.items() if not is_about_quality(part)}


def _last_answer_only(conversation: Conversation) -> list[Message]:
    *earlier, last = conversation.messages
    if last["role"] != "assistant":
        raise BadRecord("the conversation does not end with an answer", "Remove its last turn.")
    return [*(turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in earlier), last]


def _as_turns(chosen: str, rejected: str) -> list[list[Message]]:
    """Two texts that begin with their prompt."""
    if _SPEAKERS.match(chosen):
        roles = {"Human": "user", "Assistant": "assistant"}
        parts = (_SPEAKERS.split(text)[1:] for text in (chosen, rejected))
        return [
            [{"role": roles[a], "content": b} for a, b in zip(each[::2], each[1::2], strict=True)] for each in parts
        ]
    prompt = re.sub(r"\s*\S*\Z", "", os.path.commonprefix([chosen, rejected]))  # noqa: RUF071  # no paths
    if not prompt:
        raise BadRecord("the pair has no prompt, and its two texts do not begin alike", 'Add it under "prompt".')
    question = {"role": "user", "content": prompt}
    return [[question, {"role": "assistant", "content": text[len(prompt) :].lstrip()}] for text in (chosen, rejected)]


@dataclass(frozen=True)
class PairLayout(Layout):
    def _with_answer(self, row: Mapping[str, Any], part: str) -> Conversation:
        keys = _without_verdicts(self.keys)
        if "prompt" in keys:
            return Row(keys | {"response": self.keys.get(part) or keys["response"]}, row).conversation(())
        if "messages" not in keys:
            return Row(keys | {"messages": self.keys[part]}, row).conversation(())
        # The turns may end in the chosen answer, as ms-swift has them.
        asked = read_prompt(Layout(keys, "", is_given=False), row, self.keys["rejected"] + " placeholder")
        if part not in self.keys:
            return Row(keys, row).conversation(())
        turns = {keys["messages"]: asked.messages}
        return Row(keys | {"response": self.keys[part]}, {**row, **turns}).conversation(())

    def has_rejected_answer(self, row: Mapping[str, Any]) -> bool:
        value = row.get(self.keys["rejected"])
        return not is_blank(value) and not rejected_is_a_flag(self.keys, value)

    def read(self, row: Mapping[str, Any]) -> Record:
        if all(is_blank(row.get(key)) for key in self.keys.values()):
            return ""
        if not self.has_rejected_answer(row):
            raise BadRecord(f'"{self.keys["rejected"]}" holds no answer', "Give it the worse of the two.")
        if not self.keys.keys() & {"prompt", "messages"}:
            keys = self.keys["chosen"], self.keys["rejected"]
            texts = [row.get(key) for key in keys]
            if all(isinstance(text, str) and not text.lstrip().startswith("[") for text in texts):
                row = {**row, **dict(zip(keys, _as_turns(*map(str, texts)), strict=True))}
        chosen = self._with_answer(row, "chosen")
        better = _last_answer_only(chosen)
        worse = _last_answer_only(self._with_answer(row, "rejected"))
        if better[:-1] != worse[:-1]:
            raise BadRecord("the two conversations differ before their last answer", "Give both the same prompt.")
        if better == worse:
            raise LeftOut("pairs whose two answers are the same")
        return PreferenceExample(better, chosen.tools, remarks=chosen.remarks, rejected=worse)


@dataclass(frozen=True)
class RatedLayout(Layout):
    def read(self, row: Mapping[str, Any]) -> Record:
        conversation = Layout(_without_verdicts(self.keys), "", is_given=False).read(row)
        if not isinstance(conversation, Conversation):
            return conversation
        keys = [key for part, key in self.keys.items() if part.startswith(VERDICT)]
        verdicts = [row[key] for key in keys if not is_blank(row.get(key))]
        if not verdicts or not all(says_bad(verdict) or _says_good(verdict) for verdict in verdicts):
            found = f'"{keys[0]}" is {verdicts[0]!r}' if verdicts else "nothing says whether the answer is good"
            raise BadRecord(found, 'Give "label" as true or false, or name its column with label=NAME in --columns.')
        is_good = not any(map(says_bad, verdicts))
        return PreferenceExample(
            _last_answer_only(conversation), conversation.tools, remarks=conversation.remarks, is_good=is_good
        )


def _says_good(verdict: object) -> bool:
    words = r"true|yes|y|1(\.0)?|good|correct|chosen|accept(ed)?|desirable|preferred|liked?|(thumbs?[ _-]?)?up|👍"
    return re.fullmatch(words, str(verdict).strip(), re.I) is not None


def read_prompt(layout: Layout, row: Mapping[str, Any], answer_key: str) -> Prompt:
    """The row may have its answer, or lack it. A plain text is a user's turn."""
    if "text" in layout.keys:
        text = tidied(str(replace(layout, is_given=True).read(row)))
        if not text.strip():
            raise BadRecord("the text is empty", "Fill it in.")
        return Prompt([{"role": "user", "content": text}], row=dict(row))
    keys = _without_verdicts(layout.keys)
    try:
        conversation = replace(layout, keys=keys).read(row)
    except (BadRecord, LeftOut):  # if more than the answer is amiss, the next reading says so
        conversation = None
    if not isinstance(conversation, Conversation) or conversation.messages[-1]["role"] != "assistant":
        key = keys.get("response", answer_key)
        conversation = replace(layout, keys=keys | {"response": key}).read({**row, key: _UNANSWERED})
    assert isinstance(conversation, Conversation)
    *messages, answer = conversation.messages
    expected = None if answer["content"] == _UNANSWERED else answer["content"]
    return Prompt(messages, conversation.tools, accepted=conversation.accepted, expected=expected, row=dict(row))


@dataclass(frozen=True)
class PromptLayout(Layout):
    answer_key: str = "response"

    def read(self, row: Mapping[str, Any]) -> Record:
        if all(is_blank(value) for value in row.values()):
            return ""
        return read_prompt(Layout(self.keys, "", is_given=False), row, self.answer_key)


@functools.lru_cache(maxsize=256)
def recognise_pair(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    given = named_keys(keys, columns)
    is_given = bool(given) and all(given.values())
    found = keys_by_name(keys)
    if is_given:
        named = {key for matches in given.values() for key in matches}
        found = {part: [key for key in matches if key not in named] for part, matches in found.items()} | given
        found["chosen"] = found["chosen"] or given.get("response", [])
    main = "prompt" if found["prompt"] and not (is_given and "messages" in given) else "messages"
    has_chosen = found["chosen"] or found["response" if main == "prompt" else "messages"]
    if not found["rejected"] or not has_chosen:
        return None
    answer = () if found["chosen"] else ("response",)  # it is the chosen one, as in ms-swift
    parts = {part: found[part] for part in (main, *answer, *_OF_A_PAIR) if found[part]}
    return PairLayout(*choose_keys(parts, keys), is_given=is_given)


def recognise_rated(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """A pair is a good answer and a bad one."""
    if VERDICT not in dict(columns) and (pair := recognise_pair(keys, columns)):
        return pair
    layout = recognise(keys, columns)
    return RatedLayout(**vars(layout)) if layout and "text" not in layout.keys else None
