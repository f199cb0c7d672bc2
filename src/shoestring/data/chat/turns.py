"""The turns of a conversation, from the layouts of OpenAI, Anthropic, Gemini, ShareGPT, ms-swift and TRL."""

import re
from dataclasses import dataclass, field
from typing import Any

from shoestring.data.chat.masks import is_learned
from shoestring.data.chat.parts import CALLS, RESULTS, Content, read_content, result_text
from shoestring.data.chat.reasoning import OWN_TAGS
from shoestring.data.chat.tools import tool_calls, tool_definitions
from shoestring.data.chat.values import as_structure, as_text, first_of, is_blank, snake_keys, without_nulls
from shoestring.data.readers.records import BadRecord, Message, Role, ToolCall

MOST_TURNS = 2000
_CALLERS = ("function_call", "tool_call", "tool_calls")  # roles whose content is a call: LlamaFactory, ms-swift
_SPEAKERS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", *_CALLERS),
    "tool": ("tool", "function", "observation", "ipython", "environment", "tool_response", "function_response"),
}
_ROLE_OF = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_SPEAKER_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking", "thought", "thinking_blocks", "reasoning_details")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls", "tool_call")
_TOOLS_KEYS = ("tools", "functions")
_KNOWN_KEYS = {*_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *_TOOLS_KEYS, "tool_call_id", "thought_signature"}
_MEANINGFUL_KEY = re.compile(
    r"tool|function|reasoning|think|thought|image|audio|video|attach|document|context|score|rating|reward|feedback"
)
_PAIRS = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("input", "output"), ("user", "bot"))
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>|((?:(?!<think>).)*?)</think>(?=\n)", re.DOTALL)


