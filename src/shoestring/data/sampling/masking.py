"""Text for an encoder: framed by its two special tokens, with 15% of it to be filled in (Devlin et al. 2019)."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from shoestring.data.sampling.batches import IGNORED, Sample
from shoestring.data.sampling.token_files import TextPreprocessor, TextTokens
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.randomness import derive_seed

_USUAL = {
    "cls_token": ("[CLS]", "<s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}
_SHARE = 0.15


class Frame(NamedTuple):
    first: int
    last: int


def encoder_roles(tokenizer: Tokenizer) -> dict[str, str]:
    found = {role: [name for name in names if name in tokenizer.controls] for role, names in _USUAL.items()}
    return {role: names[0] for role, names in found.items() if names} | {"sep_token": tokenizer.end}


def _role(tokenizer: Tokenizer, role: str) -> int:
    if not (name := encoder_roles(tokenizer).get(role)):
        raise InputError(f"the encoder's tokenizer has no {' or '.join(_USUAL[role])}.\nGive a model with its own.")
    return tokenizer.controls[name]


def frame_of(tokenizer: Tokenizer) -> Frame:
    return Frame(_role(tokenizer, "cls_token"), tokenizer.end_id)


def with_encoder_tokens(tokenizer: Tokenizer) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_str(tokenizer.json)
    roles = encoder_roles(tokenizer)
    backend.add_special_tokens([_USUAL[role][0] for role in ("cls_token", "mask_token") if role not in roles])
    return Tokenizer(backend, tokenizer.end, tokenizer.config)


def framing_json(tokenizer: Tokenizer) -> str:
    """Its tokenizer.json, such that other programs frame a text as training did."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.json)
    frame = frame_of(tokenizer)
    if backend.encode("").ids == list(frame):
        return tokenizer.json
    first, last = ((backend.id_to_token(index), index) for index in frame)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        [first[0], "$A", last[0]], special_tokens=[first, last]
    )
    return str(backend.to_str())


class MaskedPreprocessor(TextPreprocessor):
    """The file is that of any text. Masks are drawn as it is read."""

    def open(self, path: Path) -> "MaskedTokens":  # type: ignore[override]
        return MaskedTokens(TextTokens(path, self.dtype, self._seq - 2), self._tokenizer)


class MaskedTokens:
    def __init__(self, text: TextTokens, tokenizer: Tokenizer) -> None:
        self._text = text
        self._frame = frame_of(tokenizer)
        self._mask = _role(tokenizer, "mask_token")
        self._controls = np.array([*tokenizer.controls.values()])
        self._words = np.setdiff1d(np.arange(tokenizer.size), self._controls)
        self.samples = text.samples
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
