"""A tokenizer in the terms of llama.cpp, which has its split rules built in and knows them by name."""

import json
import logging
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from shoestring.data.chat.template import Chat
from shoestring.data.tokenizers.tokenizer import SPLIT_RULE, Tokenizer
from shoestring.errors import InputError
from shoestring.export.hf.model import special_tokens
from shoestring.models.gguf.vocabulary import LLAMA3_RULE, QWEN2_RULE, SAMPLING_KEYS

# The steps of tokenizer.json's `pre_tokenizer`, and whether whole words skip the merges.
_RULES = {
    ((SPLIT_RULE,), False): "qwen35",
    ((QWEN2_RULE,), False): "qwen2",
    ((LLAMA3_RULE,), True): "llama-bpe",
    ((LLAMA3_RULE,), False): "dbrx",
    (("digits", "words"), False): "smollm",
    (("words",), False): "gpt-2",
}
log = logging.getLogger(__name__)


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def _split_rule(described: dict[str, Any]) -> str | None:
    steps = []
    for step in _steps(described["pre_tokenizer"], "pretokenizers"):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            if step.get("use_regex", True):
                steps.append("words")
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            steps.append(step["pattern"].get("Regex"))
        else:
            steps.append("digits" if step.get("individual_digits") else step["type"])
    normalizers = {step["type"] for step in _steps(described["normalizer"], "normalizers")}
    if normalizers - {"NFC"} or (described["decoder"] or {}).get("type") != "ByteLevel":
        return None
    if normalizers:
        log.info("llama.cpp does not compose accents as this tokenizer does; give it text in Unicode form NFC.")
    return _RULES.get((tuple(steps), bool(described["model"].get("ignore_merges"))))


def _adds_a_space(described: dict[str, Any]) -> bool:
    steps = _steps(described["normalizer"], "normalizers") + _steps(described["pre_tokenizer"], "pretokenizers")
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
    return "".join(names[index] for index in ids).count("\u2581") > text.count(" ")


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    """`rows` is the embedding's height. Rows that no token uses get a name of their own."""
    described = json.loads(tokenizer.json)
    model = described["model"]
    rule = _split_rule(described)
    if model["type"] != "BPE" or not (rule or model.get("byte_fallback")):
        raise InputError(
            "llama.cpp would split text differently from this model's tokenizer.\nExport it with --format hf."
        )
    tokens = [f"[PAD{index}]" for index in range(rows)]
    kinds = [TokenType.UNUSED] * rows
    for token, index in model["vocab"].items():
        is_byte = not rule and len(token) == 6 and token.startswith("<0x")
        tokens[index] = token
        kinds[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in described["added_tokens"]:
        # llama.cpp takes such names as Qwen's <|fim_prefix|> for control tokens anyway, and warns if the file does not.
        is_control = added["special"] or re.fullmatch(r"<\|\w+\|>", added["content"])
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_tokenizer_pre(rule or "default")
    if rule:  # the list may not be empty, and no text has these two
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["[PAD] [PAD]"])
    else:  # as SentencePiece: of two possible merges, the one with the higher score goes first
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
        writer.add_add_space_prefix(_adds_a_space(described) and _spaces_a_prompt(tokenizer))
        if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
            kinds[unknown] = TokenType.UNKNOWN
            writer.add_unk_token_id(unknown)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    names = special_tokens(tokenizer)
    writer.add_bos_token_id(tokenizer.controls.get(names.get("bos_token", ""), tokenizer.end_id))
    writer.add_eos_token_id(tokenizer.end_id)
    for add, stop in zip((writer.add_eot_token_id, writer.add_eom_token_id), tokenizer.stop_ids[:0:-1], strict=False):
        add(stop)
    writer.add_add_bos_token(_begins_with_start_token(tokenizer))
    writer.add_add_eos_token(False)
    if template := tokenizer.config.get("chat_template"):
        writer.add_chat_template(template)


def add_sampling(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    for key, name in SAMPLING_KEYS.items():
        if name == "top_k" and name in tokenizer.sampling:
            writer.add_int32(key, int(tokenizer.sampling[name]))
        elif name in tokenizer.sampling:
            writer.add_float32(key, tokenizer.sampling[name])
