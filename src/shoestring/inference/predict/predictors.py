"""What `predict` asks of a language model: its answer."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shoestring.data.chat.template import Chat
from shoestring.data.questions import Question
from shoestring.data.readers.records import BadRecord
from shoestring.inference.generator import Request
from shoestring.inference.loading import LoadedModel
from shoestring.inference.predict.job import Reiterable
from shoestring.inference.predict.journal import Result
from shoestring.inference.sampling import Sampling

_DEFAULTS = {"max_tokens": 512, "temperature": 0}
LONGEST_TOKEN = 64  # characters. A text far past the context is not tokenized whole, as that takes much memory.


@dataclass(frozen=True)
class Completion:
    text: str | None  # the answer; None for a row that has no question or was skipped
    finish_reason: str | None  # "stop", or "length" if the answer was cut off
    row: dict[str, Any]  # all its columns
    note: str | None  # what was cut, or why it was skipped


class Answerer:
    """With `fits_expected`, a question is too long unless its expected answer fits after it."""

    text_column = "prompt"

    def __init__(
        self, loaded: LoadedModel, chat: Chat, options: Mapping[str, object], *, fits_expected: bool = False
    ) -> None:
        self.columns = {"text": ("prediction", "prediction")}
        self._sampling = Sampling.parse(_DEFAULTS | {key: x for key, x in options.items() if x is not None})
        self.options: object = self._sampling.model_dump()
        self._loaded = loaded
        self._chat = chat
        self._fits_expected = fits_expected
        self._most_characters = LONGEST_TOKEN * loaded.max_seq_len

    def encode(self, question: Question) -> tuple[Any, int]:
        if (characters := max(len(turn["content"]) for turn in question.messages)) > self._most_characters:
            return None, characters
        ids = self._chat.prompt(question.messages, question.tools)
        expected = self._chat.tokenizer.encode(str(question.expected)) if self._fits_expected else []
        return ids, len(ids) + len(expected)

    def cut(self, question: Question) -> list[int]:
        """The longest turns lose their ends, until up to a quarter of the context is free for the answer."""
        tokenizer = self._chat.tokenizer
        room = self._loaded.max_seq_len - min(self._sampling.max_tokens, self._loaded.max_seq_len // 4)
        turns = [turn | {"content": turn["content"][: self._most_characters]} for turn in question.messages]
        while len(ids := self._chat.prompt(turns, question.tools)) > room:
            turn = max(turns, key=lambda each: len(each["content"]))
            if not (own := tokenizer.encode(turn["content"])):
                raise BadRecord("the prompt does not fit even without the text of its turns", "Shorten it.")
            kept = max(len(own) - (len(ids) - room), len(own) // 2)
            turn["content"] = turn["content"][: min(len(tokenizer.decode(own[:kept])), len(turn["content"]) - 1)]
        return ids

    def run(self, inputs: Collection[tuple[int, Any]], seq: int) -> Iterator[tuple[int, Result]]:
        stop_ids = self._chat.stop_ids
        most = self._sampling.max_tokens
        requests = Reiterable(lambda: (Request(ids, self._sampling, stop_ids, key) for key, ids in inputs), len(inputs))
        for answer in self._loaded.generate(requests):
            assert answer.request.key is not None
            result = {"text": answer.text, "finish_reason": answer.finish_reason}
            if answer.finish_reason == "length":
                limit = f"--max-tokens {most}" if len(answer.ids) == most else "the end of the context"
                result["note"] = f"answer cut off at {limit}"
            yield answer.request.key, result

    def record(self, row: dict[str, Any], text: str, result: Result) -> Completion:
        return Completion(result.get("text"), result.get("finish_reason"), row, result["note"])
