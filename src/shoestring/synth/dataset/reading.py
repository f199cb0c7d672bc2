"""From the files that `synth` is given to its units."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shoestring.data.facts.table import find_conflicts, group_facts
from shoestring.data.passages import passages_of, passages_of_text
from shoestring.data.questions import Question, read_questions
from shoestring.data.readers.formats import documents
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import DataFile, decoded, most_rows, read_through, records, understand
from shoestring.data.readers.records import NotData, ReadStats
from shoestring.data.readers.sources import DataSource, find_sources
from shoestring.errors import InputError
from shoestring.settings.schema import Settings, StrPath
from shoestring.settings.units import counted
from shoestring.synth.dataset.documents import PassageUnit
from shoestring.synth.dataset.inputs import MOST_EXAMPLES, InputUnit, Job, read_schema
from shoestring.synth.dataset.table import FactUnit, Table
from shoestring.synth.dataset.units import Unit

log = logging.getLogger(__name__)


def _files(sources: Sequence[DataSource], reading: ReaderOptions, out: Path) -> Iterator[DataFile]:
    for source in sources:
        for path in source.paths:
            if not source.is_file and Path(path).absolute().parent == out.absolute().parent and out.name in path:
                continue  # the output, and its progress
            if out.exists() and Path(path).exists() and out.samefile(path):
                raise InputError(f"{path} is both the data and --out.\nChoose another --out.")
            try:
                file = decoded(path, read_through, reading, named=source.is_file)
            except NotData as error:
                if source.is_file:
                    raise
                source.skipped[error.reason].append(path)
                continue
            if file.document and (remark := documents.extract(path, file.document).remark):
                log.warning("%s: %s.", path, remark)
            yield file
        for reason, paths in source.skipped.items():
            log.info("Skipped %d in %s (%s), such as %s", len(paths), source.name, reason, paths[0])


def _text(question: Question) -> str:
    if len(question.messages) > 1 or question.tools:
        raise InputError(
            f"{question.place} has more than one turn, or a system prompt.\n"
            "synth takes one question a row. Give a system prompt with --instruction."
        )
    return str(question.messages[0]["content"])


def _questions(paths: Sequence[str], reading: ReaderOptions) -> list[Question]:
    stats = ReadStats()
    questions = read_questions([DataSource(path, [path], is_file=True) for path in paths], reading, stats)
    for reason, count in stats.skipped.items():
        log.warning("Skipped %d (%s), such as %s", count, reason, stats.examples[reason])
    return questions


def _read_examples(path: str, settings: Settings) -> list[tuple[str, str]]:
    paths = [each for source in find_sources([path]) for each in source.paths]
    examples = []
    for question in _questions(paths, ReaderOptions.of(settings)):
        if not question.expected:
            raise InputError(f"{question.place} has no answer.\n--examples takes a table of prompts and answers.")
        examples.append((_text(question), question.expected))
    if len(examples) > MOST_EXAMPLES:
        raise InputError(f"{path} has {len(examples):,} examples.\nThe writer can be shown {MOST_EXAMPLES} at most.")
    return examples


def read_job(
    settings: Settings,
    instruction: str | None,
    examples: StrPath | None,
    labels: str | Sequence[str] | None,
    schema: StrPath | None,
    max_tokens: int | None,
) -> Job | None:
    """None unless the user has said what to do with each input."""
    if (instruction, examples, labels, schema, max_tokens) == (None,) * 5:
        return None
    listed = labels.split(",") if isinstance(labels, str) else labels or ()
    names = list(dict.fromkeys(filter(None, map(str.strip, listed))))
    if labels is not None and len(names) < 2:
        raise InputError("--labels needs two labels or more.\nList them with commas: --labels refund,delivery,other")
    if names and (schema or max_tokens):
        raise InputError("--labels goes with neither --schema nor --max-tokens.\nLeave one out.")
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"--max-tokens cannot be {max_tokens}.\nGive 1 or more.")
    shown = _read_examples(str(examples), settings) if examples else []
    return Job(
        instruction or "", shown, names, read_schema(str(schema)) if schema else None, max_tokens or Job.max_tokens
    )


def _input_units(questions: list[Question], job: Job) -> list[Unit]:
    answered = [(_text(each), each.expected) for each in questions if each.expected]
    if len(answered) == len(questions):
        raise InputError(
            "every row has its answer already.\nFor other wordings of its questions, leave out --instruction, "
            "--examples, --labels and --schema."
        )
    if answered and not job.examples:
        job = replace(job, examples=answered[:MOST_EXAMPLES])
        log.info("The writer is shown %s from the rows that have an answer.", counted(len(job.examples), "example"))
    return [InputUnit(_text(each), each.expected, job, each.place) for each in questions]


def _fact_units(questions: list[Question], decline: str | None) -> list[Unit]:
    rows = [(_text(each), each.expected or "") for each in questions]
    if conflicts := find_conflicts(rows):
        places = " and ".join(questions[number].place for number in conflicts[0].rows[:2])
        raise InputError(f"{conflicts[0].question!r} has different answers in {places}.\nKeep one.")
    places_by_answer = {answer.strip(): each.place for (_, answer), each in zip(rows, questions, strict=True)}
    table = Table(group_facts(rows), decline)
    return [FactUnit(fact, table, places_by_answer[fact.answer]) for fact in table.facts]


def _passage_units(files: Sequence[DataFile], reading: ReaderOptions) -> Iterator[Unit]:
    for file in files:
        if file.kind == "text":
            yield from map(PassageUnit, passages_of(file))
            continue
        for record in records(file, reading, ReadStats()):
            yield from map(PassageUnit, passages_of_text(record if isinstance(record, str) else record.text, file.path))


def find_units(settings: Settings, job: Job | None, out: Path) -> Callable[[], Iterator[Unit]]:
    """Return what yields the units, as often as it is called. Documents are read again each time, a file at a time.

    With a `job`, everything is inputs. Otherwise texts are documents, and a table with all its answers is facts.
    """
    reading = ReaderOptions.of(settings)
    files = list(_files(find_sources(settings.data or ()), reading, out))
    if job and (document := next((file for file in files if file.document), None)):
        raise InputError(
            f"{document.path} is a document, and inputs are rows of a table or lines of a text.\n"
            "For questions about it, leave out --instruction, --examples, --labels and --schema."
        )

    @functools.cache
    def is_prose(file: DataFile) -> bool:
        return file.kind == "text" or most_rows([file.path], reading, lambda r: type(understand(r, reading)[1]) is str)

    prose = [] if job else [file for file in files if is_prose(file)]
    others: list[Unit] = []
    if tables := [file.path for file in files if job or not is_prose(file)]:
        questions = _questions(tables, reading)
        is_facts = not job and all(each.expected for each in questions)
        others = _fact_units(questions, settings.decline) if is_facts else _input_units(questions, job or Job())

    def units() -> Iterator[Unit]:
        yield from _passage_units(prose, reading)
        yield from others

    return units
