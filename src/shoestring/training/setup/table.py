"""Whether a run's data is a table of facts, which is taught in other words than its own."""

import logging
from dataclasses import replace
from pathlib import Path

from shoestring.data.facts.languages import detect_language
from shoestring.data.facts.lessons import DECLINE_SHARE
from shoestring.data.facts.notes import Note, facts_of, read_notes
from shoestring.data.facts.recognition import Verdict, recognize
from shoestring.data.facts.table import Row, find_conflicts, group_facts
from shoestring.data.facts.words import normalized
from shoestring.data.sampling.dataset import DataInfo
from shoestring.data.scan import DatasetScan, Part
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder, is_run
from shoestring.settings.units import counted
from shoestring.synth.stored import NOTHING, GeneratedData, read_generated
from shoestring.training.setup.inherit import split_origin
from shoestring.training.setup.run_setup import RunSetup
from shoestring.training.setup.texts import without_remarks

_MOST_FACTS = 2000
_MOST_ROWS = 20_000  # of a table that says what it is. Any other has at most a row for each of the most facts.
_MOST_NAMED = 10
_NOISE_TOKENS = 32  # that a wording may add
log = logging.getLogger(__name__)


def _rows(scan: DatasetScan, most: int = _MOST_FACTS) -> list[tuple[str, Row]] | None:
    """Each with its place. None unless the data is a modest table of one question and one answer a row."""
    if scan.size(Part()) or scan.stats.layouts.total() > most:
        return None
    rows = []
    for piece in (piece for piece in scan.pieces() if not piece.held_out):
        assert piece.conversation
        messages = piece.conversation.messages
        has_two_turns = [message["role"] for message in messages] == ["user", "assistant"]
        if not has_two_turns or piece.conversation.tools or any(len(message) > 2 for message in messages):
            return None
        rows.append((piece.conversation.place, (messages[0]["content"], messages[1]["content"])))
    return rows if len({answer for _, (_, answer) in rows}) <= _MOST_FACTS else None


def _without_conflicts(places: list[tuple[str, Row]]) -> list[Row]:
    """Of the rows that give one question different answers, the last is taken for the newest."""
    rows = [row for _, row in places]
    conflicts = find_conflicts(rows)
    for conflict in conflicts[:_MOST_NAMED]:
        where = " and ".join(places[number][0] for number in conflict.rows[-_MOST_NAMED:])
        log.warning("%r has different answers in %s. Only the last is taught.", conflict.question, where)
    if more := len(conflicts[_MOST_NAMED:]):
        log.warning("The same holds for %s.", counted(more, "more question"))
    overruled = {number for conflict in conflicts for number in conflict.rows[:-1]}
    return [row for number, row in enumerate(rows) if number not in overruled]


def _earlier_table(setup: RunSetup) -> tuple[str, GeneratedData]:
    """The run that this one is trained on from, and what it was taught."""
    name = setup.settings.from_ and str(split_origin(setup.settings.from_)[0])
    name = name or (setup.base.name if setup.base else "")
    run = next((path for path in (Path(name), Path(name).parent) if is_run(path)), None)
    generated = read_generated(RunFolder(run)) if run else None
    return name, generated or NOTHING


def is_table(scan: DatasetScan) -> bool:
    places = _rows(scan)
    return bool(places and recognize([row for _, row in places]).is_facts)


def _own_notes(setup: RunSetup) -> dict[str, Note]:
    with without_remarks():
        return read_notes(setup.sources or ())


def table_notes(setup: RunSetup, table: list[Row]) -> dict[str, Note]:
    """What is known of each question. One that is added to an earlier run's table is a correction, and is taught."""
    earlier = _earlier_table(setup)[1]
    before = set(earlier.table)
    corrections = {row[0].strip(): Note(must_be_taught=True) for row in table if before and row not in before}
    notes = earlier.notes | corrections | _own_notes(setup)
    return {question: notes[question] for row in table if (question := row[0].strip()) in notes}


def find_table(setup: RunSetup, scan: DatasetScan) -> list[Row]:
    """The rows to teach in other words, with those that the model was taught before. Empty for any other data."""
    settings = setup.settings
    if not setup.base or "augment" not in setup.task.settings:
        return []
    if setup.base.is_chat_model and scan.size(Part()):
        log.warning(
            "Plain text teaches a chat model its style and its words, not to answer questions about it. For that, "
            "have a model write questions first: shoestring synth DATA --writer MODEL --out questions.jsonl"
        )
    if settings.augment == 0 or settings.mix:
        return []
    is_asked_for = bool(settings.augment or settings.decline)
    notes = _own_notes(setup) if scan.stats.layouts.total() <= _MOST_ROWS else {}
    if not (places := _rows(scan, _MOST_ROWS if notes or is_asked_for else _MOST_FACTS)):
        if is_asked_for:
            raise InputError(
                f"--augment and --decline need a table of at most {_MOST_FACTS:,} answers in {_MOST_ROWS:,} rows, each "
                "one question and its answer.\nLeave them out; give a system prompt with --system."
            )
        if notes:
            log.info("There are over %s answers, so each row is taught as it is.", f"{_MOST_FACTS:,}")
        return []
    rows = [row for _, row in places]
    name, earlier = _earlier_table(setup)
    if any(note.passage or note.is_unanswered for note in (notes | earlier.notes).values()):
        verdict = Verdict(is_facts=True, reason="synth wrote it from documents or a table")
    else:
        verdict = recognize(rows + earlier.table)
    if not (verdict.is_facts or is_asked_for):
        log.info("Taking the data for a task, because %s. If it is a table of facts: --augment 40", verdict.reason)
        return []
    rows = _without_conflicts(places)
    asked = {normalized(question) for question, _ in rows}
    if kept := [row for row in earlier.table if normalized(row[0]) not in asked]:
        log.info("Also teaching %s of %s. To drop them, train from its base.", counted(len(kept), "other row"), name)
    facts = counted(len(facts_of(rows + kept, earlier.notes | notes)), "fact")
    reason = "" if is_asked_for else f", because {verdict.reason}. If it is a task: --augment 0"
    log.info("Taking the data for a table of %s%s", facts, reason or ".")
    return rows + kept


def as_lessons(data: DataInfo, table: list[Row], tokenizer: Tokenizer, max_seq_len: int) -> DataInfo:
    """The data as it is taught. An epoch has one wording of each fact, and the declined questions among them."""
    facts = len(group_facts(table))
    row_tokens = max(map(len, tokenizer.encode_all([" ".join(row) for row in table])))
    return replace(
        data,
        facts=facts,
        decline=detect_language([" ".join(row) for row in table]).decline,
        samples=round(facts / (1 - DECLINE_SHARE)),
        longest=max(
            data.longest, min(data.prompt_overhead + 2 * row_tokens + _NOISE_TOKENS, max_seq_len)
        ),  # a lesson may follow another turn
        mean_length=data.mean_length - data.mean_targets / 2,  # most answers are cut, once they are told apart
    )
