"""llama.cpp's names for architectures and tensors, and its order of rows. Reading and writing both use them."""

import functools
import re

import gguf
from torch import Tensor

from shoestring.models.config import ModelConfig

ROPE_FACTORS = "rope_freqs.weight"
_ARCHITECTURES = {"mistral": "llama", "granitemoehybrid": "granite"}
_BLOCK_INDEX = re.compile(r"\.\d+\.")


def architecture(config: ModelConfig) -> str:
    """For most models it is transformers' `model_type` without underscores: "qwen3_moe" is "qwen3moe"."""
    return _ARCHITECTURES.get(config.family, config.family.removesuffix("_text").replace("_", ""))


@functools.cache
def _first_block_names(architecture: str) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 1)


def gguf_name(name: str, architecture: str) -> str | None:
    """From "model.layers.3.self_attn.q_proj.weight" to "blk.3.attn_q.weight". None for a weight that no file has."""
    found = _first_block_names(architecture).get_name(_BLOCK_INDEX.sub(".0.", name, 1), (".weight", ".bias"))
    index = _BLOCK_INDEX.search(name)
    return found.replace(".0.", index[0], 1) if found and index else found


def is_interleaved(tensor_name: str, architecture: str) -> bool:
    return architecture in ("llama", "granite") and tensor_name.split(".")[-2] in ("attn_q", "attn_k")


def interleaved(rows: Tensor, head_size: int) -> Tensor:
    """llama.cpp's `llama` rotates neighbouring rows of Q and K together; transformers pairs the halves of a head."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
