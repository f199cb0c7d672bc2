"""What a file of `synth` says of each row, beside its question and its answer."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from shoestring.data.facts.table import Fact, Row, TableKind, group_facts
from shoestring.data.facts.words import split_words, stem
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.reading import DataFile, decoded, rows_of
from shoestring.data.readers.records import NotData, ReadStats, is_flagged
from shoestring.data.readers.sources import DataSource

_PEEKED = 100  # rows, for one that synth wrote


class Note(NamedTuple):
    passage: str = ""  # of a document; the row's answer is one of its sentences
    short_answer: str = ""  # the words of that sentence that the question asks for
    is_unanswered: bool = False  # a near question, which is to be declined
    must_be_taught: bool = False  # a person wrote it, so it is never held out


Notes = Mapping[str, Note]  # by question


def _in_file(file: DataFile) -> Iterator[tuple[str, Note]]:
    rows = (row for _, row in rows_of(file, ReaderOptions(), ReadStats()) if isinstance(row, dict))
    first = [] if file.kind == "text" else list(itertools.islice(rows, _PEEKED))
    for row in itertools.chain(first, rows) if any("source_id" in row for row in first) else ():
        short_answer = str(row.get("short_answer") or "")
        passage = sys.intern(str(row.get("source") or "")) if short_answer else ""
        is_unanswered = is_flagged(row, "unanswered")
        yield str(row.get("prompt")).strip(), Note(passage, short_answer, is_unanswered, not row.get("written_by"))


def read_notes(sources: Sequence[DataSource]) -> dict[str, Note]:
    """Empty unless `synth` wrote some of the files."""
    notes: dict[str, Note] = {}
    for path in (path for source in sources for path in source.paths):
        if path.lower().endswith((".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet")):
            try:
                notes |= decoded(path, lambda file: dict(_in_file(file)), ReaderOptions(), named=False)
            except NotData:  # the run's own reading has said so
                continue
    return notes


def table_kind(notes: Notes) -> TableKind:
    if any(note.passage for note in notes.values()):
        return "documents"
    return "plain" if all(note.must_be_taught for note in notes.values()) else "reworded"


def facts_of(rows: Sequence[Row], notes: Notes) -> list[Fact]:
    """Without the questions that are to be declined."""
    facts = group_facts([row for row in rows if not notes.get(row[0].strip(), Note()).is_unanswered])

    def title(fact: Fact) -> str | None:
        passages = (notes.get(question, Note()).passage for question in fact.questions)
        return next((passage.rpartition("\n")[0] for passage in passages if passage), None)

    return [fact._replace(title=title(fact)) for fact in facts]


def with_peoples_share(fact: Fact, notes: Notes) -> Fact:
    """Repeat the questions that people wrote until they are a third of a row's, as a writer's wordings may stray."""
    own = [question for question in fact.questions if notes.get(question, Note()).must_be_taught]
    repeats = (len(fact.questions) - len(own)) // (2 * len(own)) - 1 if own else 0
    return fact._replace(questions=(*fact.questions, *own * repeats))


def best_passages(questions: Sequence[str], passages: Collection[str]) -> list[str]:
    """For each question, the passage that has most of its words, with each weighted by its rarity."""
    asked = [set(map(stem, split_words(question))) for question in questions]
    wanted = set[str]().union(*asked)
    terms = {passage: wanted.intersection(map(stem, split_words(passage))) for passage in passages}
    counts = Counter(term for own in terms.values() for term in own)

    def evidence(shared: set[str]) -> float:
        return math.fsum(math.log((len(terms) + 1) / counts[term]) for term in shared)

    return [max(terms, key=lambda passage: evidence(words & terms[passage])) for words in asked]
