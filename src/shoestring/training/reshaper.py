"""Growth and changes of rank, as events between steps.

Each is decided from the log and the checkpoint of that step, and made from that checkpoint, which it leaves alone.
So a run that is killed before its next save makes the same change again.
"""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from shoestring.data.sampling.batches import IGNORED, Batch, Sample
from shoestring.engine.step import Engine
from shoestring.errors import InputError
from shoestring.growth import growing, ranks
from shoestring.growth.ranks import RankReport, Review
from shoestring.growth.snapshot import Snapshot
from shoestring.kernels.device import CPU, using
from shoestring.runs.checkpoints import Progress
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.growth.reshaping import with_rank
from shoestring.training.engine_factory import checkpoint_sources
from shoestring.training.factorizing import factorize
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
    every = run.recipe.reshaping.interval
    since = max(step - 2 * every, run.form.grew_at)
    losses = [row["loss"] for row in run.folder.metrics.rows() if "loss" in row and since < row["step"] <= step]
    return len(losses) == 2 * every and statistics.fmean(losses[every:]) > (1 - _PLATEAU) * statistics.fmean(
        losses[:every]
    )


def change_due(run: Run, step: int) -> Change | None:
    """After that step. A growth takes the place of a review."""
    form = run.form
    reshaping = run.recipe.reshaping
    if (grown := reshaping.scheduled_growth(form, step)) != form:
        return Change(grown)
    is_review = reshaping.is_review(step)
    adapts = is_review and step not in run.folder.record().declined
    waiting = [growth for growth in reshaping.growths if growth.after(1) is None]
    has_stalled = adapts and bool(waiting or reshaping.rank_schedule == "plateau") and _is_on_a_plateau(run, step)
    for growth in waiting if has_stalled else ():
        if (grown := reshaping.grown(form, growth, step)) != form:
            return Change(grown, is_adaptive=True)
    if form.factors is None:
        return None
    rank = reshaping.scheduled_rank(form, step) if is_review else form.factors.rank
    if has_stalled and reshaping.rank_schedule == "plateau":
        rank = max(rank, min(2 * rank, reshaping.final_rank))
    review = Review(
        with_rank(form.factors, rank),
        refactors=bool(step and reshaping.refactor_every and step % reshaping.refactor_every == 0),
        sleeps=is_review and reshaping.elastic,
        flat_up_to=reshaping.final_rank * (adapts and reshaping.rank_schedule == "spectrum"),
    )
    is_adaptive = adapts and reshaping.rank_schedule in ("plateau", "spectrum")
    return None if review == Review(form.factors) else Change(form, review, is_adaptive)


def _logits(engine: Engine, batch: Batch) -> Tensor:
    ids_S = batch[0].ids_S[:_PROBED]
    return engine.logits(Batch([Sample(ids_S, np.where(np.arange(len(ids_S))[::-1] < _COMPARED, 0, IGNORED))]))


def _reshape(snapshot: Snapshot, run: Run, change: Change, step: int) -> tuple[ModelShape, RankReport]:
    setup = run.setup
    old = run.form
    new = change.grown
    check = run.engine_factory.stop.check
    if change.review:
        stats = ranks.review(snapshot, setup.job, change.review, step, check)
        factors = change.review.target
        sides = {each.matrix.spec.name: each.matrix.spec.shape for each in setup.job.model.factored}
        if any(factors.rank_of(name, sides[name]) != rank for name, rank in stats.ranks.items()):
            factors = replace(factors, ranks=tuple(stats.ranks.items()))
        return replace(old, factors=factors, grew_at=step if stats.made + stats.revived else old.grew_at), stats
    if new.shape != old.shape:
        larger = setup.with_shape(new if old.factors else replace(new, factors=None))
        growing.grow(snapshot, setup.job, larger.job, (old.shape, new.shape), step, check)
    if new.factors and not old.factors:
        factorize(snapshot, setup.with_shape(new), run.folder, step, check)
    return new, RankReport()


def _made(run: Run, change: Change, progress: Progress) -> tuple[Run, RankReport]:
    if not change.review:
        run.setup.with_shape(change.grown).fit(run.baseline_rss, factorizes=not run.form.factors)
    with run.folder.checkpoints.reading(progress.step) as checkpoint, using(CPU):
        snapshot = run.engine_factory.snapshot(checkpoint_sources(checkpoint, run.setup.job_config))
        form, stats = _reshape(snapshot, run, change, progress.step)
    if form != run.form or (change.review and change.review.refactors):
        snapshot.drop_residuals()
    setup = run.setup.with_shape(form)
    engine = run.engine_factory.engine(
        setup.job_config, setup.fit(run.baseline_rss).plan(run.baseline_rss), snapshot, progress.loss_scale
    )
    return replace(run, setup=setup, engine=engine), stats


def _account(change: Change, form: ModelShape, stats: RankReport) -> str:
    counts: Mapping[str, int] = {
        "new": stats.made,
        "revived": stats.revived,
        "put to sleep": stats.slept,
        "dropped": stats.dropped,
    }
    directions = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    parts = [(f"now {form}" if directions or not change.review else ""), directions and f"directions: {directions}"]
    return "; ".join(filter(None, [*parts, ("refactorized" if change.review and change.review.refactors else "")]))


def reshaped(run: Run, change: Change, progress: Progress, note: Callable[[int, str, str], None]) -> Run:
    """The step must have been saved. The run's engine is then no longer of use."""
    step = progress.step
    recipe = run.recipe
    batch = run.data.dataset.batch(progress.samples, recipe.batch, recipe.seed)
    logits = _logits(run.engine, batch)
    nats = run.engine.loss(batch, step=step) if change.review and change.review.sleeps else 0.0
    while True:
        try:
            new, stats = _made(run, change, progress)
        except InputError as refusal:
            if not change.is_adaptive:
                raise
            run.folder.note(declined=[*run.folder.record().declined, step])
            note(step, "declined", f"there is no room to grow: {str(refusal).splitlines()[0]}")
            change = change_due(run, step) or Change(run.form)
            continue
        harm = (new.engine.loss(batch, step=step) - nats) / len(batch.targets) if stats.slept else 0.0
        if not (change.review and harm > _HARM):
            break
        note(step, "undone", f"without {stats.slept:,} directions the loss rose by {harm:.3f}, so they stay")
        change = replace(change, review=replace(change.review, sleeps=False))
    account = _account(change, new.setup.form, stats)
    if account and (change.review or change.grown != run.form):
        moved = float((_logits(new.engine, batch) - logits).abs().max())
        parameters = f"{new.setup.job.model.parameters:,} parameters"
        note(step, "rank" if change.review else "growth", f"{account}; {parameters}; the logits moved by {moved:.1e}")
    return new
