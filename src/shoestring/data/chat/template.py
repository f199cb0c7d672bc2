"""Conversations as tokens, through the model's chat template.

A turn is taught exactly as it will be asked for: its prompt is rendered and encoded as `chat` does it, and what
the turn adds to that is supervised. So the mask needs no search, and holds for any template.
"""

import datetime
import functools
import itertools
import json
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoestring.data.chat.reasoning import THINK, reasoning_tags
from shoestring.data.chat.turns import supervised_turns
from shoestring.data.readers.records import BadRecord, Conversation, Message
from shoestring.data.tokenizers.tokenizer import BREAK, Tokenizer
from shoestring.errors import InputError

_SIMPLE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_MARK = "zq7probe"
TODAY = datetime.date(2024, 7, 26)  # for templates that print the date: a run must read the same on every day


class Example(NamedTuple):
    ids: list[int]
    loss_mask: list[bool]


class Places(NamedTuple):
    """What a template shows by itself. All else is spelt out in a turn's content."""

    calls: bool = True
    results: bool = True
    tools: bool = True
    reasoning_key: str | None = None


def chat_template(tokenizer: Tokenizer, system: str | None) -> str:
    """The model's own or a simple one. With `system`, that is the system prompt of conversations without one."""
    template: str = tokenizer.config.get("chat_template") or ("{{ bos_token }}" if tokenizer.start else "") + _SIMPLE
    if system is None:
        return template
    if control := next((name for name in tokenizer.controls if name in system), None):
        raise InputError(f"--system holds {control}, which other programs would take for a control token.\nRemove it.")
    turn = f"{{'role': 'system', 'content': \"{system.translate(_ESCAPES)}\" }}"
    opening = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{turn}] + messages %}}{{% endif %}}"
    return template if opening in template else opening + template


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that transformers gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=TODAY.strftime)
    source = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise InputError(f"the model's chat template cannot be read ({error}).\nRepair or remove it.") from None


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _results_from_the_user(messages: list[Message]) -> list[Message]:
    changed: list[Message] = []
    for is_result, group in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            changed.append({"role": "user", "content": "\n".join(results)})
        else:
            changed += group
    return changed


def _pieces(message: Message, *, is_supervised: bool) -> Iterator[tuple[str, str]]:
    """What a rendering of the message must show: each thing's name, and its text."""
    yield "content", message["content"]
    if is_supervised:
        yield "reasoning", message.get("reasoning", "")
    for call in message.get("tool_calls", ()):
        yield "tool call", call["function"]["name"]
        arguments = call["function"]["arguments"]
        for key in arguments if isinstance(arguments, dict) else ():
            yield "tool call's arguments", key


def _shared(a: str, b: str) -> int:
    return (
        len(a) if b.startswith(a) else next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
    )


