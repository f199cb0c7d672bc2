"""Recipes that take less room. They are only ever named to the user, never taken."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shoestring.settings.recipe import OptimizerConfig, Recipe

_NARROWINGS: dict[str, Callable[[Recipe], Recipe]] = {
    "--state-bits 8": lambda recipe: replace(recipe, optimizer_config=recipe.optimizer_config._replace(state_bits=8)),
    "--weight-bits 16": lambda recipe: replace(recipe, weight_bits=16),
    "--activation-bits 8": lambda recipe: replace(recipe, activation_bits=8),
}


def _smaller(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Each with its flags: the changes singly, then all together."""
    together = recipe
    flags = list[str]()
    for name, narrow in _NARROWINGS.items():
        if narrow(recipe) != recipe:
            together = narrow(together)
            flags = [*flags, name]
            yield name, narrow(recipe)
    if len(flags) > 1:
        yield " ".join(flags), together
    for optimizer in ("adamw", "apollo-mini"):  # the least memory, and the least state
        if optimizer != recipe.optimizer:
            yield (
                f"--optimizer {optimizer}",
                replace(
                    recipe, optimizer_config=OptimizerConfig(optimizer, state_bits=recipe.optimizer_config.state_bits)
                ),
            )
    if flags and recipe.optimizer != "apollo-mini":
        yield (
            " ".join([*flags, "--optimizer apollo-mini"]),
            replace(together, optimizer_config=OptimizerConfig("apollo-mini", state_bits=8)),
        )


def smaller_recipes(recipe: Recipe, holds: Callable[[Recipe], bool]) -> str:
    """The flags of those that would do, without any that only add to another; empty if there are none."""
    found: list[str] = []
    for flags, smaller in _smaller(recipe):
        if not any(known in flags for known in found) and holds(smaller):
            found.append(flags)
    return " or ".join(found)
