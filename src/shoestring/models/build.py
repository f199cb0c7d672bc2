"""From a config to a model."""

from shoestring.errors import InputError
from shoestring.models.config import ModelConfig
from shoestring.models.native.bert import bert_stages
from shoestring.models.native.gpt2 import gpt2_stages
from shoestring.models.native.llama import llama_stages
from shoestring.models.native.parts import Parts
from shoestring.models.stage import Model

_FAMILIES = {"gpt2": gpt2_stages, "bert": bert_stages, "roberta": bert_stages}


def build_model(
    config: ModelConfig,
    precision: str = "fp32",
    ramp: int = 0,
    weight_bits: int = 32,
    std: float = 0.02,
    prefix: str = "",
) -> Model:
    parts = Parts(config, precision, ramp, weight_bits, std, prefix)
    body, head = _FAMILIES.get(config.family, llama_stages)(parts)
    if config.lora and (unknown := [name for name in config.lora.targets if name not in parts.matrix_names]):
        raise InputError(
            f"--lora-targets names {unknown[0]!r}, and the model has no such matrix.\n"
            f"Choose among {','.join(parts.matrix_names)}."
        )
    shape = config.shape
    return Model(
        body,
        head,
        shape.width,
        cache_bytes_per_token=8 * shape.layers * shape.kv_heads * shape.head_size,
        precision=precision,
        # Sharing changes the order of sums, and runs on a float base must resume to the bits that they always had.
        shares_prefixes=config.is_packed and not config.is_encoder,
    )
