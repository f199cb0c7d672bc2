"""Pairs, rated answers and prompts as files of tokens. Each record is two examples, as `chat/examples.py` has them.

| Records | First example | Second |
|---|---|---|
| Pairs | The chosen answer | The rejected one |
| Rated answers | The answer | One word: 1 if it is good |
| Prompts | The prompt | The record's JSON, a byte in each word |
"""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shoestring.data.chat.examples import LAST, TAUGHT, WORD, ChatPreprocessor, Examples, as_sample, example_bounds
from shoestring.data.chat.template import Chat
from shoestring.data.readers.records import Conversation, PreferenceExample, Prompt
from shoestring.data.sampling.batches import IGNORED, Sample, Signal
from shoestring.settings.feedback import Feedback


def _as_example(values: Iterable[int]) -> list[int]:
    *first, last = values
    return [*first, last | TAUGHT | LAST]


class PreferencePreprocessor(ChatPreprocessor):
    def __init__(self, chat: Chat, seq: int, feedback: Feedback, *, skip_bad: bool) -> None:
        super().__init__(chat, seq, skip_bad=skip_bad)
        self._feedback = feedback
        self.labels += ("pairs" if feedback.has_pairs else feedback.kind,)

    def words(self, conversation: Conversation) -> list[int]:
        if isinstance(conversation, Prompt):
            record = json.dumps(json.loads(conversation.as_json()) | {"place": conversation.place})
            prompt = self._chat.prompt(conversation.messages, conversation.tools)
            return _as_example([*prompt, 0]) + _as_example(record.encode())
        assert isinstance(conversation, PreferenceExample)
        first = super().words(conversation)
        if conversation.rejected is None:
            return first + _as_example([conversation.is_good])
        second = super().words(replace(conversation, messages=conversation.rejected))
        return first + second if self._feedback.has_pairs else first + _as_example([1]) + second + _as_example([0])

    def open(self, path: Path) -> Examples:
        if self._feedback.max_tokens:
            return Prompts(path, self._seq, self._feedback.max_tokens)
        return (Pairs if self._feedback.has_pairs else Rated)(path, self._seq)


@functools.lru_cache(maxsize=16)  # of the shards in use
def _bounds(file: "_Records") -> np.ndarray:
    """For each record that is usable: where it starts, where its second example does, and where it stops."""
    starts, firsts, stops = example_bounds(file.path)
    return np.stack([starts[::2], starts[1::2], stops[1::2]])[:, (firsts - starts)[::2] <= file.seq]


class _Records(Examples):
    def __init__(self, path: Path, seq: int, *, are_both_sequences: bool = False) -> None:
        self.path = path
        self.seq = seq
        starts, firsts, stops = example_bounds(path)
        usable = (firsts - starts)[::2] <= seq
        lengths_R2 = (stops - starts - 1).reshape(-1, 2)[:, : 1 + are_both_sequences]
        self.lengths_R = np.minimum(lengths_R2[usable], seq).sum(1)
        self.samples = int(usable.sum())
        self.tokens = int(self.lengths_R.sum())
        self.cut = int((lengths_R2[usable] > seq).any(1).sum())
        self.lost = int((~usable).sum())
        self.wanted = int(lengths_R2.max(initial=0))
        self.longest = int(self.lengths_R.max(initial=0))

    def _examples(self, index: int) -> Sequence[np.ndarray]:
        start, second, stop = map(int, _bounds(self)[:, index])
        words = np.fromfile(self.path, WORD, stop - start, offset=start * WORD.itemsize)
        return np.split(words, [second - start])


class Pairs(_Records):
    def __init__(self, path: Path, seq: int) -> None:
        super().__init__(path, seq, are_both_sequences=True)

    def sample(self, index: int, key: int = 0) -> Sample:
        chosen, rejected = (as_sample(words[: self.seq + 1]) for words in self._examples(index))
        return chosen._replace(other=rejected)


class Rated(_Records):
    def sample(self, index: int, key: int = 0) -> Sample:
        """Its `other` has its prompt with the answer of a far-away record, by which KTO measures the model's drift."""
        words, label = self._examples(index)
        far = self._examples((index + self.samples // 2) % self.samples)[0]
        mismatched = np.concatenate([words[words < TAUGHT], far[far >= TAUGHT]])[: self.longest + 1]
        signal = Signal(weight=1.0 if label[0] & 1 else -1.0)
        return as_sample(words[: self.seq + 1])._replace(signal=signal, other=as_sample(mismatched))


class Prompts(_Records):
    def __init__(self, path: Path, seq: int, max_tokens: int) -> None:
        super().__init__(path, seq)
        self.longest = min(seq, self.longest + max_tokens)
        self.tokens = int(np.minimum(self.lengths_R + max_tokens // 3, seq).sum())  # a guess at the answers' length

    def sample(self, index: int, key: int = 0) -> Sample:
        words, record = self._examples(index)
        ids_S = words[:-1].astype(np.int64)
        return Sample(ids_S, np.full_like(ids_S, IGNORED), record=record.astype(np.uint8).tobytes().decode())
