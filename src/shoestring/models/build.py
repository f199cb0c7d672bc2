"""From a config to a model."""

from dataclasses import replace

from shoestring.errors import InputError
from shoestring.models.config import ModelConfig
from shoestring.models.head import PoolingHead
from shoestring.models.layer_factory import LayerFactory
from shoestring.models.native.bert import bert_stages
from shoestring.models.native.blocks import GatedMLP
from shoestring.models.native.gpt2 import gpt2_stages
from shoestring.models.native.llama import llama_stages
from shoestring.models.stage import Model

_FAMILIES = {"gpt2": gpt2_stages, "bert": bert_stages, "roberta": bert_stages}


def _native_model(parts: LayerFactory) -> Model:
    config = parts.config
    shape = config.shape
    body, head = _FAMILIES.get(config.family, llama_stages)(parts)
    has_dropout = any(parts.dropouts)
    return Model(
        body,
        head,
        shape.width,
        cache_bytes_per_token=8 * shape.layers * shape.kv_heads * shape.head_size,
        precision=parts.precision,
        shares_prefixes=not has_dropout and (config.generates or not config.is_encoder),
        has_dropout=has_dropout,
    )


def build_model(
    config: ModelConfig,
    precision: str = "fp32",
    ramp: int = 0,
    weight_bits: int = 32,
    std: float = 0.02,
    prefix: str = "",
    activation_bits: int = 32,
) -> Model:
    parts = LayerFactory(config, precision, ramp, weight_bits, std, prefix)
    if config.uses_transformers:
        from shoestring.models.hf.build import hf_model  # it loads transformers
    model = hf_model(parts) if config.uses_transformers else _native_model(parts)
    if config.uses_transformers and config.head == "embedding":
        model = replace(model, head=PoolingHead(None, config.shape.width, config.pooling))
    for stage in model.body:
        if isinstance(stage, GatedMLP):
            stage.is_lean = activation_bits == 16
    if config.lora and (unknown := [name for name in config.lora.targets if name not in parts.matrix_names]):
        raise InputError(
            f"--lora-targets names {unknown[0]!r}, and the model has no such matrix.\n"
            f"Choose among {','.join(parts.matrix_names)}."
        )
    if config.lora and not model.trained and not prefix:
        raise InputError(f"a {config.family} model has no nn.Linear for --lora to adapt.\nLeave out --lora.")
    return model
