"""A fine-tune on a few examples, of which none is held out, goes on until it knows them.

Some sets of facts take twice as many epochs as others. So the rate stays level until the loss is low, and then decays.
Cutting such a run short changes no rate that it has had, so it ends as a run of that length would have.
"""

import math
import statistics
from dataclasses import replace

from shoestring.runs.folder import RunFolder
from shoestring.settings.recipe import Lora, default
from shoestring.settings.schedule import Schedule, default_lr
from shoestring.settings.schema import LENGTHS
from shoestring.training.setup.prepare import Prepared
from shoestring.training.setup.run_setup import RunSetup

# benchmarks/sweeps/ has the runs behind these.
_MOST_EPOCHS = 15
_MOST_STEPS_AN_EPOCH = 20
_WARMUP = 2
_COOLDOWN = 0.4  # the last wrong answers go only as the rate falls
_MOMENTUM = 0.6  # at 0.9, an update lags two epochs behind its gradients
_ALPHA_A_RANK = 8.0  # so an adapter's B learns faster than its A, as in LoRA+ (Hayou et al. 2024)
_ADAPTED_SHARE = 2 / 3  # of the blocks. Without the first, it learns in as many steps, and each is shorter.
_LR_FACTOR = 0.5  # a level rate must be lower than a cosine's peak
_ENOUGH_NATS = 4.0  # in a whole answer


def _is_by_heart(setup: RunSetup, data: Prepared) -> bool:
    recipe = setup.recipe
    has_schedule = any(getattr(setup.settings, name) is not None for name in (*LENGTHS, "schedule", "warmup"))
    has_more_to_learn = recipe.ternary or recipe.reshaping.factors or not recipe.reshaping.is_static or setup.teacher
    is_plain = recipe.objective == "causal" and not (recipe.feedback or recipe.sync_every or has_more_to_learn)
    is_few = data.validates_on_taught and setup.epoch_samples <= _MOST_STEPS_AN_EPOCH * recipe.batch
    is_new_tuning = recipe.is_tuning and not setup.earlier
    return is_new_tuning and is_plain and is_few and data.dataset.has_conversations and not has_schedule


def _adapters(lora: Lora, setup: RunSetup) -> Lora:
    alpha = default(setup.settings.lora_alpha, _ALPHA_A_RANK * lora.rank)
    if lora.layers or lora.targets or setup.config.uses_transformers:  # its blocks may not be alike
        return lora._replace(alpha=alpha)
    return lora._replace(alpha=alpha, layers=math.ceil(_ADAPTED_SHARE * setup.config.shape.layers))


def with_defaults_for_few(setup: RunSetup, data: Prepared) -> RunSetup:
    if not _is_by_heart(setup, data):
        return setup
    given = setup.settings
    lora = setup.recipe.lora and _adapters(setup.recipe.lora, setup)
    optimizer_config = setup.recipe.optimizer_config._replace(momentum=default(given.momentum, _MOMENTUM))
    recipe = replace(setup.recipe, lora=lora, optimizer_config=optimizer_config)
    lr = default(given.lr, float(f"{_LR_FACTOR * default_lr(recipe):.2g}"))
    answer_tokens = len(data.dataset.batch(0, setup.epoch_samples, recipe.seed).targets) / setup.epoch_samples
    return replace(
        setup.changed(recipe=recipe, config=replace(setup.config, lora=lora)),
        settings=given.changed(epochs=_MOST_EPOCHS, schedule="wsd", warmup=_WARMUP, cooldown=_COOLDOWN, lr=lr),
        enough_loss=_ENOUGH_NATS / answer_tokens,
    )


def once_learned(schedule: Schedule, setup: RunSetup, folder: RunFolder, step: int) -> Schedule:
    """The schedule that holds after that step."""
    if schedule.enough_loss is None:
        return schedule
    epoch = math.ceil(setup.epoch_samples / setup.recipe.batch)
    losses = [row["loss"] for row in folder.metrics.rows() if "loss" in row][-epoch:]
    if len(losses) < epoch or statistics.fmean(losses) >= schedule.enough_loss:
        return schedule
    return schedule.decaying_after(step)
