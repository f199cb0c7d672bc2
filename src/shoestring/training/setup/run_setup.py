"""All that can be settled without reading the data, so that an impossible job is refused in seconds."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shoestring.data.readers.reading import load_libraries
from shoestring.data.readers.sources import DataSource, find_sources
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.tokenizers.encoder_tokens import with_encoder_tokens
from shoestring.data.tokenizers.saved import given_tokenizer, run_tokenizer
from shoestring.data.tokenizers.tokenizer import LEFT_BY_TOKENIZING, TOKENIZING_BYTES, Tokenizer, training_bytes
from shoestring.distributed.process_group import ProcessGroup
from shoestring.errors import InputError
from shoestring.growth import ranks
from shoestring.kernels.library import announce_reference, is_native
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.mirror import mirror
from shoestring.models.config import ModelConfig
from shoestring.models.saved import model_config_of
from shoestring.monitoring import trackers
from shoestring.planning.memory_budget import MemoryBudget
from shoestring.planning.plan import Job, Plan
from shoestring.planning.planner import Candidate
from shoestring.planning.precision import check_precision, fastest_precision, still_suits
from shoestring.planning.rates import product_rate
from shoestring.planning.sharing import World
from shoestring.runs.folder import RunFolder
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.presets import PRESETS, preset_for
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import SHAPE_SETTINGS, Settings
from shoestring.settings.units import format_size, parse_duration
from shoestring.synth.facts import lesson_bytes, synonym_bytes
from shoestring.system import machine
from shoestring.tasks import default_task, task_for_model, task_named
from shoestring.tasks.task import Task
from shoestring.training.config.checks import check_resolved
from shoestring.training.config.resolve import MachineInfo, resolve
from shoestring.training.job import JobSpec
from shoestring.training.setup.adapter import with_adapter
from shoestring.training.setup.base import Base, find_base
from shoestring.training.setup.inherit import inherited, split_origin
from shoestring.training.setup.suggestions import smaller_recipes
from shoestring.training.setup.teacher import find_teacher

_RESHAPING_BYTES = 16_000_000  # LAPACK's code, and a second model's description
_LEFT_BY_WRITING = 24_000_000  # once the base has written for the run: the generator's code, and the allocator's slack
_QUICKLY_READ = 5_000_000  # bytes of data
_SHORT_EXAMPLE = 32  # tokens
_UTILISATION = 0.6  # of the rate of a large product, in a whole step
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSetup:
    """What a run is made from. Its config and its job follow from these, and from nothing else."""

    settings: Settings  # those that were given, over those of the earlier run
    task: Task
    earlier: RunFolder | None  # the run that this one continues or branches from
    is_resumed: bool
    sources: list[DataSource] | None  # None if the data of a continued run is no longer where it was
    tokenizer: Tokenizer | None  # None if it is still to be trained
    base: Base | None  # the model that is fine-tuned
    teacher: Base | None
    data: DataInfo
    machine_info: MachineInfo
    memory: MemoryBudget
    processes: int
    network_rate: float  # bytes a second
    changed_shape: ModelShape | None = None  # once the model has grown, or its ranks have changed
    began: float = field(default_factory=time.monotonic)
    _fastest: dict[int, Candidate | None] = field(default_factory=dict, init=False, compare=False)  # by baseline

    @functools.cached_property
    def config(self) -> RunConfig:
        config = resolve(self.settings, self.task, self.base, self.data, self.machine_info)
        if not (self.earlier and self.is_resumed):
            return config
        # Extending a run moves no growth and no review, and it then takes all the steps that were asked for.
        record = self.earlier.record()
        enough_loss = record.enough_loss if record.recipe["steps"] == config.steps else None
        return config.changed(first_steps=record.first_steps or config.first_steps, enough_loss=enough_loss)

    @functools.cached_property
    def _initial_model(self) -> ModelConfig:
        base = self.base.config if self.base else None
        model = model_config_of(self.config, base, self.task.head_for(self.config), self.data.labels)
        self.task.check(self.config, model, base)
        check_resolved(self.config, model, base, self.processes)
        return replace(model, base_bits=self.config.base_bits or 32)

    @property
    def initial_shape(self) -> ModelShape:
        return ModelShape(self._initial_model.shape, self._initial_model.eps, self.config.reshaping.first_factors)

    @property
    def model_shape(self) -> ModelShape:
        return self.changed_shape or self.initial_shape

    @functools.cached_property
    def job_spec(self) -> JobSpec:
        config = self.config
        model = self._initial_model.with_shape(self.model_shape)
        teacher = self.teacher.config.for_seq(config.seq) if self.teacher else None
        precision = _precision(config, model, self.earlier)
        return JobSpec(config, model, teacher, self.data, precision, World(0, self.processes))

    @property
    def model_config(self) -> ModelConfig:
        return self.job_spec.model

    @property
    def job(self) -> Job:
        return self.job_spec.job

    def with_settings(self, **values: object) -> "RunSetup":
        return replace(self, settings=self.settings.changed(**values))

    def with_shape(self, model_shape: ModelShape) -> "RunSetup":
        return self if model_shape == self.model_shape else replace(self, changed_shape=model_shape)

    def at(self, recorded: dict[str, Any] | None) -> "RunSetup":
        """With the shape that a checkpoint records."""
        return self.with_shape(ModelShape.from_json(recorded) if recorded else self.initial_shape)

    @property
    def recorded_shape(self) -> dict[str, Any] | None:
        model_shape = self.model_shape
        return model_shape.as_json() if model_shape.factors or model_shape != self.initial_shape else None

    def for_all_phases(self, baseline_rss: int, *, preparing: int = 0) -> "RunSetup":
        """Refuse the run unless every scheduled shape fits. If there are several, choose one micro-batch for all."""
        shapes = self.config.reshaping.extremes(self.model_shape)
        is_from_dense = not self.model_shape.factors or (self.base is not None and not self.earlier)
        sizes = [
            self.with_shape(shape)
            .fit(baseline_rss, preparing=preparing, factorizes=is_from_dense)
            .cost_model.micro_batch
            for shape in reversed(shapes)
        ]
        return self if shapes == [self.model_shape] else self.with_settings(micro_batch=min(sizes))

    def refuse_early(self, baseline_rss: int, preparing: int) -> None:
        """Before the data is read. A recorded micro-batch is of the run's samples, which may be far below --seq."""
        setup = self.with_settings(micro_batch=1) if self.earlier else self
        if self.config.is_tuning and self.data.size <= _QUICKLY_READ:
            # If short examples fit, the data decides: it is read in seconds, and the run is planned by its longest.
            with contextlib.suppress(InputError):
                short = replace(setup, data=replace(setup.data, longest=min(_SHORT_EXAMPLE, self.config.seq)))
                short.for_all_phases(baseline_rss, preparing=preparing)
                return
        setup.for_all_phases(baseline_rss, preparing=preparing)

    def choices_where(self, holds: Callable[[Job], bool]) -> str:
        """The flags of the leaner recipes whose jobs would do."""
        return smaller_recipes(self.config, lambda changes: holds(self.with_settings(**changes).job))

    def fit(self, baseline_rss: int, *, preparing: int = 0, factorizes: bool = False) -> Candidate:
        """The fastest way within the budget. `preparing` is the peak before training begins."""
        if factorizes or not self.config.reshaping.is_static:
            preparing = max(preparing, baseline_rss + ranks.work_bytes(self.job.model, factorizes=factorizes))
        if self.data.facts:
            preparing = max(
                preparing,
                baseline_rss + max(synonym_bytes(self.model_config), 3 * lesson_bytes(self.config, self.data)),
            )
        micro_batch = self.config.micro_batch
        can_prepare = preparing <= self.memory.budget.limit
        if baseline_rss not in self._fastest:
            self._fastest[baseline_rss] = self.memory.fastest(self.job, baseline_rss, micro_batch)
        if (candidate := self._fastest[baseline_rss]) and can_prepare:
            return candidate
        remedy = "lower --micro-batch" if (micro_batch or 1) > 1 else "train a smaller --model or --seq"
        if self.model_shape != self.initial_shape:
            remedy += f" (this is for {self.model_shape}, after a change)"
        if can_prepare and (
            choices := self.choices_where(lambda job: self.memory.holds(job, baseline_rss, micro_batch))
        ):
            remedy += f". It would also fit with {choices}"
        raise self.memory.refusal(self.job, baseline_rss, micro_batch, remedy, preparing)

    def plan(self, baseline_rss: int) -> Plan:
        return self.fit(baseline_rss).plan(baseline_rss)

    def plan_for(self, job: Job, baseline_rss: int) -> Plan | None:
        """The plan of another job in this budget, if it fits."""
        found = self.memory.fastest(job, baseline_rss, self.config.micro_batch)
        return found.plan(baseline_rss) if found else None

    def baseline_rss(self) -> int:
        """The process's own, with what the mirror and a tracker will take as they work."""
        tracker = trackers.MEMORY_BYTES.get(self.settings.track or "", 0)
        reshaping = self.config.reshaping
        width = max(self.model_shape.shape.width, *(growth.width for growth in reshaping.growths), 0)
        changing = _RESHAPING_BYTES * bool(not reshaping.is_static or (self.base and reshaping.factors))
        own = self.memory.baseline_rss(width, is_packed=self.model_config.is_packed)
        if self.config.replay or self.data.facts:
            own += _LEFT_BY_WRITING + lesson_bytes(self.config, self.data)
        return own + mirror.MEMORY_BYTES * bool(self.settings.mirror) + tracker + changing + self.task.work_bytes

    def record_memory_limit(self) -> int:
        """While the data is read, nothing else is in memory."""
        return max(TOKENIZING_BYTES // 2, self.memory.budget.limit - machine.resident_bytes() - TOKENIZING_BYTES // 2)

    def baseline_and_peak_rss(self) -> tuple[int, int]:
        """Forecast the floor once the data is prepared, and the peak while it is."""
        shape = self.initial_shape.shape
        baseline_rss = self.baseline_rss()
        before = machine.resident_bytes()
        if self.tokenizer:
            return baseline_rss + LEFT_BY_TOKENIZING, before + TOKENIZING_BYTES
        tokenizer = 450 * min(shape.vocab, self.data.size // 20)
        return baseline_rss + LEFT_BY_TOKENIZING + tokenizer, before + training_bytes(shape.vocab, self.data.size)


def _tokenizer(settings: Settings, earlier: RunFolder | None, *, is_encoder: bool) -> Tokenizer | None:
    """The tokenizer of a run from scratch. None if it is still to be trained."""
    name = settings.tokenizer or "bpe"
    is_file = Path(name).is_absolute() and Path(name).exists()
    if earlier and name == (earlier.settings().tokenizer or "bpe") and not is_file:
        return run_tokenizer(earlier)
    given = given_tokenizer(name)
    given = with_encoder_tokens(given) if given and is_encoder else given
    if earlier is None:
        return given
    own = run_tokenizer(earlier)
    if given is None or given.fingerprint != own.fingerprint:
        raise InputError(
            f"--tokenizer {name} is not the tokenizer that {earlier.path} was trained with.\n"
            "Leave it out or restore it; another tokenizer needs a run from scratch."
        )
    return own


def _precision(config: RunConfig, model: ModelConfig, earlier: RunFolder | None) -> str:
    """`auto` depends on the hardware's features alone, and a run keeps what it meant at the start."""
    if config.precision != "auto":
        check_precision(str(config.precision))
        return str(config.precision)
    if earlier:
        record = earlier.record()
        before = earlier.settings()
        was_auto = (before.precision, before.ternary) == ("auto", config.ternary)
        if was_auto and still_suits(str(record.precision), str(record.kernel), record.device_name):
            return str(record.precision)
    return fastest_precision(ternary=config.ternary, tuning=config.is_tuning, family=model.family)


def _preset_in_time(settings: Settings, task: Task, data_bytes: int) -> str | None:
    """The preset that learns most in `--time`, if the model was left to the run."""
    if not settings.time or task.preset or any(getattr(settings, name) for name in ("model", *SHAPE_SETTINGS)):
        return None
    rate = product_rate(ARITHMETICS[fastest_precision(ternary=False)], patience=0.1)
    name = preset_for(data_bytes, _UTILISATION * rate * parse_duration(settings.time))
    log.info("Choosing --model %s, for %s of data and %s.", name, format_size(data_bytes), settings.time)
    return name


def _task(settings: Settings, base: Base | None) -> Task:
    if settings.objective:
        return task_named(settings.objective)
    if base:
        return task_for_model(settings, base.config.head)
    return default_task("masked_lm" if settings.model and PRESETS[settings.model].is_encoder else "causal_lm")


def make_setup(given: Settings, folder: RunFolder | None, process_group: ProcessGroup | None = None) -> RunSetup:
    """Find the run's data, model, tokenizer and teacher."""
    settings, earlier = inherited(given, folder)
    is_resumed = earlier is not None and earlier is folder
    try:
        sources = find_sources(settings.data or ())
    except InputError:
        if not is_resumed or given.data:
            raise
        sources = None
    load_libraries([*(path for source in sources or () for path in source.paths), *(settings.val or ())])
    data_bytes = sum(source.size() for source in sources or ())
    base = find_base(str(settings.model), earlier) if settings.is_tuning else None
    if base and base.adapter:
        settings, base = with_adapter(settings, base)
    task = _task(settings, base)
    is_encoder = not base and PRESETS[settings.model or task.preset or preset_for(data_bytes)].is_encoder
    tokenizer = base.tokenizer if base else _tokenizer(settings, earlier, is_encoder=is_encoder)
    teacher = find_teacher(settings, earlier, tokenizer)
    tokenizer = tokenizer or (teacher.tokenizer if teacher else None)
    labels = task.labels(None, earlier.record().labels if earlier else (), task.head)
    announce_reference()
    setup = RunSetup(
        settings=settings.with_defaults(model=_preset_in_time(settings, task, data_bytes)),
        task=task,
        earlier=earlier,
        is_resumed=is_resumed,
        sources=sources,
        tokenizer=tokenizer,
        base=base,
        teacher=teacher,
        data=DataInfo(data_bytes, tokenizer.size if tokenizer else None, labels=labels),
        machine_info=MachineInfo(is_native()),
        memory=MemoryBudget.of(settings, process_group.neighbours if process_group else 1),
        processes=process_group.size if process_group else 1,
        network_rate=process_group.rate if process_group else math.inf,
    )
    _check_processes(setup, is_new=folder is not None and not earlier)
    step = split_origin(given.from_)[1] if given.from_ and not is_resumed else None
    return setup.at(earlier.checkpoints.form(step)) if earlier else setup


def _check_processes(setup: RunSetup, *, is_new: bool) -> None:
    if setup.model_config.uses_transformers and setup.processes > 1 and setup.job.model.balancing:
        raise InputError(
            "the routers' loss, which the model's config asks for, cannot be shared between processes.\n"
            "Start one process, or set output_router_logits to false."
        )
    if setup.config.compression and setup.processes == 1 and is_new:
        name = "--sync-every" if setup.config.sync_every else "--compression"
        raise InputError(f"{name} has no effect in one process.\nStart several with torchrun, or leave it out.")
