"""What a run writes down about itself as it starts: config.toml and run.json."""

import logging
import math
import platform
import uuid
from importlib.metadata import version

import psutil
import torch

from shoestring.kernels.device import HERE
from shoestring.runs.folder import RunFolder
from shoestring.settings.recipe import default
from shoestring.settings.schema import RECIPE, Settings
from shoestring.system.files import write_text
from shoestring.training.estimate.forecast import DEFAULT_SAVE_EVERY, Forecast
from shoestring.training.setup.inherit import with_absolute_paths
from shoestring.training.setup.prepare import Prepared
from shoestring.training.setup.run_setup import RunSetup

_FEWEST_TO_CHOOSE_BY = 32  # examples in an evaluation; on fewer, the best checkpoint is a matter of luck
log = logging.getLogger(__name__)


def resolved_settings(setup: RunSetup, folder: RunFolder, forecast: Forecast, data: Prepared) -> Settings:
    settings = setup.settings
    recipe = setup.recipe
    steps = forecast.schedule.steps
    only_at_the_ends = data.validates_on_taught and not settings.probe  # the training loss tells the rest
    eval_every = default(settings.eval_every, steps if only_at_the_ends else min(max(steps // 10, 10), 1000))
    # A forward pass costs a third of a step, so this is a fifteenth of the time, or under --time a third of that.
    eval_batches = max(1, min(eval_every, steps) // (15 if settings.time else 5))
    eval_tokens = min(eval_batches * round(forecast.step_tokens), 2**18)
    if only_at_the_ends:
        eval_tokens = max(1, min(steps // 50, 8)) * round(forecast.step_tokens)
    elif recipe.is_tuning and data.dataset.has_conversations:
        eval_tokens = max(eval_tokens, round(_FEWEST_TO_CHOOSE_BY * 1.25 * forecast.step_tokens / recipe.sequences))
    if recipe.objective == "classify":  # an accuracy means little on fewer than some hundred texts
        eval_tokens = max(eval_tokens, round(500 * forecast.step_tokens / recipe.sequences))
    origin = folder.record().origin
    settings = with_absolute_paths(settings)
    return settings.changed(
        **recipe.as_settings() | {"model": setup.base.name if setup.base else recipe.model},
        **forecast.schedule.as_settings(),
        tokenizer=settings.tokenizer or (None if setup.base or setup.teacher else "bpe"),
        from_=f"{origin.run}@{default(origin.checkpoint, origin.step)}" if origin.run else None,
        keep_template=bool(settings.keep_template) if setup.base else None,
        hold_out=data.hold_out,
        micro_batch=forecast.plan.micro_batch,
        precision=settings.precision or "auto",
        eval_every=eval_every,
        eval_tokens=default(settings.eval_tokens, eval_tokens) if eval_every else None,
        save_every=default(settings.save_every, DEFAULT_SAVE_EVERY),
    )


def _can_choose_a_checkpoint(data: Prepared, eval_tokens: int | None) -> bool:
    if data.validates_on_taught:
        return False
    files = data.dataset.validation
    share = min(1.0, (eval_tokens or math.inf) / max(1, sum(file.tokens for file in files)))
    has_text = any(corpus.validation.tokens and not corpus.part.is_chat for corpus in data.dataset.corpora)
    return has_text or share * sum(file.samples for file in files) >= _FEWEST_TO_CHOOSE_BY


def record_start(folder: RunFolder, settings: Settings, forecast: Forecast, data: Prepared, time: str | None) -> None:
    before = folder.record()
    plan = forecast.plan
    now = {"kernel": forecast.kernel, "threads": torch.get_num_threads(), "precision": forecast.precision}
    now |= {"micro_batch": plan.micro_batch, "device": HERE.device.type, "processes": forecast.processes}
    if changed := [name for name in now if folder.has_started and getattr(before, name) != now[name]]:
        log.info("With a change of %s, the result equals an unbroken run's only up to rounding.", " and ".join(changed))
    write_text(folder.tokenizer, data.tokenizer.json)
    folder.keep_copy(folder.tokenizer, data.tokenizer.json)
    folder.write_settings(settings)
    folder.note(
        state="running",
        reason=None,
        id=before.id or uuid.uuid4().hex,
        **now,
        device_name=forecast.device,
        recipe={name: value for name, value in settings.given().items() if name in RECIPE},
        versions={name: version(name) for name in ("shoestring", "torch", "tokenizers")}
        | {"python": platform.python_version()},
        hardware={
            "system": platform.platform(),
            "cores": psutil.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        plan={
            "budget_bytes": forecast.budget_bytes,
            "peak_bytes": forecast.peak_bytes,
            "scratch_bytes": plan.scratch_bytes,
            "recomputed_stages": plan.recomputed,
            "keep": forecast.keep,
        },
        first_steps=forecast.recipe.reshaping.span,
        enough_loss=forecast.schedule.enough_loss,
        time=time or before.time,
        ships_last=before.ships_last
        if folder.has_started
        else not _can_choose_a_checkpoint(data, settings.eval_tokens),
        **data.as_record(),
    )
