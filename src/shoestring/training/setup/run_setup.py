"""All that can be settled without reading the data, so that an impossible job is refused in seconds."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shoestring.data.readers.pairs import with_dpo_for_pairs
from shoestring.data.readers.reading import load_libraries
from shoestring.data.readers.sources import Source, find_sources, pinned
from shoestring.data.sampling.dataset import Dataset
from shoestring.data.sampling.masking import with_encoder_tokens
from shoestring.data.tokenizers.saved import given_tokenizer, run_tokenizer
from shoestring.data.tokenizers.tokenizer import LEFT_BY_TOKENIZING, TOKENIZING_BYTES, Tokenizer, training_bytes
from shoestring.distributed.job_config import JobConfig
from shoestring.distributed.process_group import ProcessGroup
from shoestring.errors import InputError
from shoestring.growth import ranks
from shoestring.kernels.library import announce_reference, is_native
from shoestring.kernels.products.arithmetic import ARITHMETICS
from shoestring.mirror import mirror
from shoestring.models.build import asks_for_dropout
from shoestring.models.config import ModelConfig
from shoestring.models.saved import recipe_config, trained_model
from shoestring.monitoring import trackers
from shoestring.objectives.distillation import Teacher
from shoestring.planning.memory_budget import MemoryBudget
from shoestring.planning.plan import Job
from shoestring.planning.planner import Candidate
from shoestring.planning.precision import check_precision, fastest_precision, still_suits
from shoestring.planning.rates import product_rate
from shoestring.planning.sharing import World
from shoestring.runs import formats
from shoestring.runs.folder import RunFolder
from shoestring.settings.checks import check_consistent, check_kind
from shoestring.settings.feedback import feedback_kind, head_objective
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.presets import PRESETS, preset_for
from shoestring.settings.recipe import (
    SHAPE_SETTINGS,
    Recipe,
    default,
    is_tuning,
    resolve_recipe,
    with_default_momentum,
)
from shoestring.settings.rewards import require_named_code
from shoestring.settings.schedule import can_keep_time
from shoestring.settings.schema import Settings, is_written_by_a_run
from shoestring.settings.units import format_size, parse_duration
from shoestring.system import machine
from shoestring.training.setup.base import Base, find_base
from shoestring.training.setup.inherit import branching, continuing, split_origin
from shoestring.training.setup.suggestions import smaller_recipes
from shoestring.training.setup.teacher import find_teacher

_RESHAPING_BYTES = 16_000_000  # LAPACK's code, and a second model's description
_TIMED_COOLDOWN = 0.4  # the clock cannot move this last part of a run
_UTILISATION = 0.6  # of the rate of a large product, in a whole step
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSetup:
    settings: Settings
    job_config: JobConfig
    earlier: RunFolder | None  # the run that this one continues or branches from
    sources: list[Source] | None  # None if the data of a continued run is no longer where it was
    data_bytes: int
    tokenizer: Tokenizer | None  # None if it is still to be trained
    base: Base | None  # the model that is fine-tuned
    teacher: Base | None
    memory: MemoryBudget
    network_rate: float  # bytes a second
    initial_shape: ModelShape
    form: ModelShape  # the one that `job_config` is in
    epoch_samples: int = 0  # once the data is prepared
    enough_loss: float | None = None  # for a new run's schedule
    keeps_time: bool = False  # its length follows the clock, in this command
    began: float = field(default_factory=time.monotonic)
    _fastest: dict[int, Candidate | None] = field(default_factory=dict, init=False, compare=False)  # by floor

    @property
    def recipe(self) -> Recipe:
        return self.job_config.recipe

    @property
    def config(self) -> ModelConfig:
        return self.job_config.config

    @property
    def job(self) -> Job:
        return self.job_config.job

    def changed(self, **fields: Any) -> "RunSetup":
        return replace(self, job_config=replace(self.job_config, **fields))

    def for_data(self, dataset: Dataset, labels: tuple[str, ...]) -> "RunSetup":
        """Conversations are mostly far shorter than `--seq`, so the plan need not allow for it."""
        longest = dataset.longest(self.recipe.record_seq)
        changed = self.changed(
            seq=longest,
            fill=dataset.mean_length(self.recipe.record_seq) / longest,
            shared_prefix=dataset.shared_prefix(self.recipe.batch),
            config=replace(self.config, labels=labels),
        )
        return replace(changed, epoch_samples=dataset.prepare(0))

    def for_steps(self, steps: int) -> "RunSetup":
        is_revisited = (steps - 1) * self.recipe.batch >= self.epoch_samples and not self.recipe.feedback
        return self.changed(revisited_samples=self.epoch_samples) if is_revisited else self

    def with_shape(self, form: ModelShape) -> "RunSetup":
        return self if form == self.form else replace(self.changed(config=self.config.with_shape(form)), form=form)

    def at(self, recorded: dict[str, Any] | None) -> "RunSetup":
        """In a checkpoint's form."""
        return self.with_shape(ModelShape.from_json(recorded) if recorded else self.initial_shape)

    @property
    def recorded_shape(self) -> dict[str, Any] | None:
        return self.form.as_json() if self.form.factors or self.form != self.initial_shape else None

    def with_micro_batch(self, size: int) -> "RunSetup":
        return replace(self, settings=self.settings.changed(micro_batch=size))

    def for_all_phases(self, baseline_rss: int, *, preparing: int = 0) -> "RunSetup":
        """Refuse the run unless every scheduled form fits. If there are several, choose one micro-batch for all."""
        forms = self.recipe.reshaping.extremes(self.form)
        is_from_dense = not self.form.factors or (self.base is not None and not self.earlier)
        sizes = [
            self.with_shape(form)
            .fit(baseline_rss, preparing=preparing, factorizes=is_from_dense)
            .cost_model.micro_batch
            for form in reversed(forms)
        ]
        return self if forms == [self.form] else self.with_micro_batch(min(sizes))

    def refuse_early(self, baseline_rss: int, preparing: int) -> None:
        """Before the data is read. A recorded micro-batch is of the run's samples, which may be far below --seq."""
        setup = self.with_micro_batch(1) if self.earlier else self
        setup.for_all_phases(baseline_rss, preparing=preparing)

    def choices_where(self, holds: Callable[[Job], bool]) -> str:
        """The flags of the leaner recipes whose jobs would do."""
        return smaller_recipes(self.recipe, lambda recipe: holds(self.changed(recipe=recipe).job))

    def fit(self, baseline_rss: int, *, preparing: int = 0, factorizes: bool = False) -> Candidate:
        """The fastest way within the budget. `preparing` is the peak before training begins."""
        if factorizes or not self.recipe.reshaping.is_static:
            preparing = max(preparing, baseline_rss + ranks.work_bytes(self.job.model, factorizes=factorizes))
        micro_batch = self.settings.micro_batch
        can_prepare = preparing <= self.memory.budget.limit
        if baseline_rss not in self._fastest:
            self._fastest[baseline_rss] = self.memory.fastest(self.job, baseline_rss, micro_batch)
        candidate = self._fastest[baseline_rss]
        if candidate is None or not can_prepare:
            smaller = "lower --micro-batch" if (micro_batch or 1) > 1 else "train a smaller --model or --seq"
            smaller += f" (this is for {self.form}, after a change)" if self.form != self.initial_shape else ""
            choices = can_prepare and self.choices_where(lambda job: self.memory.holds(job, baseline_rss, micro_batch))
            smaller += f". It would also fit with {choices}" if choices else ""
            raise self.memory.refusal(self.job, baseline_rss, micro_batch, smaller, preparing)
        return candidate

    def baseline_rss(self) -> int:
        """The process's own, with what the mirror and a tracker will take as they work."""
        tracker = trackers.MEMORY_BYTES.get(self.settings.track or "", 0)
        reshaping = self.recipe.reshaping
        width = max(self.form.shape.width, *(growth.width for growth in reshaping.growths), 0)
        changing = _RESHAPING_BYTES * bool(not reshaping.is_static or (self.base and reshaping.factors))
        own = self.memory.baseline_rss(width, is_packed=self.config.is_packed)
        return own + mirror.MEMORY_BYTES * bool(self.settings.mirror) + tracker + changing

    def record_memory_limit(self) -> int:
        """While the data is read, nothing else is in memory."""
        return max(TOKENIZING_BYTES // 2, self.memory.budget.limit - machine.resident_bytes() - TOKENIZING_BYTES // 2)

    def baseline_and_peak_rss(self) -> tuple[int, int]:
        """Forecast the floor once the data is prepared, and the peak while it is."""
        shape = self.recipe.shape
        baseline_rss = self.baseline_rss()
        before = machine.resident_bytes()
        if self.tokenizer:
            return baseline_rss + LEFT_BY_TOKENIZING, before + TOKENIZING_BYTES
        tokenizer = 450 * min(shape.vocab, self.data_bytes // 20)
        return baseline_rss + LEFT_BY_TOKENIZING + tokenizer, before + training_bytes(shape.vocab, self.data_bytes)


def _fitted(tokenizer: Tokenizer | None, settings: Settings) -> Tokenizer | None:
    """For a run from scratch."""
    is_encoder = PRESETS[settings.model].is_encoder if settings.model else settings.objective == "masked"
    return with_encoder_tokens(tokenizer) if tokenizer and is_encoder else tokenizer


def _tokenizer(settings: Settings, earlier: RunFolder | None) -> Tokenizer | None:
    name = settings.tokenizer or "bpe"
    if earlier is None:
        return _fitted(given_tokenizer(name), settings)
    own = run_tokenizer(earlier)
    if name != (earlier.settings().tokenizer or "bpe") or (Path(name).is_absolute() and Path(name).exists()):
        other = _fitted(given_tokenizer(name), settings)
        if other is None or other.fingerprint != own.fingerprint:
            raise InputError(
                f"--tokenizer {name} is not the tokenizer that {earlier.path} was trained with.\n"
                "Leave it out or restore it; another tokenizer needs a run from scratch."
            )
    return own


def _precision(settings: Settings, recipe: Recipe, earlier: RunFolder | None) -> str:
    """`auto` depends on the hardware's features alone, and a run keeps what it meant at the start."""
    if settings.precision not in (None, "auto"):
        check_precision(str(settings.precision))
        return str(settings.precision)
    if earlier:
        record = earlier.record()
        before = earlier.settings()
        was_auto = (before.precision, before.ternary) == ("auto", recipe.ternary)
        if was_auto and still_suits(str(record.precision), str(record.kernel), record.device_name):
            return str(record.precision)
    return fastest_precision(ternary=recipe.ternary, tuning=recipe.is_tuning)


def _packs_by_default(settings: Settings, base: Base) -> bool:
    """Only where packing is faster and its quality has been measured, and where no flag asks for other arithmetic."""
    is_unspecified = not settings.base_bits and not settings.weight_bits and settings.precision in (None, "auto")
    is_float_decoder = base.config.generates and not base.config.is_packed
    return (
        bool(settings.lora)
        and is_unspecified
        and is_float_decoder
        and head_objective(settings) in (None, "causal")
        and is_native()
    )


def _with_dropout(settings: Settings, base: Base) -> Settings:
    """A run without the setting has none. A preference would be measured against a reference that has none either."""
    if not asks_for_dropout(base.config):
        if settings.dropout:
            raise InputError(f"--dropout has no effect, as the config of {base.name} asks for none.\nLeave it out.")
        return settings
    return settings if feedback_kind(settings) else settings.changed(dropout=True)


def _preset_in_time(settings: Settings, data_bytes: int) -> str:
    rate = product_rate(ARITHMETICS[fastest_precision(ternary=False)], patience=0.1)
    name = preset_for(data_bytes, _UTILISATION * rate * parse_duration(str(settings.time)))
    log.info("Choosing --model %s, for %s of data and %s.", name, format_size(data_bytes), settings.time)
    return name


def _check_processes(recipe: Recipe, count: int, *, is_new: bool) -> None:
    if recipe.batch < count:
        raise InputError(
            f"a batch of {recipe.batch} leaves some of the {count} processes idle.\nStart fewer, or raise --batch."
        )
    if recipe.weight_bits == 8 and count > 1:
        raise InputError("--weight-bits 8 is not implemented for several processes.\nStart one, or use 16.")
    if recipe.compression_config and count == 1 and is_new:
        name = "--sync-every" if recipe.sync_every else "--compression"
        raise InputError(f"{name} has no effect in one process.\nStart several with torchrun, or leave it out.")


def make_setup(given: Settings, folder: RunFolder | None, process_group: ProcessGroup | None = None) -> RunSetup:
    earlier = None
    if not (folder and folder.has_started) and (given.from_ or is_tuning(given)):
        given = with_dpo_for_pairs(given)
    settings = given
    if folder and folder.has_started:
        earlier = folder
        settings = continuing(given, folder)
    elif given.from_:
        earlier = RunFolder.existing(split_origin(given.from_)[0])
        if not earlier.has_started:
            raise InputError(f"{earlier.path} has not begun to train.\nBranch from a run that has a checkpoint.")
        settings = branching(given, earlier)
    if earlier:
        require_named_code(settings.reward, given.reward, str(earlier.path))
    check_consistent(settings)
    settings = settings.changed(**{n: tuple(map(pinned, v)) for n in ("data", "val") if (v := getattr(settings, n))})
    try:
        sources = find_sources(settings.data or (), folder.record().format if folder else formats.RUN)
    except InputError:
        if earlier is not folder or earlier is None or given.data:
            raise
        sources = None
    load_libraries([*(path for source in sources or () for path in source.paths), *(settings.val or ())])
    base = find_base(str(settings.model), earlier) if is_tuning(settings) else None
    tokenizer = base.tokenizer if base else _tokenizer(settings, earlier)
    teacher = find_teacher(settings, earlier, tokenizer)
    tokenizer = tokenizer or _fitted(teacher.tokenizer if teacher else None, settings)
    data_bytes = sum(source.size() for source in sources or ())
    trained = trained_model(base.config) if base else None
    size = tokenizer.size if tokenizer else None
    if (
        settings.time
        and not settings.model
        and settings.objective != "masked"
        and not any(getattr(settings, name) for name in SHAPE_SETTINGS)
    ):
        settings = settings.changed(model=_preset_in_time(settings, data_bytes))
    if base and not earlier and _packs_by_default(settings, base):
        settings = settings.changed(base_bits=8)
    if base and not earlier and settings.dropout is not False:
        settings = _with_dropout(settings, base)
    recipe = resolve_recipe(settings, data_bytes=data_bytes, tokenizer_size=size, base=trained)
    if not (earlier or is_written_by_a_run(settings)):
        recipe = with_default_momentum(recipe)
    check_kind(settings, recipe, trained)
    if recipe.feedback and not (base or earlier):
        raise InputError(
            f"--objective {recipe.feedback.kind} improves a trained model.\nName one with --model or --from."
        )
    labels = earlier.record().labels if earlier else ()
    if recipe.objective == "classify" and not labels:
        labels = ("", "")  # until the data is read
    config = recipe_config(recipe, base.config if base else None, labels)
    form = ModelShape(config.shape, config.eps, recipe.reshaping.first_factors)
    config = replace(config.with_shape(form), base_bits=recipe.base_bits)
    announce_reference()
    precision = _precision(settings, recipe, earlier)
    ramp = default(settings.ternary_ramp, 1) * recipe.blends
    world = World(0, process_group.size if process_group else 1)
    _check_processes(recipe, world.size, is_new=folder is not None and not earlier)
    job_config = JobConfig(
        recipe,
        config,
        precision,
        ramp,
        recipe.record_seq,
        recomputes=bool(settings.recompute),
        world=world,
    )
    if config.uses_transformers and world.size > 1 and job_config.job.model.balancing:
        raise InputError(
            "the routers' loss, which the model's config asks for, cannot be shared between processes.\n"
            "Start one process, or set output_router_logits to false."
        )
    if teacher:
        temperature = settings.teacher_temperature or 1.0
        weight = settings.teacher_weight or 0.5
        settings = settings.changed(teacher=teacher.name, teacher_temperature=temperature, teacher_weight=weight)
        job_config = replace(
            job_config, distilled_from=Teacher(teacher.config.for_seq(recipe.seq), temperature, weight)
        )
    keeps_time = not earlier and can_keep_time(settings, recipe)
    if keeps_time:
        settings = settings.changed(schedule="wsd", cooldown=_TIMED_COOLDOWN)
    memory = MemoryBudget.of(settings, process_group.neighbours if process_group else 1)
    rate = process_group.rate if process_group else math.inf
    setup = RunSetup(
        settings,
        job_config,
        earlier,
        sources,
        data_bytes,
        tokenizer,
        base,
        teacher,
        memory,
        rate,
        form,
        form,
        keeps_time=keeps_time,
    )
    step = split_origin(given.from_)[1] if given.from_ and earlier is not folder else None
    return setup.at(earlier.checkpoints.form(step)) if earlier else setup