@dataclass
class Turn:
    role: Role
    text: str
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    name: str = ""
    tool_call_id: str = ""
    is_learned: bool | None = None  # None if the record does not say

    def as_message(self) -> Message:
        message: Message = {"role": self.role, "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.name:
            message["name"] = self.name
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.calls:
            message["tool_calls"] = self.calls
        if self.role == "assistant" and self.is_learned is False:
            message["weight"] = 0
        return message


def answer(text: str, reasoning: str) -> Turn:
    """An assistant's turn. Reasoning that stands in any family's think tags is taken out of the text."""
    for opening, closing in OWN_TAGS:
        if text.lstrip().startswith(opening) and closing.strip() in text:
            text = text.replace(opening, "<think>", 1).replace(closing.strip(), "</think>", 1)
    reasoning = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
    match = _THOUGHT.match(text) if "</think>" in text else None
    if match:
        inline = (match[1] or match[2] or "").strip()
        if inline and reasoning and inline != reasoning:
            raise BadRecord("the answer has think tags and a reasoning field that differ", "Keep one of them.")
        return Turn("assistant", text[match.end() :].lstrip(), reasoning or inline)
    if text.lstrip().startswith("<think>"):
        raise BadRecord("the answer opens <think> and never closes it", "Add </think> before the answer itself.")
    return Turn("assistant", text, reasoning)


def _is_padded(entries: list[Any]) -> bool:
    """Whether these turns went through Arrow, which shows in nulls on a user's turn or in its parts."""
    for entry in entries:
        if isinstance(entry, dict) and first_of(entry, *_SPEAKER_KEYS) in _SPEAKERS["user"]:
            parts = first_of(entry, *_CONTENT_KEYS)
            objects = [entry, *parts] if isinstance(parts, list) else [entry]
            return any(None in item.values() for item in objects if isinstance(item, dict))
    return False


def _speaker(entry: dict[str, Any]) -> str:
    named = first_of(entry, *_SPEAKER_KEYS, "type")  # the last for LangChain
    if named is None and "parts" in entry:  # Gemini's default
        return "user"
    speaker = str(named).strip().lower()
    if speaker not in _ROLE_OF:
        cause = "a turn has no role" if named is None else f"a turn has the role {speaker!r}"
        raise BadRecord(cause, 'Write {"role": "system", "user", "assistant" or "tool", "content": ...}.')
    return speaker


def _with_roles(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Items of the Responses API, and objects that hold a whole exchange, as turns with roles."""
    if any(key in entry for key in _SPEAKER_KEYS):
        return [entry]
    if entry.get("type") in (*CALLS, "reasoning", *RESULTS):
        flags = {key: value for key, value in entry.items() if is_learned({key: value}) is not None}
        item = {key: value for key, value in entry.items() if key not in flags}
        return [{"role": "user" if entry["type"] in RESULTS else "assistant", "content": [item], **flags}]
    for asked, answered in _PAIRS:
        if asked in entry and answered in entry:
            others = {key: value for key, value in entry.items() if key not in ("system", asked, answered)}
            return [
                {"role": "system", "content": entry.get("system")},
                {"role": "user", "content": entry[asked]},
                {**others, "role": "assistant", "content": entry[answered]},
            ]
    return [entry]


def _continues(previous: Turn, turn: Turn) -> bool:
    """Many layouts split one answer into turns: its reasoning, its words, and each of its calls."""
    if previous.role != "assistant" or turn.role != "assistant":
        return False
    only_reasoned = previous.reasoning and not previous.text.strip() and not previous.calls
    only_calls = turn.calls and not turn.text.strip()
    return bool(only_reasoned or only_calls or previous.calls)


def _joined(first: Turn, second: Turn) -> Turn:
    said = {first.is_learned, second.is_learned} - {None}
    if len(said) > 1:
        raise BadRecord("one half of an answer is to be learned, and the other is not", "Mask both or neither.")
    return Turn(
        "assistant",
        "\n\n".join(filter(str.strip, (first.text, second.text))),
        "\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        first.calls + second.calls,
        first.name,
        is_learned=next(iter(said), None),
    )


class TurnReader:
    """Reads the turns of one record, and collects the tools and the remarks that turn up among them."""

    def __init__(self) -> None:
        self.tools: list[Any] = []
        self.remarks: list[str] = []
        self.is_padded = False

    def entries(self, value: object, name: str) -> list[Any]:
        """The turns as they were written."""
        entries = as_structure(value, name)
        if isinstance(entries, dict):
            entries = self._unwrapped(snake_keys(entries))
        if not isinstance(entries, list):
            raise BadRecord(f'"{name}" is not a list of turns', 'Write [{"role": ..., "content": ...}, ...].')
        if len(entries) > MOST_TURNS:
            raise BadRecord(f"the conversation has more than {MOST_TURNS:,} turns", "Split it.")
        self.is_padded |= _is_padded(entries)
        return without_nulls(entries) if self.is_padded else entries

    def _unwrapped(self, value: dict[str, Any]) -> object:
        if "messages" in value:  # a request, as in OpenAI's preference files
            self.tools += tool_definitions(value.get("tools"), "tools")
            return value["messages"]
        speakers = first_of(value, *_SPEAKER_KEYS)
        if isinstance(speakers, list):  # `datasets` stores a Sequence of turns as one list for each key
            if not all(isinstance(column, list) and len(column) == len(speakers) for column in value.values()):
                return None
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        return [value] if speakers else None

    def read(self, value: object, name: str) -> list[Turn]:
        return [turn for entry in self.entries(value, name) for turn in self.read_entry(entry)]

    def read_entry(self, entry: object) -> list[Turn]:
        """One entry may hold several turns: Anthropic and Gemini put the results of tools into a user's turn."""
        entries = _with_roles(snake_keys(entry) if isinstance(entry, dict) else {})
        return [turn for each in entries for turn in self._turns(each)]

    def _turns(self, entry: dict[str, Any]) -> list[Turn]:
        speaker = _speaker(entry)
        role = _ROLE_OF[speaker]
        self.tools += tool_definitions(first_of(entry, *_TOOLS_KEYS), "tools")
        for key, value in entry.items():
            if key not in _KNOWN_KEYS and _MEANINGFUL_KEY.search(key) and not is_blank(value):
                self.remarks.append(f'the key "{key}" of a turn is not understood, and not used')
        learned = is_learned(entry)
        content = self._content(entry, speaker)
        turns = [
            Turn("tool", result["content"], name=result.get("name", ""), tool_call_id=result.get("tool_call_id", ""))
            for result in content.results
        ]
        if role == "assistant":
            turn = self._answer(entry, content)
            turn.is_learned = learned
            turns.insert(0, turn)
        elif content.calls or content.thoughts or not is_blank(first_of(entry, *_CALL_KEYS)):
            raise BadRecord(f"the {role}'s turn has tool calls or reasoning", "Give them to the assistant.")
        elif turns and not content.text.strip():
            return turns
        else:
            turn = Turn(role, content.text)
            turns.append(turn)
        turn.name = as_text(entry.get("name") or "", "name")
        turn.tool_call_id = as_text(entry.get("tool_call_id") or "", "tool_call_id")
        return turns

    def _content(self, entry: dict[str, Any], speaker: str) -> Content:
        value = first_of(entry, *_CONTENT_KEYS)
        if speaker in _CALLERS:
            if not isinstance(value, str):
                return Content(calls=tool_calls(value, speaker))
            spoken = answer(value, "") if value.lstrip().startswith("<think>") else Turn("assistant", value)
            return Content(thoughts=[spoken.reasoning], calls=tool_calls(spoken.text, speaker))
        has_typed_results = isinstance(value, list) and any(
            isinstance(part, dict) and str(part.get("type")).replace("-", "_") in RESULTS for part in value
        )
        if _ROLE_OF[speaker] == "tool" and "parts" not in entry and not has_typed_results:
            return Content(result_text(value, self.remarks))
        return read_content(value, "content", self.remarks)

    def _answer(self, entry: dict[str, Any], content: Content) -> Turn:
        beside = read_content(first_of(entry, *_REASONING_KEYS), "reasoning", self.remarks)
        thoughts = [beside.text, *beside.thoughts, *content.thoughts]
        text = content.text
        if entry.get("channel") == "analysis":  # Harmony
            thoughts.append(text)
            text = ""
        turn = answer(text, "\n\n".join(dict.fromkeys(filter(str.strip, thoughts))))
        key = next((key for key in _CALL_KEYS if not is_blank(entry.get(key))), "")
        turn.calls = tool_calls(entry.get(key), key)
        # LangChain lists the same calls both as parts and under "tool_calls".
        turn.calls = [call for call in content.calls if call not in turn.calls] + turn.calls
        return turn


def as_messages(turns: list[Turn]) -> list[Message]:
    """Join the pieces of each answer, and check that no turn is empty."""
    joined: list[Turn] = []
    for turn in turns:
        if joined and joined[-1].role == turn.role == "assistant" and _is_empty(joined[-1]):
            joined.pop()  # it held encrypted reasoning, or no words before a call
        if joined and _continues(joined[-1], turn):
            joined[-1] = _joined(joined[-1], turn)
        elif turn.role != "system" or turn.text.strip():
            joined.append(turn)
    for turn in joined:
        if turn.role == "user" and not turn.text.strip():
            raise BadRecord("a user's turn is empty", "Fill it in.")
        if turn.role == "assistant" and not turn.text.strip() and not turn.calls:
            raise BadRecord("an assistant's turn is empty", "Fill it in.")
    return [turn.as_message() for turn in joined]


def _is_empty(turn: Turn) -> bool:
    return not (turn.text.strip() or turn.reasoning or turn.calls) and turn.is_learned is not False


def supervised_turns(messages: list[Message]) -> list[int]:
    """Where the loss falls. An assistant's turn that opens a conversation answers nothing."""
    return [
        index
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and message.get("weight") != 0
    ]
