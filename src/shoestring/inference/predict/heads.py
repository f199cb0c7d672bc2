"""What `predict` asks of a model that writes no text: its task's outputs, or the best passages for a query."""

import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import xxhash

from shoestring.data.readers.layouts.inputs import Passage, Role, TextInput
from shoestring.data.readers.options import BYTES_PER_TOKENIZED_CHARACTER
from shoestring.inference.loading import LoadedModel
from shoestring.inference.predict.journal import Result
from shoestring.inference.predict.predictors import LONGEST_TOKEN
from shoestring.settings.units import counted
from shoestring.tasks.evaluation import Entity, Match, Prediction
from shoestring.tasks.heads.head_task import HeadTask
from shoestring.tasks.heads.search import Asked, SearchTask
from shoestring.tasks.task import Tokenization

_AT_ONCE = 64  # texts
_CHARACTERS_AT_ONCE = 64 * 1024  # a process is weighed with room to tokenize so many
_SPECIAL_TOKENS = 64  # at most, around a text, with a prompt
log = logging.getLogger(__name__)


def tokenization_of(loaded: LoadedModel) -> Tokenization:
    return Tokenization(loaded.saved.tokenizer, loaded.settings, loaded.max_seq_len, loaded.saved.config)


def _groups(inputs: Collection[tuple[int, TextInput]]) -> Iterator[dict[int, TextInput]]:
    group: dict[int, TextInput] = {}
    characters = 0
    for index, item in inputs:
        if len(group) == _AT_ONCE or (group and characters + len(item.text) > _CHARACTERS_AT_ONCE):
            yield group
            group = {}
            characters = 0
        group[index] = item
        characters += len(item.text)
    if group:
        yield group


class HeadPredictor:
    """`role` chooses an embedding model's prompt, whatever the column is named."""

    text_column = "text"

    def __init__(self, loaded: LoadedModel, task: HeadTask, role: Role | None = None) -> None:
        self.columns = {field: (field, f"predicted_{field}") for field in task.outputs(loaded.saved.config)}
        self.options: object = None
        self._loaded = loaded
        self._task = task
        self._role = role
        self._tokenization = tokenization_of(loaded)
        self._most_characters = None if task.reads_in_windows else LONGEST_TOKEN * loaded.max_seq_len

    def encode(self, question: TextInput) -> tuple[Any, int]:
        item = self.cut(question)
        if (item.text, item.second) != (question.text, question.second):
            return item, self._loaded.max_seq_len + 1
        return item, self._length(item)

    def _length(self, item: TextInput) -> int:
        return self._task.input_length(self._tokenization, item)

    def cut(self, question: TextInput) -> TextInput:
        """Only roughly: the task cuts it to the token."""
        text = question.text[: self._most_characters]
        second = question.second and question.second[: self._most_characters]
        return question._replace(text=text, second=second, role=self._role or question.role)

    def run(self, inputs: Collection[tuple[int, Any]], seq: int) -> Iterator[tuple[int, Result]]:
        for group in _groups(inputs):
            longest = max(len(item.text) for item in group.values())
            if longest > _CHARACTERS_AT_ONCE:
                self._loaded.reserve(BYTES_PER_TOKENIZED_CHARACTER * longest, seq)
            with self._loaded.running(seq) as runner:
                results = self._task.predict(runner, self._tokenization, list(group.values()))
            yield from zip(group, results, strict=True)

    def record(self, row: dict[str, Any], text: str, result: Result) -> Prediction:
        fields = {"label": None, "confidence": None} | result
        for name, kind in (("entities", Entity), ("passages", Match)):
            if name in fields:
                fields[name] = [kind(**values) for values in result[name]]
        return Prediction(text, row=row, **fields)


class SearchIndex:
    """Passages, ready to be searched by one model. Those of an embedding model keep their vectors."""

    def __init__(self, loaded: LoadedModel, task: SearchTask, passages: Sequence[Passage]) -> None:
        self.passages = passages
        self.fingerprint = self.fingerprint_of(passages)
        tokenization = tokenization_of(loaded)
        limit = loaded.max_seq_len
        texts = (passage.text[: LONGEST_TOKEN * limit] for passage in passages)
        lengths = np.array([len(tokenization.tokenizer.encode(text)) for text in texts])
        self.longest = int(lengths.max())
        if (cut := np.flatnonzero(lengths + 2 > limit)).size:
            log.warning(
                "%s cut to the model's %d tokens, such as %s.",
                counted(len(cut), "passage") + (" is" if len(cut) == 1 else " are"),
                limit,
                passages[cut[0]].place,
            )
        self.work_bytes = task.scoring_bytes(
            loaded.saved.config, len(passages), sum(len(each.text) for each in passages)
        )
        loaded.reserve(self.work_bytes, min(limit, self.longest + _SPECIAL_TOKENS))
        self.searcher = task.searcher(tokenization, passages, is_symmetric=passages[0].label is not None)

    @staticmethod
    def fingerprint_of(passages: Sequence[Passage]) -> str:
        digest = xxhash.xxh3_128()
        for passage in passages:
            digest.update(repr(passage).encode())
        return digest.hexdigest()


class SearchPredictor(HeadPredictor):
    text_column = "query"

    def __init__(self, loaded: LoadedModel, task: SearchTask, index: SearchIndex, top: int) -> None:
        super().__init__(loaded, task, "query")
        self.columns = {"passages": ("passages", "predicted_passages")}
        self.options = [index.fingerprint, top]
        self._index = index
        self._top = top

    def _length(self, item: TextInput) -> int:
        return super()._length(item._replace(second="."))

    def run(self, inputs: Collection[tuple[int, Any]], seq: int) -> Iterator[tuple[int, Result]]:
        index = self._index
        seq = min(self._loaded.max_seq_len, seq + index.longest + _SPECIAL_TOKENS)
        for group in _groups(inputs):
            with self._loaded.running(seq) as runner:
                asked = [Asked(item.text) for item in group.values()]
                results = list(map(self._best, index.searcher.logits(runner, asked, self._top)))
            yield from zip(group, results, strict=True)

    def _best(self, logits: np.ndarray) -> Result:
        matches = []
        for number in itertools.islice(np.argsort(-logits, kind="stable"), self._top):
            text, place, label = self._index.passages[number]
            score = round(self._index.searcher.score(float(logits[number])), 6)
            matches.append(asdict(Match(text, score, place, label)))
        return {"passages": [{key: value for key, value in each.items() if value is not None} for each in matches]}
