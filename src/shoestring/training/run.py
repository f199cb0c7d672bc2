"""Opening a run: its data, its schedule, its plan and its starting state."""

import contextlib
import functools
import logging
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from shoestring.data.batches import Sampler
from shoestring.data.corpus import Corpus, Texts, cached_bpe
from shoestring.data.sources import find_sources
from shoestring.data.survey import Survey
from shoestring.engine import machine
from shoestring.engine.step import Engine
from shoestring.errors import InputError
from shoestring.runs.checkpoints import STATE, WEIGHTS, Checkpoint, Progress
from shoestring.runs.files import write_text
from shoestring.runs.folder import RunFolder
from shoestring.settings.randomness import derive_seed
from shoestring.settings.recipe import Schedule, default, resolve_schedule
from shoestring.settings.schema import Settings
from shoestring.settings.units import counted
from shoestring.store.store import Store
from shoestring.training.draft import Draft, make_draft
from shoestring.training.forecast import DEFAULT_SAVE_EVERY, Forecast, make_forecast
from shoestring.training.inherit import refuse_change, split_origin, with_absolute_paths
from shoestring.training.length import resolve_steps
from shoestring.training.observer import Observer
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
    scratch: Path
    start: Progress


def scratch_folder(settings: Settings, out: Path) -> Path:
    if settings.scratch is None:
        return out / "scratch"
    return Path(settings.scratch).expanduser() / f"shoestring-{derive_seed(out.resolve()):016x}"


def _open_corpus(draft: Draft, folder: RunFolder, observer: Observer) -> Corpus:
    settings, known = draft.settings, folder.record().get("data_fingerprint") if folder.has_started else None
    cache = Path(settings.cache).expanduser() if settings.cache else folder.cache

    @functools.cache
    def texts() -> Texts:
        if draft.sources is None:
            raise InputError(
                f"the run's data is no longer at {', '.join(settings.data or ())}.\n"
                f"Say where it is now: shoestring train DATA --out {folder.path}"
            )
        val = Survey(find_sources(settings.val), hold_out=False, progress=observer.progress) if settings.val else None
        return Texts(Survey(draft.sources, hold_out=val is None, progress=observer.progress), val)

    if draft.sources is None:
        log.info("The run's data is no longer where it was; going on with its cached tokens.")
    elif known and texts().fingerprint != known:
        raise refuse_change(folder, ["DATA or --val: the text is not what the run began with"])
    tokenizer = draft.tokenizer or cached_bpe(cache, texts(), draft.recipe.shape.vocab, observer.progress)
    corpus = Corpus(cache, known or texts().fingerprint, tokenizer, texts, observer.progress)
    if (count := corpus.shards[0].count) <= draft.recipe.seq:
        raise InputError(
            f"the data gives {counted(count, 'token')} to train on, and one sequence takes {draft.recipe.seq + 1}.\n"
            "Give more text, or a smaller --seq."
        )
    return corpus


def _branch(draft: Draft, folder: RunFolder, corpus: Corpus, parent: Checkpoint) -> Progress:
    """Where a branch starts. It keeps the parent's optimizer state and place in the data, if they still apply."""
    assert draft.earlier is not None
    before, start = draft.earlier.settings(), parent.progress
    if (draft.earlier.record()["data_fingerprint"], before.seq) != (corpus.fingerprint, draft.recipe.seq):
        start = replace(start, samples=0)
    if before.optimizer != draft.recipe.optimizer:
        log.info("The optimizer is another, so its state starts from zero.")
        start = replace(start, updates=0)
    if before.ternary != draft.recipe.ternary:
        log.warning("Switching --ternary on trained weights undoes much of what they have learned.")
    log.info("Branching from step %d of %s.", start.step, draft.earlier.path)
    return start


def _schedule(draft: Draft, folder: RunFolder, corpus: Corpus, start: Progress) -> Schedule:
    recipe = draft.recipe

    def windows(wanted: float) -> int:
        corpus.prepare(wanted, recipe.seq)
        return corpus.windows(recipe.seq)

    steps = resolve_steps(draft.settings, recipe, windows)
    schedule = resolve_schedule(draft.settings, recipe, steps)
    if folder.has_started and steps != (planned := default(folder.settings().steps, 0)):
        if steps < planned or folder.record()["state"] != "finished":
            raise refuse_change(folder, [f"--steps: the run has {planned}, and you asked for {steps}"])
        log.warning(
            "Extending the run from %d to %d steps. The schedule is stretched over them all, so the learning "
            "rate goes from %.2g to %.2g, and the result will differ from a run that was this long from the start.",
            planned,
            steps,
            resolve_schedule(draft.settings, recipe, planned).lr_at(planned),
            schedule.lr_at(planned + 1),
        )
    if not folder.has_started and steps <= start.step:
        raise InputError(
            f"a branch counts on from step {start.step}, and this one would end at step {steps}.\n"
            f"Give its last step: --steps {start.step + steps} trains {steps} more."
        )
    if default(draft.settings.stop_at, 0) > steps:
        raise InputError(f"--stop-at {draft.settings.stop_at} is past the last step, {steps}.\nLeave it out.")
    samples = start.samples + (steps - start.step) * recipe.batch
    if (epochs := samples / windows(samples)) > 10 and not folder.has_started and not draft.settings.epochs:
        log.warning("The run passes over its data %.0f times, and may learn it by heart.", epochs)
    return schedule


