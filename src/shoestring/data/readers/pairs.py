"""Noticing that data holds preference pairs, by most of its first records."""

from collections.abc import Callable
from dataclasses import replace

from shoestring.data.readers.layouts.preferences import PairLayout
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import layout_of, most_rows, understand
from shoestring.data.readers.records import PairNotWanted
from shoestring.data.readers.sources import find_sources
from shoestring.data.readers.splits import Split
from shoestring.errors import InputError
from shoestring.settings.schema import Settings

_MEMORY_LIMIT = 30_000_000  # bytes; this is read before any budget is planned


def _most_are_pairs(settings: Settings, split: Split, condition: Callable[[object], bool]) -> bool:
    reading = replace(ReaderOptions.of(settings, "pairs"), memory_limit=_MEMORY_LIMIT)

    def is_pair(row: object) -> bool:
        layout = layout_of(row, reading)
        if isinstance(layout, PairLayout) and isinstance(row, dict) and layout.has_rejected_answer(row):
            return condition(row)
        understand(row, ReaderOptions.of(settings))  # a record that is nothing else either has no say
        return False

    try:
        sources = find_sources(settings.data[:1], split=split) if settings.data else []
    except InputError:  # the whole reading that follows tells of it
        return False
    return any(most_rows(source.paths, reading, is_pair) for source in sources)


def holds_pairs(settings: Settings, split: Split = "train") -> bool:
    return _most_are_pairs(settings, split, lambda _: True)


def holds_only_pairs(settings: Settings, split: Split = "train") -> bool:
    """Pairs that come with a plain answer too can also be read as conversations."""

    def has_no_plain_answer(row: object) -> bool:
        try:
            understand(row, ReaderOptions.of(settings))
        except PairNotWanted:
            return True
        return False

    return _most_are_pairs(settings, split, has_no_plain_answer)


def is_preference_data(settings: Settings) -> bool:
    """Pairs are, whatever else they have, unless `--columns` picks one answer to learn."""
    named = dict(ReaderOptions.of(settings).columns)
    if "rejected" not in named and named.keys() & {"text", "messages", "response"}:
        return holds_only_pairs(settings)
    return holds_pairs(settings)
