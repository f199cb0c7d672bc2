"""Before and after: how a fine-tune answers, beside the model that it began with and a keyword lookup."""

import logging
import shlex
import statistics
from collections.abc import Iterator, Sequence
from typing import TypeVar

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.facts.general import everyday_questions
from shoestring.data.facts.lookup import Lookup
from shoestring.data.facts.notes import Note, Notes, best_passages, read_notes
from shoestring.data.facts.words import has_answer
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import Conversation, Labelled, PreferenceExample
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.batches import spread_indices
from shoestring.data.sampling.corpus import Texts
from shoestring.data.scan import Part
from shoestring.errors import InputError
from shoestring.inference.comparing import ComparedExample, ask
from shoestring.models.saved import open_saved
from shoestring.planning.execution import computing
from shoestring.runs.comparison import Answer, Comparison, Scores, read_comparison
from shoestring.runs.folder import RunFolder
from shoestring.settings.run_config import default
from shoestring.settings.schema import HELD_OUT, Settings
from shoestring.synth.replay import turns
from shoestring.synth.stored import read_generated
from shoestring.tasks import task_named
from shoestring.tasks.scores import is_right, scores
from shoestring.training.estimate.other_work import FEWEST_HELD_OUT, MOST_ASKED, examples_asked
from shoestring.training.observer import Observer
from shoestring.training.setup.texts import scan_data, split, without_remarks
from shoestring.training.start_model import start_model
from shoestring.training.task_comparison import compare_by_task

T = TypeVar("T")
_MOST_LOOKED_UP = 5000  # training questions
_EVERYDAY_TOKENS = 40
log = logging.getLogger(__name__)


def can_compare(folder: RunFolder) -> bool:
    """Whether it is a fine-tune of a task with its own scores, one that has learned to answer, or of a chat model."""
    record = folder.record()
    if record.base and task_named(record.recipe["objective"]).main_scores:
        return True
    return bool(record.base and record.head == "causal_lm" and record.tokenizer_config.get("chat_template"))


def _texts(folder: RunFolder, progress: OnProgress) -> Texts:
    config = folder.config()
    reading = ReaderOptions.of(config, task_named(config.objective).records)
    with without_remarks():
        scans = scan_data(find_sources(config.data or ()), config, reading, progress)
    texts = split(*scans, default(config.hold_out, HELD_OUT))
    if texts.fingerprint != folder.record().data_fingerprint:
        raise InputError(f"{', '.join(config.data or ())} has changed since the run began.\nPut it back as it was.")
    return texts


def _conversations(texts: Texts, *, held_out: bool) -> Iterator[Conversation]:
    """Those whose answer is a good one."""
    if held_out and texts.val:
        pieces = iter(()) if texts.validates_on_taught else texts.val.pieces(Part(is_chat=True))
    else:
        pieces = (piece for piece in texts.train.pieces(Part(is_chat=True)) if piece.held_out == held_out)
    found = (piece.conversation for piece in pieces if piece.conversation)
    return (each for each in found if not isinstance(each, PreferenceExample) or each.is_good)


def _spread(items: Sequence[T], most: int) -> list[T]:
    return [items[index] for index in spread_indices(len(items), most)]


def _some(texts: Texts, most: int, *, held_out: bool) -> tuple[list[Conversation], int]:
    """At most that many, from all over the data, and how many there are."""
    total = sum(1 for _ in _conversations(texts, held_out=held_out))
    chosen = set(spread_indices(total, most))
    return [each for index, each in enumerate(_conversations(texts, held_out=held_out)) if index in chosen], total


def _verdicts(texts: Sequence[str], examples: Sequence[ComparedExample], notes: Notes) -> list[bool]:
    """A question about a document is also answered by any text that holds its short answer."""
    exact = is_right(texts, [example.accepted or example.expected for example in examples])
    short = (notes.get(example.question.strip(), Note()).short_answer for example in examples)
    return [right or has_answer(text, answer) for right, text, answer in zip(exact, texts, short, strict=True)]


def _lookup_score(known: Sequence[ComparedExample], asked: Sequence[ComparedExample], notes: Notes) -> float:
    lookup = Lookup([example.question for example in known])
    nearest = (lookup.nearest(example.question) for example in asked)
    found = ["" if index is None else known[index].expected for index in nearest]
    return statistics.fmean(_verdicts(found, asked, notes))


def _with_passages(examples: Sequence[ComparedExample], notes: Notes, chat: Chat, seq: int) -> list[ComparedExample]:
    """The same questions, each after the passage that a keyword search finds. None unless all are about documents."""
    if not all(notes.get(example.question.strip(), Note()).passage for example in examples):
        return []
    passages = dict.fromkeys(note.passage for note in notes.values() if note.passage)
    found = best_passages([example.question for example in examples], passages)
    asked = [
        example._replace(prompt=chat.prompt(turns(f"{passage}\n\n{example.question}")))
        for example, passage in zip(examples, found, strict=True)
    ]
    return asked if all(len(each.prompt) + each.most_tokens <= seq for each in asked) else []


