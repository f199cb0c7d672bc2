"""`plan`: a forecast without a run."""

import logging
import math
import tempfile
import uuid
from pathlib import Path

from shoestring.care.trackers import Tracker
from shoestring.data.readers import Reading, opens_with_a_conversation
from shoestring.engine.plan import Job
from shoestring.runs.files import existing_parent
from shoestring.runs.folder import RunFolder
from shoestring.settings.schedule import resolve_schedule
from shoestring.settings.schema import Settings
from shoestring.training.draft import Draft, make_draft
from shoestring.training.executing import executing
from shoestring.training.forecast import Forecast, make_forecast, measure_step
from shoestring.training.length import resolve_steps, with_length
from shoestring.training.observer import Observer
from shoestring.training.prepare import prepare_data, report_training_cuts

log = logging.getLogger(__name__)


def _with_data(draft: Draft, started: RunFolder | None) -> tuple[Draft, int]:
    """Return the samples in an epoch too. Plain text is not read, but estimated from its size."""
    settings, seq, reading = (
        draft.settings,
        draft.recipe.seq,
        Reading.of(draft.settings, labelled=draft.recipe.objective == "classify"),
    )
    if not any(
        opens_with_a_conversation(path, reading) for source in draft.sources or () for path in source.paths[:20]
    ):
        return draft, math.ceil(draft.data_bytes / (seq * (1 if settings.tokenizer == "bytes" else 3.5)))
    with tempfile.TemporaryDirectory(prefix="shoestring-") as cache:
        data = prepare_data(draft, started, Path(cache), Observer())
        report_training_cuts(data.dataset, seq)
        return draft.for_data(data.dataset, data.labels), data.dataset.prepare(0)


def _fits_in_ram(draft: Draft, job: Job, floor: int) -> bool:
    found = draft.room.fastest(job, floor, draft.settings.micro_batch)
    return bool(found and not found.plan(floor).on_disk)


def plan_training(given: Settings) -> Forecast:
    folder = RunFolder(Path(given.out or "run").expanduser())
    started = folder if given.out and folder.has_started else None
    with executing(given, started):
        Tracker(given.track)  # its library counts towards the floor
        draft = make_draft(given, started)
        floor, preparing = draft.floors()
        draft.for_all_phases(floor, preparing=preparing)
        draft, epoch = _with_data(draft, started)
        draft = draft.for_all_phases(floor)
        probe = existing_parent(folder.scratch(draft.settings).parent) / f".shoestring-{uuid.uuid4().hex}"
        steps = resolve_steps(draft, lambda _: epoch, lambda phase: measure_step(phase, floor, probe, 0.3))
        taken = min(steps, max(started.checkpoints.steps() if started else [], default=0))
        schedule = resolve_schedule(draft.settings, draft.recipe, steps)
        draft = with_length(draft, schedule, started)
        forecast = make_forecast(draft, schedule, floor, folder, taken, probe=probe, patience=0.7)
        if forecast.plan.on_disk and (choices := draft.choices_where(lambda job: _fits_in_ram(draft, job, floor))):
            log.info("It would need no disk with %s, which changes what is learned.", choices)
        return forecast
