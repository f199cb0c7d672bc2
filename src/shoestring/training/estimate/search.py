"""The search behind `shoestring autotune` and `shoestring.loop.autotune`: try values in turn while they fit."""

import logging
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

import torch

from shoestring.errors import InputError

Value = TypeVar("Value")
Result = TypeVar("Result")

# A refusal by the budget, a kill by the system, or a failed allocation.
_DOES_NOT_FIT = (InputError, BrokenProcessPool, MemoryError, torch.OutOfMemoryError)
log = logging.getLogger(__name__)


def micro_batch_sizes(batch: int) -> list[int]:
    """The sizes that split the batch evenly, smallest first."""
    return [size for size in range(1, batch + 1) if batch % size == 0]


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    """A fresh process has its own peak memory, and a kill for lack of memory ends only that trial."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def measure_while_fitting(
    name: str, values: Iterable[Value], measure: Callable[[Value], Result], *, first_must_fit: bool = False
) -> Iterator[tuple[Value, Result]]:
    """Yield each value of the setting `name` with its measurement, up to the first that does not fit in memory.

    `measure` raises `InputError` for a value that passes the budget. The caller may stop early.
    """
    for number, value in enumerate(values):
        try:
            result = measure(value)
        except _DOES_NOT_FIT:
            if first_must_fit and number == 0:
                raise
            log.info("With %s %s it does not fit.", name, value)
            return
        yield value, result