def _answers(
    examples: Sequence[ComparedExample], before: Sequence[str], after: Sequence[str], notes: Notes
) -> tuple[Answer, ...]:
    verdicts = zip(_verdicts(after, examples, notes), _verdicts(before, examples, notes), strict=True)
    return tuple(
        Answer(example.question, example.expected, old, new, right, example.is_held_out, was_right)
        for example, old, new, (right, was_right) in zip(examples, before, after, verdicts, strict=True)
    )


def compare(folder: RunFolder, settings: Settings, progress: OnProgress, most: int = MOST_ASKED) -> Comparison:
    """On examples that were never trained on; and on taught ones if those are too few, or if it is a table of facts."""
    texts = _texts(folder, progress)
    if task_named(folder.config().objective).main_scores:
        return compare_by_task(folder, texts, settings, progress)
    held_out, total = _some(texts, most, held_out=True)
    training, training_total = _some(texts, _MOST_LOOKED_UP, held_out=False)
    generated = read_generated(folder)
    is_table = bool(generated and generated.table)
    if generated and is_table:
        notes = generated.notes
        tested = set(generated.unseen)
        training = [Labelled.of(*row) for row in generated.table if (row[0].strip(), row[1].strip()) not in tested]
        training_total = len(training)
        if not held_out:
            held_out = [Labelled.of(*row) for row in _spread(generated.unseen, most)]
            total = len(generated.unseen)
    else:
        with without_remarks():
            notes = read_notes(find_sources(folder.config().data or ()))
    is_held_out = total >= (1 if is_table else FEWEST_HELD_OUT)

    with computing(settings.threads), open_saved(str(folder.path), quiet=True) as tuned:
        assert tuned.step is not None
        start = start_model(folder, tuned.tokenizer)
        chat = Chat(tuned.tokenizer)
        seq = start.config.max_seq_len

        def as_examples(conversations: Sequence[Conversation], *, is_held_out: bool) -> list[ComparedExample]:
            return [
                found
                for each in conversations
                if (found := ComparedExample.of(each, chat, seq, is_held_out=is_held_out))
            ]

        known = as_examples(training, is_held_out=False)
        unseen = as_examples(held_out, is_held_out=True)
        taught = [each for each in known if not notes.get(each.question.strip(), Note()).is_unanswered]
        examples = (_spread(taught, most) if is_table or not is_held_out else []) + unseen
        open_book = _with_passages(unseen, notes, chat, seq) if unseen and is_held_out else []
        questions = _spread(everyday_questions(), most)
        prompts = [chat.prompt(turns(question.prompt)) for question in questions]
        everyday = [ComparedExample("", "", prompt, _EVERYDAY_TOKENS, True) for prompt in prompts]
        if any(len(prompt) + _EVERYDAY_TOKENS > seq for prompt in prompts):
            questions, everyday = [], []
        before = ask(start, settings, examples + everyday + open_book, progress, "Asking the model as it was")
        after = ask(tuned, settings, examples + everyday, progress, "Asking the tuned model")

    count = len(examples)
    before, read = before[: len(after)], before[len(after) :]
    answers = _answers(examples, before[:count], after[:count], notes)
    general = tuple(
        Answer(each.prompt, each.accepted[0], old, new, each.is_right(new), True, each.is_right(old))
        for each, old, new in zip(questions, before[count:], after[count:], strict=True)
    )
    scored = [answer for answer in answers if answer.is_held_out == is_held_out and answer.expected]
    expected = [
        each.accepted or each.expected for each in examples if each.is_held_out == is_held_out and each.expected
    ]
    is_tested = is_held_out and bool(scored)
    return Comparison(
        tuned.step,
        is_held_out,
        total if is_held_out else training_total,
        answers,
        before=scores([answer.before for answer in scored], expected) if scored else {},
        after=scores([answer.after for answer in scored], expected) if scored else {},
        everyday=general,
        scores=Scores(
            unseen=statistics.fmean(answer.is_right for answer in scored) if is_tested else None,
            lookup=_lookup_score(known, [e for e in unseen if e.expected], notes) if is_tested and known else None,
            with_passage=statistics.fmean(_verdicts(read, open_book, notes)) if open_book else None,
            everyday_before=statistics.fmean(answer.was_right for answer in general) if general else None,
            everyday_after=statistics.fmean(answer.is_right for answer in general) if general else None,
        ),
        is_table=is_table,
    )


def finish_with_a_comparison(folder: RunFolder, steps: int, observer: Observer) -> None:
    """A short run is asked fewer questions; `report` asks them all."""
    record = folder.record()
    config = folder.config()
    if config.compare is False or not can_compare(folder):
        return
    later = f"To compare them: shoestring report {shlex.quote(str(folder.path))}"
    if config.deadline or record.device != "cpu":
        cause = "it might pass the --deadline" if config.deadline else "that runs on the CPU"
        log.info("The answers before and after were not compared, as %s. %s", cause, later)
        return
    most = examples_asked(steps - record.origin.step)
    try:
        comparison = read_comparison(folder.path, record.model_step) or compare(folder, config, observer.progress, most)
    except (InputError, OSError) as error:  # the run itself is finished
        log.warning("The answers before and after were not compared: %s", str(error).splitlines()[0])
        return
    comparison.write(folder.path)
    observer.compared(comparison)
    for verdict in comparison.verdicts:
        log.warning("%s", verdict)
