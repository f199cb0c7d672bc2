"""How runs of formats 1 and 2 read a record. They resume on the tokens that they began with, so never correct it."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shoestring.data.chat.turns import MOST_TURNS, answer, taught_turns
from shoestring.data.chat.values import as_structure, as_text
from shoestring.data.readers.layouts import FIND_LABEL, Columns, Layout, choose_keys, matching
from shoestring.data.readers.records import BadRecord, Conversation, Message

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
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
_PARTS = {
    "text": ("label",),
    "messages": ("system", "tools"),
    "prompt": ("response", "reasoning", "context", "system", "history", "tools"),
}


def _structure(value: object, name: str) -> Any:
    """Only JSON is parsed."""
    if isinstance(value, str):
        try:
            json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise BadRecord(f'"{name}" is not valid JSON', "Write it as JSON, with double quotes.") from None
    return as_structure(value, name)


def _answer(content: str, reasoning: str) -> Message:
    return answer(content, reasoning).as_message()


def _content(value: object) -> str:
    if not isinstance(value, list):
        return as_text(value, "content")
    texts = []
    for part in value:
        if isinstance(part, dict) and not isinstance(part.get("text"), str):
            raise BadRecord(f"a turn has a part of type {part.get('type')!r}, not text", "Remove that part.")
        texts.append(part["text"] if isinstance(part, dict) else as_text(part, "content"))
    return "".join(texts)


def _call(call: object) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("a tool call names no function", 'Write {"function": {"name": ..., "arguments": ...}}.')
    named = {"name": function["name"], "arguments": _structure(function.get("arguments") or {}, "arguments")}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _first(turn: Mapping[str, Any], *keys: str) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _message(value: object) -> Message:
    turn = {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    speaker = str(_first(turn, "role", "from")).strip().lower()
    if speaker not in _ROLE_OF:
        cause = "a turn has no role" if _first(turn, "role", "from") is None else f"a turn has the role {speaker!r}"
        raise BadRecord(cause, 'Write {"role": "system", "user", "assistant" or "tool", "content": ...}.')
    role = _ROLE_OF[speaker]
    content = _content(_first(turn, "content", "value", "text"))
    names = {key: as_text(turn[key], key) for key in ("name", "tool_call_id") if turn.get(key)}
    if role != "assistant":
        if role == "user" and not content.strip():
            raise BadRecord("a user's turn is empty", "Fill it in.")
        return {"role": role, "content": content} | names
    calls = _first(turn, "tool_calls", "function_call")
    if speaker == "function_call":
        calls = content
        content = ""
    message = _answer(content, as_text(_first(turn, "reasoning", "reasoning_content", "thinking"), "reasoning")) | names
    if calls and (calls := _structure(calls, "tool_calls")):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif not message["content"].strip():
        raise BadRecord("an assistant's turn is empty", "Fill it in.")
    return message | ({"weight": 0} if turn.get("weight") == 0 else {})


def _messages_of(value: object, name: str) -> list[Message]:
    turns = _structure(value, name)
    if not isinstance(turns, list):
        raise BadRecord(f'"{name}" is not a list of turns', 'Write [{"role": ..., "content": ...}, ...].')
    if len(turns) > MOST_TURNS:
        raise BadRecord(f"the conversation has more than {MOST_TURNS:,} turns", "Split it.")
    return [m for m in map(_message, turns) if m["role"] != "system" or m["content"].strip()]


@dataclass(frozen=True)
class _Layout(Layout):
    def _conversation(self, row: Mapping[str, Any]) -> Conversation:
        values = {part: row.get(key) for part, key in self.keys.items()}
        if "messages" in values:
            messages = _messages_of(values["messages"], self.keys["messages"])
        else:
            messages = self._exchange(values)
        if (system := self._text(values, "system")).strip() and not any(m["role"] == "system" for m in messages):
            messages.insert(0, {"role": "system", "content": system})
        if not taught_turns(messages):
            raise BadRecord("the conversation has no answer to learn", "Add an assistant's turn after a user's.")
        tools = _structure(values.get("tools") or [], "tools")
        return Conversation(messages, (tools if isinstance(tools, list) else [tools]) or None)

    def _text(self, values: Mapping[str, Any], part: str) -> str:
        return as_text(values.get(part), self.keys.get(part, part))

    def _exchange(self, values: Mapping[str, Any]) -> list[Message]:
        if isinstance(values["prompt"], list) and isinstance(values["response"], list):
            return [m for part in ("prompt", "response") for m in _messages_of(values[part], self.keys[part])]
        asked = (self._text(values, part) for part in ("prompt", "context"))
        question = "\n\n".join(filter(str.strip, asked))
        reply = _answer(self._text(values, "response"), self._text(values, "reasoning"))
        for part, text in (("prompt", question), ("response", reply["content"])):
            if not text.strip():
                raise BadRecord(f'"{self.keys[part]}" is empty', "Fill it in.")
        pairs = _structure(values.get("history") or [], "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRecord('"history" is not a list of pairs', 'Write [["question", "answer"], ...].')
        earlier = [{"role": r, "content": c} for pair in pairs for r, c in zip(("user", "gpt"), pair, strict=True)]
        return [*_messages_of(earlier, "history"), {"role": "user", "content": question}, reply]


@functools.lru_cache(maxsize=256)
def recognise(keys: tuple[str, ...], columns: Columns) -> Layout | None:
    """None if the keys mean nothing. Raises `BadRecord` if they could mean two things."""
    given = {part: [key for key in keys if key == name] or matching(keys, [name]) for part, name in columns if name}
    found = {part: matching(keys, names) for part, names in _NAMES.items()}
    found["label"] = (matching(keys, ["label"]) or found["label"]) * (FIND_LABEL in columns)
    if given and all(given.values()):
        label = {"label": found["label"]} if "text" in given and found["label"] else {}
        return _Layout(*choose_keys(given | label, keys), is_given=True)
    found["text"] = ["text"] if "text" in keys else found["text"][:1]
    if not found["prompt"]:
        found["prompt"] = matching(keys, ["input"])
        found["context"] = matching(keys, ["context"])
    for main, others in _PARTS.items():
        if found[main] and (main != "prompt" or found["response"]):
            return _Layout(
                *choose_keys({part: found[part] for part in (main, *others) if found[part]}, keys), is_given=False
            )
    return None
