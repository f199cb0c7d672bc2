"""A run whose `--model` is a PEFT adapter. It goes on training that adapter, if its LoRA can hold it."""

import logging
from dataclasses import replace

from shoestring.errors import InputError
from shoestring.settings.run_config import Lora
from shoestring.settings.schema import Settings
from shoestring.training.setup.base import Base

log = logging.getLogger(__name__)


def _too_small(settings: Settings, own: Lora, blocks: int) -> str | None:
    """The setting by which the run's LoRA has less than the adapter's `own`."""
    targets = {name.strip() for name in (settings.lora_targets or "").split(",")}
    if (settings.lora or own.rank) < own.rank:
        return f"its rank is {own.rank}, more than --lora {settings.lora}"
    if settings.lora_targets and (missing := [name for name in own.targets if name not in targets]):
        return f"--lora-targets leaves out its {missing[0]}"
    if (settings.lora_layers or blocks) < (own.layers or blocks):
        return f"it reaches further back than --lora-layers {settings.lora_layers}"
    return None


def with_adapter(settings: Settings, base: Base) -> tuple[Settings, Base]:
    """The adapter gives the defaults of LoRA."""
    assert base.adapter
    config = base.adapter.config
    own = config.lora
    if (settings.ternary or settings.factor_rank or settings.grow) and not settings.lora:  # these train every weight
        return settings, base
    reason = _too_small(settings, own, config.shape.layers) if own else "it is more than a LoRA on the blocks"
    if reason or not own:
        log.info("The adapter is merged into its base, as %s. The run trains a new one on that.", reason)
        ranks = [delta.rank for delta in base.adapter.changes.deltas.values()]
        return settings.with_defaults(lora=max(ranks, default=None)), base
    if settings.weight_bits == 16 and (config.ggml_types or settings.base_bits in (8, 4)):
        raise InputError("an adapter on a packed base goes on in 32 bits.\nLeave out --weight-bits.")
    rank = settings.lora or own.rank
    settings = settings.with_defaults(
        lora=rank,
        lora_alpha=own.alpha * rank / own.rank,
        lora_targets=",".join(own.targets),
        lora_layers=own.layers,
    )
    log.info("Going on with the adapter's own weights.")
    return settings, replace(base, config=replace(config, lora=None), continues_adapter=True)
