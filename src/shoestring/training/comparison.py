"""Before and after: how a fine-tune answers its examples, beside the model that it began with."""

import itertools
import logging
import shlex
import statistics
from collections.abc import Callable, Iterator, Sequence

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import Conversation
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.batches import spread_indices
from shoestring.data.sampling.corpus import Texts
from shoestring.data.scan import Part
from shoestring.errors import InputError
from shoestring.inference.comparing import Example, ask
from shoestring.inference.generator import MOST_SLOTS, shared_prefix
from shoestring.models.saved import ModelFiles, base_config, open_saved
from shoestring.planning.execution import computing
from shoestring.runs.comparison import FORGETTING, Answer, Comparison, read_comparison
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.tasks import task_named
from shoestring.tasks.scores import is_right, scores
from shoestring.training.observer import Observer
from shoestring.training.setup.texts import read_texts, without_remarks

MOST_TAUGHT = 200  # examples that are asked
_FEWEST_HELD_OUT = 20  # to score by
_FEWEST_SHOWN = 3
_SHARE_OF_THE_RUN = 0.1
# Work, in tokens through a forward pass.
_TRAINED_TOKEN = 2.5
_STEP = 300  # whatever its size
_PASS = 25  # a pass of the generator, whatever its size
_LOADING = 500  # with the general questions
log = logging.getLogger(__name__)


def can_compare(folder: RunFolder) -> bool:
    """A branch of a full fine-tune does not have the weights that its parent began with."""
    record = folder.record()
    has_first_weights = bool(record.base and record.base.files) and bool(
        record.recipe.get("lora") or not record.origin.run
    )
    return has_first_weights and record.head == "causal_lm" and task_named(record.recipe["objective"]).is_supervised


def _texts(folder: RunFolder, progress: OnProgress) -> Texts:
    settings = folder.settings()
    record = folder.record()
    reading = ReaderOptions.of(settings)
    with without_remarks():
        texts = read_texts(find_sources(settings.data or ()), settings, reading, progress)
    if texts.fingerprint != record.data_fingerprint:
        raise InputError(f"{', '.join(settings.data or ())} has changed since the run began.\nPut it back as it was.")
    return texts


def _conversations(texts: Texts, *, held_out: bool) -> Iterator[Conversation]:
    if held_out and texts.val:
        pieces = iter(()) if texts.validates_on_taught else texts.val.pieces(Part(is_chat=True))
    else:
        pieces = (piece for piece in texts.train.pieces(Part(is_chat=True)) if piece.held_out == held_out)
    return (piece.conversation for piece in pieces if piece.conversation)


def _examples(texts: Texts, chat: Chat, seq: int, most: int | None, *, held_out: bool) -> tuple[list[Example], int]:
    """At most that many, from all over the data, and how many there are."""
    total = sum(1 for _ in _conversations(texts, held_out=held_out))
    chosen = set(spread_indices(total, most or total))
    conversations = (each for index, each in enumerate(_conversations(texts, held_out=held_out)) if index in chosen)
    return [example for each in conversations if (example := Example.of(each, chat, seq, is_held_out=held_out))], total


def _base(folder: RunFolder, tuned: ModelFiles) -> ModelFiles:
    if tuned.config.lora:
        return tuned.without_adapters
    return ModelFiles(folder.base_record().name, base_config(folder), tuned.tokenizer, folder.base_files())


