"""Conversations as tokens, through the model's chat template.

A turn is taught exactly as it will be asked for: its prompt is rendered and encoded as `chat` does it, and what
the turn adds to that is supervised. So the mask needs no search, and holds for any template.
"""

import datetime
import functools
import json
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shoestring.data.chat.turns import taught_turns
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
_TODAY = datetime.date(2024, 7, 26)  # for templates that print the date: a run must read the same on every day


class Example(NamedTuple):
    ids: list[int]
    taught: list[bool]


def chat_template(tokenizer: Tokenizer, system: str | None) -> str:
    """The model's own or a simple one. With `system`, that is the system prompt of conversations without one."""
    template: str = tokenizer.config.get("chat_template") or "{{ bos_token }}" * bool(tokenizer.start) + _SIMPLE
    if system is None:
        return template
    if control := next((name for name in tokenizer.controls if name in system), None):
        raise InputError(f"--system holds {control}, which other programs would take for a control token.\nRemove it.")
    turn = f"{{'role': 'system', 'content': \"{system.translate(_ESCAPES)}\" }}"
    opening = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{turn}] + messages %}}{{% endif %}}"
    return template if template.startswith(opening) else opening + template


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that transformers gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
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


def _shared(a: str, b: str) -> int:
    return (
        len(a) if b.startswith(a) else next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
    )


class Chat:
    def __init__(self, tokenizer: Tokenizer, system: str | None = None) -> None:
        self.tokenizer, self.source = tokenizer, chat_template(tokenizer, system)
        self._template, self._guard = _compile(self.source), uuid.uuid4().hex
        self._controls = re.compile(f"({'|'.join(map(re.escape, sorted(tokenizer.controls, key=len, reverse=True)))})")
        self._names = {index: name for name, index in tokenizer.controls.items()}
        try:
            closing = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": self._guard}])
        except BadRecord as bad:
            raise InputError(f"{bad.cause}.\nRepair or remove the model's chat template.") from None
        found = self._controls.search(closing.rpartition(self._guard)[2])
        self.turn_end = found[0] if found else tokenizer.end
        self.stop_ids = list(dict.fromkeys([*tokenizer.stop_ids, tokenizer.controls[self.turn_end]]))

    def saved_config(self) -> dict[str, Any]:
        """The tokenizer's config for a model that has learned this template."""
        stops = [self._names[index] for index in self.stop_ids]
        return self.tokenizer.config | {"chat_template": self.source, "stop_tokens": stops}

    def _spelt_out(self, message: Message) -> Message:
        """Reasoning and tool calls go into the content, unless the template has a place for them."""
        message = dict(message)
        if "tool_calls" not in self.source:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ()))
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
        if reasoning := message.pop("reasoning", None):
            if "reasoning_content" in self.source:
                message["reasoning_content"] = reasoning
            else:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        return message

    def _hide(self, text: str) -> str:
        return self._controls.sub(lambda m: f"{self._guard}{self.tokenizer.controls[m[0]]}{self._guard}", text)

    def _reveal(self, text: str) -> str:
        return re.sub(rf"{self._guard}(\d+){self._guard}", lambda m: self._names[int(m[1])], text)

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, asking: bool = False) -> str:
        """In the result, only the template's own control tokens are spelt as such."""
        messages = [self._spelt_out(message) for message in messages]
        if tools and not re.search(r"\btools\b", self.source):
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

    def prompt(self, messages: list[Message]) -> list[int]:
        return self.tokenizer.encode_with_controls(self._parts(self.render(messages, asking=True)))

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

    def _turn(self, messages: list[Message], tools: list[Any] | None, since: int) -> tuple[list[int], list[int]]:
        """The ids before the last turn, and those of that turn up to its end token."""
        asking, encode = self.render(messages[:-1], tools, asking=True), self.tokenizer.encode_with_controls
        whole = self._continuing(asking, messages, tools)
        for message in messages[since:]:
            for key in ("content", "reasoning") if message is messages[-1] else ("content",):
                if self._hide(message.get(key, "")).strip() not in whole and message["role"] != "tool":
                    raise BadRecord(f"the model's chat template leaves out the {message['role']}'s {key}", "Remove it.")
        cut = _shared(asking, whole)
        cut = next((m.start() for m in self._controls.finditer(whole) if m.start() < cut < m.end()), cut)
        before, turn = self._parts(whole[:cut]), self._parts(whole[cut:])
        if ends := [i for i, part in enumerate(turn) if part in self.stop_ids]:
            turn = turn[: ends[0] + 1]
        else:
            turn.append(self.tokenizer.controls[self.turn_end])
        prompt, ids = encode(before), encode(before + turn)
        if ids[: len(prompt)] != prompt:  # a token spans the boundary, which cannot happen when generating
            ids = encode([*before, BREAK, *turn])
        return prompt, ids[len(prompt) :]

    def examples(self, conversation: Conversation, seq: int) -> Iterator[Example]:
        """One, unless the template rewrites earlier turns as the conversation goes on. It stops once past `seq`."""
        current, since = Example([], []), 0
        for index in taught_turns(conversation.messages):
            prompt, turn = self._turn(conversation.messages[: index + 1], conversation.tools, since)
            if prompt[: len(current.ids)] != current.ids:
                yield current
                current = Example([], [])
            taught = current.taught + [False] * (len(prompt) - len(current.ids)) + [True] * len(turn)
            current, since = Example(prompt + turn, taught), index + 1
            if len(prompt) > seq:
                break
        yield current
