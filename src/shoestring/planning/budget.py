"""The memory that a command may use, and the refusal when that is too little."""

import logging
from dataclasses import dataclass

import torch

from shoestring.errors import InputError
from shoestring.kernels.buffers import POOL, tighten_allocator
from shoestring.kernels.library import is_native
from shoestring.settings.units import format_size
from shoestring.system.machine import default_budget, free_bytes, resident_bytes

log = logging.getLogger(__name__)
_JITTER = 4_000_000  # bytes by which the floor may differ in the next process
_BLAS_BYTES = 24_000_000  # for each thread, at most
_STACK_BYTES = 1_000_000  # for one that runs only our kernels
_MANY_THREADS = 4


def affordable_threads(memory: int) -> int:
    """So many that their buffers take about a tenth of the budget."""
    return max(_MANY_THREADS, memory // (10 * _BLAS_BYTES))


def baseline_rss_bytes(width: int, *, is_packed: bool = False) -> int:
    """What the process needs beside its tensors: its size now, and room to grow as it starts computing.

    Measured: 20 to 30 MB of torch's code and Python's objects, more for larger and more varied shapes; and for
    each thread the buffers in which the BLAS packs matrices of this width. It keeps several, of up to 12 MB each.
    A packed base has no large float product.
    """
    POOL.set_limit(0)
    tighten_allocator()
    threads = torch.get_num_threads()
    blas_threads = min(threads, _MANY_THREADS) if is_packed and is_native() else threads
    blas = blas_threads * min(_BLAS_BYTES, 16_000 * width) + (threads - blas_threads) * _STACK_BYTES
    return resident_bytes() + min(36_000_000, 22_000_000 + 24_000 * width) + blas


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
            cause = f"--memory {format_size(self.limit)} is too little"
            fix = f"Give --memory {least} or more"
        else:
            cause = f"only {format_size(self.limit)} of memory is free"
            fix = "Close other programs"
        if (threads := torch.get_num_threads()) > _MANY_THREADS:
            fix += f", or fewer --threads than {threads}, as each takes up to {format_size(_BLAS_BYTES)}"
        return InputError(f"this needs at least {least}, and {cause}.\n{fix}, or {remedy}.")
