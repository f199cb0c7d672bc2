"""The tokenizer that a GGUF file describes, built to give the ids that llama.cpp gives."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from shoestring.data.tokenizers.tokenizer import SPLIT_RULE, Tokenizer
from shoestring.errors import InputError
from shoestring.models.gguf.file import GgufFile, damaged

log = logging.getLogger(__name__)

_SPACE = "▁"  # in a SentencePiece vocabulary
# llama.cpp stops at these, whatever the file says of them.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<EOT>",
)

START_OF_TEMPLATE = "{{ bos_token }}"  # added to a template that leaves the start token to llama.cpp
SAMPLING_KEYS = {  # and their names in generation_config.json
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}

_DIGIT = r"\p{N}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2_RULE = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
LLAMA3_RULE = QWEN2_RULE.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"  # llama.cpp knows the case of ASCII letters only
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _PreTokenizer:
    names: tuple[str, ...]  # in tokenizer.ggml.pre
    rules: tuple[str, ...]  # each splits the pieces of the one before
    ignore_merges: bool = False  # for a piece that is a token
    adds_bos: bool = False  # unless the file says otherwise


_PRE_TOKENIZERS = (
    _PreTokenizer(("llama-bpe", "llama3", "llama-v3", "falcon3"), (LLAMA3_RULE,), ignore_merges=True, adds_bos=True),
    _PreTokenizer(("smaug-bpe", "dbrx"), (LLAMA3_RULE,)),
    _PreTokenizer(("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2"), (QWEN2_RULE,)),
    _PreTokenizer(("qwen35",), (SPLIT_RULE,)),
    _PreTokenizer(("smollm", "starcoder", "refact", "command-r", "minerva-7b"), (_DIGIT, _GPT2)),
    _PreTokenizer(("gpt-2", "mpt", "olmo", "mellum", "trillion"), (_GPT2,)),
    _PreTokenizer(("tekken", "pixtral"), (_TEKKEN,), ignore_merges=True, adds_bos=True),
    _PreTokenizer(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGIT)),
    _PreTokenizer(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
)
PRE_TOKENIZERS = {name: each for each in _PRE_TOKENIZERS for name in each.names}


def _pre_tokenizer(file: GgufFile) -> _PreTokenizer:
    name = file.metadata.typed("tokenizer.ggml.pre", str, "")
    if not name:
        log.warning(
            "%s names no pre-tokenizer, so text is split by llama.cpp's default rule, which may not be the model's. "
            "A newer conversion of the model names it.",
            file.path,
        )
        return PRE_TOKENIZERS["default"]
    if name not in PRE_TOKENIZERS:
        raise InputError(
            f"{file.path} splits text by the rule {name!r}, which Shoestring does not know.\n"
            f"Give the model in safetensors, or a file with one of: {', '.join(PRE_TOKENIZERS)}."
        )
    return PRE_TOKENIZERS[name]


def _splitting(rules: Sequence[str]) -> pre_tokenizers.PreTokenizer:
    """Spelled as in the tokenizer.json of published models, by which a later export to GGUF finds the rule's name."""
    ends_in_gpt2 = rules[-1] == _GPT2
    steps: list[pre_tokenizers.PreTokenizer] = []
    for rule in rules[:-1] if ends_in_gpt2 else rules:
        if rule == _DIGIT:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        else:
            steps.append(pre_tokenizers.Split(tokenizers.Regex(rule), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=ends_in_gpt2))
    return pre_tokenizers.Sequence(steps)


def _usable_merges(merges: Iterable[str], tokens: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """The pairs share the strings of `tokens`, which saves 30 MB on Llama 3's. Of a repeated merge the first counts."""
    pairs: dict[tuple[str, str], None] = {}
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            pairs.setdefault((tokens[ids[left]], tokens[ids[right]]))
    return list(pairs)


def _byte_level(
    file: GgufFile, tokens: Sequence[str], ids: dict[str, int], pre_tokenizer: _PreTokenizer
) -> tokenizers.Tokenizer:
    merges = _usable_merges(file.metadata.strings("tokenizer.ggml.merges"), tokens, ids)
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignore_merges))
    backend.pre_tokenizer = _splitting(pre_tokenizer.rules)
    backend.decoder = decoders.ByteLevel()
    return backend


