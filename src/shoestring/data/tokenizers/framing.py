"""One text or a pair of texts between the special tokens that a model expects."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from shoestring.data.tokenizers.encoder_tokens import frame_of
from shoestring.data.tokenizers.tokenizer import Tokenizer


class PairFrame(NamedTuple):
    opening: list[int]
    middle: list[int]
    closing: list[int]
    untyped: int | None  # tokens of the middle that still have type 0; None if the second text has no type 1


class Framing:
    """What it returns has at most `seq` tokens."""

    def __init__(self, tokenizer: Tokenizer, seq: int, *, is_encoder: bool) -> None:
        self._tokenizer = tokenizer
        self._seq = seq
        self._is_encoder = is_encoder
        self._opening, self._closing = (
            ([index] for index in frame_of(tokenizer)) if is_encoder else (tokenizer.start, [])
        )
        self.extra = len(self._opening) + len(self._closing)
        self.max_text_tokens = max(1, seq - self.extra)

    def single(self, ids: Sequence[int]) -> list[int]:
        """A text that is too long loses its end."""
        blank = [] if self._is_encoder else [self._tokenizer.end_id]
        return [*self._opening, *(ids[: self.max_text_tokens] or blank), *self._closing]

    @functools.cached_property
    def _pair_frame(self) -> PairFrame:
        example = self._tokenizer.pair_example()
        if self._is_encoder and example.ids[:1] != self._opening:  # a tokenizer that was trained here
            return PairFrame(self._opening, self._closing, self._closing, 1)
        first, second = ([at for at, text in enumerate(example.sequence_ids) if text == number] for number in (0, 1))
        middle = slice(first[-1] + 1, second[0])
        untyped = example.type_ids[middle].count(0) if example.type_ids[second[0]] else None
        return PairFrame(example.ids[: first[0]], example.ids[middle], example.ids[second[-1] + 1 :], untyped)

    @property
    def pair_extra(self) -> int:
        opening, middle, closing, _ = self._pair_frame
        return len(opening) + len(middle) + len(closing)

    def pair(self, first: Sequence[int], second: Sequence[int]) -> tuple[list[int], int | None]:
        """The tokens, and where those of type 1 begin. The longer text is cut first, as transformers does it."""
        opening, middle, closing, untyped = self._pair_frame
        room = max(0, self._seq - self.pair_extra)
        shorter = min(len(first), len(second), room // 2)
        if len(first) + len(second) > room:
            is_first_longer = len(first) > len(second)
            first = first[: room - shorter if is_first_longer else shorter]
            second = second[: room - len(first)]
        ids = [*opening, *first, *middle, *second, *closing] or [self._tokenizer.end_id]
        return ids[: self._seq], None if untyped is None else len(opening) + len(first) + untyped
