"""Tiny random models of types that have no stages of our own, saved with a tokenizer."""

import torch
from support.published import byte_level_tokenizer
from support.tiny_models import tiny_model


def publish_hf_model(folder, model_type, objective="causal", *, tokenizer=None, **changes):
    """Return the model as transformers reads it back."""
    tokenizer = tokenizer or byte_level_tokenizer()
    model = tiny_model(model_type, objective, **changes)
    if model.can_generate():
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return reopened(type(model), folder)


def reopened(model_class, folder):
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model.eval()
