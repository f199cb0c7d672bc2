"""Recipes that take less memory. They are only ever named to the user, never taken."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from shoestring.errors import InputError
from shoestring.settings.declaration import flag
from shoestring.settings.run_config import RunConfig

Changes = Mapping[str, object]
_FEWER_BITS = {"state_bits": 8, "weight_bits": 16, "activation_bits": 8}


def _smaller(config: RunConfig) -> Iterator[Changes]:
    """The changes singly, then all together."""
    together: dict[str, object] = {name: bits for name, bits in _FEWER_BITS.items() if getattr(config, name) > bits}
    yield from ({name: bits} for name, bits in together.items())
    yield from [together] if together else []
    # Those with the least memory, and the least state.
    yield from ({"optimizer": name} for name in ("adamw", "apollo-mini") if name != config.optimizer)
    if together and config.optimizer != "apollo-mini":
        yield together | {"optimizer": "apollo-mini"}


def smaller_recipes(config: RunConfig, holds: Callable[[Changes], bool]) -> str:
    """The flags of those that would do, without any that only add to another; empty if there are none."""
    found: list[str] = []
    for changes in _smaller(config):
        flags = " ".join(f"{flag(name)} {value}" for name, value in changes.items())
        with contextlib.suppress(InputError):  # it does not go with the other settings
            if not any(known in flags for known in found) and holds(changes):
                found.append(flags)
    return " or ".join(found)