def compare(
    folder: RunFolder,
    settings: Settings,
    progress: OnProgress,
    most: int | None = None,
    affordable: Callable[[list[Example]], list[Example] | None] = lambda examples: examples,
) -> Comparison | None:
    """On held-out examples; if they are too few, on taught ones too. `affordable` may cut them down, or refuse."""
    texts = _texts(folder, progress)
    with computing(settings.threads), open_saved(str(folder.path), quiet=True) as tuned:
        assert tuned.step is not None
        chat = Chat(tuned.tokenizer)
        seq = min(folder.settings().seq or tuned.config.max_seq_len, base_config(folder).max_seq_len)
        examples, total = _examples(texts, chat, seq, most, held_out=True)
        if not (is_held_out := total >= _FEWEST_HELD_OUT):
            taught, total = _examples(texts, chat, seq, most or MOST_TAUGHT, held_out=False)
            examples = taught + examples
        if (asked := affordable(examples)) is None:
            return None
        known = read_comparison(folder.path, tuned.step)
        if known and len(known.answers) >= len(asked) and most is None:
            return known
        before = ask(_base(folder, tuned), settings, asked, progress, "Asking the model as it was")
        after = ask(tuned, settings, asked, progress, "Asking the tuned model")
    expected = [example.expected for example in asked]
    answers = tuple(
        Answer(example.question, example.expected, old, new, right, example.is_held_out)
        for example, old, new, right in zip(
            asked, before.answers, after.answers, is_right(after.answers, expected), strict=True
        )
    )
    scored = [answer for answer in answers if answer.is_held_out == is_held_out]
    expected = [answer.expected for answer in scored]
    return Comparison(
        tuned.step,
        is_held_out,
        total,
        answers,
        before=scores([answer.before for answer in scored], expected) if scored else {},
        after=scores([answer.after for answer in scored], expected) if scored else {},
        drift=after.general_loss - before.general_loss,
    )


def _work(examples: Sequence[Example]) -> float:
    """Of asking both models."""
    if not examples:
        return 2 * _LOADING
    shared = len(shared_prefix(example.prompt for example in examples))
    tokens = sum(len(example.prompt) - shared + example.most_tokens for example in examples)
    runner = max(example.most_tokens for example in examples) * -(-len(examples) // MOST_SLOTS)
    return 2 * (_LOADING + shared + tokens + _PASS * runner)


def _computed_share(examples: Sequence[Example], batch: int) -> float:
    """Of the tokens that the run counted: what all examples begin with, a step may compute only once."""
    if not examples:
        return 1.0
    shared = len(shared_prefix(example.prompt for example in examples))
    length = statistics.fmean(len(example.prompt) + example.most_tokens for example in examples)
    return 1 - (1 - 1 / batch) * shared / length


def _within(examples: list[Example], token_work: float, step_work: float, batch: int) -> list[Example] | None:
    work = token_work * _computed_share(examples, batch) + step_work
    counts = range(len(examples), min(_FEWEST_SHOWN, len(examples)) - 1, -1)
    choices = ([examples[index] for index in spread_indices(len(examples), count)] for count in counts)
    return next(itertools.dropwhile(lambda chosen: _work(chosen) > work, choices), None)


def finish_with_a_comparison(folder: RunFolder, steps: int, trained_tokens: int, observer: Observer) -> None:
    """In a tenth of the run's time. A run too short for that has none, and `report` makes it."""
    record = folder.record()
    settings = folder.settings()
    work = _SHARE_OF_THE_RUN * _TRAINED_TOKEN * (trained_tokens - record.origin.tokens) / record.processes
    if settings.lora_layers and record.base:  # the blocks below those may have run only once
        work *= settings.lora_layers / base_config(folder).shape.layers
    step_work = _SHARE_OF_THE_RUN * _STEP * (steps - record.origin.step)
    is_wanted = settings.compare is not False and not settings.deadline and record.device == "cpu"
    if not is_wanted or not can_compare(folder) or work < _work([]):
        return
    try:
        comparison = read_comparison(folder.path, record.model_step) or compare(
            folder,
            settings,
            observer.progress,
            MOST_TAUGHT,
            lambda examples: _within(examples, work, step_work, settings.batch or 1),
        )
    except (InputError, OSError) as error:  # the run itself is finished
        log.warning("The answers before and after were not compared: %s", str(error).splitlines()[0])
        return
    if comparison is None:
        return
    comparison.write(folder.path)
    observer.compared(comparison)
    if comparison.drift > FORGETTING:
        log.warning(
            "The model has forgotten much of how to answer other questions. If it must, train anew with a lower --lr "
            "or fewer --epochs, or add general conversations to the data. To see: shoestring chat %s",
            shlex.quote(str(folder.path)),
        )
