"""What a record of a data file is understood to be: a text, a conversation, or an example of a task."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shoestring.data.entities import Bounds, Span
from shoestring.errors import InputError

MOST_LABELS = 10_000
BAD = "cannot be used"  # these two open the reasons for skipping that are warned of
LEFT_OUT = "not to be learned"
_MOST_REMARKS = 20  # different ones
_SHOWN = 600  # characters of a text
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


def _turns(asked: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def _shortened(text: str) -> str:
    return text[:_SHOWN] + ("..." if len(text) > _SHOWN else "")


class TaskRecord(Conversation):
    """An example for a model that writes no text. It is read and held out as a question and its answer are."""

    def fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def marked(self) -> str:
        """For people, with what is learned in brackets."""
        raise NotImplementedError

    def as_json(self) -> str:
        return json.dumps(self.fields(), ensure_ascii=False)

    def count_in(self, stats: "ReadStats") -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Labelled(TaskRecord):
    """A text, or a pair of texts, and its label."""

    text_pair: str | None = None
    several: tuple[str, ...] | None = None  # its labels, if they came as a list

    @classmethod
    def of(cls, text: str, label: str, accepted: tuple[str, ...] = ()) -> "Labelled":
        return cls(_turns(text, label), accepted=accepted)

    @property
    def text(self) -> str:
        return str(self.messages[0]["content"])

    @property
    def label(self) -> str:
        return str(self.messages[1]["content"])

    def fields(self) -> dict[str, Any]:
        pair = {} if self.text_pair is None else {"text_pair": self.text_pair}
        is_one = self.several is None or len(self.several) == 1
        return {"text": self.text, **pair, "label": self.label if is_one else self.several}

    def marked(self) -> str:
        texts = " | ".join(_shortened(text) for text in (self.text, self.text_pair) if text is not None)
        return f"{texts} ⟦{self.label}⟧"

    def count_in(self, stats: "ReadStats") -> None:
        stats.has_several_labels |= len(self.several or ()) > 1
        if len(stats.labels) <= MOST_LABELS:
            stats.labels.update([self.label] if self.several is None else self.several)
            stats.listed_labels.update(self.several or ())
            if self.accepted:
                stats.label_numbers[self.label] = self.accepted[-1]


@dataclass(frozen=True)
class Query(TaskRecord):
    """A query with its right and wrong passages; or with one passage and a score; or a text with a label."""

    positives: tuple[str, ...] = ()
    negatives: tuple[str, ...] = ()
    score: float | None = None
    label: str | None = None
    is_symmetric: bool = False  # what it is matched with is a text of its own kind, and no passage

    @classmethod
    def of(cls, query: str, positives: Sequence[str] = (), negatives: Sequence[str] = (), **more: Any) -> "Query":
        turns = _turns(query, positives[0] if positives else more["label"])
        return cls(turns, positives=tuple(positives), negatives=tuple(negatives), **more)

    @property
    def query(self) -> str:
        return str(self.messages[0]["content"])

    @property
    def text(self) -> str:
        return "\n".join([self.query, *self.positives, *self.negatives])

    @property
    def kind(self) -> str:
        if self.label is not None:
            return "labelled texts"
        return "queries with passages" if self.score is None else "scored pairs"

    def fields(self) -> dict[str, Any]:
        values = {"query": self.query, "positives": self.positives, "negatives": self.negatives, "label": self.label}
        values = {name: value for name, value in values.items() if value}
        return values | ({} if self.score is None else {"score": self.score}) | {"is_symmetric": self.is_symmetric}

    def marked(self) -> str:
        if self.label is not None:
            return f"{_shortened(self.query)} ⟦{self.label}⟧"
        lines = [_shortened(self.query), *(f"⟦{_shortened(text)}⟧" for text in self.positives)]
        lines += [f"not: {_shortened(text)}" for text in self.negatives]
        return "\n".join(lines + ([] if self.score is None else [f"score: {self.score:g}"]))

    def count_in(self, stats: "ReadStats") -> None:
        stats.texts += 1 + len(self.positives) + len(self.negatives)
        stats.query_kinds.setdefault(self.kind, self.place)
        if len(stats.targets) < 2:
            stats.targets.update(
                [self.label or self.positives[0], *self.negatives] if self.score is None else [self.score]
            )


def listed_entities(text: str, entities: Sequence[Span]) -> str:
    return "; ".join(f"{text[start:end]} [{label}]" for start, end, label in entities) or "(none)"


@dataclass(frozen=True)
class Tagged(TaskRecord):
    """A text and its entities, in their order."""

    entities: tuple[Span, ...] = ()
    words: tuple[Bounds, ...] = ()  # if it came as a list of them

    @classmethod
    def of(cls, text: str, entities: Sequence[Any], words: Sequence[Any] = (), remarks: Sequence[str] = ()) -> "Tagged":
        spans = tuple(Span(*each) for each in entities)
        return cls(
            _turns(text, listed_entities(text, spans)),
            remarks=tuple(dict.fromkeys(remarks)),
            entities=spans,
            words=tuple((start, end) for start, end in words),
        )

    @property
    def text(self) -> str:
        return str(self.messages[0]["content"])

    def fields(self) -> dict[str, Any]:
        return {"text": self.text, "entities": self.entities} | ({"words": self.words} if self.words else {})

    def marked(self) -> str:
        parts = []
        done = 0
        for start, end, label in self.entities:
            parts += [self.text[done:start], f"⟦{self.text[start:end]}: {label}⟧"]
            done = end
        return _shortened("".join(parts) + self.text[done:])

    def count_in(self, stats: "ReadStats") -> None:
        if len(stats.entities) <= MOST_LABELS:
            stats.entities.update(span.label for span in self.entities)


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


class NoLabel(BadRecord):
    """A text's label is empty, which is sound where a text may have several."""

    def __init__(self, key: str, record: Labelled) -> None:
        super().__init__(f'"{key}" is empty', "Fill it in.")
        self.key = key
        self.record = record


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
    listed_labels: set[str] = field(default_factory=set)  # those that came in a list, and so are not split further
    has_several_labels: bool = False  # in one list
    entities: Counter[str] = field(default_factory=Counter)  # by their labels
    texts: int = 0  # queries and passages
    query_kinds: dict[str, str] = field(default_factory=dict)  # each `Query.kind`, with the first place that has it
    targets: set[object] = field(default_factory=set)  # of queries: two different passages, labels or scores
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
        self.listed_labels |= other.listed_labels
        self.has_several_labels |= other.has_several_labels
        self.entities += other.entities
        self.query_kinds = other.query_kinds | self.query_kinds
        self.texts += other.texts
        self.targets |= other.targets
        self.verdicts += other.verdicts
        self.used_columns |= other.used_columns


def is_flagged(row: object, key: str) -> bool:
    """Whether the row has `true` under that key. A spreadsheet may have made it text."""
    return isinstance(row, dict) and str(row.get(key)).casefold() == "true"
