"""What a run will take: memory, disk and time."""

import logging
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from shoestring.errors import InputError
from shoestring.kernels.library import kernel
from shoestring.models.build import build_model
from shoestring.models.layer_factory import LayerFactory
from shoestring.planning import devices
from shoestring.planning.cost_model import Rates
from shoestring.planning.plan import Job, Plan
from shoestring.planning.rates import measure_rates
from shoestring.runs.folder import RunFolder
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schedule import Schedule
from shoestring.settings.schema import Settings
from shoestring.settings.units import format_size, parse_duration
from shoestring.system import machine
from shoestring.system.files import existing_parent
from shoestring.training.estimate.faster import Faster, on_a_packed_base
from shoestring.training.estimate.other_work import OtherWork, other_work
from shoestring.training.estimate.phases import Phase, Phases
from shoestring.training.setup.run_setup import RunSetup

_KEEP = 3
_SSD_LIFE = 300e12  # bytes written; a common warranty figure for a 500 GB consumer drive
_DAY = 86400
_WORTH_ADVICE_S = 20
_MUCH_FASTER = 1.5
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    config: RunConfig
    plan: Plan
    first_step: int  # steps already taken
    kernel: str
    precision: str
    device: str
    processes: int
    budget_bytes: int
    disk_bytes: int
    keep: int
    parameters: int
    trained: int  # of those
    step_tokens: float
    step_s: float
    disk_writes_per_day_bytes: int
    phases: list[Phase]  # all else is of the first, but for the disk
    other_work: OtherWork
    faster: Faster | None

    @property
    def schedule(self) -> Schedule:
        return self.config.lr_schedule

    @property
    def largest_plan(self) -> Plan:
        return max((phase.plan for phase in self.phases), key=lambda plan: plan.peak_bytes)

    @property
    def peak_bytes(self) -> int:
        return self.largest_plan.peak_bytes

    @property
    def tokens_per_s(self) -> float:
        steps = self.schedule.steps - self.first_step
        return self.step_tokens / (self.seconds / steps if steps else self.step_s)

    @property
    def seconds(self) -> float:
        """Of the steps alone."""
        return self.step_s * sum(len(phase.steps) * phase.cost for phase in self.phases)

    @property
    def whole_seconds(self) -> float:
        return self.seconds + sum(self.other_work)


def _same_disk(a: Path, b: Path) -> bool:
    return os.stat(existing_parent(a)).st_dev == os.stat(existing_parent(b)).st_dev


def unlinked_bytes(job: Job, plan: Plan, folder: RunFolder, settings: Settings) -> int:
    """What a save must write. The rest are links to the store's files."""
    linked = plan.on_disk if _same_disk(folder.path, folder.scratch(settings)) else frozenset()
    return sum(spec.nbytes for spec in job.checkpoint_specs if spec.name not in linked)


def _disk_needs(setup: RunSetup, job: Job, plan: Plan, folder: RunFolder) -> dict[Path, int]:
    """The least that the run needs on each disk, to train and to save once."""
    scratch = folder.scratch(setup.settings)
    is_merged = (
        setup.model_config.uses_transformers or not setup.model_config.is_standard
    ) and not setup.model_config.ggml_types
    merged = 4 * build_model(setup.model_config.standard).parameters if is_merged else 0  # for `model/`
    if not (is_merged or setup.model_config.ggml_types):  # a copy of the weights, in the place of their gradients
        merged = sum(each.spec.nbytes for each in job.model.weights if each.gradient.name not in plan.on_disk)
    own = unlinked_bytes(job, plan, folder, setup.settings) + merged
    changed = 0 if setup.config.reshaping.is_static else sum(spec.nbytes for spec in job.checkpoint_specs)
    if _same_disk(folder.path, scratch):
        return {folder.path: own + plan.scratch_bytes + changed}
    return {scratch: plan.scratch_bytes + changed, folder.path: own}


def _free_disk(path: Path) -> int:
    return shutil.disk_usage(existing_parent(path)).free


def _fit_disk(setup: RunSetup, plan: Plan, baseline_rss: int, folder: RunFolder) -> tuple[int, int]:
    """Return the bytes needed at most, and how many checkpoints to keep."""

    def fits(job: Job) -> bool:
        other = setup.plan_for(job, baseline_rss)
        return bool(other and all(n <= _free_disk(p) for p, n in _disk_needs(setup, job, other, folder).items()))

    needs = _disk_needs(setup, setup.job, plan, folder)
    saved = len(folder.checkpoints.steps())
    for path, needed in needs.items():
        if needed > (free := _free_disk(path)):
            choices = setup.choices_where(fits)
            raise InputError(
                f"this run needs {format_size(needed)} of disk at {path}, and {format_size(free)} is free.\n"
                "Free some space, choose another --out or --scratch, or train a smaller model."
                + (f" It would also fit with {choices}." if choices else "")
            )
    checkpoint = sum(spec.nbytes for spec in setup.job.checkpoint_specs)
    best = setup.settings.eval_every != 0
    affordable = (_free_disk(folder.path) - needs[folder.path]) // checkpoint + saved - best
    keep = setup.settings.keep or max(1, min(_KEEP, affordable))
    if setup.settings.save_every == 0 and not best:  # the one save comes last, and nothing is rewritten after it
        return sum(needs.values()), keep
    if keep > affordable:
        log.warning(
            "The disk lacks room for %d checkpoints of %s; a later save may fail.", keep + best, format_size(checkpoint)
        )
    return sum(needs.values()) + (keep + best) * checkpoint, keep


