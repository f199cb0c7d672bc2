"""Noticing what kind of records data holds, by most of its first ones."""

from collections.abc import Callable
from dataclasses import replace

from shoestring.data.readers.layouts.columns import keys_by_name
from shoestring.data.readers.layouts.entities import has_entities
from shoestring.data.readers.layouts.labels import as_number
from shoestring.data.readers.layouts.preferences import PairLayout
from shoestring.data.readers.options import ReaderOptions, RecordKind
from shoestring.data.readers.reading import layout_of, most_rows, understand
from shoestring.data.readers.records import Conversation, Labelled, LeftOut, PairNotWanted, is_flagged
from shoestring.data.readers.sources import find_sources
from shoestring.data.readers.splits import Split
from shoestring.errors import InputError
from shoestring.settings.schema import Settings

_MEMORY_LIMIT = 30_000_000  # bytes; this is read before any budget is planned
_LABEL_WORDS = 4  # a completion with more is an answer


def _most(
    settings: Settings, kind: RecordKind, test: Callable[[object, ReaderOptions], bool], split: Split = "train"
) -> bool:
    """Whether at least half of the first rows pass, when they are read as that kind."""
    reading = replace(ReaderOptions.of(settings, kind), memory_limit=_MEMORY_LIMIT)
    try:
        sources = find_sources(settings.data[:1], split=split) if settings.data else []
    except InputError:  # the whole reading that follows tells of it
        return False
    return any(most_rows(source.paths, reading, lambda row: test(row, reading)) for source in sources)


def _most_are_pairs(settings: Settings, split: Split, condition: Callable[[object], bool]) -> bool:
    def is_pair(row: object, reading: ReaderOptions) -> bool:
        layout = layout_of(row, reading)
        if isinstance(layout, PairLayout) and isinstance(row, dict) and layout.has_rejected_answer(row):
            return condition(row)
        understand(row, ReaderOptions.of(settings))  # a record that is nothing else either has no say
        return False

    return _most(settings, "pairs", is_pair, split)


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


def holds_entities(settings: Settings) -> bool:
    def is_tagged(row: object, reading: ReaderOptions) -> bool:
        if not has_entities(layout_of(row, reading), row):
            raise LeftOut("texts without entities")  # which have no say, as most texts may have none
        return True

    return _most(settings, "tagged", is_tagged)


def holds_labels(settings: Settings) -> bool:
    """A pair with a score is left to search."""

    def is_labelled(row: object, reading: ReaderOptions) -> bool:
        layout, record = understand(row, reading)
        if not isinstance(record, Labelled):
            return False
        if layout.keys["label"] == "completion" and not layout.is_given:
            is_short = len(record.label.split()) <= _LABEL_WORDS
            return is_flagged(row, "is_label") or (isinstance(row, dict) and not row.get("source") and is_short)
        is_scored = record.text_pair and layout.keys["label"].lower() != "label" and as_number(record.label) is not None
        return layout.is_given or not is_scored

    return _most(settings, "labelled", is_labelled)


def holds_written_labels(settings: Settings) -> bool:
    """Whether `synth --labels` wrote the data."""
    return _most(settings, "labelled", lambda row, _: is_flagged(row, "is_label"))


def holds_queries(settings: Settings) -> bool:
    return _most(settings, "queries", lambda row, reading: isinstance(understand(row, reading)[1], Conversation))


def holds_examples(settings: Settings) -> bool:
    """Whether a language model could learn the records, once any doubt about their columns is settled."""

    def has_question_and_answer(row: object, _: ReaderOptions) -> bool:
        found = keys_by_name(tuple(row) if isinstance(row, dict) else ())
        return bool(found["prompt"] and found["response"])

    is_read = _most(settings, "examples", lambda row, reading: bool(understand(row, reading)[1]))
    return is_read or _most(settings, "queries", has_question_and_answer)
