"""A model's config as the tables of the architectures take it: in transformers' names, with every default filled in."""

from typing import Any

from shoestring.models.config import ModelConfig
from shoestring.models.gguf.table.architecture import Options, require
from shoestring.models.native.rope import Rope


def _rope_parameters(rope: Rope) -> dict[str, Any]:
    parameters = {"rope_type": rope.kind, "rope_theta": rope.theta, "factor": rope.factor}
    parameters["original_max_position_embeddings"] = rope.original
    slow, fast = rope.turns
    if rope.kind == "yarn":
        return parameters | {"beta_slow": slow, "beta_fast": fast, "attention_factor": rope.amplitude}
    return parameters | {"low_freq_factor": slow, "high_freq_factor": fast}


def _of_llama(config: ModelConfig) -> Options:
    shape = config.shape
    return {
        "hidden_size": shape.width,
        "intermediate_size": shape.ff,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "rms_norm_eps": config.eps,
        "max_position_embeddings": config.unwindowed_seq_len,
        "rope_parameters": _rope_parameters(config.rope),
        "attention_bias": "o_proj" in config.biased,
    }


def _of_gpt2(config: ModelConfig) -> Options:
    shape = config.shape
    return {
        "n_embd": shape.width,
        "n_inner": shape.ff,
        "n_layer": shape.layers,
        "n_head": shape.heads,
        "n_positions": config.max_seq_len,
        "layer_norm_epsilon": config.eps,
    }


def _of_bert(config: ModelConfig) -> Options:
    shape = config.shape
    return {
        "hidden_size": shape.width,
        "intermediate_size": shape.ff,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "layer_norm_eps": config.eps,
        "max_position_embeddings": config.first_position + config.context,
        "type_vocab_size": config.token_types,
    }


_OWN_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _of_llama),
    **dict.fromkeys(("bert", "roberta"), _of_bert),
    "gpt2": _of_gpt2,
}


def _from_transformers(config: ModelConfig) -> Options:
    from shoestring.models.hf.config import staging_of

    require(config.family != "gpt2", "options that GPT-2 was not published with")
    text = staging_of(config).skeleton.model.config.get_text_config()
    options: Options = text.to_dict()
    options |= {alias: options[name] for alias, name in text.attribute_map.items() if name in options}
    if not options.get("head_dim"):
        options["head_dim"] = config.shape.width // config.shape.heads
    return options


def options_of(config: ModelConfig) -> Options:
    """Our own families need no transformers for it. An encoder also has `head`, `pooling` and `first_position`."""
    if config.uses_transformers or config.family not in _OWN_FAMILIES:
        options = _from_transformers(config)
    else:
        options = {"model_type": config.family} | _OWN_FAMILIES[config.family](config)
    if config.is_encoder:
        first_position = options.get("max_position_embeddings", config.context) - config.context
        options |= {"head": config.head, "pooling": config.pooling, "first_position": first_position}
    return options | {"vocab_size": config.shape.vocab, "tie_word_embeddings": config.shape.tied}
