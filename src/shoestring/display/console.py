"""All writing to the terminal: results to stdout, and messages to stderr."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from shoestring.runs.events import redacted

# Control characters but tab and newline, the overrides of writing direction, and a file name's undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    # `json.dumps` leaves the characters from 0x7f up as they are, so those take an escape that is valid JSON.
    return f"\\x{code:02x}" if code < 0x7F else f"\\u{code:04x}"


def printable(text: str) -> str:
    """The text, with an escape such as `\\x1b` in place of each character that a terminal would obey."""
    return _UNSAFE.sub(_escaped, text)


def show(text: str = "", *, end: str = "\n") -> None:
    """Print a result to stdout. A terminal gets it `printable`; a file or a pipe gets it unchanged."""
    if sys.stdout.isatty():
        text = printable(text.replace("\r\n", "\n"))
    print(text, end=end, flush=True)


@contextlib.contextmanager
def terminal_may_be_gone(stream: TextIO | None = None) -> Iterator[None]:
    try:
        yield
    except OSError:
        # From now on write to nowhere, or Python would fail again as it exits.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), (stream or sys.stderr).fileno())


def say(text: str, stream: TextIO | None = None) -> None:
    """Print a message for a person, to stderr by default. A closed terminal is no error."""
    with terminal_may_be_gone(stream):
        print(printable(redacted(text)), file=stream or sys.stderr, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    logger = logging.getLogger("shoestring")
    handler = _Handler()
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
        print(printable(f"{name:{width}}  {value}".rstrip()))
