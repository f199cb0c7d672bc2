"""The memory that a command may use, and the refusal when that is too little."""

import logging
from dataclasses import dataclass

from shoestring.engine.machine import default_budget, free_bytes, resident_bytes
from shoestring.errors import InputError
from shoestring.settings.units import format_size

log = logging.getLogger(__name__)
_JITTER = 4_000_000  # bytes by which the floor may differ in the next process


@dataclass(frozen=True)
class Budget:
    limit: int
    asked: bool

    @classmethod
    def of(cls, memory: int | None) -> "Budget":
        if memory and memory > (room := resident_bytes() + free_bytes()):
            log.info(
                "Only %s of the --memory %s are free; planning with that.",
                format_size(room),
                format_size(memory),
            )
            return cls(default_budget(), asked=False)
        return cls(memory or default_budget(), asked=memory is not None)

    def refusal(self, needed: int, remedy: str) -> InputError:
        least = f"{-(-(needed + _JITTER) // 10**7) * 10}MB"
        if self.asked:
            cause, fix = f"--memory {format_size(self.limit)} is too little", f"Give --memory {least} or more"
        else:
            cause, fix = f"only {format_size(self.limit)} of memory is free", "Close other programs"
        return InputError(f"this needs at least {least}, and {cause}.\n{fix}, or {remedy}.")
