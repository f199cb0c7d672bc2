"""Noticing that data holds preference pairs, by its first record."""

import contextlib
from dataclasses import replace

from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import identify, rows_of, understand
from shoestring.data.readers.records import BadRecord, LeftOut, PairNotWanted, ReadStats
from shoestring.data.readers.sources import find_sources
from shoestring.data.readers.splits import Split
from shoestring.errors import InputError
from shoestring.settings.schema import Settings

_MEMORY_LIMIT = 30_000_000  # bytes; this is read before any budget is planned


def _first_pair(settings: Settings, split: Split) -> object:
    """The first record, if it is one. Of any fault, the whole reading that follows tells."""
    reading = replace(ReaderOptions.of(settings, "pairs"), memory_limit=_MEMORY_LIMIT)
    with contextlib.suppress(InputError, BadRecord, UnicodeError):
        for path in find_sources(settings.data[:1], split=split)[0].paths[:1] if settings.data else ():
            file = identify(path, reading, named=True)
            row = None if file.kind == "text" else next(rows_of(file, reading, ReadStats()), ("", None))[1]
            with contextlib.suppress(LeftOut):
                understand(row, reading)
            return row
    return None


def holds_pairs(settings: Settings, split: Split = "train") -> bool:
    return _first_pair(settings, split) is not None


def holds_only_pairs(settings: Settings, split: Split = "train") -> bool:
    """Pairs that come with a plain answer too can also be read as conversations."""
    try:
        with contextlib.suppress(LeftOut):
            understand(_first_pair(settings, split), ReaderOptions.of(settings))
    except BadRecord as bad:
        return isinstance(bad, PairNotWanted)
    return False
