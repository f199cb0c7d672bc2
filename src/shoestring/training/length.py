"""How many steps a run takes."""

import math
from collections.abc import Callable

from shoestring.settings.recipe import Recipe
from shoestring.settings.schema import Settings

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
