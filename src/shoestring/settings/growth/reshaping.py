"""The part of a recipe that factorizes a model or changes its form: what is allowed, and what is due when."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shoestring.errors import InputError
from shoestring.settings.declaration import flag
from shoestring.settings.growth.events import Growth, parse_growth
from shoestring.settings.growth.model_shape import Factors, ModelShape
from shoestring.settings.presets import Shape
from shoestring.settings.schema import RankSchedule, Settings

_NEED_FACTORS = ("sparse", "rank_schedule", "final_rank", "refactor_every", "elastic")
_MIGRATING = ("adamw", "muon", "adam-mini")  # their state lies as the weights do
_PLANNED = ("linear", "cosine", "doubling")


@dataclass(frozen=True)
class Reshaping:
    factors: Factors | None = None  # as they begin: at the start, or at the growth that names a rank
    growths: tuple[Growth, ...] = ()
    rank_schedule: RankSchedule = "constant"
    final_rank: int = 0
    review_every: int = 0
    refactor_every: int = 0
    elastic: bool = False
    span: int = 0  # the steps that the run began with; 0 until they are known

    @property
    def first_factors(self) -> Factors | None:
        return None if any(growth.rank for growth in self.growths) else self.factors

    @property
    def reviews(self) -> bool:
        waits = any(growth.after(1) is None for growth in self.growths)
        return self.elastic or self.rank_schedule != "constant" or waits

    @property
    def is_static(self) -> bool:
        return not (self.growths or self.reviews or self.refactor_every)

    @property
    def interval(self) -> int:
        return self.review_every or max(1, self.span // 10)

    def over(self, span: int) -> "Reshaping":
        return replace(self, span=span)

    def is_review(self, step: int) -> bool:
        return self.reviews and step > 0 and step % self.interval == 0

    def grown(self, model_shape: ModelShape, growth: Growth, step: int) -> ModelShape:
        new = model_shape.larger(growth)
        if growth.rank and not model_shape.factors:
            new = replace(new, factors=self.factors, factored_at=step)
        return model_shape if new == model_shape else replace(new, grew_at=step)

    def scheduled_growth(self, model_shape: ModelShape, step: int) -> ModelShape:
        """The form after every growth that is due by then, whether or not it has been through some already."""
        for growth in self.growths:
            if (growth.after(self.span) or math.inf) <= step:
                model_shape = self.grown(model_shape, growth, step)
        return model_shape

    def scheduled_rank(self, model_shape: ModelShape, step: int) -> int:
        """The final rank is reached halfway from where factors begin to the end of the run."""
        assert model_shape.factors
        if self.factors is None or self.rank_schedule not in _PLANNED:
            return model_shape.factors.rank
        first = self.factors.rank
        final = self.final_rank
        done = min(1.0, 2 * (step - model_shape.factored_at) / max(1, self.span - model_shape.factored_at))
        if self.rank_schedule == "doubling":
            return min(final, first << int(done * math.ceil(math.log2(final / first))))
        share = done if self.rank_schedule == "linear" else (1 - math.cos(math.pi * done)) / 2
        return round(first + share * (final - first))

    def phases(self, model_shape: ModelShape, start: int, steps: int) -> Iterator[tuple[int, ModelShape]]:
        """Each scheduled form, with the step after which it begins. Adaptive changes cannot be foreseen."""
        yield start, model_shape
        due = {max(start, step) for growth in self.growths if (step := growth.after(self.span))}
        reviews = range(self.interval, steps, self.interval) if self.rank_schedule in _PLANNED else ()
        for step in sorted(step for step in due.union(reviews) if start <= step < steps):
            new = self.scheduled_growth(model_shape, step)
            if new == model_shape and model_shape.factors and self.is_review(step):
                new = replace(
                    model_shape, factors=with_rank(model_shape.factors, self.scheduled_rank(model_shape, step))
                )
            if new != model_shape:
                yield step, (model_shape := new)

    def extremes(self, model_shape: ModelShape) -> list[ModelShape]:
        """No scheduled form is larger than all of these, however long the run."""
        model_shapes = [model_shape]
        for growth in (growth for growth in self.growths if growth.after(1)):
            larger = replace(model_shapes[-1].larger(growth), factors=model_shapes[-1].factors)
            model_shapes += [larger, self.grown(larger, growth, 0)]
        if self.rank_schedule in _PLANNED:
            model_shapes = [
                replace(each, factors=each.factors and with_rank(each.factors, max(self.final_rank, each.factors.rank)))
                for each in model_shapes
            ]
        return list(dict.fromkeys(model_shapes))

    def check_times(self, steps: int) -> None:
        times = [(step, growth.text) for growth in self.growths if (step := growth.after(self.span))]
        if late := [text for step, text in times if step >= steps]:
            raise InputError(f"--grow {late[0]!r} comes too late for a run of {steps} steps.\nMake it earlier.")
        if [step for step, _ in times] != sorted(step for step, _ in times):
            raise InputError("the --grow events are not in the order of their steps.\nGive the earliest first.")
        for name in ("review_every", "refactor_every"):
            if getattr(self, name) >= steps:
                raise InputError(f"{flag(name)} has no effect in a run of {steps} steps.\nLower it.")


def with_rank(factors: Factors, rank: int) -> Factors:
    """Matrices with a rank of their own move by as much."""
    ranks = tuple((name, max(1, own + rank - factors.rank)) for name, own in factors.ranks)
    return replace(factors, rank=rank, ranks=ranks)


def _refuse_unless(holds: object, cause: str, fix: str = "Leave one of them out.") -> None:
    if not holds:
        raise InputError(f"{cause}.\n{fix}")


def _check_growths(settings: Settings, growths: tuple[Growth, ...], shape: Shape) -> None:
    waiting = [growth.after(1) is None for growth in growths]
    _refuse_unless(waiting == sorted(waiting), "a --grow with a time follows one on a plateau", "Give it first.")
    ranks = bool(settings.factor_rank) + sum(bool(growth.rank) for growth in growths)
    _refuse_unless(ranks < 2, "a rank in --grow switches dense matrices to factors, once", "Use --rank-schedule.")
    model_shape = ModelShape(shape, 1.0)
    has_sparse = bool(settings.sparse and settings.factor_rank)
    for growth in growths:
        old = model_shape.shape
        where = f"--grow {growth.text!r}"
        unit = shape.width // shape.kv_heads
        for name in ("width", "layers", "ff"):
            size = getattr(growth, name)
            _refuse_unless(
                not 0 < size < getattr(old, name), f"{where} would lower {name} from {getattr(old, name)}", "Raise it."
            )
        _refuse_unless(
            growth.width % unit == 0,
            f"{where} cannot be reached by adding whole heads in their groups",
            f"Make the width a multiple of {unit}.",
        )
        model_shape = model_shape.larger(growth)
        _refuse_unless(model_shape.shape != old or growth.rank, f"{where} would change nothing", "Give a larger size.")
        if (model_shape.shape.width, model_shape.shape.ff) != (old.width, old.ff):
            only = "Grow only in layers."
            _refuse_unless(not settings.ternary, f"{where} would change the scale of every ternary matrix", only)
            _refuse_unless(not has_sparse, f"{where} would move the entries of --sparse", only)
        has_sparse |= bool(settings.sparse and growth.rank)


def reshaping_of(settings: Settings) -> Reshaping:
    growths = tuple(map(parse_growth, settings.grow or ()))
    rank = settings.factor_rank or max((growth.rank for growth in growths), default=0)
    has_rank_schedule = settings.rank_schedule not in (None, "constant")
    return Reshaping(
        Factors(rank, settings.sparse or 0.0, settings.seed or 0) if rank else None,
        growths,
        settings.rank_schedule or "constant",
        (settings.final_rank or 4 * rank) if has_rank_schedule else 0,
        settings.review_every or 0,
        settings.refactor_every or 0,
        bool(settings.elastic),
    )


def check_reshaping(settings: Settings, shape: Shape) -> None:
    reshaping = reshaping_of(settings)
    rank = reshaping.factors.rank if reshaping.factors else 0
    final = reshaping.final_rank
    for name in _NEED_FACTORS:
        _refuse_unless(
            rank or not getattr(settings, name),
            f"{flag(name)} has no effect without factors",
            "Add --factor-rank, or leave it out.",
        )
    _refuse_unless(not (rank and settings.ternary), "factors cannot be ternary")
    _refuse_unless(not (rank and settings.lora), "--lora adapts frozen matrices, and --factor-rank replaces them")
    _refuse_unless(
        not (settings.grow and settings.is_tuning),
        "--grow cannot change a published model",
        "Grow a run of your own with --from.",
    )
    _check_growths(settings, reshaping.growths, shape)
    _refuse_unless(final or not settings.final_rank, "--final-rank has no effect without a --rank-schedule", "Add one.")
    _refuse_unless(
        not final or final > rank or (final < rank and settings.rank_schedule in ("linear", "cosine")),
        f"--rank-schedule {settings.rank_schedule} cannot lead from rank {rank} to {final}",
        "Raise --final-rank.",
    )
    _refuse_unless(
        reshaping.reviews or not settings.review_every,
        "--review-every has no effect without a --rank-schedule, --elastic or a --grow on a plateau",
        "Leave it out.",
    )
    _refuse_unless(
        reshaping.is_static or settings.optimizer in _MIGRATING,
        f"the projected state of {settings.optimizer} cannot be carried through a growth or a change of factors",
        f"Use --optimizer {', '.join(_MIGRATING)}.",
    )
