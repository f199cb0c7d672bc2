"""Recognising what a record holds by its keys, or a table by its columns."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shoestring.data.chat.turns import answer, as_structure, as_text, messages_of, taught_turns
from shoestring.data.readers.records import BadRecord, Conversation, Labelled, Message, Record
from shoestring.settings.units import COLUMN_PARTS

Columns = tuple[tuple[str, str], ...]  # each part's column, as `--columns` names it

FIND_LABEL = ("label", "")  # among the columns: wanted, under any of its usual names

_NAMES = {
    "text": ("text",),
    "label": ("label", "labels", "category", "class", "intent", "sentiment", "target"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("question", "questions", "prompt", "instruction", "query", "problem", "user", "q"),
    "response": ("answer", "answers", "best answer", "response", "completion", "output", "solution", "assistant", "a"),
    "reasoning": ("reasoning", "reasoning content", "chain of thought", "cot", "complex cot", "rationale", "thinking"),
    "context": ("input", "context"),
    "system": ("system", "system prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}


def _plain(key: str) -> str:
    return re.sub(r"[\s_:-]+", " ", key.casefold()).strip()


@dataclass(frozen=True)
class Layout:
    keys: Mapping[str, str]  # by part
    description: str
    is_given: bool  # by --columns

    def read(self, row: Mapping[str, Any]) -> Record:
        """A row with nothing in it is an empty text."""
        values = {part: row.get(key) for part, key in self.keys.items()}
        if "text" in values:
            if not isinstance(values["text"], str | BadRecord | None):
                raise BadRecord(f'"{self.keys["text"]}" is not a string', "Write it in double quotes.")
            text = as_text(values["text"], "text")
            if "label" not in values or not text.strip():
                return text
            if not (label := self._text(values, "label").strip()):
                raise BadRecord(f'"{self.keys["label"]}" is empty', "Fill it in.")
            return Labelled.of(text, label)
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in values.values()):
            return ""
        if "messages" in values:
            messages = messages_of(values["messages"], self.keys["messages"])
        else:
            messages = self._exchange(values)
        if (system := self._text(values, "system")).strip() and not any(m["role"] == "system" for m in messages):
            messages.insert(0, {"role": "system", "content": system})
        if not taught_turns(messages):
            raise BadRecord("the conversation has no answer to learn", "Add an assistant's turn after a user's.")
        tools = as_structure(values.get("tools") or [], "tools")
        return Conversation(messages, (tools if isinstance(tools, list) else [tools]) or None)

    def _text(self, values: Mapping[str, Any], part: str) -> str:
        return as_text(values.get(part), self.keys.get(part, part))

    def _exchange(self, values: Mapping[str, Any]) -> list[Message]:
        if isinstance(values["prompt"], list) and isinstance(values["response"], list):
            return [m for part in ("prompt", "response") for m in messages_of(values[part], self.keys[part])]
        asked = (self._text(values, part) for part in ("prompt", "context"))
        question = "\n\n".join(filter(str.strip, asked))
        reply = answer(self._text(values, "response"), self._text(values, "reasoning"))
        for part, text in (("prompt", question), ("response", reply["content"])):
            if not text.strip():
                raise BadRecord(f'"{self.keys[part]}" is empty', "Fill it in.")
        pairs = as_structure(values.get("history") or [], "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRecord('"history" is not a list of pairs', 'Write [["question", "answer"], ...].')
        earlier = [{"role": r, "content": c} for pair in pairs for r, c in zip(("user", "gpt"), pair, strict=True)]
        return [*messages_of(earlier, "history"), {"role": "user", "content": question}, reply]


def _layout(found: Mapping[str, list[str]], keys: tuple[str, ...], *, is_given: bool) -> Layout:
    for part, matches in found.items():
        if len(set(matches)) < len(matches):
            raise BadRecord(f"two columns are named {matches[0]}", "Rename one.")
        if len(matches) > 1:
            choice = ",".join(f"{name}={options[0]}" for name, options in found.items())
            raise BadRecord(f"{' and '.join(matches)} could each be the {part}", f"Choose: --columns {choice}.")
    chosen = {part: matches[0] for part, matches in found.items()}
    unused = ", ".join(key for key in keys if key and key not in chosen.values())
    description = ", ".join(f"{part}={key}" for part, key in chosen.items()) + f"; not used: {unused}" * bool(unused)
    return Layout(chosen, description, is_given)


def _matching(keys: Iterable[str], names: Iterable[str]) -> list[str]:
    wanted = set(map(_plain, names))
    return [key for key in keys if _plain(key) in wanted]


@functools.lru_cache(maxsize=256)
def recognise(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """None if the keys mean nothing. Raises `BadRecord` if they could mean two things."""
    given = {part: [key for key in keys if key == name] or _matching(keys, [name]) for part, name in columns if name}
    found = {part: _matching(keys, names) for part, names in _NAMES.items()}
    found["label"] = (_matching(keys, ["label"]) or found["label"]) * (FIND_LABEL in columns)
    if given and all(given.values()):
        label = {"label": found["label"]} if "text" in given and found["label"] else {}
        return _layout(given | label, keys, is_given=True)
    found["text"] = ["text"] if "text" in keys else found["text"][:1]
    if not found["prompt"]:
        found["prompt"] = _matching(keys, ["input"])
        found["context"] = _matching(keys, ["context"])
    for main, others in COLUMN_PARTS.items():
        if found[main] and (main != "prompt" or found["response"]):
            return _layout({part: found[part] for part in (main, *others) if found[part]}, keys, is_given=False)
    return None


def advice(keys: Iterable[str], columns: Columns) -> str:
    """How to have unrecognised columns read."""
    keys = [key for key in keys if key]
    if missing := [name for _, name in columns if name and not _matching(keys, [name])]:
        return f"--columns names {', '.join(missing)}; correct that."
    if "label" in dict(columns) and len(keys) > 1:
        return "Name them, as in --columns text=A,label=B."
    if len(keys) < 2:
        return f"Name it with --columns text={keys[0]}." if keys else 'Put its text under the key "text".'
    first, second = [key for key in keys if _plain(key) != "id"][:2] if len(keys) > 2 else keys
    choice = f"prompt={first},response={second}"
    choice = f'"{choice}"' if " " in choice else choice
    return f"Name them, as in --columns {choice}, or --columns text=NAME."
