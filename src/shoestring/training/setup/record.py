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
from shoestring.settings.run_config import RunConfig, default
from shoestring.settings.schema import RECIPE
from shoestring.system.files import write_text
from shoestring.training.config.resolve import FEWEST_TO_CHOOSE_BY
from shoestring.training.estimate.forecast import Forecast
from shoestring.training.setup.inherit import with_absolute_paths
from shoestring.training.setup.prepare import PreparedData
from shoestring.training.setup.run_setup import RunSetup

log = logging.getLogger(__name__)


def _stored_config(setup: RunSetup, folder: RunFolder) -> RunConfig:
    """With the names by which its files are found from any folder."""
    origin = folder.record().origin
    return with_absolute_paths(setup.config).changed(
        model=setup.base.name if setup.base else setup.config.model,
        teacher=setup.teacher.name if setup.teacher else None,
        from_=f"{origin.run}@{default(origin.checkpoint, origin.step)}" if origin.run else None,
    )


def _can_choose_a_checkpoint(data: PreparedData, config: RunConfig) -> bool:
    if data.info.validates_on_taught or config.enough_loss or config.augment:  # it must know every row
        return False
    files = data.dataset.validation
    share = min(1.0, (config.eval_tokens or math.inf) / max(1, sum(file.tokens for file in files)))
    has_text = any(corpus.validation.tokens and not corpus.part.is_chat for corpus in data.dataset.corpora)
    return has_text or share * sum(file.samples for file in files) >= FEWEST_TO_CHOOSE_BY


def record_start(folder: RunFolder, setup: RunSetup, forecast: Forecast, data: PreparedData) -> None:
    config = _stored_config(setup, folder)
    before = folder.record()
    plan = forecast.plan
    now = {"kernel": forecast.kernel, "threads": torch.get_num_threads(), "precision": forecast.precision}
    now |= {"micro_batch": plan.micro_batch, "device": HERE.device.type, "processes": forecast.processes}
    if changed := [name for name in now if folder.has_started and getattr(before, name) != now[name]]:
        log.info("With a change of %s, the result equals an unbroken run's only up to rounding.", " and ".join(changed))
    write_text(folder.tokenizer, data.tokenizer.json)
    folder.keep_copy(folder.tokenizer, data.tokenizer.json)
    folder.write_settings(config)
    folder.note(
        state="running",
        reason=None,
        id=before.id or uuid.uuid4().hex,
        **now,
        device_name=forecast.device,
        recipe={name: value for name, value in config.given().items() if name in RECIPE},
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
        first_steps=config.first_steps,
        enough_loss=config.enough_loss,
        head=setup.model_config.head,
        time=setup.settings.time or before.time,
        ships_last=before.ships_last if folder.has_started else not _can_choose_a_checkpoint(data, config),
        **data.as_record(),
    )
