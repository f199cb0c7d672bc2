"""What a record of a data file is understood to be: a text, a conversation, or a text with a label."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from shoestring.errors import InputError

MOST_LABELS = 10_000
BAD = "cannot be used"  # these two open the reasons for skipping that are warned of
LEFT_OUT = "not to be learned"
_MOST_REMARKS = 20  # different ones
# `role` and `content`; where they apply `reasoning`, `tool_calls`, `tool_call_id`, `name` and a `weight` of 0.
Message = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
ToolCall = dict[str, Any]  # as in OpenAI's chat, with the arguments as data


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    place: str = field(default="", compare=False)  # its file and line
    remarks: tuple[str, ...] = field(default=(), compare=False)  # on what the record had that is not used
    accepted: tuple[str, ...] = field(default=(), compare=False)  # every right last answer, if there are several

    def as_json(self) -> str:
        tools = {"tools": self.tools} if self.tools else {}
        return json.dumps({"messages": self.messages} | tools, ensure_ascii=False)

    @property
    def text(self) -> str:
        return "\n".join(m[key] for m in self.messages for key in ("reasoning", "content") if key in m)

    @property
    def question(self) -> str:
        """Conversations that open with the same question are held out together."""
        first = next((m["content"] for m in self.messages if m["role"] == "user"), self.text)
        return " ".join(first.casefold().split())


class Labelled(Conversation):
    """A text and its label, which go through reading and holding out as a question and its answer do."""

    @classmethod
    def of(cls, text: str, label: str, accepted: tuple[str, ...] = ()) -> "Labelled":
        return cls([{"role": "user", "content": text}, {"role": "assistant", "content": label}], accepted=accepted)

    @property
    def text(self) -> str:
        return str(self.messages[0]["content"])

    @property
    def label(self) -> str:
        return str(self.messages[1]["content"])

    def as_json(self) -> str:
        return json.dumps({"text": self.text, "label": self.label}, ensure_ascii=False)


@dataclass(frozen=True)
class PreferenceExample(Conversation):
    """A conversation whose last answer is good or bad, or is the better one of a pair."""

    is_good: bool = True
    rejected: list[Message] | None = None  # the same conversation with the worse answer

    def as_json(self) -> str:
        verdict = {"rejected": self.rejected[-1]} if self.rejected else {"label": self.is_good}
        return json.dumps(json.loads(super().as_json()) | verdict, ensure_ascii=False)


@dataclass(frozen=True)
class Prompt(Conversation):
    """Turns that wait for an answer, with what a reward may need to judge it."""

    expected: str | None = None
    row: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> str:
        more = {"expected": self.expected, "row": self.row} | ({"accepted": self.accepted} if self.accepted else {})
        return json.dumps(json.loads(super().as_json()) | more, ensure_ascii=False, default=str)


Record = str | Conversation


class BadRecord(Exception):
    """One record cannot be used. A reader may yield this in place of a record or of one of its cells."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix

    def at(self, place: str) -> InputError:
        return InputError(f"{place}: {self.cause}.\n{self.fix} Or leave such records out with --skip-bad.")


class PairNotWanted(BadRecord):
    """A preference pair, where plain conversations are read."""

    def at(self, place: str) -> InputError:
        return InputError(f"{place}: {self.cause}.\n{self.fix}")


class UnclearColumn(BadRecord):
    """A column's value may or may not say how much the record counts. `--columns` settles it."""

    def __init__(self, key: str, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.key = key

    def at(self, place: str) -> InputError:
        return InputError(f"{place}: {self.cause}.\n{self.fix}")


class LeftOut(Exception):
    """A sound record that says itself that it is not to be learned. The argument names such records, in the plural."""


class NotData(InputError):
    """A file of a kind that is refused when it is named, and skipped when it is found in a folder."""

    def __init__(self, path: str, reason: str, fix: str, *, verb: str = "is") -> None:
        super().__init__(f"{path} {verb} {reason}.\n{fix}")
        self.reason = reason if verb == "is" else f"{verb} {reason}"


@dataclass
class ReadStats:
    """What was noticed while reading, to be reported."""

    layouts: Counter[str] = field(default_factory=Counter)  # records read, by how they were understood
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # of each reason
    remarks: Counter[str] = field(default_factory=Counter)  # they have examples too
    documents: Counter[str] = field(default_factory=Counter)  # files whose text was extracted, by their format
    used_columns: bool = False
    has_reasoning: bool = False
    labels: Counter[str] = field(default_factory=Counter)  # as they are spelt; only until there are too many
    label_numbers: dict[str, str] = field(default_factory=dict)  # where a file stores its labels as numbers
    verdicts: Counter[bool] = field(default_factory=Counter)  # rated answers, by whether they are good

    def skip(self, reason: str, example: str) -> None:
        self.skipped[reason] += 1
        self.examples.setdefault(reason, example)

    def remark(self, remark: str, example: str) -> None:
        if remark in self.remarks or len(self.remarks) < _MOST_REMARKS:
            self.remarks[remark] += 1
            self.examples.setdefault(remark, example)

    def add(self, other: "ReadStats") -> None:
        self.layouts += other.layouts
        self.skipped += other.skipped
        self.documents += other.documents
        self.remarks += other.remarks
        self.has_reasoning |= other.has_reasoning
        self.examples = other.examples | self.examples
        self.labels += other.labels
        self.label_numbers |= other.label_numbers
        self.verdicts += other.verdicts
        self.used_columns |= other.used_columns
