"""Writing to the terminal (stderr, unless told otherwise) in a way that cannot end a run."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from shoestring.runs.events import redacted


@contextlib.contextmanager
def terminal_may_be_gone(stream: TextIO | None = None) -> Iterator[None]:
    try:
        yield
    except OSError:
        # From now on write to nowhere, or Python would fail again as it exits.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), (stream or sys.stderr).fileno())


def say(text: str, stream: TextIO | None = None) -> None:
    with terminal_may_be_gone(stream):
        print(redacted(text), file=stream or sys.stderr, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    logger, handler = logging.getLogger("shoestring"), _Handler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def print_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:{width}}  {value}".rstrip())
