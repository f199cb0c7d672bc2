"""Tokenizers: a BPE trained on the data, plain bytes, or one read from a tokenizer.json."""

import functools
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from tokenizers import decoders, models, pre_tokenizers, trainers

from shoestring.data.scan import TextChunk
from shoestring.errors import InputError
from shoestring.system.files import read_json

END = "<|endoftext|>"
TOKENIZING_BYTES = 56_000_000  # at its peak
LEFT_BY_TOKENIZING = 18_000_000  # bytes that the process keeps afterwards
MOST_SAMPLED = 12_000_000  # characters that a tokenizer is trained on
BREAK = -1  # for `encode_with_controls`: it gives no token, and no token may span it
_USUAL_ENDS = (END, "</s>", "<|end_of_text|>", "<eos>", "<|im_end|>", "[SEP]")

# The rule that llama.cpp calls "qwen35". Unlike GPT-2's, it keeps combining marks with their letters.
SPLIT_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A line break with the indentation after it; a part of an identifier, with what leads to it; a number; an operator.
CODE_RULE = (
    r"(?:\r?\n)+[ \t]*|[ .(]?_*(?:\p{Lu}?\p{Ll}[\p{Ll}\p{M}]*|\p{Lu}+(?!\p{Ll})|[\p{L}\p{M}]+)"
    r"| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]+|[ \t]+(?![^ \t])|[ \t]+(?= )|\s"
)
TRAINED = {"bpe": SPLIT_RULE, "code": CODE_RULE}
_WORD = re.compile(rb"[A-Za-z\x80-\xff]+|[!-/:-@\[-`{-~]+")
_LONG_RUN = re.compile(r"\S{256}|\s{256}")


class Tokenizer:
    """Wraps a tokenizer of the tokenizers library, so that no text is ever encoded as a control token."""

    def __init__(self, backend: tokenizers.Tokenizer, end: str, config: Mapping[str, Any] | None = None) -> None:
        """`config` is what a model's tokenizer_config.json adds: its special tokens by role, and its chat template."""
        backend.no_truncation()
        backend.no_padding()
        self.json: str = backend.to_str()
        backend.encode_special_tokens = True
        if hasattr(backend.model, "_resize_cache"):
            backend.model._resize_cache(0)  # on text without spaces it takes 40 MB a thread, and never returns them
        self._backend = backend
        self.config = dict(config or {})
        vocab = backend.get_vocab()
        self.end = end
        self.end_id = int(vocab[end])
        self.size = int(max(vocab.values())) + 1
        self._added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self.controls = {token.content: index for index, token in self._added.items() if token.special}
        self.controls |= {name: vocab[name] for name in (end, self.config.get("bos_token")) if name in vocab}
        first = backend.encode("a", add_special_tokens=True).ids[:1]
        # What the model expects before every text: nothing, or its start token.
        self.start: list[int] = first if first == [self.controls.get(self.config.get("bos_token", ""))] else []
        self.fingerprint = xxhash.xxh3_128_hexdigest((self.json + end + "".join(map(str, self.start))).encode())

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @property
    def stop_ids(self) -> list[int]:
        names = [self.end, *self.config.get("stop_tokens", ())]
        return [self.controls[name] for name in dict.fromkeys(names) if name in self.controls]

    @property
    def sampling(self) -> dict[str, float]:
        """The model's own settings, by transformers' names. Greedy is a temperature of 0."""
        own = dict(self.config.get("sampling", {}))
        is_sampled = own.pop("do_sample", None)
        if is_sampled is None:
            return own
        return {"temperature": 1.0} | own if is_sampled else own | {"temperature": 0.0}

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and for each the characters of the text that it stands for."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def pair_example(self) -> tokenizers.Encoding:
        """Two short texts, with the special tokens and token types that the model expects around a pair."""
        return self._backend.encode("a", "b", add_special_tokens=True)

    def encode_pieces(self, pieces: Sequence[TextChunk]) -> list[list[int]]:
        if not self._adds_space:
            return self.encode_all([piece.text for piece in pieces])
        return self.encode_all([piece.text if piece.starts else piece.text.removeprefix(" ") for piece in pieces])

    @functools.cached_property
    def _aliases(self) -> dict[int, tuple[str, int]]:
        """For each control token, a name that no text can guess, and the id that the library gives that name."""
        secret = uuid.uuid4().hex
        aliases = {}
        for index in (BREAK, *self.controls.values()):
            own = self._added.get(index)
            sides = {"lstrip": bool(own and own.lstrip), "rstrip": bool(own and own.rstrip)}
            aliases[index] = tokenizers.AddedToken(f"{secret}<{index}>", normalized=False, **sides)
        self._backend.add_tokens(list(aliases.values()))
        return {index: (token.content, self.encode(token.content)[0]) for index, token in aliases.items()}

    def encode_with_controls(self, parts: Sequence[str | int]) -> list[int]:
        """Texts and control tokens, encoded in one go, so that spaces are treated as transformers treats them."""
        real_ids = {self._aliases[part][1]: part for part in parts if isinstance(part, int)}
        ids = self.encode("".join(part if isinstance(part, str) else self._aliases[part][0] for part in parts))
        return [real_ids.get(index, index) for index in ids if real_ids.get(index) != BREAK]

    @functools.cached_property
    def _adds_space(self) -> bool:
        """Some tokenizers put a space before any text, which would double the one that starts a piece."""
        first, second, spaced, whole = self.encode_all(["a", "b", " b", "a b"])
        return first + spaced != whole and first + second == whole

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def stream_decoder(self) -> Callable[[int], str | None]:
        """A function that takes one token after another, and returns their text as soon as it is whole."""
        return functools.partial(decoders.DecodeStream(skip_special_tokens=False).step, self._backend)

    @functools.cached_property
    def byte_counts(self) -> np.ndarray:
        """How many bytes of text each token stands for. Exact for byte-level and SentencePiece tokenizers."""
        byte_level = "ByteLevel" in repr(self._backend.decoder)
        counts = np.zeros(self.size, np.int64)
        for index in range(self.size):
            token = self._backend.id_to_token(index) or ""
            if byte_level:
                counts[index] = len(token)
            else:
                counts[index] = 1 if re.fullmatch("<0x..>", token) else len(token.replace("▁", " ").encode())
        for index, added in self._added.items():
            counts[index] = 0 if added.special else len(added.content.encode())
        return counts


