"""Growth and changes of rank, as events between steps.

Each is decided from the log and the checkpoint of that step, and made from that checkpoint, which it leaves alone.
So a run that is killed before its next save makes the same change again.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.engine.step import Engine
from shoestring.errors import InputError
from shoestring.growth import growing, ranks
from shoestring.growth.factorizing import factorize
from shoestring.growth.ranks import RankReport, Review
from shoestring.growth.snapshot import Snapshot
from shoestring.kernels.device import CPU, using
from shoestring.runs.checkpoints import Progress
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.growth.reshaping import with_rank

if TYPE_CHECKING:
    from shoestring.training.run import Run

_PLATEAU = 0.01  # the loss has fallen by less than this share from one review to the next
_HARM = 0.01  # nats
_PROBED, _COMPARED = 64, 8  # tokens


@dataclass(frozen=True)
class Change:
    grown: ModelShape
    review: Review | None = None
    is_adaptive: bool = False


def _is_on_a_plateau(run: Run, step: int) -> bool:
    """Both intervals must lie after the last growth, which is the cooldown."""
    every = run.config.reshaping.interval
    since = max(step - 2 * every, run.setup.model_shape.grew_at)
    losses = [row["loss"] for row in run.folder.metrics.rows() if "loss" in row and since < row["step"] <= step]
    return len(losses) == 2 * every and statistics.fmean(losses[every:]) > (1 - _PLATEAU) * statistics.fmean(
        losses[:every]
    )


def change_due(run: Run, step: int) -> Change | None:
    """After that step. A growth takes the place of a review."""
    model_shape = run.setup.model_shape
    reshaping = run.config.reshaping
    if (grown := reshaping.scheduled_growth(model_shape, step)) != model_shape:
        return Change(grown)
    is_review = reshaping.is_review(step)
    adapts = is_review and step not in run.folder.record().declined
    waiting = [growth for growth in reshaping.growths if growth.after(1) is None]
    has_stalled = adapts and bool(waiting or reshaping.rank_schedule == "plateau") and _is_on_a_plateau(run, step)
    for growth in waiting if has_stalled else ():
        if (grown := reshaping.grown(model_shape, growth, step)) != model_shape:
            return Change(grown, is_adaptive=True)
    if model_shape.factors is None:
        return None
    rank = reshaping.scheduled_rank(model_shape, step) if is_review else model_shape.factors.rank
    if has_stalled and reshaping.rank_schedule == "plateau":
        rank = max(rank, min(2 * rank, reshaping.final_rank))
    review = Review(
        with_rank(model_shape.factors, rank),
        refactors=bool(step and reshaping.refactor_every and step % reshaping.refactor_every == 0),
        sleeps=is_review and reshaping.elastic,
        flat_up_to=reshaping.final_rank * (adapts and reshaping.rank_schedule == "spectrum"),
    )
    is_adaptive = adapts and reshaping.rank_schedule in ("plateau", "spectrum")
    return None if review == Review(model_shape.factors) else Change(model_shape, review, is_adaptive)


def _logits(engine: Engine, batch: Batch) -> Tensor:
    ids_S = batch[0].ids_S[:_PROBED]
    return engine.logits(Batch([Sample(ids_S, np.where(np.arange(len(ids_S))[::-1] < _COMPARED, 0, IGNORED))]))


def _reshape(snapshot: Snapshot, run: Run, change: Change, step: int) -> tuple[ModelShape, RankReport]:
    setup = run.setup
    old = run.setup.model_shape
    new = change.grown
    check = run.engine_factory.stop.check
    if change.review:
        report = ranks.review(snapshot, setup.job, change.review, step, check)
        factors = change.review.target
        sides = {each.matrix.spec.name: each.matrix.spec.shape for each in setup.job.model.factored}
        if any(factors.rank_of(name, sides[name]) != rank for name, rank in report.ranks.items()):
            factors = replace(factors, ranks=tuple(report.ranks.items()))
        return replace(old, factors=factors, grew_at=step if report.made + report.revived else old.grew_at), report
    if new.shape != old.shape:
        larger = setup.with_shape(new if old.factors else replace(new, factors=None))
        growing.grow(snapshot, setup.job, larger.job, (old.shape, new.shape), step, check)
    if new.factors and not old.factors:
        factorize(snapshot, setup.with_shape(new), run.folder, step, check)
    return new, RankReport()


def _made(run: Run, change: Change, progress: Progress) -> tuple[Run, RankReport]:
    if not change.review:
        run.setup.with_shape(change.grown).fit(run.baseline_rss, factorizes=not run.setup.model_shape.factors)
    with run.folder.checkpoints.reading(progress.step) as checkpoint, using(CPU):
        snapshot = run.engine_factory.snapshot(run.setup.job_spec, checkpoint, {})
        model_shape, report = _reshape(snapshot, run, change, progress.step)
    if model_shape != run.setup.model_shape or (change.review and change.review.refactors):
        snapshot.drop_residuals()
    setup = run.setup.with_shape(model_shape)
    engine = run.engine_factory.engine(setup.job_spec, setup.plan(run.baseline_rss), snapshot, progress.loss_scale)
    return replace(run, setup=setup, engine=engine), report


def _account(change: Change, model_shape: ModelShape, report: RankReport) -> str:
    counts: Mapping[str, int] = {
        "new": report.made,
        "revived": report.revived,
        "put to sleep": report.slept,
        "dropped": report.dropped,
    }
    directions = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    parts = [
        (f"now {model_shape}" if directions or not change.review else ""),
        directions and f"directions: {directions}",
    ]
    return "; ".join(filter(None, [*parts, ("refactorized" if change.review and change.review.refactors else "")]))


def reshaped(run: Run, change: Change, progress: Progress, note: Callable[[int, str, str], None]) -> Run:
    """The step must have been saved. The run's engine is then no longer of use."""
    step = progress.step
    config = run.config
    batch = run.data.dataset.batch(progress.samples, config.batch, config.seed)
    logits = _logits(run.engine, batch)
    nats = run.engine.loss(batch, step=step) if change.review and change.review.sleeps else 0.0
    while True:
        try:
            new, report = _made(run, change, progress)
        except InputError as refusal:
            if not change.is_adaptive:
                raise
            run.folder.note(declined=[*run.folder.record().declined, step])
            note(step, "declined", f"there is no room to grow: {str(refusal).splitlines()[0]}")
            change = change_due(run, step) or Change(run.setup.model_shape)
            continue
        harm = (new.engine.loss(batch, step=step) - nats) / len(batch.targets) if report.slept else 0.0
        if not (change.review and harm > _HARM):
            break
        note(step, "undone", f"without {report.slept:,} directions the loss rose by {harm:.3f}, so they stay")
        change = replace(change, review=replace(change.review, sleeps=False))
    account = _account(change, new.setup.model_shape, report)
    if account and (change.review or change.grown != run.setup.model_shape):
        moved = float((_logits(new.engine, batch) - logits).abs().max())
        parameters = f"{new.setup.job.model.parameters:,} parameters"
        note(step, "rank" if change.review else "growth", f"{account}; {parameters}; the logits moved by {moved:.1e}")
    return new