def _merges_by_score(
    tokens: Sequence[str], ids: Mapping[str, int], types: Sequence[int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score.

    Among equal scores it takes the leftmost pair. In a run of spaces, that is the pair with the longest left part.
    """
    lengths = set(map(len, tokens))
    ranked = []
    for token, token_type, score in zip(tokens, types, scores, strict=False):
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.BYTE):
            continue
        for cut in range(1, len(token)):
            if cut in lengths and token[:cut] in ids and token[cut:] in ids:
                ranked.append((-score, -cut, token[:cut], token[cut:]))
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _sentencepiece(
    file: GgufFile, tokens: Sequence[str], ids: dict[str, int], types: Sequence[int], unknown: str | None
) -> tokenizers.Tokenizer:
    scores = _per_token(file, "tokenizer.ggml.scores", len(tokens), 0)
    merges = _merges_by_score(tokens, ids, types, scores)
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.metadata.typed("tokenizer.ggml.add_space_prefix", bool, True):  # after each control token too
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _per_token(file: GgufFile, key: str, count: int, default: int) -> list[Any]:
    values = file.metadata.typed(key, list, [default] * count)
    if len(values) < count or isinstance(values[0], str):
        raise damaged(file.path, f"{key} does not have a number for each token")
    return values[:count]


def _tokens_and_types(file: GgufFile) -> tuple[list[str], list[int]]:
    """Without the unused ones at the end, which only fill up the rows of the embedding."""
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(file.metadata.strings("tokenizer.ggml.tokens"))]
    if not tokens:
        raise damaged(file.path, "its vocabulary is empty")
    types = _per_token(file, "tokenizer.ggml.token_type", len(tokens), TokenType.NORMAL)
    while len(types) > 1 and types[-1] == TokenType.UNUSED:
        types.pop()
    return tokens[: len(types)], types


def _named_tokens(file: GgufFile, tokens: Sequence[str], is_sentencepiece: bool) -> dict[str, str]:
    """By their roles in the metadata."""
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    named = {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        index = file.metadata.typed(f"tokenizer.ggml.{role}_token_id", int, -1)
        if not 0 <= index < len(tokens):  # some converters write -1 for "none"
            index = defaults.get(role, -1)
        if 0 <= index < len(tokens):
            named[role] = tokens[index]
    if "eos" not in named:
        raise damaged(file.path, "tokenizer.ggml.eos_token_id names no token")
    return named


def _add_special_tokens(
    backend: tokenizers.Tokenizer, tokens: Sequence[str], types: Sequence[int], controls: Iterable[str]
) -> None:
    """Control tokens are never found in text. User-defined ones, such as <think>, always are."""
    named = set(controls)
    added = []
    for token, token_type in zip(tokens, types, strict=True):
        is_control = token_type in (TokenType.CONTROL, TokenType.UNKNOWN) or token in named
        if is_control or token_type == TokenType.USER_DEFINED:
            added.append(tokenizers.AddedToken(token, special=is_control, normalized=False))
    backend.add_tokens(added)


def _chat_template(file: GgufFile, start: str | None) -> str:
    """llama.cpp begins every prompt with the start token, even if the template does not."""
    template = file.metadata.typed("tokenizer.chat_template", str, "")
    if template and start and "bos_token" not in template and start not in template:
        return START_OF_TEMPLATE + template
    return template


def _sampling(file: GgufFile) -> dict[str, float]:
    found: dict[str, float] = {}
    for key, name in SAMPLING_KEYS.items():
        if key in file.metadata:
            found[name] = file.metadata.typed(key, int) if name == "top_k" else file.metadata.typed(key, float)
    if found.get("temperature") == 0:
        return {"do_sample": False}
    return found | {"do_sample": True} if found else {}


def read_vocabulary(file: GgufFile) -> Tokenizer:
    kind = file.metadata.typed("tokenizer.ggml.model", str, "none")
    if kind not in ("gpt2", "llama"):
        raise InputError(
            f"{file.path} has the tokenizer {kind!r}, which Shoestring cannot run.\n"
            "Give a model with a BPE or SentencePiece tokenizer."
        )
    tokens, types = _tokens_and_types(file)
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise damaged(file.path, "its vocabulary has a token twice")
    named = _named_tokens(file, tokens, is_sentencepiece=kind == "llama")
    if kind == "llama":
        backend = _sentencepiece(file, tokens, ids, types, named.get("unknown"))
        adds_bos = True
    else:
        pre_tokenizer = _pre_tokenizer(file)
        backend = _byte_level(file, tokens, ids, pre_tokenizer)
        adds_bos = pre_tokenizer.adds_bos

    stops = [named[role] for role in ("eos", "eot", "eom") if role in named]
    stops += [token for token in _END_TOKENS if token in ids and token not in stops]
    _add_special_tokens(backend, tokens, types, stops)
    start = named.get("bos") if file.metadata.typed("tokenizer.ggml.add_bos_token", bool, adds_bos) else None
    if start:
        # The template's syntax would misread some names, so it gets one of its own.
        backend.post_processor = processors.TemplateProcessing(
            single="bos $A", special_tokens=[{"id": "bos", "ids": [ids[start]], "tokens": [start]}]
        )
    config = {
        "bos_token": named.get("bos"),
        "eos_token": named["eos"],
        "pad_token": named.get("padding"),
        "unk_token": named.get("unknown"),
        "chat_template": _chat_template(file, start),
        "stop_tokens": stops,
        "sampling": _sampling(file),
    }
    return Tokenizer(backend, named["eos"], {key: value for key, value in config.items() if value})
