"""The tokenizer that a GGUF file describes, built to give the ids that llama.cpp gives."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.models.gguf.architectures import in_llama_cpps_terms
from shoestring.models.gguf.file import GgufFile, damaged
from shoestring.models.gguf.split_rules import SPLIT_RULES, SplitRule
from shoestring.models.gguf.table.header import Header

log = logging.getLogger(__name__)

SPACE = "▁"  # in a SentencePiece vocabulary
# Where `general.name` matches, llama.cpp drops the white space after all added tokens but these three, as Phi-3 does.
STRIPPING_NAME = re.compile(r"phi-?3", re.IGNORECASE)
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
# llama.cpp takes these for control tokens and stops at them, so the files of many chat models do not name them.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>"),
    *("<|tool_response>", "<|endoftext|>", "<|end_of_text|>", "<EOT>"),
)
# It stops at this too. But chat models name it, and a base model that does not has never learned to write it.
_CHATML_END = "<|im_end|>"

START_OF_TEMPLATE = "{{ bos_token }}"  # added to a template that leaves the start token to llama.cpp
SAMPLING_KEYS = {  # and their names in generation_config.json
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}


def _split_rule(file: GgufFile) -> SplitRule:
    name = file.metadata.typed("tokenizer.ggml.pre", str, "")
    if not name:
        log.warning(
            "%s names no pre-tokenizer, so text is split by llama.cpp's default rule, which may not be the model's. "
            "A newer conversion of the model names it.",
            file.path,
        )
        return SPLIT_RULES["default"]
    if name not in SPLIT_RULES:
        raise InputError(
            f"{file.path} splits text by the rule {name!r}, which Shoestring does not know.\n"
            f"Give the model in safetensors, or a file with one of: {', '.join(SPLIT_RULES)}."
        )
    return SPLIT_RULES[name]


def _usable_merges(merges: Iterable[str], tokens: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """The pairs share the strings of `tokens`, which saves 30 MB on Llama 3's. Of a repeated merge the first counts."""
    pairs: dict[tuple[str, str], None] = {}
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            pairs.setdefault((tokens[ids[left]], tokens[ids[right]]))
    return list(pairs)


def _byte_level(file: GgufFile, tokens: Sequence[str], ids: dict[str, int], rule: SplitRule) -> tokenizers.Tokenizer:
    merges = _usable_merges(file.metadata.strings("tokenizer.ggml.merges"), tokens, ids)
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.ignore_merges))
    backend.pre_tokenizer = rule.pre_tokenizer()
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


def _with_byte_fallback(
    ids: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, *, adds_space: bool
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:  # after each control token too
        normalizing.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _sentencepiece(
    file: GgufFile, tokens: Sequence[str], ids: dict[str, int], types: Sequence[int], unknown: str | None
) -> tokenizers.Tokenizer:
    scores = _per_token(file, "tokenizer.ggml.scores", len(tokens), 0)
    adds_space = file.metadata.typed("tokenizer.ggml.add_space_prefix", bool, True)
    return _with_byte_fallback(ids, _merges_by_score(tokens, ids, types, scores), unknown, adds_space=adds_space)


def _gemma4(file: GgufFile, tokens: Sequence[str], ids: dict[str, int], unknown: str | None) -> tokenizers.Tokenizer:
    merges = _usable_merges(file.metadata.strings("tokenizer.ggml.merges"), tokens, ids)
    backend = _with_byte_fallback(ids, merges, unknown, adds_space=False)
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\n+"), "isolated")
    return backend


def _per_token(file: GgufFile, key: str, count: int, default: int) -> list[Any]:
    values = file.metadata.typed(key, list, [default] * count)
    if len(values) < count or isinstance(values[0], str):
        raise damaged(file.path, f"{key} does not have a number for each token")
    return values[:count]


def is_indentation(token: str) -> bool:
    """Gemma has its runs of spaces among the added tokens. As such, llama.cpp would print them as they are spelled."""
    return not token.strip(SPACE)


def tokens_and_types(file: GgufFile) -> tuple[list[str], list[int]]:
    """Without the added tokens past the embedding, which Ollama's Gemma 3 has."""
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(file.metadata.strings("tokenizer.ggml.tokens"))]
    if not tokens:
        raise damaged(file.path, "its vocabulary is empty")
    types = _per_token(file, "tokenizer.ggml.token_type", len(tokens), TokenType.NORMAL)
    for index, token_type in enumerate(types):
        if token_type == TokenType.USER_DEFINED and is_indentation(tokens[index]):
            types[index] = TokenType.NORMAL
    embedding = file.tensors.get("token_embd.weight")
    while embedding and len(types) > embedding.shape[0] > 0 and types[-1] != TokenType.NORMAL:
        types.pop()
    return tokens[: len(types)], types


def _used_tokens(file: GgufFile) -> tuple[list[str], list[int]]:
    """Without the unused ones at the end, which only fill up the rows of the embedding."""
    tokens, types = tokens_and_types(file)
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


