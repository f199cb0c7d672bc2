"""Rotary positions, as `rope_parameters` and as llama.cpp's keys."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoestring.models.gguf.table.architecture import Floats, Metadata, Options, require
from shoestring.models.gguf.table.header import Header
from shoestring.models.native.rope import Rope

ROPE_FACTORS = "rope_freqs.weight"  # what each frequency is divided by
_ORIGINAL = "original_max_position_embeddings"


def _divisors(rope: Rope, head_size: int) -> Floats:
    return (Rope(rope.theta).frequencies(head_size) / rope.frequencies(head_size)).numpy()


def _read_llama3(header: Header, theta: float, head_size: int) -> dict[str, Any]:
    """The file holds only the divisors. This finds the parameters that give them."""
    divisors = header.vector(ROPE_FACTORS, head_size // 2)
    factor = float(divisors.max())
    for original in (2**power for power in range(4, 24)):
        rope = Rope(theta, "llama3", factor, original)
        if factor >= 1 and np.allclose(_divisors(rope, head_size), divisors, rtol=1e-4):
            low, high = rope.turns
            turns = {"low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": factor, _ORIGINAL: original} | turns
    raise header.unsupported(f"a {ROPE_FACTORS} that is not Llama 3's")


def _require_plain_yarn(rope: dict[str, Any]) -> None:
    require((rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) == (32, 1), "those betas for YaRN")
    usual = 1 + 0.1 * math.log(max(rope["factor"], 1))
    require(math.isclose(rope.get("attention_factor") or usual, usual), "that attention_factor for YaRN")
    require(not (rope.get("mscale") and rope.get("mscale_all_dim")), "an mscale for YaRN")
    require(rope.get("truncate", True), "YaRN that is not truncated")


@dataclass(frozen=True)
class Rotary:
    kinds: tuple[str, ...] = ("linear", "yarn")  # the ways of stretching that the architecture has
    is_partial: bool = False  # whether it can leave part of a head unturned
    theta: float = 10000.0  # if the file has none

    def metadata(self, rope: dict[str, Any], head_size: int) -> Metadata:
        kind = rope.get("rope_type", "default")
        require(kind in ("default", *self.kinds), f"the rope_type {kind}")
        share = rope.get("partial_rotary_factor") or 1
        require(share == 1 or self.is_partial, "a partial_rotary_factor")
        metadata: Metadata = {
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": int(head_size * share),
        }
        if kind == "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            stretched = Rope(rope["rope_theta"], kind, rope["factor"], rope[_ORIGINAL], turns)
            metadata[ROPE_FACTORS] = _divisors(stretched, head_size)
        if kind in ("linear", "yarn"):
            require(rope["factor"], f"no factor for the rope_type {kind}")
            metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind == "yarn":
            _require_plain_yarn(rope)
            metadata["rope.scaling.original_context_length"] = rope[_ORIGINAL]
        return metadata

    def _stretching(self, header: Header, context: int) -> dict[str, Any]:
        kind = header.typed("rope.scaling.type", str, "linear")
        key = "rope.scale_linear" if header.get("rope.scaling.factor") is None else "rope.scaling.factor"
        if kind == "none" or header.typed(key, float, 1.0) in (0, 1):
            return {}
        if kind not in self.kinds or kind not in ("linear", "yarn"):
            raise header.unsupported(f"rope.scaling.type = {kind!r}")
        stretching = {"rope_type": kind, "factor": header.positive(key)}
        if kind == "linear":
            return stretching
        return stretching | {
            _ORIGINAL: header.size("rope.scaling.original_context_length", context),
            "beta_fast": header.positive("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": header.positive("rope.scaling.yarn_beta_slow", 1.0),
        }

    def parameters(self, header: Header, options: Options) -> dict[str, Any]:
        head_size = options["head_dim"]
        theta = header.positive("rope.freq_base", self.theta)
        rope = {"rope_type": "default", "rope_theta": theta}
        turned = header.size("rope.dimension_count", head_size)
        if turned > head_size or turned % 2 or (turned < head_size and not self.is_partial):
            raise header.unsupported(f"rope.dimension_count = {turned} with heads of {head_size}")
        if self.is_partial:
            rope["partial_rotary_factor"] = turned / head_size
        stretching = self._stretching(header, options["max_position_embeddings"])
        if "llama3" in self.kinds and header.has(ROPE_FACTORS):
            if stretching:
                raise header.unsupported(f"both {ROPE_FACTORS} and a rope scaling factor")
            stretching = _read_llama3(header, theta, head_size)
        return rope | stretching

    def write(self, options: Options) -> Metadata:
        return self.metadata(options["rope_parameters"], options["head_dim"])

    def read(self, header: Header, options: Options) -> Options:
        return {"rope_parameters": self.parameters(header, options)}