def _resolved(draft: Draft, forecast: Forecast) -> Settings:
    settings, recipe, steps = draft.settings, draft.recipe, forecast.schedule.steps
    eval_every = default(settings.eval_every, min(max(steps // 10, 10), 1000))
    # A forward pass costs a third of a step, so this is a fifteenth of the time.
    eval_tokens = min(max(1, min(eval_every, steps) // 5) * recipe.batch * recipe.seq, 2**18)
    return with_absolute_paths(settings).changed(
        **recipe.as_settings(),
        **forecast.schedule.as_settings(),
        tokenizer=with_absolute_paths(settings).tokenizer or "bpe",
        micro_batch=forecast.plan.micro_batch,
        precision=settings.precision or "auto",
        eval_every=eval_every,
        eval_tokens=default(settings.eval_tokens, eval_tokens) if eval_every else None,
        save_every=default(settings.save_every, DEFAULT_SAVE_EVERY),
    )


def _record(folder: RunFolder, settings: Settings, forecast: Forecast, corpus: Corpus) -> None:
    before, plan = folder.record(), forecast.plan
    now = {"kernel": forecast.kernel, "threads": torch.get_num_threads(), "precision": forecast.precision}
    now["micro_batch"] = plan.micro_batch
    if changed := [name for name in now if folder.has_started and before[name] != now[name]]:
        log.info("With another %s, the result equals an unbroken run's only up to rounding.", " and ".join(changed))
    if not folder.has_started:
        write_text(folder.tokenizer, corpus.tokenizer.json)
    folder.write_settings(settings)
    folder.note(
        state="running",
        reason=None,
        **now,
        versions={name: version(name) for name in ("shoestring", "torch", "tokenizers")}
        | {"python": platform.python_version()},
        hardware={
            "system": platform.platform(),
            "cores": psutil.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        plan={
            "budget_bytes": forecast.budget_bytes,
            "peak_bytes": forecast.peak_bytes,
            "scratch_bytes": plan.scratch_bytes,
            "recomputed_stages": plan.replayed,
            "keep": forecast.keep,
        },
        data_fingerprint=corpus.fingerprint,
        tokenizer_fingerprint=corpus.tokenizer.fingerprint,
        end_token=corpus.tokenizer.end,
    )


@contextlib.contextmanager
def open_run(given: Settings, folder: RunFolder, observer: Observer, stop: StopRequest) -> Iterator[Run]:
    """The folder must be claimed. A run that has started is not touched until every check has passed."""
    with contextlib.ExitStack() as stack:
        remembered = folder.settings().threads if folder.has_started else None
        stack.enter_context(machine.computing(given.threads or remembered))
        draft = make_draft(given, folder)
        is_branch = draft.earlier not in (None, folder)
        if not folder.has_started:
            shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)  # of a branch that was cut off as it began
            folder.write_settings(with_absolute_paths(given))
        elif folder.settings().scratch != draft.settings.scratch:
            shutil.rmtree(scratch_folder(folder.settings(), folder.path), ignore_errors=True)
        scratch = scratch_folder(draft.settings, folder.path)
        shutil.rmtree(scratch, ignore_errors=True)
        floor, preparing = draft.floors()
        draft.fit(floor, preparing=preparing)
        corpus = _open_corpus(draft, folder, observer)

        with contextlib.ExitStack() as reading:
            checkpoint, start = None, Progress()
            if draft.earlier and (is_branch or folder.checkpoints.steps()):
                observer.progress("Checking the checkpoint", 0, 0)
                step = split_origin(given.from_)[1] if is_branch and given.from_ else None
                checkpoint = reading.enter_context(draft.earlier.checkpoints.reading(step))
                start = _branch(draft, folder, corpus, checkpoint) if is_branch else checkpoint.progress
            schedule = _schedule(draft, folder, corpus, start)
            floor = machine.floor_bytes()
            forecast = make_forecast(
                draft,
                schedule,
                draft.fit(floor),
                floor=floor,
                before=0,
                out=folder.path,
                scratch=scratch,
                first_step=start.step,
                saved=len(folder.checkpoints.steps()),
            )
            settings = _resolved(draft, forecast)
            folder.checkpoints.clear_after(start.step)
            if is_branch and checkpoint and draft.earlier:
                folder.checkpoints.adopt(checkpoint, start, (WEIGHTS, STATE) if start.updates else (WEIGHTS,))
                folder.note(origin={"step": start.step, "tokens": start.tokens})
                settings = settings.changed(from_=f"{draft.earlier.path}@{start.step}")
        folder.metrics.drop_after(start.step)
        _record(folder, settings, forecast, corpus)
        observer.started(forecast)

        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        store = stack.enter_context(contextlib.closing(Store(scratch)))
        for file in folder.checkpoints.path(start.step).glob("*.safetensors") if checkpoint else ():
            if checkpoint and file.name in checkpoint.checksums:
                store.adopt(file)
        engine = Engine(draft.job, store, forecast.plan, stop.check)
        if not checkpoint:
            engine.initialise(draft.recipe.seed)
        sampler = Sampler(corpus.shards, draft.recipe.seq, draft.recipe.seed)
        yield Run(folder, draft, settings, forecast, corpus, sampler, engine, scratch, start)
