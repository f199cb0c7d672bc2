"""Before and after, for a task with scores of its own: the model as it was, the tuned one, and a keyword search."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from shoestring.data import OnProgress
from shoestring.data.readers.records import Conversation
from shoestring.data.sampling.batches import spread_indices
from shoestring.data.sampling.corpus import Texts
from shoestring.data.scan import Part
from shoestring.inference.loading import LoadedModel
from shoestring.models.saved import ModelFiles, base_config, open_saved
from shoestring.planning.execution import computing
from shoestring.runs.comparison import Answer, Comparison, Scores
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.tasks import task_named
from shoestring.tasks.heads.head_task import HeadTask, Judgement
from shoestring.tasks.task import Tokenization
from shoestring.training.estimate.other_work import FEWEST_CHARACTERS
from shoestring.training.start_model import start_model

_FEWEST = 30  # records that are scored, however short the run
_MOST_CHARACTERS = 1_000_000  # in those, and in the taught records that a keyword search may use
_MOST_TAUGHT = 20_000
_MOST_CONFUSIONS = 50
_SHOWN = 1000  # characters of each text


def _records(texts: Texts, *, held_out: bool) -> Iterator[Conversation]:
    if held_out and texts.val:
        pieces = iter(()) if texts.validates_on_taught else texts.val.pieces(Part(is_chat=True))
    else:
        pieces = (piece for piece in texts.train.pieces(Part(is_chat=True)) if piece.held_out == held_out)
    return (piece.conversation for piece in pieces if piece.conversation)


def _some(texts: Texts, most: int, most_characters: int, *, held_out: bool) -> tuple[list[Conversation], int]:
    """At most about so much, from all over the data, and how many there are."""
    total = 0
    characters = 1
    for record in _records(texts, held_out=held_out):
        total += 1
        characters += len(record.text)
    chosen = set(spread_indices(total, min(most, max(_FEWEST, most_characters * total // characters))))
    return [each for index, each in enumerate(_records(texts, held_out=held_out)) if index in chosen], total


def _model_before(folder: RunFolder, tuned: ModelFiles) -> ModelFiles | None:
    """None if it had no head for the task. Any encoder can be pooled."""
    if folder.record().origin.run:
        return start_model(folder)
    base = base_config(folder)
    if tuned.config.head == "embedding":
        base = replace(base, head="embedding", labels=(), pooling=tuned.config.pooling)
    if base.head != tuned.config.head:
        return None
    return ModelFiles(folder.base_record().name, base, tuned.tokenizer, folder.base_files())


def compare_by_task(folder: RunFolder, texts: Texts, settings: Settings, progress: OnProgress) -> Comparison:
    """On records that were never trained on. If there are none, the taught ones are scored, and no keyword search."""
    config = folder.config()
    task = task_named(config.objective)
    assert isinstance(task, HeadTask)
    saved = folder.checkpoints.progress()
    # A character for each token that was trained on: about a quarter of the run's text.
    characters = min(max(FEWEST_CHARACTERS, saved.tokens if saved else 0), _MOST_CHARACTERS)
    records, total = _some(texts, task.most_compared, characters, held_out=True)
    is_held_out = bool(records)
    if is_held_out:
        taught = _some(texts, _MOST_TAUGHT, _MOST_CHARACTERS, held_out=False)[0]
    else:
        records, total = _some(texts, task.most_compared, characters, held_out=False)
        taught = []
    everything = [*records, *taught]
    work_bytes = sum(1500 + 16 * len(record.text) for record in everything)
    longest = max(len(record.as_json().encode()) for record in everything)  # no sample has twice as many tokens

    def judged(model: ModelFiles, doing: str) -> Judgement:
        progress(doing, 0, 0)
        own = Settings(memory=settings.memory, threads=settings.threads, seq=min(config.seq, 2 * longest + 64))
        vectors = task.scoring_bytes(model.config, 5 * len(records), 0)
        with LoadedModel(model, own, work_bytes=work_bytes + vectors) as loaded, loaded.running() as runner:
            return task.judge(runner, Tokenization(model.tokenizer, own, runner.seq, model.config), records, taught)

    with computing(settings.threads), open_saved(str(folder.path), quiet=True) as tuned:
        assert tuned.step is not None
        start = _model_before(folder, tuned)
        before = judged(start, "Scoring the model as it was") if start else Judgement({}, [])
        after = judged(tuned, "Scoring the tuned model")
    tokenization = Tokenization(tuned.tokenizer, config, config.seq, tuned.config)
    keyword = task.judge(None, tokenization, records, taught).scores if is_held_out else {}

    answers = tuple(
        Answer(
            new.question[:_SHOWN],
            new.expected[:_SHOWN],
            old.found[:_SHOWN] if old else "",
            new.found[:_SHOWN],
            new.is_right,
            is_held_out,
            bool(old and old.is_right),
        )
        for new, old in itertools.zip_longest(after.verdicts, before.verdicts)
    )
    first = next(iter(after.scores))
    return Comparison(
        tuned.step,
        is_held_out,
        total,
        answers,
        before.scores,
        after.scores,
        scores=Scores(max(0.0, after.scores[first]), max(0.0, keyword[first])) if is_held_out else Scores(),
        main_score=task.main_score(after.scores),
        keyword=keyword,
        confusions=tuple((*pair, count) for pair, count in after.confusions.most_common(_MOST_CONFUSIONS)),
    )
