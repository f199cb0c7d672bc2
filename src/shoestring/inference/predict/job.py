"""Taking rows through a model. They wait on disk, so a million take little more memory than a thousand."""

import contextlib
import json
import logging
import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import xxhash

from shoestring.data import OnProgress
from shoestring.data.questions import Question
from shoestring.data.readers.layouts.inputs import TextInput
from shoestring.data.readers.records import BadRecord
from shoestring.errors import DiskError, InputError
from shoestring.inference.loading import LoadedModel
from shoestring.inference.predict import tables
from shoestring.inference.predict.journal import Journal, Result
from shoestring.inference.predict.rows import Column, InputRow
from shoestring.settings.schema import Settings
from shoestring.settings.units import counted

T = TypeVar("T")
NOTE = "prediction_note"  # the column that says what was cut or skipped
_DIGITS = {"csv": 4, "xlsx": 4, "jsonl": 17}  # of a confidence
log = logging.getLogger(__name__)


class Predictor(Protocol):
    """What a kind of model makes of a row's question."""

    columns: dict[str, tuple[str, str]]  # for each field to write: its column, and another if the data has that name
    text_column: str  # for the lines of a text file
    options: object  # all that decides its results, beside the model and the inputs

    def encode(self, question: Any) -> tuple[Any, int]:
        """Its input, as JSON data, and how many tokens of the model's context that takes."""

    def cut(self, question: Any) -> Any:
        """Its input for a question that is too long."""

    def run(self, inputs: Collection[tuple[int, Any]], seq: int) -> Iterator[tuple[int, Result]]:
        """Each index with its result, in any order. A result's "note" says how it falls short."""

    def record(self, row: dict[str, Any], text: str, result: Result) -> Any:
        """What Python callers get. The result of a row that was not answered has at most a note."""


class Reiterable(Collection[T]):
    """Items that are made anew for each pass over them."""

    def __init__(self, items: Callable[[], Iterator[T]], count: int) -> None:
        self._items = items
        self._count = count

    def __iter__(self) -> Iterator[T]:
        return self._items()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, item: object) -> bool:
        return any(each == item for each in self)


