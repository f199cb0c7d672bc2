"""The config and the tokenizer of a model with an adapter on it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoestring.data import hub
from shoestring.data.tokenizers.saved import folder_template, model_tokenizer
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.hf_config import GGML_TYPES, from_hf_config, to_hf_config
from shoestring.models.layer_factory import EXPERTS
from shoestring.models.peft.adapter import MERGE_IT, Adapter
from shoestring.models.peft.changes import EMBEDDING, Changes, find_changes
from shoestring.models.pooling import read_sentence_files
from shoestring.settings.run_config import Lora
from shoestring.system.files import read_json

_HEAD = re.compile(r"(^|\.)lm_head(\.weight)?$")
_LABEL_MATRIX = re.compile(r"(score|classifier|classifier\.out_proj)\.weight")
_HEAD_CLASSES = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


def _labelling(adapter: Adapter, base: ModelConfig, folder: Path) -> dict[str, Any]:
    """What config.json says of the head that the adapter brings. PEFT itself saves no names of labels."""
    head_class = _HEAD_CLASSES.get(adapter.options.task_type or "")
    matrix = next((stored for name, stored in adapter.saved.items() if _LABEL_MATRIX.fullmatch(name)), None)
    if not (head_class and matrix):
        return {}
    count = matrix.spec.shape[0]
    known = ((read_json(folder / hub.CONFIG) or {}).get("id2label"), (base.source or {}).get("id2label"))
    labels = next((each for each in known if isinstance(each, dict) and len(each) == count), None)
    family = re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", to_hf_config(base)["architectures"][0])
    return {
        "architectures": [family + head_class],
        "id2label": labels or {str(index): f"LABEL_{index}" for index in range(count)},
        "label2id": None,
    }


def _of_the_vocabulary(adapter: Adapter, base: ModelConfig, name: str) -> dict[str, Any]:
    """What config.json says of an embedding or head that the adapter changes. PEFT adapts tied ones separately."""
    values: dict[str, Any] = {}
    for key in (*adapter.factors, *adapter.saved):
        if not (EMBEDDING.search(key) or _HEAD.search(key)):
            continue
        if key in adapter.saved:
            values["vocab_size"] = adapter.saved[key].spec.shape[0]
        if base.shape.tied and adapter.options.task_type not in _HEAD_CLASSES:
            if base.head == "masked_lm":
                raise InputError(f"{name} changes an embedding to which the encoder's head is tied.\n{MERGE_IT}")
            values |= {"tie_word_embeddings": False} if base.generates else {}
    return values


def merged_config(source: Mapping[str, Any], where: object) -> ModelConfig:
    """Of a model whose weights are read as floats, with its adapter merged."""
    return from_hf_config({key: value for key, value in source.items() if key != GGML_TYPES}, where)


def _as_lora(changes: Changes, config: ModelConfig) -> Lora | None:
    """The smallest LoRA of ours that can hold the adapter. None if the adapter does more than a LoRA on the blocks."""
    weights = [weight for weight in build_model(config.standard).weights if weight.spec.name in changes.deltas]
    if changes.replaced or not weights or any(delta.magnitude_N for delta in changes.deltas.values()):
        return None
    blocks = []
    targets = []
    for weight in weights:
        *path, matrix, _ = weight.spec.name.split(".")
        numbers = [int(part) for part in path if part.isdigit()]
        if weight.role != "matrix" or not numbers:
            return None
        blocks.append(numbers[0])
        targets.append(EXPERTS if path[-1].isdigit() and path[-2] == EXPERTS else matrix)
    rank = max(delta.rank for delta in changes.deltas.values())
    alpha = float(f"{rank * max(delta.scale for delta in changes.deltas.values()):.12g}")
    layers = config.shape.layers - min(blocks) if min(blocks) else None
    return Lora(rank, alpha, tuple(dict.fromkeys(targets)), layers)


def adapted_config(adapter: Adapter, base: ModelConfig, folder: Path, name: str) -> tuple[ModelConfig, Changes]:
    """It has a `lora` if that can hold the adapter. Any other adapter is merged as the weights are read."""
    if base.ternary:
        raise InputError(f"{name} is an adapter on ternary weights, which Shoestring cannot run.\nGive its base alone.")
    if sentence_files := read_sentence_files(folder):
        base = from_hf_config({**(base.source or {}), **sentence_files}, name)
    source = dict(base.source or {})
    if values := _labelling(adapter, base, folder) | _of_the_vocabulary(adapter, base, name):
        if "text_config" in source:
            source["text_config"] = source["text_config"] | _of_the_vocabulary(adapter, base, name)
        source |= values
    merged = merged_config(source, name)
    changes = find_changes(adapter, build_model(merged).weights, merged, name)
    lora = None if values or base.lora else _as_lora(changes, merged)
    return (replace(base, lora=lora) if lora else merged), changes


def adapted_tokenizer(base: Tokenizer, folder: Path) -> Tokenizer:
    """The adapter's own, as far as it was saved with one."""
    if not (folder / "tokenizer.json").is_file():
        if template := folder_template(folder):
            base.config["chat_template"] = template
        return base
    own = model_tokenizer(folder)
    inherited = ["chat_template"] if (folder / "generation_config.json").is_file() else ["chat_template", "sampling"]
    own.config = {key: base.config[key] for key in inherited if key in base.config} | own.config
    own.config["stop_tokens"] = own.config["stop_tokens"] or base.config.get("stop_tokens", [])
    return own
