"""All that can be settled without reading the data, so that an impossible job is refused in seconds."""

from dataclasses import dataclass
from pathlib import Path

from shoestring.data.sources import Source, find_sources
from shoestring.data.tokenizer import Tokenizer, given_tokenizer, training_bytes
from shoestring.engine import machine
from shoestring.engine.budget import Budget
from shoestring.engine.plan import Job
from shoestring.engine.planner import Candidate, fastest_within, least_room
from shoestring.errors import InputError
from shoestring.inference.saved import run_tokenizer
from shoestring.kernels.library import announce_twin, is_native, kernel
from shoestring.models.llama import LlamaConfig, build_llama
from shoestring.runs.folder import RunFolder
from shoestring.settings.recipe import Recipe, check_consistent, resolve_recipe
from shoestring.settings.schema import Settings
from shoestring.training.inherit import branching, continuing, split_origin

_TOKENIZING_BYTES, _LEFT_BY_TOKENIZING = 56_000_000, 18_000_000


@dataclass(frozen=True)
class Draft:
    settings: Settings
    recipe: Recipe
    earlier: RunFolder | None  # the run that this one continues or branches from
    sources: list[Source] | None  # None if the data of a continued run is no longer where it was
    data_bytes: int
    tokenizer: Tokenizer | None  # None if it is still to be trained
    precision: str
    job: Job
    budget: Budget

    @property
    def config(self) -> LlamaConfig:
        return LlamaConfig(self.recipe.shape, self.recipe.seq, self.recipe.ternary)

    def fit(self, floor: int, *, preparing: int = 0) -> Candidate:
        """The fastest way within the budget. `preparing` is the peak before training begins."""
        micro_batch = self.settings.micro_batch
        candidate = fastest_within(self.job, self.budget.limit - floor, micro_batch)
        if candidate is None or preparing > self.budget.limit:
            smaller = "lower --micro-batch" if (micro_batch or 1) > 1 else "train a smaller --model or --seq"
            raise self.budget.refusal(max(preparing, floor + least_room(self.job, micro_batch)), smaller)
        return candidate

    def floors(self) -> tuple[int, int]:
        """Forecast the floor once the data is prepared, and the peak while it is."""
        shape = self.recipe.shape
        floor, before = machine.floor_bytes(shape.width), machine.resident_bytes()
        if self.tokenizer:
            return floor + _LEFT_BY_TOKENIZING, before + _TOKENIZING_BYTES
        tokenizer = 450 * min(shape.vocab, self.data_bytes // 20)
        return floor + _LEFT_BY_TOKENIZING + tokenizer, before + training_bytes(shape.vocab, self.data_bytes)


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


def _precision(settings: Settings, earlier: RunFolder | None) -> str:
    """`auto` depends on the hardware's features alone, and a run keeps what it meant at the start."""
    if settings.precision in ("fp32", "int"):
        return str(settings.precision)
    if earlier and earlier.record()["kernel"] == kernel():
        before = earlier.settings()
        if (before.precision, before.ternary) == ("auto", settings.ternary):
            return str(earlier.record()["precision"])
    return "int" if settings.ternary and is_native() else "fp32"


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
    try:
        sources = find_sources(settings.data or ())
    except InputError:
        if earlier is not folder or earlier is None or given.data:
            raise
        sources = None
    tokenizer = _tokenizer(settings, earlier)
    data_bytes = sum(source.size() for source in sources or ())
    recipe = resolve_recipe(settings, data_bytes=data_bytes, tokenizer_size=tokenizer.size if tokenizer else None)
    announce_twin()
    precision = _precision(settings, earlier)
    model = build_llama(LlamaConfig(recipe.shape, recipe.seq, recipe.ternary), precision)
    job = Job(model, recipe.optimizer, recipe.batch, recipe.seq)
    return Draft(settings, recipe, earlier, sources, data_bytes, tokenizer, precision, job, Budget.of(settings.memory))
