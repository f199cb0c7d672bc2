"""What would stop a model's export to GGUF. It is known before training, from the config and the tokenizer."""

import logging

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.export.gguf.encoder_vocabulary import require_encoder_in_llama_cpp
from shoestring.export.gguf.vocabulary import require_in_llama_cpp
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.layout import Layout
from shoestring.models.gguf.table.architecture import NotInLlamaCpp

_ENCODER_HEADS = ("embedding", "reranking")
log = logging.getLogger(__name__)


def gguf_obstacle(config: ModelConfig, tokenizer: Tokenizer) -> str | None:
    """It completes "a model with ...". None if the model can be written."""
    if config.hadamard:
        return "the Hadamard transform"
    if config.head not in (_ENCODER_HEADS if config.is_encoder else ("causal_lm",)):
        return f"a {config.head} head"
    try:
        layout = Layout(config)
        layout.architecture.metadata(layout.options)
        layout.placed(build_model(config.standard).weights)
        if config.ggml_types:  # the base's own vocabulary is written
            return None
        if config.is_encoder:
            require_encoder_in_llama_cpp(config, tokenizer)
        else:
            require_in_llama_cpp(tokenizer)
    except NotInLlamaCpp as option:
        return str(option)
    return None


def warn_if_no_gguf(config: ModelConfig, tokenizer: Tokenizer) -> None:
    """For a run that is about to start. Nobody expects a classifier or a tagger in llama.cpp, so those hear nothing."""
    if config.head in ("causal_lm", *_ENCODER_HEADS) and (obstacle := gguf_obstacle(config, tokenizer)):
        log.warning(
            "This run cannot be exported for llama.cpp or Ollama: no GGUF is written for a model with %s.", obstacle
        )
