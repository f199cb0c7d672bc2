"""Text for an encoder: framed by its two special tokens, with 15% of it to be filled in (Devlin et al. 2019)."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoestring.data.sampling.batches import IGNORED, Sample
from shoestring.data.sampling.token_files import Preprocessor, TextPreprocessor, TextTokens
from shoestring.data.scan import Part
from shoestring.data.tokenizers.encoder_tokens import frame_of, role_id
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.randomness import derive_seed
from shoestring.settings.run_config import RunConfig
from shoestring.tasks.task import Task, Tokenization

if TYPE_CHECKING:
    from shoestring.models.config import ModelConfig

_SHARE = 0.15


class MaskedPreprocessor(TextPreprocessor):
    """The file is that of any text. Masks are drawn as it is read."""

    def open(self, path: Path) -> MaskedTokens:  # type: ignore[override]
        return MaskedTokens(TextTokens(path, self.dtype, self._seq - 2), self._tokenizer)


class MaskedTokens:
    def __init__(self, text: TextTokens, tokenizer: Tokenizer) -> None:
        self._text = text
        self._frame = frame_of(tokenizer)
        self._mask = role_id(tokenizer, "mask_token")
        self._controls = np.array([*tokenizer.controls.values()])
        self._words = np.setdiff1d(np.arange(tokenizer.size), self._controls)
        self.samples = text.samples
        self.overlong = text.overlong
        self.tokens = text.tokens + 2 * text.samples
        self.longest = text.longest + 2

    def _masked(self, window: np.ndarray, seed: int) -> Sample:
        """Of the chosen tokens, eight in ten become the mask, one a random token, and one stays."""
        order, fate, other = np.random.PCG64(seed).random_raw((3, len(window))) >> np.uint64(1)
        is_control = np.isin(window, self._controls)
        count = max(1, int(_SHARE * (~is_control).sum() + int(order[0] >> np.uint64(3)) % 1024 / 1024))
        chosen = np.lexsort((order, is_control))[:count]
        ids = window.copy()
        targets = np.full_like(window, IGNORED)
        tenth = fate[chosen] % 10
        targets[chosen] = window[chosen]
        replacements = np.where(tenth < 8, self._mask, self._words[other[chosen] % len(self._words)])
        ids[chosen] = np.where(tenth < 9, replacements, window[chosen])
        return Sample(np.pad(ids, 1, constant_values=self._frame), np.pad(targets, 1, constant_values=IGNORED))

    def sample(self, index: int, key: int) -> Sample:
        return self._masked(self._text.sample(index, key).targets_S, derive_seed(key, "mask", index))

    def spread(self, share: float) -> Iterator[Sample]:
        """With the same masks every time."""
        for number, sample in enumerate(self._text.spread(share)):
            yield self._masked(sample.targets_S, derive_seed("mask", number))


class MaskedLM(Task):
    head = "masked_lm"
    preset = "encoder-small"

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        if not model.is_encoder:
            raise InputError(
                f"--objective masked needs an encoder, and {config.model} is none.\nTry --model {self.preset}."
            )

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        if part.is_chat:
            raise InputError(
                "a masked model learns from text, and the data has conversations.\nAdd --columns text=NAME."
            )
        return MaskedPreprocessor(tokenization.tokenizer, tokenization.seq)

    def next_command(self, run: str, *, chats: bool) -> str:
        return f"train LABELLED.csv --model {run} --objective classify --out NEW"
