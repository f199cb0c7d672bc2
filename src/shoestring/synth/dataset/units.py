"""The work of `synth` comes in units, such as a passage. A unit asks the writer, and makes rows of its replies."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import xxhash

from shoestring.data.readers.records import Message

Row = dict[str, Any]
_NUMBERING = re.compile(r"^\s*(\d+[.)]|[-*\u2022])\s*")


class Label(NamedTuple):
    name: str
    typical: list[Message]  # a chat to which it is the right reply


class Ask(NamedTuple):
    messages: list[Message]
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    schema: dict[str, Any] | None = None  # for a writer that can hold its reply to one
    labels: Sequence[Label] = ()  # likewise


class Reply(NamedTuple):
    text: str = ""
    is_cut: bool = False  # by `max_tokens`
    is_too_long: bool = False  # the prompt is, for the writer's context

    @property
    def lines(self) -> list[str]:
        """Without a list's numbers, and without a last line that was cut off."""
        lines = self.text.splitlines()[: -1 if self.is_cut else None]
        return [found for line in lines if (found := _NUMBERING.sub("", line.replace("**", "")).strip())]

    @property
    def fault(self) -> str | None:
        """Why it has no use as a whole."""
        if self.is_too_long:
            return "the text is too long for the writer"
        return "the reply was cut off" if self.is_cut else None if self.text.strip() else "the reply was empty"


class ChatWriter(Protocol):
    name: str

    def replies(self, asks: Sequence[Ask]) -> Iterator[tuple[int, Reply]]:
        """Each ask's index with its reply, in any order."""

    def seconds_per_token(self, sample: Ask) -> float:
        """A rough figure, for the forecast."""


Exchange = Generator[list[Ask], list[Reply], list[Row]]


def unit_id(*content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def rough_tokens(text: str) -> int:
    return len(text.encode()) // 4 + 1


def chat(system: str, examples: Sequence[tuple[str, str]], prompt: str) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for question, answer in examples:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": prompt}]


class Unit(ABC):
    noun: str  # what the user knows it as

    def __init__(self, identity: str, place: str, tokens: int) -> None:
        self.id = identity  # it changes with anything that the rows are written from
        self.place = place
        self.tokens = tokens  # about how many the writer will read and write
        self.dropped = Counter[str]()  # by reason
        self.gaps: list[str] = []  # the places of its parts that got no row, if others did

    @abstractmethod
    def exchange(self) -> Exchange:
        """Yield asks and receive their replies, in as many rounds as it takes. Return the rows."""
