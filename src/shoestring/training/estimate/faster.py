"""A setting with which a fine-tune would be much faster in its budget. It is only ever named, never taken."""

from typing import NamedTuple

from shoestring.kernels.library import is_native
from shoestring.training.setup.run_setup import RunSetup

_RANK = 16


class Faster(NamedTuple):
    flags: str
    seconds: float


def on_a_packed_base(setup: RunSetup) -> tuple[str, RunSetup] | None:
    """The same fine-tune as LoRA on 8 bits, with its flags. None if it is that already, or cannot be."""
    config = setup.config
    model = setup.model_config
    is_plain = not (model.is_packed or model.ternary or model.factors) and config.reshaping.is_static
    if not (config.is_tuning and model.generates and is_plain and is_native()) or setup.earlier:
        return None
    changes: dict[str, object] = {"base_bits": 8, "weight_bits": None, "micro_batch": None}
    if config.lora:
        return "--base-bits 8", setup.with_settings(**changes)
    changes |= dict.fromkeys(("optimizer", "optimizer_rank", "error_feedback", "state_bits"))
    return f"--lora {_RANK}", setup.with_settings(lora=_RANK, **changes)