def _stop_tokens(file: GgufFile, tokens: Sequence[str], ids: Mapping[str, int], named: Mapping[str, str]) -> list[str]:
    stops = [named[role] for role in ("eos", "eot", "eom") if role in named]
    listed = file.metadata.typed("tokenizer.ggml.eos_token_ids", list, [])  # by Ollama's converter
    stops += [tokens[index] for index in listed if type(index) is int and 0 <= index < len(tokens)]
    usual = [token for token in _END_TOKENS if token in ids]
    if "<|return|>" in usual and "<|end|>" in usual:  # gpt-oss ends its reasoning with it, and goes on to answer
        usual.remove("<|end|>")
    return list(dict.fromkeys(stops + usual))


def _add_special_tokens(
    file: GgufFile, backend: tokenizers.Tokenizer, tokens: Sequence[str], types: Sequence[int], stops: Iterable[str]
) -> None:
    """Control tokens are never found in text. User-defined ones, such as <think>, always are."""
    controls = {*stops, _CHATML_END}
    strips = bool(STRIPPING_NAME.search(file.metadata.typed("general.name", str, "")))
    added = []
    for token, token_type in zip(tokens, types, strict=True):
        is_control = token_type in (TokenType.CONTROL, TokenType.UNKNOWN) or token in controls
        if is_control or token_type == TokenType.USER_DEFINED:
            rstrip = strips and token not in NEVER_STRIPPING
            added.append(tokenizers.AddedToken(token, special=is_control, normalized=False, rstrip=rstrip))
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


def _wordpiece(tokens: list[str], types: Sequence[int], unknown: str) -> tokenizers.Tokenizer:
    """llama.cpp marks the pieces that begin a word, where BERT marks the others."""
    ids = {}
    for index, (token, token_type) in enumerate(zip(tokens, types, strict=True)):
        if token_type == TokenType.NORMAL:
            token = token[1:] if token.startswith(SPACE) and token[1:] else f"##{token}"
        ids[token] = index
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _unigram(file: GgufFile, tokens: list[str], unknown: int) -> tokenizers.Tokenizer:
    scores = _per_token(file, "tokenizer.ggml.scores", len(tokens), 0)
    backend = tokenizers.Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), unknown))
    try:
        backend.normalizer = normalizers.Precompiled(bytes(file.metadata["tokenizer.ggml.precompiled_charsmap"]))
    except Exception:  # the library raises nothing more specific
        raise damaged(file.path, "it has no usable tokenizer.ggml.precompiled_charsmap") from None
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    return backend


def _of_encoder(file: GgufFile, kind: str, tokens: list[str], ids: dict[str, int], types: Sequence[int]) -> Tokenizer:
    usual = (101, 102, 100) if kind == "bert" else (0, 2, 3)
    names = []
    for role, default in zip(("bos", "seperator", "unknown"), usual, strict=True):  # llama.cpp's spelling
        index = file.metadata.typed(f"tokenizer.ggml.{role}_token_id", int, default)
        if not 0 <= index < len(tokens):
            raise damaged(file.path, f"tokenizer.ggml.{role}_token_id names no token")
        names.append(tokens[index])
    first, last, unknown = names
    if kind == "bert":
        if not file.metadata.typed("tokenizer.ggml.normalizer.lowercase", bool, True):
            raise Header(file).unsupported("a WordPiece tokenizer that keeps case")
        backend = _wordpiece(tokens, types, unknown)
    elif kind == "t5":
        backend = _unigram(file, tokens, ids[unknown])
    else:
        backend = _byte_level(file, tokens, ids, _split_rule(file))
    _add_special_tokens(file, backend, tokens, types, names)
    has_two = kind != "bert" and file.metadata.typed("tokenizer.ggml.add_sep_token", bool, False)
    backend.post_processor = processors.TemplateProcessing(
        single="cls $A sep",
        pair="cls $A sep sep $B sep" if has_two else "cls $A sep $B:1 sep:1",
        special_tokens=[
            {"id": "cls", "ids": [ids[first]], "tokens": [first]},
            {"id": "sep", "ids": [ids[last]], "tokens": [last]},
        ],
    )
    return Tokenizer(backend, last, {"unk_token": unknown})


def read_vocabulary(file: GgufFile) -> Tokenizer:
    file = in_llama_cpps_terms(file)
    kind = file.metadata.typed("tokenizer.ggml.model", str, "none")
    is_encoder = file.architecture == "bert"
    if kind not in (("bert", "t5", "gpt2") if is_encoder else ("gpt2", "llama", "gemma4")):
        raise InputError(
            f"{file.path} has the tokenizer {kind!r}, which Shoestring cannot run.\n"
            "Give a model with a BPE or SentencePiece tokenizer."
        )
    tokens, types = _used_tokens(file)
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise damaged(file.path, "its vocabulary has a token twice")
    if is_encoder:
        return _of_encoder(file, kind, tokens, ids, types)
    named = _named_tokens(file, tokens, is_sentencepiece=kind == "llama")
    adds_bos = True
    if kind == "llama":
        backend = _sentencepiece(file, tokens, ids, types, named.get("unknown"))
    elif kind == "gemma4":
        backend = _gemma4(file, tokens, ids, named.get("unknown"))
    else:
        rule = _split_rule(file)
        backend = _byte_level(file, tokens, ids, rule)
        adds_bos = rule.adds_bos

    stops = _stop_tokens(file, tokens, ids, named)
    _add_special_tokens(file, backend, tokens, types, stops)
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
