"""The passages that `predict` and `eval` search."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shoestring.data.readers.layouts.inputs import InputLayout, Passage
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import DataFile, advice_for, decoded, layout_of, rows_of
from shoestring.data.readers.records import BadRecord, NotData, ReadStats
from shoestring.data.readers.sources import DataSource
from shoestring.errors import InputError
from shoestring.settings.units import counted

log = logging.getLogger(__name__)


def _in_text(file: DataFile) -> Iterator[Passage]:
    """Each paragraph of a document or of Markdown; each line of any other text."""
    has_paragraphs = bool(file.document) or file.path.lower().endswith((".md", ".markdown"))
    with file.open() as text:
        for is_filled, group in itertools.groupby(enumerate(text, 1), lambda pair: bool(pair[1].strip())):
            lines = list(group) if is_filled else []
            for part in [lines] if has_paragraphs and lines else ([line] for line in lines):
                yield Passage("".join(line for _, line in part).strip(), f"{file.path}, line {part[0][0]}")


def _in_file(file: DataFile, reading: ReaderOptions, stats: ReadStats) -> Iterator[Passage]:
    if file.kind == "text":
        yield from _in_text(file)
        return
    for place, row in rows_of(file, reading, stats):
        place = f"{file.path}, {place}"
        try:
            if isinstance(row, BadRecord):
                raise row
            layout = layout_of(row, reading)
            if not (isinstance(layout, InputLayout) and isinstance(row, dict)):
                raise BadRecord("the record has no passage", advice_for(row, reading))
            stats.used_columns |= layout.is_given
            if not (found := layout.passages(row, place)):
                stats.skip("without text", place)
            yield from found
        except BadRecord as bad:
            if not reading.skip_bad:
                raise bad.at(place) from None
            stats.skip("cannot be used", f"{place}: {bad.cause}")


def read_passages(sources: Sequence[DataSource], reading: ReaderOptions, column: str | None) -> list[Passage]:
    """Each text once. `column` holds them, whatever `reading` names."""
    columns = (("passage", column),) if column else reading.columns
    reading = replace(reading, kind="passages", columns=columns, needs_answers=False)
    stats = ReadStats()
    found: dict[tuple[str, str | None], Passage] = {}
    for source in sources:
        for path in source.paths:
            try:
                own = decoded(path, lambda file: list(_in_file(file, reading, stats)), reading, named=source.is_file)
            except NotData as error:
                if source.is_file:
                    raise
                stats.skip(error.reason, path)
                continue
            for passage in own:
                found.setdefault((passage.text, passage.label), passage)
    for reason, count in stats.skipped.items():
        log.warning("Skipped %d among the passages (%s), such as %s", count, reason, stats.examples[reason])
    if column and not stats.used_columns:
        raise InputError(f"--passage-column has no effect: no file has {column}.\nCorrect it, or leave it out.")
    if not found:
        raise InputError("there are no passages to search.\nGive a table, documents, or a text with one a line.")
    log.info("Searching %s.", counted(len(found), "passage"))
    return list(found.values())