class _Spool(Generic[T]):
    """A list in a file that has no name, and so outlives no kill. It is filled first, and read afterwards."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self.count = 0

    def append(self, item: T) -> None:
        pickle.dump(item, self._file)
        self.count += 1

    def __iter__(self) -> Iterator[T]:
        position = 0
        for _ in range(self.count):
            self._file.seek(position)
            item = pickle.load(self._file)
            position = self._file.tell()
            yield item


def _discard(file: Any) -> None:
    with contextlib.suppress(OSError):  # what is still unwritten is of no use
        file.close()


class _Row(NamedTuple):
    values: dict[Column, Any]
    text: str
    is_asked: bool
    note: str | None


@contextlib.contextmanager
def naming_disk_errors(out: Path | None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or error
        what = (
            f"cannot write {out} or the files that it needs: {cause}"
            if out
            else f"cannot write the results or temporary files: {cause}"
        )
        kept = ": the answers so far are kept" if out else ""
        raise DiskError(
            f"{what}.\nFree some space there and in {tempfile.gettempdir()}, and run the same command again{kept}."
        ) from None


class PredictJob:
    """Making one reads and checks every row, so that bad input is refused before the model is run."""

    def __init__(
        self,
        loaded: LoadedModel,
        predictor: Predictor,
        rows: Iterable[InputRow],
        settings: Settings,
        progress: OnProgress,
        out: Path | None = None,
    ) -> None:
        self._loaded = loaded
        self._predictor = predictor
        self._settings = settings
        self._progress = progress
        self._rows = _Spool[_Row](out and out.parent)
        self._inputs = _Spool[tuple[int, Any]](out and out.parent)
        self._columns: dict[Column, None] = {}
        self._longest = 1
        self._name = xxhash.xxh3_128()  # of all that decides the results
        self._has_notes = False
        left = Counter[str]()
        places: dict[str, str] = {}
        progress("Reading", 0, 0)
        for row in rows:
            try:
                if out and out.suffix.lower() == ".xlsx":
                    tables.require_fit_for_a_sheet(row.place, self._rows.count, row.values.values())
                if outcome := self._add(row):
                    left[outcome] += 1
                    places.setdefault(outcome, row.place)
            except RecursionError:
                raise InputError(f"{row.place}: the record is nested too deeply.\nFlatten it.") from None
        for outcome, count in left.items():
            log.warning("%s %s, such as %s.", counted(count, "row"), outcome, places[outcome])

    def _add(self, row: InputRow) -> str | None:
        """Return what a person should hear of the row, if anything."""
        item, note, outcome = self._encoded(row)
        if item is not None:
            self._inputs.append((self._rows.count, item))
            self._name.update(json.dumps([self._rows.count, item]).encode())
        text = row.question.messages[-1]["content"] if isinstance(row.question, Question) else ""
        text = row.question.text if isinstance(row.question, TextInput) else text
        self._rows.append(_Row(row.values, text, item is not None, note))
        self._columns |= dict.fromkeys(row.values)
        self._has_notes |= bool(note)
        return outcome

    def _encoded(self, row: InputRow) -> tuple[Any, str | None, str | None]:
        """The row's input or None, its note, and what became of it."""
        if row.question is None:
            return None, None, "without text came back with no prediction"
        limit = self._loaded.max_seq_len
        try:
            if isinstance(row.question, BadRecord):
                raise row.question
            _require_whole_characters(row.question)
            item, tokens = self._predictor.encode(row.question)
            self._longest = max(self._longest, min(tokens, limit))
            if tokens <= limit:
                return item, None, None
            if self._settings.overlong == "cut":
                return self._predictor.cut(row.question), f"input cut to fit {limit} tokens", "had to be cut to fit"
        except BadRecord as bad:
            if not self._settings.skip_bad:
                raise bad.at(row.place) from None
            return None, f"skipped: {bad.cause}", "could not be used, and came back with no prediction"
        if self._settings.overlong == "skip":
            return None, f"skipped: longer than {limit} tokens", "did not fit, and came back with no prediction"
        raise self._loaded.overlong_error(f"{row.place} is")

    def _run(self, done: bytearray) -> Iterator[tuple[int, Result]]:
        """The results of the rows whose byte in `done` is 0."""
        total = self._inputs.count
        before = done.count(1)
        if before == total:
            return
        inputs = Reiterable(lambda: (each for each in self._inputs if not done[each[0]]), total - before)
        self._progress("Loading", 0, 0)
        for count, found in enumerate(self._predictor.run(inputs, self._longest), before + 1):
            yield found
            self._progress("Predicting", count, total)

    def _in_order(self, results: Iterable[tuple[int, Result]]) -> Iterator[tuple[_Row, Result]]:
        """Each row with its result. Only those that finished while an earlier one was being written wait in RAM."""
        remaining = iter(results)
        early: dict[int, Result] = {}
        short = Counter[str]()
        for index, row in enumerate(self._rows):
            while row.is_asked and index not in early:
                early.update([next(remaining)])
            result = early.pop(index, {})
            short.update([result["note"]] if result.get("note") else [])
            yield row, result | {"note": "; ".join(filter(None, [row.note, result.get("note")])) or None}
        for note, count in short.items():
            log.warning("%s: %s.", counted(count, "row"), note)

    def records(self) -> Iterator[Any]:
        keys = tables.keys_of(self._columns)
        for row, result in self._in_order(self._run(bytearray(self._rows.count))):
            values = {keys[column]: tables.plain(value) for column, value in row.values.items()}
            yield self._predictor.record(values, row.text, result)

    def _table(
        self, results: Iterable[tuple[int, Result]], digits: int
    ) -> tuple[list[Column], Iterator[tables.Values]]:
        """`results` is gone through twice. The rows get a column of notes only if one of them has a note."""
        taken = set(tables.keys_of(self._columns).values())
        wanted = dict(self._predictor.columns)
        if self._has_notes or any(result.get("note") for _, result in results):
            wanted["note"] = NOTE, NOTE
        added = {}
        for field, (name, other) in wanted.items():
            added[field] = tables.unused_name(other, taken) if name in taken else name
            if name in taken:
                log.info("The data has a column named %s, so the model's is %s.", name, added[field])
        if "note" in added:
            log.info("The column %s marks each row that was cut or skipped.", added["note"])

        def values(row: _Row, result: Result) -> tables.Values:
            if isinstance(confidence := result.get("confidence"), float):
                result = result | {"confidence": round(confidence, digits)}
            return row.values | {(name, 0): result.get(field) for field, name in added.items()}

        columns = [*self._columns, *((name, 0) for name in added.values())]
        return columns, (values(*pair) for pair in self._in_order(results))

    def print_to(self, file: tables.Writable, kind: tables.Kind) -> None:
        results = _Spool[tuple[int, Result]](None)
        for found in self._run(bytearray(self._rows.count)):
            results.append(found)
        tables.write_text(file, kind, *self._table(results, _DIGITS[kind]))

    def save_to(self, out: Path, kind: tables.Kind) -> None:
        """The caller has claimed `out`. After a kill, the same job goes on where it was."""
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self._loaded.saved.files]
        model = [files, self._loaded.saved.config.base_bits, self._loaded.max_seq_len, self._predictor.options]
        job = xxhash.xxh3_128_hexdigest(json.dumps([*model, self._name.hexdigest()]).encode())
        journal = Journal(tables.beside(out, ".answers"), job)
        done = bytearray(self._rows.count)
        for index, _ in journal:
            done[index] = 1
        if any(done):
            log.info("Going on after %s of %s.", counted(done.count(1), "answer"), f"{self._inputs.count:,}")
        for index, result in self._run(done):
            journal.add(index, result)
        tables.write_file(out, kind, *self._table(journal, _DIGITS[kind]))
        journal.path.unlink()


def _require_whole_characters(question: Question | TextInput) -> None:
    texts = question if isinstance(question, TextInput) else [question.messages, question.tools]
    try:
        json.dumps(texts, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        cause = "the text holds half of a surrogate pair, such as a cut emoji"
        raise BadRecord(cause, "Remove that \\ud... escape.") from None
