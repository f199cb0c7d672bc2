"""The peer: a plain transformers training step, set up to be as fast as it goes."""

from collections.abc import Callable

import torch
import transformers
from transformers.integrations.bitnet import replace_with_bitnet_linear

from shoestring.models.config import ModelConfig
from shoestring.models.hf_config import to_hf_config


def transformers_step(
    config: ModelConfig,
    *,
    checkpointing: bool = False,
    compiled: bool = False,
) -> Callable[[torch.Tensor], float]:
    """Return a function that takes one AdamW step on a batch of ids, [sequences, seq + 1]."""
    values = to_hf_config(config)
    quantization = values.pop("quantization_config", None)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**values, use_cache=False))
    if quantization:
        weights = model.state_dict()
        replace_with_bitnet_linear(model, ["lm_head"], transformers.BitNetQuantConfig(**quantization))
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
    if checkpointing:
        model.gradient_checkpointing_enable()
    for layer in model.model.layers if compiled else ():
        layer.compile()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-4, betas=(0.9, 0.95), fused=True)

    def step(ids: torch.Tensor) -> float:
        logits = model(ids[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
