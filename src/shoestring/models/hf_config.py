"""A model's config.json, as transformers reads and writes it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shoestring.errors import InputError
from shoestring.models.config import HEAD_CLASSES, Dropouts, ModelConfig
from shoestring.models.native.rope import Rope
from shoestring.models.pooling import SENTENCE_FILES, has_sigmoid, pooling_of, sentence_files
from shoestring.runs.record import HeadKind
from shoestring.settings.presets import Shape

_BITNET = {"quant_method": "bitnet", "linear_class": "autobitlinear"}
_SHAPE_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ff": "intermediate_size",
    "vocab": "vocab_size",
    "tied": "tie_word_embeddings",
    "head_dim": "head_dim",
}
# What transformers assumes where a family's config is silent.
_KIN = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "hidden_act": "silu"}
_QWEN = _KIN | {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_ENCODER = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _KIN | {"max_position_embeddings": 2048},
    "mistral": _KIN | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "bert": _ENCODER | {"pad_token_id": 0},
    "roberta": _ENCODER | {"pad_token_id": 1},
    "gpt2": {
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "activation_function": "gelu_new",
    },
}
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "bert": "BertLMHeadModel",
    "roberta": "RobertaForCausalLM",
}
GGML_TYPES = "shoestring_ggml_types"  # in the config made for a GGUF file: the type of each matrix
COMPANIONS = "shoestring_companions"  # the other JSON files of a model that reads images or sound, by name
_OWN_TYPE = "shoestring_llama"  # so that transformers refuses what it would run wrongly
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}
# Where only these differ from what one of our families does, the model runs in transformers' code.
_LEFT_TO_TRANSFORMERS = {
    *("model_type", "hidden_act", "activation_function", "partial_rotary_factor", "rope_type", "mscale", "truncate"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "tie_word_embeddings"),
}
_OUTDATED = (GGML_TYPES, COMPANIONS, SENTENCE_FILES, "quantization_config", "torch_dtype", "auto_map", "_name_or_path")
_OF_LABELS = ("id2label", "label2id", "problem_type", "num_labels", "_num_labels")
_OF_RERANKERS = ("sentence_transformers", "sbert_ce_default_activation_function")
_PROBLEM_TYPES = ("multi_label_classification", "regression")  # heads whose name is transformers' `problem_type`
_QKV = ("q_proj", "k_proj", "v_proj")


def _class(family: str, head: HeadKind) -> str:
    stem = _CLASSES[family].removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    return _CLASSES[family] if head == "causal_lm" else stem + HEAD_CLASSES[head]


def encoder_config(shape: Shape, context: int, family: str = "bert") -> ModelConfig:
    biased = frozenset({"query", "key", "value", "dense"})
    return ModelConfig(shape, context, rope=Rope(kind="none"), family=family, biased=biased, gelu="none", limit=context)


def _carried(source: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in source.items() if key not in (*_OUTDATED, *_OF_LABELS, *_OF_RERANKERS)}


def _head_values(config: ModelConfig) -> dict[str, Any]:
    if config.head == "embedding":
        lacks_pooler = not config.uses_transformers
        width = config.shape.width
        return {SENTENCE_FILES: sentence_files(config.pooling, width, config.max_input_len, lacks_pooler=lacks_pooler)}
    if not config.labels:
        return {}
    values: dict[str, Any] = {"id2label": dict(enumerate(config.labels))}
    values["label2id"] = {label: number for number, label in enumerate(config.labels)}
    if config.head in _PROBLEM_TYPES:
        values["problem_type"] = config.head
    if config.head == "reranking":
        activation = "activation.Sigmoid" if config.has_sigmoid else "linear.Identity"
        values["sentence_transformers"] = {"activation_fn": f"torch.nn.modules.{activation}"}
    return values


def _hf_values(config: ModelConfig) -> dict[str, Any]:
    from shoestring.models.hf.config import architecture

    values = _carried(config.source or {}) | _head_values(config) | {"architectures": [architecture(config)]}
    return values | {"is_decoder": True} if config.is_encoder and config.generates else values


def to_hf_config(config: ModelConfig, *, dtype: str = "float32", packed: bool = False) -> dict[str, Any]:
    """Unless `packed`, a ternary model holds float weights, which transformers rounds exactly as training did."""
    if config.uses_transformers:
        return _hf_values(config) | {"dtype": dtype}
    if config.source is None and config.is_encoder:
        values = {
            key: getattr(config.shape, name)
            for name, key in _SHAPE_KEYS.items()
            if "kv" not in name and "dim" not in name
        }
        values |= _ENCODER | {
            "model_type": config.family,
            "layer_norm_eps": config.eps,
            "max_position_embeddings": config.context,
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0,
        }
    elif config.source is None:
        sizes = {key: getattr(config.shape, name) for name, key in _SHAPE_KEYS.items()}
        values = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False, **sizes}
        values |= {"head_dim": config.shape.head_size, "rms_norm_eps": config.eps}
    else:
        values = _carried(config.source)
        values["tie_word_embeddings"] = config.shape.tied
    if config.is_encoder:
        values["is_decoder"] = config.generates
    elif config.family != "gpt2":  # rope_theta stands here too for transformers 4 and mlx-lm
        values |= {"max_position_embeddings": config.context, "rope_theta": config.rope.theta}
    values |= _head_values(config)
    if config.fully_ternary or config.hadamard:
        values |= {"model_type": _OWN_TYPE, "fully_ternary": config.fully_ternary, "hadamard": config.hadamard}
    if config.ternary:
        values["quantization_config"] = _BITNET | {"quantization_mode": "offline" if packed else "online"}
        values["quantization_config"] |= {"modules_to_not_convert": ["score"]} if config.labels else {}
    return values | {"architectures": [_class(config.family, config.head)], "dtype": dtype}


def _require(key: str, found: object, *known: object) -> None:
    if found not in known:
        raise _Unsupported(key, found, known)


class _Unsupported(Exception):
    pass


def _rope(values: Mapping[str, Any]) -> Rope:
    given = {**(values.get("rope_parameters") or {}), **(values.get("rope_scaling") or {})}
    theta = given.get("rope_theta", values.get("rope_theta", 1e4))
    kind = given.get("rope_type", given.get("type"))
    _require("partial_rotary_factor", given.get("partial_rotary_factor", values.get("partial_rotary_factor")), 1, None)
    _require("rope_interleaved", bool(values.get("rope_interleaved")), False)
    if kind is None:
        _require("rope_scaling", values.get("rope_scaling") or None, None)
    _require("rope_type", kind or "default", "default", "linear", "dynamic", "llama3", "yarn")
    if kind in (None, "default", "dynamic"):  # the last differs only past the model's context
        return Rope(theta)
    original = given.get("original_max_position_embeddings", values["max_position_embeddings"])
    if kind != "yarn":
        turns = (given["low_freq_factor"], given["high_freq_factor"]) if kind == "llama3" else Rope.turns
        return Rope(theta, kind, given["factor"], original, turns)
    _require("mscale", given.get("mscale"), None)
    _require("truncate", given.get("truncate", True), True)
    factor = given["factor"] or values["max_position_embeddings"] / original
    amplitude = given.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return Rope(theta, kind, factor, original, (given.get("beta_slow") or 1, given.get("beta_fast") or 32), amplitude)


def _is_ternary(values: Mapping[str, Any]) -> bool:
    if quantization := values.get("quantization_config"):
        _require("quant_method", quantization.get("quant_method"), "bitnet")
        _require("use_rms_norm", bool(quantization.get("use_rms_norm")), False)
        _require("modules_to_not_convert", quantization.get("modules_to_not_convert"), None, ["lm_head"], ["score"])
    return bool(quantization)


def _share(values: Mapping[str, Any], key: str, default: float) -> float:
    share = default if values.get(key) is None else float(values[key])
    if not 0 <= share < 1:
        raise ValueError(f"{key} is {share}")
    return share


def _full_layers(values: Mapping[str, Any]) -> frozenset[int]:
    if kinds := values.get("layer_types"):
        return frozenset(index for index, kind in enumerate(kinds) if kind != "sliding_attention")
    return frozenset(range(min(values.get("max_window_layers", 28), 1024)))


def _llama(values: Mapping[str, Any], source: Mapping[str, Any]) -> ModelConfig:
    family = values["model_type"]
    context = values["max_position_embeddings"]
    rope = _rope(values)
    _require("hidden_act", values["hidden_act"], "silu", "swish")
    sizes: dict[str, Any] = {
        name: values.get(key) if name in ("kv_heads", "head_dim") else values[key] for name, key in _SHAPE_KEYS.items()
    }
    shape = Shape(**sizes | {"kv_heads": sizes["kv_heads"] or sizes["heads"]})
    _require("head_dim modulo 2", shape.head_size % 2, 0)
    biased = set(_QKV if family == "qwen2" else ())
    if family in ("llama", "qwen3") and values.get("attention_bias"):
        biased |= {*_QKV, "o_proj"}
    if family == "llama" and values.get("mlp_bias"):
        biased |= {"gate_proj", "up_proj", "down_proj"}
    is_dynamic = "dynamic" in (values.get("rope_scaling") or values.get("rope_parameters") or {}).values()
    slides = family == "mistral" or (family != "llama" and values.get("use_sliding_window"))
    return ModelConfig(
        shape,
        context,
        _is_ternary(values),
        values["rms_norm_eps"],
        rope,
        family,
        frozenset(biased),
        limit=context if is_dynamic else None,
        window=(values["sliding_window"] or 0) if slides else 0,
        full_layers=_full_layers(values) if slides and family != "mistral" else frozenset(),
        dropouts=Dropouts(attention=_share(values, "attention_dropout", 0.0)),
        source=source,
    )


def _gpt2(values: Mapping[str, Any], source: Mapping[str, Any]) -> ModelConfig:
    _require("activation_function", values["activation_function"], *_GELUS)
    _require("scale_attn_weights", values.get("scale_attn_weights", True), True)
    for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention", "pruned_heads", "quantization_config"):
        _require(key, values.get(key) or False, False)
    width = values["n_embd"]
    heads = values["n_head"]
    context = values["n_positions"]
    ff = values.get("n_inner") or 4 * width
    tied = values["tie_word_embeddings"]
    return ModelConfig(
        Shape(width, values["n_layer"], heads, heads, ff, values["vocab_size"], tied),
        context,
        eps=values["layer_norm_epsilon"],
        rope=Rope(kind="none"),
        family="gpt2",
        biased=frozenset({"c_attn", "c_proj", "c_fc"}),
        gelu=_GELUS[values["activation_function"]],
        limit=context,
        dropouts=Dropouts(*(_share(values, key, 0.1) for key in ("embd_pdrop", "attn_pdrop", "resid_pdrop"))),
        source=source,
    )


def _encoder(values: Mapping[str, Any], source: Mapping[str, Any]) -> ModelConfig:
    _require("hidden_act", values["hidden_act"], *_GELUS)
    _require("position_embedding_type", values.get("position_embedding_type"), "absolute", None)
    _require("tie_word_embeddings", values.get("tie_word_embeddings", True), True)
    for key in ("add_cross_attention", "pruned_heads", "quantization_config"):
        _require(key, values.get(key) or False, False)
    width, layers, heads, ff, vocab = (
        values[_SHAPE_KEYS[name]] for name in ("width", "layers", "heads", "ff", "vocab")
    )
    family = values["model_type"]
    hidden_dropout = _share(values, "hidden_dropout_prob", 0.1)
    first = values["pad_token_id"] + 1 if values["model_type"] == "roberta" else 0
    return replace(
        encoder_config(
            Shape(width, layers, heads, heads, ff, vocab, True), values["max_position_embeddings"] - first, family
        ),
        eps=values["layer_norm_eps"],
        gelu=_GELUS[values["hidden_act"]],
        token_types=values["type_vocab_size"],
        first_position=first,
        dropouts=Dropouts(
            hidden_dropout,
            _share(values, "attention_probs_dropout_prob", 0.1),
            hidden_dropout,
            _share(values, "classifier_dropout", hidden_dropout),
        ),
        source=source,
    )


def _with_head(config: ModelConfig, source: Mapping[str, Any]) -> ModelConfig:
    family = config.family
    known = [_CLASSES[family], _class(family, "sequence_classification")]
    if family == "llama":
        known.append("LLaMAForCausalLM")
    if config.is_encoder:
        known += [_class(family, "masked_lm"), _class(family, "token_classification"), _class(family, "embedding")]
        known.append(_class(family, "masked_lm").replace("ForMaskedLM", "ForPreTraining"))
    for name in source.get("architectures") or ():
        _require("architectures", name, *known)
    head, labels = _head(source)
    is_causal = not config.is_encoder or bool(source.get("is_decoder"))
    if labels:
        _require("is_decoder", config.is_encoder and is_causal, False)
        return replace(config, head=head or config.head, labels=labels)
    return replace(config, head="causal_lm" if is_causal else head or "masked_lm")


def _head(source: Mapping[str, Any]) -> tuple[HeadKind | None, tuple[str, ...]]:
    """With its labels. It is None for a head that predicts tokens."""
    classes = source.get("architectures") or ()
    is_tagger = any(name.endswith("ForTokenClassification") for name in classes)
    if not (is_tagger or any(name.endswith("ForSequenceClassification") for name in classes)):
        return "embedding" if pooling_of(source) else None, ()
    named = {int(index): str(name) for index, name in source.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).items()}
    labels = tuple(named[index] for index in range(max(1, len(named))))
    if is_tagger:
        return "token_classification", labels
    problem_type = source.get("problem_type")
    _require("problem_type", problem_type, None, "single_label_classification", *_PROBLEM_TYPES)
    if problem_type == "regression":
        _require("the number of labels of a regression", len(labels), 1)
        return "regression", labels
    if problem_type == "multi_label_classification":
        return "multi_label_classification", labels
    return "sequence_classification" if labels[1:] else "reranking", labels


def _native(source: Mapping[str, Any]) -> ModelConfig:
    is_own = source.get("model_type") == _OWN_TYPE
    _require("model_type", family := "llama" if is_own else source.get("model_type"), *_DEFAULTS)
    _require("is_causal", source.get("is_causal", True), True)
    read = {"gpt2": _gpt2, "bert": _encoder, "roberta": _encoder}.get(str(family), _llama)
    config = _with_head(read(_DEFAULTS[str(family)] | dict(source) | {"model_type": family}, source), source)
    if is_own:
        _require("hadamard", source["hadamard"], 0, 4, 8)
        config = replace(config, fully_ternary=bool(source["fully_ternary"]), hadamard=source["hadamard"])
    for name in ("width", "layers", "heads", "kv_heads", "ff", "vocab"):
        size = getattr(config.shape, name)
        if not isinstance(size, int) or not 0 < size <= (1024 if name == "layers" else 2**20):
            raise ValueError(f"{_SHAPE_KEYS[name]} is {size!r}")
    return config


def _native_or_hf(source: Mapping[str, Any], where: object) -> ModelConfig:
    try:
        return _native(source)
    except _Unsupported as error:
        if error.args[0] not in _LEFT_TO_TRANSFORMERS:
            raise
    from shoestring.models.hf.config import read_config

    return read_config(source, *_head(source), where)


def from_hf_config(source: Mapping[str, Any], where: object) -> ModelConfig:
    """Refuses by name whatever would change the result and is not implemented."""
    try:
        config = replace(_native_or_hf(source, where), ggml_types=dict(source.get(GGML_TYPES, {})))
        if config.head == "embedding":
            return replace(config, pooling=pooling_of(source) or config.pooling)
        return replace(config, has_sigmoid=has_sigmoid(source)) if config.head == "reranking" else config
    except _Unsupported as error:
        key, found, known = error.args
        raise InputError(
            f"{where} has {key} = {found!r}, which Shoestring cannot run.\n"
            f"Choose a model where it is {' or '.join(map(repr, known))}."
        ) from None
    except KeyError as error:
        raise InputError(f"{where} lacks {error}.\nGive a model that was saved by transformers.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{where} has a value that makes no sense ({error}).\nCopy the model again.") from None
