"""Reads a dataset as `train` would, and writes what it found for the page."""

import contextlib
import itertools
import json
import logging
import logging.handlers
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shoestring.data.facts.recognition import recognize
from shoestring.data.readers.layouts.columns import Layout
from shoestring.data.readers.layouts.labels import class_names
from shoestring.data.readers.options import ROLES, ReaderOptions
from shoestring.data.readers.reading import DataFile, decoded, layout_of, records, rows_of
from shoestring.data.readers.records import BAD, BadRecord, Labelled, PreferenceExample, Query, ReadStats, Record
from shoestring.data.readers.sources import DataSource, find_sources
from shoestring.data.scan import DatasetScan, Part
from shoestring.errors import InputError
from shoestring.settings.schema import Settings
from shoestring.system.files import write_json
from shoestring.tasks import recognised_task, task_named
from shoestring.ui.preview import ROWS, SUMMARY, Preview, Skipped

_MOST_SHOWN = 2000  # records
_MOST_SKIPS_SHOWN = 200
_MOST_LABELS_SHOWN = 100
_LONGEST_SHOWN = 1500  # characters of one text
# Recognised columns that stay in use when others are corrected.
_KEPT_ROLES = ("context", "system", "text_pair", "negative", "score")


@dataclass(frozen=True)
class _AnyColumns(ReaderOptions):
    """Takes a table's first row for its header, whatever it says."""

    def recognise(self, keys: tuple[str, ...]) -> Layout | None:
        return Layout({"text": keys[0]}, "", is_given=False) if keys else None


@dataclass
class _EverySkip(ReadStats):
    found: list[Skipped] = field(default_factory=list)

    def skip(self, reason: str, example: str) -> None:
        place, _, cause = example.partition(": ")
        if len(self.found) < _MOST_SKIPS_SHOWN:
            self.found.append(Skipped(place, cause or reason))


def _objective(source: DataSource) -> str:
    task = recognised_task(Settings(data=(source.name,)))
    return task.name if task else "causal"


def _first_row(source: DataSource, reading: ReaderOptions) -> dict[str, Any]:
    def read(file: DataFile, reading: ReaderOptions) -> dict[str, Any]:
        rows = () if file.kind == "text" else rows_of(file, reading, ReadStats())
        return next((row for _, row in rows if isinstance(row, dict)), {})

    for path, options in itertools.product(source.paths[:5], (reading, _AnyColumns())):
        with contextlib.suppress(InputError):  # the whole reading says what is wrong
            if row := decoded(path, lambda file: read(file, options), options, named=True):  # noqa: B023
                return row
    return {}


def _choose_columns(preview: Preview, source: DataSource, reading: ReaderOptions, choices: Mapping[str, str]) -> None:
    row = _first_row(source, reading)
    recognised: Mapping[str, str] = {}
    with contextlib.suppress(BadRecord):  # two columns could have one role
        layout = layout_of(row, reading)
        recognised = layout.keys if layout else {}
    preview.header = [name for name in row if name]
    roles = ROLES[reading.kind]
    is_prose = recognised.keys() == {"text"}
    has_other_roles = recognised and not is_prose and roles[0] not in recognised  # such as turns, or tokens and tags
    if len(preview.header) < 2 or has_other_roles:
        return
    chosen = {role: name for role in roles if (name := choices.get(f"column-{role}")) in preview.header}
    columns = preview.columns = {role: chosen.get(role) or recognised.get(role, "") for role in roles}
    if is_prose and not chosen and reading.kind == "examples":
        return
    if not all(columns.values()):
        raise InputError("Shoestring cannot tell which column is which.\nChoose the columns above.")
    if len(set(columns.values())) < len(columns):
        raise InputError("one column is chosen twice.\nChoose a different column for each.")
    if any(recognised.get(role) != name for role, name in columns.items()):
        kept = {role: name for role, name in recognised.items() if role in _KEPT_ROLES and name not in columns.values()}
        preview.settings["columns"] = ",".join(f"{role}={name}" for role, name in (columns | kept).items())


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…"