class Chat:
    def __init__(self, tokenizer: Tokenizer, system: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = chat_template(tokenizer, system)
        self._template = _compile(self.source)
        self._guard = uuid.uuid4().hex
        self._controls = re.compile(f"({'|'.join(map(re.escape, sorted(tokenizer.controls, key=len, reverse=True)))})")
        self._names = {index: name for name, index in tokenizer.controls.items()}
        self._tags = reasoning_tags(tokenizer.config.get("chat_template") or "", tokenizer.controls)
        self._places = Places()
        try:
            closing = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": self._guard}])
        except BadRecord as bad:
            raise InputError(f"{bad.cause}.\nRepair or remove the model's chat template.") from None
        found = self._controls.search(closing.rpartition(self._guard)[2])
        self.turn_end = found[0] if found else tokenizer.end
        self.stop_ids = list(dict.fromkeys([*tokenizer.stop_ids, tokenizer.controls[self.turn_end]]))
        self._find_places()

    def _shows(self, messages: list[Message], tools: list[Any] | None = None) -> bool | None:
        """Whether the probe's mark comes out. None if the template refuses the conversation."""
        try:
            return _MARK in self.render([{"role": "user", "content": "?"}, *messages], tools)
        except BadRecord:
            return None

    def _find_places(self) -> None:
        """By trying: many templates mention a thing, and still drop it."""

        def calling(argument: str) -> Message:
            call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": argument}}}
            return {"role": "assistant", "content": "", "tool_calls": [call]}

        answer = {"role": "assistant", "content": "!"}
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
        tool = {"type": "function", "function": {"name": _MARK, "description": "f", "parameters": parameters}}
        keys = ("reasoning_content", "thinking", "reasoning", "thought")
        for key in keys:
            self._places = Places(reasoning_key=key)
            if self._shows([answer | {"reasoning": _MARK}]):
                break
        else:
            self._places = Places()
        self._places = self._places._replace(
            calls=bool(self._shows([calling(_MARK)])), tools=bool(self._shows([answer], [tool]))
        )
        result = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": _MARK}
        self._places = self._places._replace(results=self._shows([calling("a"), result, answer]) is not False)

    def saved_config(self) -> dict[str, Any]:
        """The tokenizer's config for a model that has learned this template."""
        stops = [self._names[index] for index in self.stop_ids]
        return self.tokenizer.config | {"chat_template": self.source, "stop_tokens": stops}

    def _spelt_out(self, message: Message) -> Message:
        """Reasoning and tool calls go into the content, unless the template has a place for them."""
        message = dict(message)
        if not self._places.calls:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ()))
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
        if reasoning := message.pop("reasoning", None):
            if self._places.reasoning_key:
                message[self._places.reasoning_key] = reasoning
            elif self._tags == THINK and THINK.opening.strip() not in self.tokenizer.controls:
                message["content"] = THINK.around(reasoning) + message["content"]
            else:  # content cannot hold control tokens, so `_answering` adds the reasoning of the turn that is taught
                message["reasoning_content"] = reasoning  # Gemma 4 shows it beside a tool call
        return message

    def _hide(self, text: str) -> str:
        return self._controls.sub(lambda m: f"{self._guard}{self.tokenizer.controls[m[0]]}{self._guard}", text)

    def _reveal(self, text: str) -> str:
        return re.sub(rf"{self._guard}(\d+){self._guard}", lambda m: self._names[int(m[1])], text)

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, asking: bool = False) -> str:
        """In the result, only the template's own control tokens are spelt as such."""
        messages = [self._spelt_out(message) for message in messages]
        if not self._places.results:
            messages = _results_from_the_user(messages)
        if tools and not self._places.tools:
            system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            messages.insert(0, {"role": "system", "content": f"{system}<tools>\n{listed}\n</tools>"})
        names = {key: value for key, value in self.tokenizer.config.items() if key.endswith("_token")}
        values = _each_text({"messages": messages, "tools": tools}, self._hide)
        try:
            return self._template.render(
                names | {"eos_token": self.tokenizer.end} | values, add_generation_prompt=asking
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(
                f"the model's chat template refuses the conversation ({error})", "Change its turns."
            ) from None

    def _parts(self, rendered: str) -> list[str | int]:
        parts = self._controls.split(rendered)
        return [self.tokenizer.controls[part] if i % 2 else self._reveal(part) for i, part in enumerate(parts)]

    def encode(self, rendered: str) -> list[int]:
        return self.tokenizer.encode_with_controls(self._parts(rendered))

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        return self.encode(self.render(messages, tools, asking=True))

    def _continuing(self, asking: str, messages: list[Message], tools: list[Any] | None) -> str:
        """The conversation as it goes on from `asking`.

        Some templates write earlier turns differently once an answer follows: Mistral's puts the system prompt
        into the last turn, if that is the user's. The two texts are then joined at the end of that turn.
        """
        if (whole := self.render(messages, tools)).startswith(asking):
            return whole
        mark = f"<{self._guard}>"
        last = messages[-2] | {"content": messages[-2]["content"].rstrip() + mark}
        before = self.render([*messages[:-2], last], tools, asking=True).partition(mark)[0]
        after = self.render([*messages[:-2], last, messages[-1]], tools).partition(mark)[2]
        return whole if whole.startswith(before) else before + after

    def _answering(self, asking: str, messages: list[Message], tools: list[Any] | None) -> str:
        """`asking`, followed by the last turn as the model must write it after that.

        A template may open a think block only when it asks, or strip the reasoning from a finished turn.
        """
        tags = self._tags
        whole = self._continuing(asking, messages, tools)
        reasoning = self._hide(messages[-1].get("reasoning", ""))
        turn = whole[len(asking) :]
        closes_once = tags.closing.strip() in turn and not turn.lstrip().startswith(tags.opening.strip())
        if whole.startswith(asking) and reasoning in turn and (closes_once or not tags.is_left_open(asking)):
            return whole
        plain = {key: value for key, value in messages[-1].items() if key != "reasoning"}
        without_reasoning = self._continuing(asking, [*messages[:-1], plain], tools)
        probe = self._continuing(asking, [*messages[:-1], {"role": "assistant", "content": _MARK}], tools)
        answer = without_reasoning[_shared(probe.rpartition(_MARK)[0], without_reasoning) :]
        if tags.is_left_open(asking):
            return asking + reasoning + tags.closing + answer
        if reasoning and not tags.is_closed(asking):
            return asking + tags.around(reasoning) + answer
        return asking + answer

    def _require_kept(self, messages: list[Message], whole: str, start: int) -> None:
        """The last turn begins at `start`. The model stops at its first end token, so what comes later is lost."""
        controls = self._controls.finditer(whole, start)
        end = next((match.start() for match in controls if self.tokenizer.controls[match[0]] in self.stop_ids), None)
        for message in messages:
            is_supervised = message is messages[-1]
            rendered = whole[start:end] if is_supervised else whole
            for name, text in _pieces(message, is_supervised=is_supervised):
                text = self._hide(text).strip()
                spellings = text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]
                if not any(spelling in rendered for spelling in spellings):
                    raise BadRecord(
                        f"the model's chat template leaves out the {message['role']}'s {name}", "Remove it."
                    )

    def _turn(self, messages: list[Message], tools: list[Any] | None, since: int) -> tuple[list[int], list[int]]:
        """The ids before the last turn, and those of that turn up to its end token."""
        encode = self.tokenizer.encode_with_controls
        asking = self.render(messages[:-1], tools, asking=True)
        whole = self._answering(asking, messages, tools)
        self._require_kept(messages[since:], whole, len(asking))
        cut = _shared(asking, whole)
        cut = next((m.start() for m in self._controls.finditer(whole) if m.start() < cut < m.end()), cut)
        before = self._parts(whole[:cut])
        turn = self._parts(whole[cut:])
        if ends := [i for i, part in enumerate(turn) if part in self.stop_ids]:
            turn = turn[: ends[0] + 1]
        else:
            turn.append(self.tokenizer.controls[self.turn_end])
        prompt = encode(before)
        ids = encode(before + turn)
        if ids[: len(prompt)] != prompt:  # a token spans the boundary, which cannot happen when generating
            ids = encode([*before, BREAK, *turn])
        return prompt, ids[len(prompt) :]

    def examples(self, conversation: Conversation, seq: int) -> Iterator[Example]:
        """One, unless the template rewrites earlier turns as the conversation goes on. It stops once past `seq`."""
        current = Example([], [])
        since = 0
        for index in supervised_turns(conversation.messages):
            prompt, turn = self._turn(conversation.messages[: index + 1], conversation.tools, since)
            if prompt[: len(current.ids)] != current.ids:
                yield current
                current = Example([], [])
            loss_mask = current.loss_mask + [False] * (len(prompt) - len(current.ids)) + [True] * len(turn)
            current = Example(prompt + turn, loss_mask)
            since = index + 1
            if len(prompt) > seq:
                break
        yield current
