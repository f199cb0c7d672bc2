"""The config of a model that runs in transformers' own code."""

import contextlib
import functools
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from shoestring.errors import InputError
from shoestring.kernels.device import HERE
from shoestring.kernels.library import is_native
from shoestring.models.config import HEAD_CLASSES, ModelConfig
from shoestring.models.hf.checkpoint import unknown_conversion
from shoestring.models.hf.embedding import with_probe
from shoestring.models.hf.trial.staging import Staging, Unstageable, find_staging
from shoestring.models.native.rope import Rope
from shoestring.runs.record import HeadKind
from shoestring.settings.presets import Shape

_USUAL_CONTEXT = 2048  # of a model whose config names none
_LONGEST_CONTEXT = 2**20
_MOST_LAYERS = 1024
_CLASSES: dict[str, list[Mapping[str, Any]]] = {
    "ForCausalLM": [
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ],
    "ForMaskedLM": [modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES],
    "ForSequenceClassification": [modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES],
    "ForTokenClassification": [modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES],
    "Model": [modeling_auto.MODEL_MAPPING_NAMES],
}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Its advice is for programs that call it in other ways."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(before)


def _parsed(values: Mapping[str, Any]) -> Any:
    config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    own = {key: value for key, value in values.items() if not key.startswith(("shoestring_", "_attn", "attn_impl"))}
    config = config_class.from_dict(config_class._decode_special_floats(json.loads(json.dumps(own))))
    config.return_dict = True
    return config


def _class_name(source: Mapping[str, Any], head: HeadKind) -> str | None:
    """The published class, if it has that head: it may hold more than the text model."""
    family = source["model_type"]
    listed = (names[family] for names in _CLASSES[HEAD_CLASSES[head]] if family in names)
    found = [name if isinstance(name, str) else name[0] for name in listed]
    return next((name for name in found if name in (source.get("architectures") or ())), found[0] if found else None)


def architecture(config: ModelConfig) -> str:
    assert config.source
    if name := _class_name(config.source, config.head):
        return name
    raise InputError(f"transformers has no {config.family} model with a {config.head} head.\nLeave out --objective.")


def is_multimodal(config: ModelConfig) -> bool:
    """Whether `AutoModelForCausalLM` would open something less than the whole."""
    return config.generates and architecture(config) != _CLASSES["ForCausalLM"][0].get(config.family)


def _context(text_config: Any) -> int:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, a sample's result would depend on the others in its batch
        return int(rope["original_max_position_embeddings"])
    found = (getattr(text_config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return min(next((size for size in found if isinstance(size, int) and size > 0), _USUAL_CONTEXT), _LONGEST_CONTEXT)


@functools.lru_cache(maxsize=4)
def _staging(values_json: str, class_name: str, is_causal: bool, pools: bool, *_: object) -> Staging:
    values = json.loads(values_json)
    with _quietly():
        context = _context(_parsed(values).get_text_config())
        model_class = getattr(transformers, class_name)
        model_class = with_probe(model_class) if pools else model_class
        found = find_staging(model_class, lambda: _parsed(values), context, is_causal=is_causal)
    if conversion := unknown_conversion(found):
        raise Unstageable(f"its files need transformers' conversion {conversion}")
    return found


def staging_of(config: ModelConfig, where: object = "the model") -> Staging:
    assert config.source
    values = {key: value for key, value in config.source.items() if not key.startswith("shoestring_")}
    if config.labels:
        values |= {"id2label": dict(enumerate(map(str, range(len(config.labels))))), "label2id": None}
        values |= {"num_labels": len(config.labels), "problem_type": None}
    if config.is_encoder and config.generates:
        values["is_decoder"] = True
    pools = config.head == "embedding"
    class_name = architecture(replace(config, head="masked_lm") if pools else config)
    try:
        return _staging(json.dumps(values), class_name, config.generates, pools, HERE.device, is_native())
    except Unstageable as reason:
        raise InputError(
            f"{where} is a {config.family} model, which Shoestring cannot run: {reason}.\n"
            "Choose another; docs/reference/models.md lists those that work."
        ) from None


def _size(config: Any, name: str, default: int) -> int:
    """Only for estimates and messages. Some models have a value for each layer, or none."""
    with contextlib.suppress(Exception):
        value = getattr(config, name)
        return int(max(value) if isinstance(value, list | tuple) else value) or default
    return default


def _refuse_others(source: Mapping[str, Any], where: object) -> None:
    family = source.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        cause = "which brings its own code, and that is never run" if source.get("auto_map") else "which is unknown"
        raise InputError(
            f"{where} has model_type = {family!r}, {cause}.\n"
            f"Check the model, or upgrade transformers, which is at {transformers.__version__}."
        )
    if quantization := source.get("quantization_config"):
        raise InputError(
            f"{where} has a quantization_config ({quantization.get('quant_method')}), which Shoestring cannot read.\n"
            "Give the model in 16 or 32 bits, and add --lora 16 --base-bits 4 to hold it in 4."
        )
    for name in source.get("architectures") or ():
        if source.get("auto_map") and not hasattr(transformers, name):
            raise InputError(f"{where} has architectures = {name!r}, which brings its own code.\nChoose another model.")


def read_config(
    source: Mapping[str, Any], head: HeadKind | None, labels: tuple[str, ...], where: object
) -> ModelConfig:
    """`head` is None if it predicts tokens. This tries the model, and refuses it if it cannot be staged exactly."""
    _refuse_others(source, where)
    family = source["model_type"]
    try:
        with _quietly():
            parsed = _parsed(source)
    except Exception as error:  # each config class has checks of its own
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{where} has a value that makes no sense ({reason}).\nCopy the model again.") from None
    is_encoder = bool(_class_name(source, "masked_lm")) and not any(map(source.get, ("is_decoder", "causal")))
    if getattr(parsed, "is_encoder_decoder", False) or not (is_encoder or _class_name(source, "causal_lm")):
        raise InputError(
            f"{where} has model_type = {family!r}, which is neither a decoder nor an encoder of text.\n"
            "Choose another; docs/reference/models.md lists those that work."
        )
    text = parsed.get_text_config()
    width = _size(text, "hidden_size", 1024)
    heads = _size(text, "num_attention_heads", 1)
    shape = Shape(
        width,
        _size(text, "num_hidden_layers", 1),
        heads,
        math.gcd(heads, _size(text, "num_key_value_heads", heads)),
        _size(text, "intermediate_size", 4 * width),
        _size(text, "vocab_size", 1),
        tied=bool(getattr(parsed, "tie_word_embeddings", False)),
        head_dim=max(2, _size(text, "head_dim", min(width // heads, 128)) // 2 * 2),
    )
    if shape.layers > _MOST_LAYERS or max(width, shape.vocab) > _LONGEST_CONTEXT:
        raise InputError(f"{where} has sizes that make no sense.\nCopy the model again.")
    if not labels:
        head = (head or "masked_lm") if is_encoder else None
    config = ModelConfig(
        shape,
        _context(text),
        rope=Rope(kind="none"),
        family=family,
        head=head or "causal_lm",
        labels=labels,
        token_types=_size(text, "type_vocab_size", 1),
        hf_kind="encoder" if is_encoder else "decoder",
        source=source,
    )
    staging = staging_of(config, where)
    # RoBERTa and its kin keep the first rows of their table of positions for padding.
    tables = (module for name, module in staging.skeleton.model.named_modules() if name.endswith("position_embeddings"))
    unused = max((index + 1 for each in tables if (index := getattr(each, "padding_idx", None)) is not None), default=0)
    return replace(config, context=config.context - unused, limit=config.context - unused)