def _warn_of_wear(forecast: Forecast) -> None:
    per_day = forecast.disk_writes_per_day_bytes
    total = per_day * forecast.seconds / _DAY
    if per_day * 365 > _SSD_LIFE and total > 0.01 * _SSD_LIFE:
        log.warning(
            "This run writes %s a day, %s in all; a consumer SSD is rated for about %s in its life. "
            "A larger --batch cuts that in proportion; more --memory, --state-bits 8 and --weight-bits 16 also help.",
            *map(format_size, (per_day, total, _SSD_LIFE)),
        )


def measure_step(setup: RunSetup, baseline_rss: int, probe: Path, patience: float) -> float:
    """Seconds. It measures the disk in a folder `probe` of its own, and each kind of work for about `patience`."""
    candidate = setup.fit(baseline_rss)
    job = setup.job
    plan = candidate.plan(baseline_rss)
    parts = LayerFactory(setup.model_config, setup.job_spec.precision)
    disk = probe if plan.on_disk else None
    step_s = candidate.step_s(measure_rates(parts, plan.micro_batch * job.seq, job.seq, disk, patience))
    return job.sharing.sent_bytes / setup.network_rate + (1 + job.objective.preparing_work) * step_s


def _much_faster(setup: RunSetup, baseline_rss: int, steps: int, step_s: float, probe: Path) -> Faster | None:
    if steps * step_s < _WORTH_ADVICE_S or (found := on_a_packed_base(setup)) is None:
        return None
    flags, other = found
    if not other.memory.holds(other.job, baseline_rss, None):
        return None
    other_s = measure_step(other, baseline_rss, probe, 0.1)
    return Faster(flags, steps * other_s) if _MUCH_FASTER * other_s <= step_s else None


def make_forecast(
    setup: RunSetup, baseline_rss: int, folder: RunFolder, first_step: int, *, probe: Path, patience: float
) -> Forecast:
    schedule = setup.config.lr_schedule
    config = setup.config
    candidate = setup.fit(baseline_rss)
    phases = Phases(setup, baseline_rss).of(first_step, schedule.steps)
    plan = candidate.plan(baseline_rss)
    scratch = existing_parent(folder.scratch(setup.settings))
    largest = max(phases, key=lambda phase: phase.setup.job.model.parameters)
    if (largest.plan.on_disk or setup.settings.scratch) and not (scratch.is_dir() and os.access(scratch, os.W_OK)):
        raise InputError(f"{scratch} is not a folder that can be written to.\nChoose another --scratch.")
    if largest.plan.on_disk and machine.is_in_ram(scratch):
        log.warning("%s is held in RAM, so moving tensors there frees none. Give --scratch on a disk.", scratch)
    steps = schedule.steps - first_step
    disk_bytes, keep = (
        _fit_disk(largest.setup, largest.plan, baseline_rss, folder) if steps else (0, setup.settings.keep or _KEEP)
    )
    patience = min(patience, steps * candidate.step_s(Rates()) / 100)
    step_s = measure_step(setup, baseline_rss, probe, patience)
    every = config.save_every
    save_s = max(parse_duration(every), step_s) if isinstance(every, str) else (every or schedule.steps) * step_s
    saved = unlinked_bytes(largest.setup.job, largest.plan, folder, setup.settings)
    per_day = _DAY * (largest.plan.written_bytes / (step_s * largest.cost) + saved / save_s)
    forecast = Forecast(
        config=config,
        plan=plan,
        first_step=first_step,
        kernel=kernel(),
        precision=setup.job_spec.precision,
        device=devices.name(),
        processes=setup.job.world.size,
        budget_bytes=setup.memory.budget.limit,
        disk_bytes=disk_bytes,
        keep=keep,
        parameters=setup.job.model.parameters,
        trained=sum(math.prod(weight.spec.shape) for weight in setup.job.model.trained),
        step_tokens=setup.job.batch * setup.job.seq * setup.job.fill,
        step_s=step_s,
        disk_writes_per_day_bytes=int(per_day),
        phases=phases,
        other_work=other_work(setup, plan, first_step, step_s, saved, patience),
        faster=_much_faster(setup, baseline_rss, steps, step_s, probe),
    )
    _warn_of_wear(forecast)
    return forecast
