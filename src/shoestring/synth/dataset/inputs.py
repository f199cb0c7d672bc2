"""The writer's answers to inputs that have none, for a small model to learn the job from."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoestring.data.facts.words import normalized
from shoestring.data.readers.records import Message
from shoestring.errors import InputError
from shoestring.extras import need
from shoestring.synth.dataset.units import Ask, Exchange, Label, Reply, Row, Unit, chat, rough_tokens, unit_id

MOST_EXAMPLES = 20
_RETRIES = 2  # for a reply that is no label, or does not fit the schema
_TO_LABEL = 'Message: "%s"\nLabel:'
_FENCE = re.compile(r"^```\w*\s*|\s*```$")


def read_schema(path: str) -> dict[str, Any]:
    jsonschema = need("jsonschema", "--schema")
    try:
        schema: dict[str, Any] = json.loads(Path(path).expanduser().read_bytes())
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.\n--schema takes a file with a JSON schema.") from None
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        raise InputError(f"{path} is no JSON schema: {str(error).splitlines()[0]}.\nCorrect it.") from None
    if re.search(r'"\$(ref|dynamicRef)": "[^#]', json.dumps(schema)):
        raise InputError(f"{path} refers to another schema, and none is fetched.\nPut that one under its $defs.")
    return schema


@dataclass(frozen=True)
class Job:
    """What the writer is to do with each input."""

    instruction: str = ""
    examples: Sequence[tuple[str, str]] = ()
    labels: Sequence[str] = ()
    schema: dict[str, Any] | None = None
    max_tokens: int = 512

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """Each label as the writer sees it. A small model understands words better than identifiers."""
        spaced = {label: label.replace("_", " ").strip() for label in self.labels}
        is_clear = all(spaced.values()) and len(set(spaced.values())) == len(spaced)
        return spaced if is_clear else {label: label for label in self.labels}

    @functools.cached_property
    def system(self) -> str:
        parts = [self.instruction]
        if self.labels:
            listed = "\n".join(self._names.values())
            parts.append(f"Classify each message. Answer with one of these labels, and nothing else:\n{listed}")
        if self.schema:
            parts.append(f"Answer with JSON that fits this schema, and nothing else:\n{json.dumps(self.schema)}")
        return "\n\n".join(filter(None, parts))

    @functools.cached_property
    def _validator(self) -> Any:
        return need("jsonschema", "--schema").validators.validator_for(self.schema)(self.schema)

    def _to_label(self, text: str) -> list[Message]:
        """Without the user's examples, the labels' own names show the writer how to reply."""
        shown = [(example, self._names.get(label, label)) for example, label in self.examples]
        names = list(self._names.values())[:MOST_EXAMPLES]
        shown = shown or [(f"This is about: {name}.", name) for name in names[1::2] + names[::2]]
        return chat(self.system, [(_TO_LABEL % example, name) for example, name in shown], _TO_LABEL % text)

    @functools.cached_property
    def _choices(self) -> list[Label]:
        return [Label(name, self._to_label(name)) for name in self._names.values()]

    def ask(self, text: str, attempt: int) -> Ask:
        temperature = 0.7 if attempt else 0
        if self.labels:
            max_tokens = 4 + max(len(label.encode()) for label in self.labels)
            return Ask(self._to_label(text), max_tokens, temperature, attempt, labels=self._choices)
        return Ask(chat(self.system, self.examples, text), self.max_tokens, temperature, attempt, self.schema)

    def checked(self, reply: Reply) -> tuple[str | None, str]:
        """The answer as it is to be taught, or None and why it has no use."""
        text = reply.text.strip()
        if self.labels and text:
            first = normalized(text.splitlines()[0].replace("_", " "))
            found = [label for label in self.labels if normalized(label.replace("_", " ")) == first]
            found = [label for label, name in self._names.items() if text in (label, name)] or found
            return found[0] if len(found) == 1 else None, "the reply is no label"
        if reply.fault or not self.schema:
            return None if reply.fault else text, reply.fault or ""
        try:
            value = json.loads(_FENCE.sub("", text))
            answer = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return None, "the reply is not JSON"
        return answer if self._validator.is_valid(value) else None, "the JSON does not fit the schema"


class InputUnit(Unit):
    """An input that comes with its answer is kept as it is."""

    noun = "input"

    def __init__(self, text: str, answer: str | None, job: Job, place: str) -> None:
        self._text = text
        self._answer = answer
        self._job = job
        tokens = 0 if answer else rough_tokens(text) + (12 if job.labels else min(job.max_tokens, 100))
        super().__init__(unit_id(text, answer or [job.system, job.examples]), place, tokens)

    def _row(self, answer: str) -> Row:
        row: Row = {"prompt": self._text, "completion": answer, "source": None}
        return row | {"is_label": True} if self._job.labels else row

    def exchange(self) -> Exchange:
        if self._answer:
            return [self._row(self._answer) | {"written_by": None}]
        for attempt in range(1 + (_RETRIES if self._job.labels or self._job.schema else 0)):
            (reply,) = yield [self._job.ask(self._text, attempt)]
            answer, fault = self._job.checked(reply)
            if answer is not None:
                return [self._row(answer)]
        self.dropped[fault] += 1
        return []
