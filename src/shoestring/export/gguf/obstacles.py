"""What would stop a model's export to GGUF. It is known before training, from the config and the tokenizer."""

import logging

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.export.gguf.vocabulary import require_in_llama_cpp
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.layout import Layout
from shoestring.models.gguf.table.architecture import NotInLlamaCpp

log = logging.getLogger(__name__)


def gguf_obstacle(config: ModelConfig, tokenizer: Tokenizer) -> str | None:
    """It completes "a model with ...". None if the model can be written."""
    if config.hadamard:
        return "the Hadamard transform"
    if not config.generates or config.is_encoder:
        return f"a {config.head} head"
    try:
        layout = Layout(config)
        layout.architecture.metadata(layout.options)
        layout.placed(build_model(config.standard).weights)
        if not config.ggml_types:  # a GGUF base's own vocabulary is written
            require_in_llama_cpp(tokenizer)
    except NotInLlamaCpp as option:
        return str(option)
    return None


def warn_if_no_gguf(config: ModelConfig, tokenizer: Tokenizer) -> None:
    """For a run that is about to start."""
    if config.generates and (obstacle := gguf_obstacle(config, tokenizer)):
        log.warning(
            "This run cannot be exported for llama.cpp or Ollama: no GGUF is written for a model with %s.", obstacle
        )