def _shown(document: Record | Iterator[str], classes: Mapping[str, str]) -> dict[str, Any]:
    """Its place, the turns that the model is given, and what it learns to give back."""
    if isinstance(document, str | Iterator):
        text = document if isinstance(document, str) else next(document)
        return {"place": "", "given": [], "learned": _cut(text), "worse": ""}
    *given, last = document.messages
    learned = last["content"] or json.dumps(last.get("tool_calls", ""), ensure_ascii=False)
    worse = ""
    if isinstance(document, PreferenceExample) and document.rejected:
        worse = document.rejected[-1]["content"]
    elif isinstance(document, Query):
        worse = "\n".join(document.negatives)
        learned += "" if document.score is None else f" (score {document.score:g})"
    elif isinstance(document, Labelled) and document.text_pair is not None:
        given = [{"role": "first", "content": document.text}, {"role": "second", "content": document.text_pair}]
    return {
        "place": document.place.rpartition(os.sep)[2],
        "given": [{"role": turn["role"], "text": _cut(turn["content"])} for turn in given],
        "learned": _cut(classes.get(learned, learned)),
        "worse": _cut(worse),
    }


def _skips(source: DataSource, scan: DatasetScan, reading: ReaderOptions) -> list[Skipped]:
    """The scan remembers only one record for each reason, so the files are read again."""

    def read(file: DataFile) -> list[Skipped]:
        stats = _EverySkip()
        for _ in () if file.kind == "text" else records(file, reading, stats):
            pass
        return stats.found

    found = [Skipped(path, reason) for reason, paths in source.skipped.items() for path in paths]
    for path in [path for path in source.paths if not any(path == each.place for each in found)]:
        found += decoded(path, read, reading, named=source.is_file) if scan.stats.skipped else []
    return [Skipped(each.place.rpartition(os.sep)[2], each.reason) for each in found[:_MOST_SKIPS_SHOWN]]


def _read(preview: Preview, data: str, choices: Mapping[str, str], out: Path) -> None:
    (source,) = find_sources([data])
    preview.objective = choices.get("task") or _objective(source)
    task = task_named(preview.objective)
    kind = task.records
    preview.settings["objective"] = preview.objective
    _choose_columns(preview, source, ReaderOptions.of(Settings(), kind), choices)
    reading = ReaderOptions.of(Settings.parse(preview.settings | {"skip_bad": True}), kind)
    scan = DatasetScan([source], reading, lambda *_: None)
    preview.settings["skip_bad"] = BAD in scan.stats.skipped or None
    preview.is_prose = not scan.size(Part(is_chat=True))
    if preview.is_prose and kind != "examples":
        raise InputError("this task needs a table, and these files are plain text.\nChoose another task.")
    classes = class_names(scan.stats)
    rows = [_shown(document, classes) for document in itertools.islice(scan.documents(), _MOST_SHOWN)]
    (out / ROWS).write_text("".join(json.dumps(row) + "\n" for row in rows))

    labels = Counter(scan.stats.entities)
    for label, count in scan.stats.labels.items():
        labels[classes.get(label, label)] += count
    preview.labels = dict(labels.most_common(_MOST_LABELS_SHOWN))
    preview.shown = len(rows)
    preview.records = max(scan.stats.layouts.total(), len(rows))
    preview.has_no_test = not (task.hold_out_share(scan) or source.validation)
    if kind == "examples" and preview.records == len(rows) and all(len(row["given"]) == 1 for row in rows):
        preview.is_facts = recognize([(row["given"][0]["text"], row["learned"]) for row in rows]).is_facts
    preview.skipped_count = scan.stats.skipped.total() + sum(map(len, source.skipped.values()))
    preview.skipped = _skips(source, scan, reading)
    preview.remarks += [f"{os.path.basename(path)} is used only to test the model." for path in source.validation]


def main(data: str, out: Path, choices: Mapping[str, str]) -> None:
    warnings = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger("shoestring").addHandler(warnings)
    preview = Preview()
    folder = os.path.join(data if os.path.isdir(data) else os.path.dirname(data), "")
    try:
        _read(preview, data, choices, out)
    except InputError as error:
        preview.error = str(error).replace(folder, "").replace(data, "what was uploaded")
    messages = (record.getMessage().replace(folder, "") for record in warnings.buffer)
    preview.remarks += dict.fromkeys(message for message in messages if not message.startswith("Skipped"))
    write_json(out / SUMMARY, asdict(preview))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
