"""A tokenizer in the terms of llama.cpp, which has its split rules built in and knows them by name."""

import json
import logging
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from shoestring.data.chat.template import Chat
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.export.hf.model import special_tokens
from shoestring.models.gguf.architectures import in_llama_cpps_terms
from shoestring.models.gguf.file import GgufFile
from shoestring.models.gguf.split_rules import SplitRule, rule_of
from shoestring.models.gguf.table.architecture import require
from shoestring.models.gguf.vocabulary import (
    NEVER_STRIPPING,
    SAMPLING_KEYS,
    SPACE,
    START_OF_TEMPLATE,
    STRIPPING_NAME,
    is_indentation,
    tokens_and_types,
)

UNKNOWN_TOKENIZER = "a tokenizer that llama.cpp would run differently"
_TEMPLATE = "tokenizer.chat_template"
# llama.cpp finds Gemma 4's reasoning and tool calls in the printed text, and it prints no control token.
_PRINTED = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
log = logging.getLogger(__name__)


def steps_of(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def outline(tokenizer: Tokenizer) -> dict[str, Any]:
    """Its tokenizer.json up to the vocabulary, which comes last, and which would take over 100 MB once parsed."""
    described: dict[str, Any] = json.loads(tokenizer.json[: tokenizer.json.index(',"vocab":')] + "}}")
    return described


def split_rule(described: dict[str, Any]) -> SplitRule | None:
    """None unless it is a byte-level tokenizer that llama.cpp has."""
    normalizers = {step["type"] for step in steps_of(described["normalizer"], "normalizers")}
    if normalizers - {"NFC"} or (described["decoder"] or {}).get("type") != "ByteLevel":
        return None
    steps = steps_of(described["pre_tokenizer"], "pretokenizers")
    return rule_of(steps, ignore_merges=bool(described["model"].get("ignore_merges")))


def require_in_llama_cpp(tokenizer: Tokenizer) -> None:
    described = outline(tokenizer)
    model = described["model"]
    is_known = model["type"] == "BPE" and (split_rule(described) or model.get("byte_fallback"))
    require(is_known, UNKNOWN_TOKENIZER)


def general_name(name: str, tokenizer: Tokenizer) -> str:
    """`general.name`, from which llama.cpp concludes whether white space after a control token is dropped."""
    added = {token["content"]: token["rstrip"] for token in outline(tokenizer)["added_tokens"]}
    # For such a name it looks up Phi-3's tokens, and fails if one is missing.
    if any(added.values()) and added.keys() >= {"</s>", *NEVER_STRIPPING}:
        return name if STRIPPING_NAME.search(name) else f"{name} (phi3)"
    return STRIPPING_NAME.sub(lambda match: f"{match[0][:3]}_3", name)


def _adds_a_space(described: dict[str, Any]) -> bool:
    steps = steps_of(described["normalizer"], "normalizers") + steps_of(described["pre_tokenizer"], "pretokenizers")
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _probe(tokenizer: Tokenizer) -> tuple[str, list[int]] | None:
    """A prompt in the model's chat template, as text and as tokens."""
    if not tokenizer.config.get("chat_template"):
        return None
    chat = Chat(tokenizer)
    messages = [{"role": "user", "content": "a"}]
    return chat.render(messages, asking=True), chat.prompt(messages)


def _begins_with_start_token(tokenizer: Tokenizer) -> bool:
    """llama.cpp would add one to a chat's prompt too, where transformers leaves that to the template."""
    probe = _probe(tokenizer)
    return bool(tokenizer.start) and (probe is None or probe[1][:1] == tokenizer.start)


def _spaces_a_prompt(tokenizer: Tokenizer) -> bool:
    """llama.cpp puts a space before every text between control tokens or before none; transformers before some."""
    probe = _probe(tokenizer)
    if probe is None:
        return True
    text, ids = probe
    names = {index: name for name, index in tokenizer.vocabulary.items()}
    return "".join(names[index] for index in ids).count(SPACE) > text.count(" ")


def tokens_of(described: dict[str, Any], rows: int, *, is_byte_level: bool) -> tuple[list[str], list[TokenType]]:
    """Rows that no token uses get a name of their own, and a token past the embedding is left out."""
    tokens = [f"[PAD{index}]" for index in range(rows)]
    kinds = [TokenType.UNUSED] * rows
    vocabulary = described["model"]["vocab"]
    for token, index in vocabulary.items():
        if index < rows:
            is_byte = not is_byte_level and len(token) == 6 and token.startswith("<0x")
            tokens[index] = token
            kinds[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in described["added_tokens"]:
        token = added["content"]
        if added["id"] >= rows or (is_indentation(token) and token in vocabulary):  # the merges reach those
            continue
        # llama.cpp takes such names as Qwen's <|fim_prefix|> for control tokens anyway, and warns if the file does not.
        is_control = (added["special"] or re.fullmatch(r"<\|\w+\|>", token)) and token not in _PRINTED
        tokens[added["id"]] = token
        kinds[added["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    return tokens, kinds


def _add_stops(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    writer.add_eos_token_id(tokenizer.end_id)
    for add, stop in zip((writer.add_eot_token_id, writer.add_eom_token_id), tokenizer.stop_ids[:0:-1], strict=False):
        add(stop)


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    """`rows` is the embedding's height."""
    described = json.loads(tokenizer.json)
    model = described["model"]
    rule = split_rule(described)
    tokens, kinds = tokens_of(described, rows, is_byte_level=rule is not None)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if rule and steps_of(described["normalizer"], "normalizers"):
        log.info("llama.cpp does not compose accents as this tokenizer does; give it text in Unicode form NFC.")
    if rule or (writer.arch == "gemma4" and not _adds_a_space(described)):
        writer.add_tokenizer_model("gpt2" if rule else "gemma4")
        writer.add_tokenizer_pre(rule.names[0] if rule else "gemma4")
        # The list may not be empty, and no text has these two.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["[PAD] [PAD]"])
    else:  # as SentencePiece: of two possible merges, the one with the higher score goes first
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
    if not rule:
        writer.add_add_space_prefix(_adds_a_space(described) and _spaces_a_prompt(tokenizer))
        if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
            kinds[unknown] = TokenType.UNKNOWN
            writer.add_unk_token_id(unknown)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    names = special_tokens(tokenizer)
    writer.add_bos_token_id(tokenizer.controls.get(names.get("bos_token", ""), tokenizer.end_id))
    _add_stops(writer, tokenizer)
    writer.add_add_bos_token(_begins_with_start_token(tokenizer))
    writer.add_add_eos_token(False)
    if template := tokenizer.config.get("chat_template"):
        writer.add_chat_template(template)


def carry_vocabulary(writer: GGUFWriter, base: GgufFile, tokenizer: Tokenizer) -> None:
    """The tokens and the merges are exactly those of the GGUF base. The template and the stops are the run's."""
    base = in_llama_cpps_terms(base)
    metadata = base.metadata
    tokens, types = tokens_and_types(base)
    changed: dict[str, Any] = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [*map(int, types)]}
    changed["tokenizer.ggml.scores"] = metadata.get("tokenizer.ggml.scores", [])[: len(tokens)]
    if metadata.get("tokenizer.ggml.pre") == "pixtral":
        changed["tokenizer.ggml.pre"] = "tekken"
    template = tokenizer.config.get("chat_template", "")
    own = metadata.get(_TEMPLATE, "")
    # The base's other templates, such as one for tools, would lack what the run added.
    replaced = () if template in (own, START_OF_TEMPLATE + own) else (_TEMPLATE,)
    for key in metadata:
        if key.startswith("tokenizer.") and not key.startswith(replaced) and not re.search(r"\.eo[stm]_token_id", key):
            value = changed[key] if key in changed else metadata[key]
            if value != []:
                writer.add_key_value(key, value, *metadata.types(key))
    _add_stops(writer, tokenizer)
    if replaced and template:
        writer.add_chat_template(template)


def add_sampling(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    for key, name in SAMPLING_KEYS.items():
        if name == "top_k" and name in tokenizer.sampling:
            writer.add_int32(key, int(tokenizer.sampling[name]))
        elif name in tokenizer.sampling:
            writer.add_float32(key, tokenizer.sampling[name])
