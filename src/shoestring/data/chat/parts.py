"""The content of a turn: a string, or the typed parts of OpenAI (chat and Responses), Anthropic and Gemini."""

import json
from dataclasses import dataclass, field
from typing import Any

from shoestring.data.chat.masks import refuse_partial_mask
from shoestring.data.chat.tools import tool_call
from shoestring.data.chat.values import as_list, as_text, first_of, snake_keys
from shoestring.data.readers.records import BadRecord, Message, ToolCall

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning", "thinking", "think", "reasoning_text", "summary_text", "reasoning.text", "reasoning.summary")
_ENCRYPTED = ("redacted_thinking", "reasoning.encrypted")
CALLS = ("tool_use", "tool_call", "function_call", "function")
RESULTS = ("tool_result", "tool_response", "function_call_output", "function_response")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document", "file", "input_file")
# Gemini's parts have no "type". Each has one key that says what it is.
_UNTYPED = ("function_call", "function_response", "tool_use", "tool_result")


@dataclass
class Content:
    """The parts of one turn, sorted by kind."""

    text: str = ""
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def _type_of(part: dict[str, Any]) -> str:
    if "type" in part:
        return str(part["type"]).replace("-", "_")
    if "text" in part:
        return "thinking" if part.get("thought") is True else "text"
    return next((key for key in _UNTYPED if key in part), next(iter(part), "text"))


def only_text(value: object, name: str, remarks: list[str]) -> str:
    content = read_content(value, name, remarks)
    if content.thoughts or content.calls or content.results:
        raise BadRecord(f'"{name}" has parts other than text', "Remove them.")
    return content.text


def result_text(value: object, remarks: list[str]) -> str:
    """What a tool returned: text, typed parts, or any other data, which is written as JSON."""
    if not isinstance(value, dict | list):
        return as_text(value, "content")
    if isinstance(value, list) and value and all(_is_content_part(part) for part in value):
        return only_text(value, "content", remarks)
    return json.dumps(value, ensure_ascii=False)


def _is_content_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type") in _TEXT:
        return "text" in part or "value" in part
    return list(part) == ["text"] or part.get("type") in _MEDIA


def _result(part: dict[str, Any], remarks: list[str]) -> Message:
    returned = first_of(part, "content", "output", "response", "result")
    message: Message = {"role": "tool", "content": result_text(returned, remarks)}
    if name := first_of(part, "name", "tool_name"):
        message["name"] = as_text(name, "name")
    if call_id := first_of(part, "tool_call_id", "tool_use_id", "call_id", "id"):
        message["tool_call_id"] = as_text(call_id, "id")
    if part.get("is_error"):
        remarks.append('chat templates have no place for "is_error", so a failed tool is shown by its text alone')
    return message


def _thoughts(part: dict[str, Any], remarks: list[str]) -> list[str]:
    value = first_of(part, "text", "thinking", "think", "reasoning", "value", "content", "summary")
    thoughts = []
    for entry in as_list(value or []):
        inner = read_content(entry, "reasoning", remarks)
        thoughts += [inner.text, *inner.thoughts]
    if not thoughts and first_of(part, "encrypted_content", "data"):
        remarks.append("encrypted reasoning cannot be read, and is left out")
    return thoughts


def read_content(value: object, name: str, remarks: list[str]) -> Content:
    """`remarks` gains a sentence for whatever is left out."""
    if isinstance(value, dict):
        if "parts" in value:
            value = value["parts"]
        elif "type" not in value and "text" not in value:
            raise BadRecord(f'"{name}" is not text', "Give it one string. Write JSON that is to be learned as text.")
    content = Content()
    for entry in as_list(value):
        if not isinstance(entry, dict):
            content.text += as_text(entry, name)
            continue
        part = snake_keys(entry)
        refuse_partial_mask(part)
        kind = _type_of(part)
        body = snake_keys(part[kind]) if isinstance(part.get(kind), dict) else part
        if kind in _TEXT:
            text = first_of(body, "text", "value", "content", "refusal")
            if text is None and part:
                raise BadRecord(f'a part of type {kind!r} has no "text"', "Fill it in.")
            content.text += as_text(text, name)
        elif kind in _REASONING or kind in _ENCRYPTED:
            content.thoughts += _thoughts(body, remarks)
        elif kind in CALLS:
            content.calls.append(tool_call(part if kind == "function" else body))
        elif kind in RESULTS:
            content.results.append(_result(body, remarks))
        else:
            raise BadRecord(f"a turn has a part of type {kind!r}, not text", "Remove that part.")
    return content
