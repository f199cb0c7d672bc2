"""An encoder's tokenizer in the terms of llama.cpp: WordPiece, Unigram or byte-level BPE, with its frame."""

import base64
import json
from typing import Any

from gguf import GGUFWriter, TokenType

from shoestring.data.tokenizers.encoder_tokens import encoder_roles, frame_of
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.export.gguf.vocabulary import UNKNOWN_TOKENIZER, outline, split_rule, steps_of, tokens_of
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.table.architecture import require
from shoestring.models.gguf.vocabulary import SPACE


def _types(described: dict[str, Any], stage: str) -> list[str]:
    return [step["type"] for step in steps_of(described[stage], f"{stage.replace('_', '')}s")]


def _is_uncased_wordpiece(described: dict[str, Any]) -> bool:
    """All but the newest builds of llama.cpp lower the case and strip accents, whatever the file says."""
    if (_types(described, "normalizer"), _types(described, "pre_tokenizer")) != (
        ["BertNormalizer"],
        ["BertPreTokenizer"],
    ):
        return False
    normalizer = described["normalizer"]
    return normalizer["lowercase"] and normalizer["strip_accents"] is not False


def _is_sentencepiece(described: dict[str, Any]) -> bool:
    normalizers = _types(described, "normalizer")
    is_known = set(normalizers) <= {"Precompiled", "Strip", "Replace"} and "Precompiled" in normalizers
    return is_known and _types(described, "pre_tokenizer") in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])


def require_encoder_in_llama_cpp(config: ModelConfig, tokenizer: Tokenizer) -> None:
    described = outline(tokenizer)
    kind = described["model"]["type"]
    if kind == "WordPiece":
        require(_is_uncased_wordpiece(described), "a WordPiece tokenizer that keeps case or accents")
        return
    require(_is_sentencepiece(described) if kind == "Unigram" else split_rule(described), UNKNOWN_TOKENIZER)
    require(not config.pooling.lowercases, "do_lower_case")


def _add_wordpiece(writer: GGUFWriter, described: dict[str, Any], rows: int) -> None:
    """llama.cpp marks the pieces that begin a word, where BERT marks the others."""
    tokens, kinds = tokens_of(described, rows, is_byte_level=True)
    for index, token in enumerate(tokens):
        if kinds[index] == TokenType.NORMAL:
            tokens[index] = token[2:] if token.startswith("##") and token[2:] else SPACE + token
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)


def _add_unigram(writer: GGUFWriter, described: dict[str, Any], rows: int) -> None:
    model = described["model"]
    scores = [score for _, score in model["vocab"]]
    model["vocab"] = {token: index for index, (token, _) in enumerate(model["vocab"])}
    tokens, kinds = tokens_of(described, rows, is_byte_level=True)
    kinds[model["unk_id"]] = TokenType.UNKNOWN
    writer.add_tokenizer_model("t5")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_scores((scores + [0.0] * rows)[:rows])
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    for step in steps_of(described["normalizer"], "normalizers"):
        if step["type"] == "Precompiled":
            writer.add_precompiled_charsmap(base64.b64decode(step["precompiled_charsmap"]))


def _add_byte_level(writer: GGUFWriter, described: dict[str, Any], rows: int) -> None:
    rule = split_rule(described)
    assert rule
    tokens, kinds = tokens_of(described, rows, is_byte_level=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule.names[0])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])


def add_encoder_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int, token_types: int) -> None:
    """`rows` is the embedding's height."""
    described = json.loads(tokenizer.json)
    add = {"WordPiece": _add_wordpiece, "Unigram": _add_unigram, "BPE": _add_byte_level}[described["model"]["type"]]
    add(writer, described, rows)
    writer.add_token_type_count(token_types)
    first, last = frame_of(tokenizer)
    writer.add_bos_token_id(first)
    writer.add_eos_token_id(last)
    writer.add_sep_token_id(last)
    roles = encoder_roles(tokenizer)
    adders = {"unk_token": writer.add_unk_token_id, "pad_token": writer.add_pad_token_id}
    for role, add_id in (adders | {"mask_token": writer.add_mask_token_id}).items():
        add_id(tokenizer.controls[roles.get(role, tokenizer.end)])  # llama.cpp would assume BERT's ids
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(tokenizer.pair_example().ids.count(last) > 2)  # RoBERTa has two between a pair
