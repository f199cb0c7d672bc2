"""Messages as OpenAI's and ShareGPT's files really hold them, brought to one form."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shoestring.data.readers.records import BadRecord, Message

MOST_TURNS, DEEPEST = 2000, 64
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>|((?:(?!<think>).)*?)</think>(?=\n)", re.DOTALL)


class Number(float):
    """A number in JSON, with its digits as they were written."""

    written: str

    def __new__(cls, written: str) -> "Number":
        number = super().__new__(cls, written)
        number.written = written
        return number


def as_text(value: object, name: str) -> str:
    if isinstance(value, BadRecord):
        raise value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | dict | bytes):
        raise BadRecord(f'"{name}" is not text', "Give it one string.")
    if isinstance(value, Number):
        return value.written
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_structure(value: object, name: str, depth: int = 0) -> Any:
    """Plain JSON data. In a table's cell it is written out as JSON."""
    if isinstance(value, str) and depth == 0:
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise BadRecord(f'"{name}" is not valid JSON', "Write it as JSON, with double quotes.") from None
    if depth > DEEPEST:
        raise BadRecord(f'"{name}" is nested more than {DEEPEST} deep', "Flatten it.")
    if isinstance(value, dict):
        return {str(key): as_structure(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [as_structure(item, name, depth + 1) for item in value]
    return value if value is None or isinstance(value, int | float) else as_text(value, name)


def answer(content: str, reasoning: str) -> Message:
    """An assistant's turn. Reasoning that stands in think tags is taken out of the content."""
    reasoning = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
    if "</think>" in content and (match := _THOUGHT.match(content)):
        inline, content = (match[1] or match[2] or "").strip(), content[match.end() :].lstrip()
        if inline and reasoning and inline != reasoning:
            raise BadRecord("the answer has think tags and a reasoning field that differ", "Keep one of them.")
        reasoning = reasoning or inline
    elif content.lstrip().startswith("<think>"):
        raise BadRecord("the answer opens <think> and never closes it", "Add </think> before the answer itself.")
    return {"role": "assistant", "content": content} | ({"reasoning": reasoning} if reasoning else {})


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
    named = {"name": function["name"], "arguments": as_structure(function.get("arguments") or {}, "arguments")}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _first(turn: Mapping[str, Any], *keys: str) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _message(value: object) -> Message:
    turn = {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    speaker = str(_first(turn, "role", "from")).strip().lower()
    if speaker not in _ROLE_OF:
        cause = "a turn has no role" if _first(turn, "role", "from") is None else f"a turn has the role {speaker!r}"
        raise BadRecord(cause, 'Write {"role": "system", "user", "assistant" or "tool", "content": ...}.')
    role, content = _ROLE_OF[speaker], _content(_first(turn, "content", "value", "text"))
    names = {key: as_text(turn[key], key) for key in ("name", "tool_call_id") if turn.get(key)}
    if role != "assistant":
        if role == "user" and not content.strip():
            raise BadRecord("a user's turn is empty", "Fill it in.")
        return {"role": role, "content": content} | names
    calls = _first(turn, "tool_calls", "function_call")
    if speaker == "function_call":
        calls, content = content, ""
    message = answer(content, as_text(_first(turn, "reasoning", "reasoning_content", "thinking"), "reasoning")) | names
    if calls and (calls := as_structure(calls, "tool_calls")):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif not message["content"].strip():
        raise BadRecord("an assistant's turn is empty", "Fill it in.")
    return message | ({"weight": 0} if turn.get("weight") == 0 else {})


def messages_of(value: object, name: str) -> list[Message]:
    turns = as_structure(value, name)
    if not isinstance(turns, list):
        raise BadRecord(f'"{name}" is not a list of turns', 'Write [{"role": ..., "content": ...}, ...].')
    if len(turns) > MOST_TURNS:
        raise BadRecord(f"the conversation has more than {MOST_TURNS:,} turns", "Split it.")
    return [m for m in map(_message, turns) if m["role"] != "system" or m["content"].strip()]


def taught_turns(messages: list[Message]) -> list[int]:
    """Where the loss falls. An assistant's turn that opens a conversation answers nothing."""
    return [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and m.get("weight") != 0]
