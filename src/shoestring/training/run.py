"""Opening a run: its data, its schedule, its plan and its starting state."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shoestring.data.batches import Sampler
from shoestring.data.corpus import Corpus
from shoestring.engine import machine
from shoestring.engine.step import Engine
from shoestring.runs.checkpoints import STATE, WEIGHTS, Checkpoint, Progress
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.store.store import Store
from shoestring.training.draft import Draft, make_draft
from shoestring.training.forecast import Forecast, make_forecast
from shoestring.training.inherit import split_origin, with_absolute_paths
from shoestring.training.length import settle_schedule
from shoestring.training.observer import Observer
from shoestring.training.prepare import open_corpus
from shoestring.training.record import record_start, resolved_settings
from shoestring.training.signals import StopRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    draft: Draft
    settings: Settings  # with every default filled in
    forecast: Forecast
    corpus: Corpus
    sampler: Sampler
    engine: Engine
    start: Progress


def _branch(draft: Draft, parent: RunFolder, corpus: Corpus, start: Progress) -> Progress:
    """Where a branch starts. It keeps the parent's optimizer state and place in the data, if they still apply."""
    before = parent.settings()
    if (parent.record()["data_fingerprint"], before.seq) != (corpus.fingerprint, draft.recipe.seq):
        start = replace(start, samples=0)
    if before.optimizer != draft.recipe.optimizer:
        log.info("The optimizer is another, so its state starts from zero.")
        start = replace(start, updates=0)
    if before.ternary != draft.recipe.ternary:
        log.warning("Switching --ternary on trained weights undoes much of what they have learned.")
    log.info("Branching from step %d of %s.", start.step, parent.path)
    return start


def _starting_point(draft: Draft, folder: RunFolder, corpus: Corpus) -> Checkpoint | None:
    """The checkpoint in this run's own folder from which it goes on. A branch first links its parent's there."""
    checkpoints = folder.checkpoints
    if draft.earlier and draft.settings.from_ and not folder.has_started:
        with draft.earlier.checkpoints.reading(split_origin(draft.settings.from_)[1]) as found:
            start = _branch(draft, draft.earlier, corpus, found.progress)
            folder.note(origin={"run": str(draft.earlier.path), "step": start.step, "tokens": start.tokens})
            return checkpoints.adopt(found, start, (WEIGHTS, STATE) if start.updates else (WEIGHTS,))
    if not checkpoints.steps():
        return None
    with checkpoints.reading() as found:
        return found


def _clear_leftovers(given: Settings, folder: RunFolder) -> None:
    if folder.has_started:
        shutil.rmtree(folder.scratch(folder.settings()), ignore_errors=True)
    else:
        shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)  # of a branch that was cut off as it began
        folder.note(origin={})
        folder.write_settings(with_absolute_paths(given))


@contextlib.contextmanager
def open_run(given: Settings, folder: RunFolder, observer: Observer, stop: StopRequest) -> Iterator[Run]:
    """The folder must be claimed. A run that has started is not changed until every check has passed."""
    with contextlib.ExitStack() as stack:
        remembered = folder.settings().threads if folder.has_started else None
        stack.enter_context(machine.computing(given.threads or remembered))
        _clear_leftovers(given, folder)
        draft = make_draft(given, folder)
        scratch = folder.scratch(draft.settings)
        floor, preparing = draft.floors()
        draft.fit(floor, preparing=preparing)  # only to refuse early
        corpus = open_corpus(draft, folder, observer)
        observer.progress("Checking", 0, 0)
        checkpoint = _starting_point(draft, folder, corpus)
        start = checkpoint.progress if checkpoint else Progress()
        schedule = settle_schedule(draft, folder, corpus, start)
        floor = machine.floor_bytes(draft.recipe.shape.width)
        forecast = make_forecast(draft, schedule, floor, folder, start.step, probe=scratch, patience=0.2)
        settings = resolved_settings(draft, folder, forecast)

        folder.checkpoints.clear_after(start.step)
        folder.metrics.drop_after(start.step)
        record_start(folder, settings, forecast, corpus)
        observer.started(forecast)

        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        store = stack.enter_context(contextlib.closing(Store(scratch)))
        for file in checkpoint.files(WEIGHTS, STATE) if checkpoint else ():
            store.adopt(file)
        engine = Engine(draft.job, store, forecast.plan, stop.check)
        if not checkpoint:
            engine.initialise(draft.recipe.seed)
        sampler = Sampler(corpus.shards, draft.recipe.seq, draft.recipe.seed)
        yield Run(folder, draft, settings, forecast, corpus, sampler, engine, start)
