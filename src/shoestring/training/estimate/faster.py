"""A setting with which a fine-tune would be much faster in its budget. It is only ever named, never taken."""

from dataclasses import replace
from typing import NamedTuple

from shoestring.kernels.library import is_native
from shoestring.settings.recipe import Lora, OptimizerConfig
from shoestring.training.setup.run_setup import RunSetup

_LORA = Lora(16, 32.0, ())


class Faster(NamedTuple):
    flags: str
    seconds: float


def on_a_packed_base(setup: RunSetup) -> tuple[str, RunSetup] | None:
    """The same fine-tune as LoRA on 8 bits, with its flags. None if it is that already, or cannot be."""
    recipe = setup.recipe
    config = setup.config
    is_plain = not (config.is_packed or config.ternary or config.factors) and recipe.reshaping.is_static
    if not (recipe.is_tuning and config.generates and is_plain and is_native()) or setup.earlier:
        return None
    lora = recipe.lora or _LORA
    optimizer_config = recipe.optimizer_config if recipe.lora else OptimizerConfig("adamw")
    recipe = replace(recipe, lora=lora, base_bits=8, weight_bits=32, optimizer_config=optimizer_config)
    changed = setup.changed(recipe=recipe, config=replace(config, lora=lora, base_bits=8))
    flags = "--base-bits 8" if setup.recipe.lora else f"--lora {lora.rank}"
    return flags, replace(changed, settings=setup.settings.changed(micro_batch=None))
