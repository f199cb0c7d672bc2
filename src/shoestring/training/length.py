"""How many steps a run takes, and on what schedule."""

import logging
import math
from collections.abc import Callable

from shoestring.data.corpus import Corpus
from shoestring.errors import InputError
from shoestring.runs.checkpoints import Progress
from shoestring.runs.folder import RunFolder
from shoestring.settings.recipe import Recipe, Schedule, default, resolve_schedule
from shoestring.settings.schema import Settings
from shoestring.training.draft import Draft
from shoestring.training.inherit import refuse_change

log = logging.getLogger(__name__)
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. 2022
_EPOCHS = 4  # up to here, repeated data is nearly as good as new (Muennighoff et al. 2023)
_FEWEST_STEPS = 100


def resolve_steps(settings: Settings, recipe: Recipe, windows: Callable[[float], int]) -> int:
    """`windows(wanted)` counts the sequences in an epoch; exactly, if there are at most `wanted`."""
    if settings.steps:
        return settings.steps
    if settings.tokens:
        return math.ceil(settings.tokens / (recipe.batch * recipe.seq))
    if settings.epochs:
        return math.ceil(settings.epochs * windows(math.inf if settings.epochs >= 1 else 0) / recipe.batch)
    wanted = _TOKENS_PER_PARAMETER * recipe.shape.params / recipe.seq
    return max(_FEWEST_STEPS, math.ceil(min(wanted, _EPOCHS * windows(wanted)) / recipe.batch))


def settle_schedule(draft: Draft, folder: RunFolder, corpus: Corpus, start: Progress) -> Schedule:
    """Also tokenizes as much as the run will need."""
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
