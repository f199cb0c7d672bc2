"""All that can be settled without reading the data, so that an impossible job is refused in seconds."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from shoestring.care import mirror, trackers
from shoestring.data.readers import load_libraries
from shoestring.data.saved_tokenizers import given_tokenizer, run_tokenizer
from shoestring.data.sources import Source, find_sources, pinned
from shoestring.data.tokenizer import Tokenizer, training_bytes
from shoestring.engine import machine
from shoestring.engine.budget import Budget
from shoestring.engine.plan import Job
from shoestring.engine.planner import Candidate, fastest_within, least_room
from shoestring.engine.precision import fastest_precision, warn_if_emulated
from shoestring.engine.rates import product_rate
from shoestring.errors import InputError
from shoestring.kernels.arithmetic import ARITHMETICS
from shoestring.kernels.library import announce_twin, kernel
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.nn.activations import InputCodec, Int8Codec
from shoestring.runs.folder import RunFolder
from shoestring.settings.presets import preset_for
from shoestring.settings.recipe import (
    SHAPE_SETTINGS,
    Recipe,
    Trained,
    check_consistent,
    default,
    is_tuning,
    resolve_recipe,
)
from shoestring.settings.schema import Settings
from shoestring.settings.units import format_size, parse_duration
from shoestring.training.base import Base, find_base
from shoestring.training.inherit import branching, continuing, split_origin
from shoestring.training.leaner import leaner_choices

_TOKENIZING_BYTES, _LEFT_BY_TOKENIZING = 56_000_000, 18_000_000
_UTILISATION = 0.6  # of the rate of a large product, in a whole step
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    settings: Settings
    recipe: Recipe
    earlier: RunFolder | None  # the run that this one continues or branches from
    sources: list[Source] | None  # None if the data of a continued run is no longer where it was
    data_bytes: int
    tokenizer: Tokenizer | None  # None if it is still to be trained
    base: Base | None  # the model that is fine-tuned
    config: ModelConfig
    precision: str
    job: Job
    budget: Budget

    def for_samples(self, longest: int, mean: float) -> "Draft":
        """Conversations are mostly far shorter than `--seq`, so the plan need not allow for it."""
        return replace(self, job=replace(self.job, seq=longest, fill=mean / longest))

    def with_ramp(self, ramp: int | None) -> "Draft":
        if ramp is None:
            return self
        model = build_model(self.config, self.precision, ramp, self.recipe.weight_bits)
        return replace(self, job=replace(self.job, model=model))

    def choices_where(self, holds: Callable[[Job], bool]) -> str:
        """The flags of the leaner recipes whose jobs would do."""

        def job_of(recipe: Recipe) -> Job:
            job = _make_job(recipe, self.config, self.precision, ramp=recipe.blends)
            return replace(job, seq=self.job.seq, fill=self.job.fill)

        return leaner_choices(self.recipe, lambda recipe: holds(job_of(recipe)))

    def fit(self, floor: int, *, preparing: int = 0) -> Candidate:
        """The fastest way within the budget. `preparing` is the peak before training begins."""
        micro_batch = self.settings.micro_batch
        candidate = fastest_within(self.job, self.budget.limit - floor, micro_batch)
        if candidate is None or preparing > self.budget.limit:
            smaller = "lower --micro-batch" if (micro_batch or 1) > 1 else "train a smaller --model or --seq"
            room = self.budget.limit - floor
            choices = preparing <= self.budget.limit and self.choices_where(
                lambda job: least_room(job, micro_batch) <= room
            )
            smaller += f". It would also fit with {choices}" if choices else ""
            raise self.budget.refusal(max(preparing, floor + least_room(self.job, micro_batch)), smaller)
        return candidate

    def floor(self) -> int:
        """The process's own, with what the mirror and a tracker will take as they work."""
        helpers = mirror.MEMORY_BYTES * bool(self.settings.mirror) + trackers.MEMORY_BYTES.get(
            self.settings.track or "", 0
        )
        return machine.floor_bytes(self.recipe.shape.width) + helpers

    def floors(self) -> tuple[int, int]:
        """Forecast the floor once the data is prepared, and the peak while it is."""
        shape = self.recipe.shape
        floor, before = self.floor(), machine.resident_bytes()
        if self.tokenizer:
            return floor + _LEFT_BY_TOKENIZING, before + _TOKENIZING_BYTES
        tokenizer = 450 * min(shape.vocab, self.data_bytes // 20)
        return floor + _LEFT_BY_TOKENIZING + tokenizer, before + training_bytes(shape.vocab, self.data_bytes)


def _make_job(recipe: Recipe, config: ModelConfig, precision: str, ramp: int) -> Job:
    model = build_model(config, precision, ramp, recipe.weight_bits)
    inputs = Int8Codec(model.width) if recipe.activation_bits == 8 else InputCodec()
    return Job(model, recipe.updating, recipe.batch, recipe.seq, inputs=inputs, seed=recipe.seed)


def _tokenizer(settings: Settings, earlier: RunFolder | None) -> Tokenizer | None:
    name = settings.tokenizer or "bpe"
    if earlier is None:
        return given_tokenizer(name)
    own = run_tokenizer(earlier)
    if name != earlier.settings().tokenizer or (Path(name).is_absolute() and Path(name).exists()):
        other = given_tokenizer(name)
        if other is None or other.fingerprint != own.fingerprint:
            raise InputError(
                f"--tokenizer {name} is not the tokenizer that {earlier.path} was trained with.\n"
                "Leave it out or restore it; another tokenizer needs a run from scratch."
            )
    return own


def _precision(settings: Settings, recipe: Recipe, earlier: RunFolder | None) -> str:
    """`auto` depends on the hardware's features alone, and a run keeps what it meant at the start."""
    if settings.precision not in (None, "auto"):
        warn_if_emulated(str(settings.precision))
        return str(settings.precision)
    if earlier and earlier.record()["kernel"] == kernel():
        before = earlier.settings()
        if (before.precision, before.ternary) == ("auto", recipe.ternary):
            return str(earlier.record()["precision"])
    return fastest_precision(ternary=recipe.ternary)


def _preset_in_time(settings: Settings, data_bytes: int) -> str:
    rate = product_rate(ARITHMETICS[fastest_precision(ternary=False)], patience=0.1)
    name = preset_for(data_bytes, _UTILISATION * rate * parse_duration(str(settings.time)))
    log.info("Choosing --model %s, for %s of data and %s.", name, format_size(data_bytes), settings.time)
    return name


def make_draft(given: Settings, folder: RunFolder | None) -> Draft:
    earlier, settings = None, given
    if folder and folder.has_started:
        earlier, settings = folder, continuing(given, folder)
    elif given.from_:
        earlier = RunFolder.existing(split_origin(given.from_)[0])
        if not earlier.has_started:
            raise InputError(f"{earlier.path} has not begun to train.\nBranch from a run that has a checkpoint.")
        settings = branching(given, earlier)
    check_consistent(settings)
    settings = settings.changed(**{n: tuple(map(pinned, v)) for n in ("data", "val") if (v := getattr(settings, n))})
    try:
        sources = find_sources(settings.data or ())
    except InputError:
        if earlier is not folder or earlier is None or given.data:
            raise
        sources = None
    load_libraries([*(path for source in sources or () for path in source.paths), *(settings.val or ())])
    base = find_base(str(settings.model), earlier) if is_tuning(settings) else None
    tokenizer = base.tokenizer if base else _tokenizer(settings, earlier)
    data_bytes = sum(source.size() for source in sources or ())
    trained = Trained(base.config.shape, base.config.ternary, base.config.reach) if base else None
    size = tokenizer.size if tokenizer else None
    if settings.time and not settings.model and not any(getattr(settings, name) for name in SHAPE_SETTINGS):
        settings = settings.changed(model=_preset_in_time(settings, data_bytes))
    recipe = resolve_recipe(settings, data_bytes=data_bytes, tokenizer_size=size, base=trained)
    config = ModelConfig(recipe.shape, recipe.seq, recipe.ternary)
    if base:
        config = replace(base.config, ternary=recipe.ternary, lora=recipe.lora).for_seq(recipe.seq)
    announce_twin()
    precision = _precision(settings, recipe, earlier)
    job = _make_job(recipe, config, precision, ramp=default(settings.ternary_ramp, 1) * recipe.blends)
    job, budget = replace(job, recomputes=bool(settings.recompute)), Budget.of(settings.memory)
    return Draft(settings, recipe, earlier, sources, data_bytes, tokenizer, base, config, precision, job, budget)
