"""The special tokens of an encoder, such as [CLS], [SEP] and [MASK]."""

from typing import NamedTuple

import tokenizers

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError

_USUAL = {
    "cls_token": ("[CLS]", "<s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}


class Frame(NamedTuple):
    first: int
    last: int


def encoder_roles(tokenizer: Tokenizer) -> dict[str, str]:
    found = {role: [name for name in names if name in tokenizer.controls] for role, names in _USUAL.items()}
    return {role: names[0] for role, names in found.items() if names} | {"sep_token": tokenizer.end}


def role_id(tokenizer: Tokenizer, role: str) -> int:
    if not (name := encoder_roles(tokenizer).get(role)):
        raise InputError(f"the encoder's tokenizer has no {' or '.join(_USUAL[role])}.\nGive a model with its own.")
    return tokenizer.controls[name]


def frame_of(tokenizer: Tokenizer) -> Frame:
    return Frame(role_id(tokenizer, "cls_token"), tokenizer.end_id)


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
        [first[0], "$A", last[0]], [first[0], "$A", last[0], "$B:1", f"{last[0]}:1"], special_tokens=[first, last]
    )
    return str(backend.to_str())