def within_vocab(tokenizer: Tokenizer, vocab: int) -> Tokenizer:
    """Without the special tokens that an embedding of so many rows lacks, such as the image token of Gemma 3 1B."""
    if tokenizer.size <= vocab or tokenizer.end_id >= vocab:
        return tokenizer
    described = json.loads(tokenizer.json)
    lacking = [token for token in described["added_tokens"] if token["special"] and token["id"] >= vocab]
    described["added_tokens"] = [token for token in described["added_tokens"] if token not in lacking]
    names = [token["content"] for token in lacking]
    config = {key: value for key, value in tokenizer.config.items() if value not in names}
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(described)), tokenizer.end, config)


def _byte_level(model: models.BPE, rule: str = SPLIT_RULE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(rule), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def bytes_tokenizer() -> Tokenizer:
    """A byte's id is its value."""
    # In the byte-level alphabet printable bytes stand for themselves, and the rest follow U+00FF in order.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = _byte_level(models.BPE(vocab, []))
    backend.add_special_tokens([END])
    return Tokenizer(backend, END)


def _word_limit(vocab: int) -> int:
    return min(max(400_000, 20 * vocab), 2_000_000)


def training_bytes(vocab: int, data_bytes: int) -> int:
    """An upper bound on the memory that preparing data takes; training the BPE is most of it."""
    return 40_000_000 + 150 * min(_word_limit(vocab), data_bytes)


def _sample(pieces: Iterable[TextChunk], characters: int, vocab: int) -> Iterator[str]:
    """Training text from all over the data. The trainer's memory grows with distinct words, so they are capped."""
    share = min(max(2_000_000, 400 * vocab), MOST_SAMPLED) / characters
    keyed = ((xxhash.xxh3_64_intdigest(p.text.encode()), p.text.encode()) for p in pieces if not p.held_out)
    chosen = sorted((item for index, item in enumerate(keyed) if item[0] < share * 2**64 or index == 0), reverse=True)
    seen: set[int] = set()
    bytes_left = _word_limit(vocab)
    while chosen and bytes_left > 0:
        text = chosen.pop()[1]
        new = {word for word in _WORD.findall(text) if hash(word) not in seen}
        seen.update(map(hash, new))
        bytes_left -= sum(map(len, new))
        yield _LONG_RUN.sub(r"\g<0>0", text.decode())  # a digit ends a word; merging is quadratic in its length


def train_bpe(pieces: Iterable[TextChunk], characters: int, vocab: int, kind: str = "bpe") -> Tokenizer:
    backend = _byte_level(models.BPE(), TRAINED[kind])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        min_frequency=2,
        show_progress=False,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator(list(_sample(pieces, characters, vocab)), trainer)
    return Tokenizer(backend, END)


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: Mapping[str, Any], path: Path) -> None:
    """Add the tokens of an `added_tokens_decoder` that tokenizer.json lacks, in their order, as transformers does."""
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    missing = []
    try:
        for index in sorted(listed, key=int):
            content = listed[index]["content"]
            given = {flag: listed[index][flag] for flag in flags if flag in listed[index]}
            if content not in known or (given.get("special") and not known[content].special):
                missing.append(tokenizers.AddedToken(content, **given))
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f'"added_tokens_decoder" in {path} is not a table of tokens by their ids.\nRepair or remove it.'
        ) from None
    if missing:
        backend.add_tokens(missing)


def read_tokenizer(
    path: Path, end: str | None = None, config: Mapping[str, Any] | None = None, *, listed_tokens: bool = True
) -> Tokenizer:
    """Read a tokenizer.json. Its end token is the one given, the one named beside it, or a usual one.

    With `listed_tokens` it gains the added tokens that only the tokenizer_config.json beside it has.
    """
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing more specific
        raise InputError(
            f"{path} is not a tokenizer ({error}).\nGive a tokenizer.json, or a folder that has one."
        ) from None
    config_path = path.with_name("tokenizer_config.json")
    beside = read_json(config_path) or {}
    if listed_tokens:
        _add_listed_tokens(backend, beside.get("added_tokens_decoder") or {}, config_path)
    named = end or beside.get("eos_token")
    named = named.get("content") if isinstance(named, dict) else named
    for candidate in (named, *_USUAL_ENDS):
        if isinstance(candidate, str) and backend.token_to_id(candidate) is not None:
            return Tokenizer(backend, candidate, config)
    raise InputError(
        f"{path} has no token that ends a text, such as {END}.\n"
        'Add one, or name it as "eos_token" in a tokenizer_config.json beside it.'
    )
