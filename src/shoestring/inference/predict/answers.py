"""A model's answers to the questions in a file, for `predict` and `eval --generate`."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.questions import Question, read_questions
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import BadRecord, ReadStats
from shoestring.data.readers.sources import find_sources
from shoestring.errors import InputError
from shoestring.inference.generator import Request
from shoestring.inference.loading import LoadedModel
from shoestring.inference.predict.journal import Journal
from shoestring.inference.sampling import Sampling
from shoestring.settings.schema import Settings
from shoestring.settings.units import counted

_DEFAULTS = {"max_tokens": 512, "temperature": 0}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Completion:
    row: dict[str, Any]  # what was asked
    text: str
    finish_reason: str  # "stop", or "length" if it was cut off


def questions_for(settings: Settings) -> list[Question]:
    if not settings.data:
        raise InputError("there is nothing to answer.\nName files or folders.")
    stats = ReadStats()
    questions = read_questions(find_sources(settings.data, split="test"), ReaderOptions.of(settings), stats)
    for reason, count in stats.skipped.items():
        log.warning("Skipped %d (%s), such as %s", count, reason, stats.examples[reason])
    return questions


def _prompt(chat: Chat, question: Question, max_seq_len: int) -> list[int]:
    try:
        ids = chat.prompt(question.messages, question.tools)
    except BadRecord as bad:
        raise InputError(f"{question.place}: {bad.cause}.\n{bad.fix}") from None
    if len(ids) > max_seq_len:
        raise InputError(
            f"{question.place}: the prompt has {len(ids):,} tokens, and the model takes {max_seq_len:,}.\n"
            "Shorten it, or raise --seq."
        )
    return ids


def complete(
    loaded: LoadedModel,
    chat: Chat,
    questions: Sequence[Question],
    options: Mapping[str, object],
    progress: OnProgress,
    out: Path | None = None,
) -> Iterator[Completion]:
    """Every question is checked first. With `out`, the answers are kept in a journal beside it."""
    sampling = Sampling.parse(_DEFAULTS | {name: value for name, value in options.items() if value is not None})
    prompts = [_prompt(chat, question, loaded.max_seq_len) for question in questions]
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in loaded.saved.files]
    job = json.dumps([files, prompts, loaded.settings.base_bits, loaded.settings.seq, sampling.model_dump()])
    journal = Journal(out, xxhash.xxh3_128_hexdigest(job.encode())) if out else None
    answers = dict(journal.answers) if journal else {}
    if answers:
        log.info("Going on after %s of %s.", counted(len(answers), "answer"), f"{len(questions):,}")
    progress("Loading", 0, 0)
    requests = [Request(ids, sampling, chat.stop_ids, key) for key, ids in enumerate(prompts) if key not in answers]
    for answer in loaded.generate(requests):
        assert answer.request.key is not None
        answers[answer.request.key] = [answer.text, str(answer.finish_reason)]
        if journal:
            journal.add(answer.request.key, answers[answer.request.key])
        progress("Answering", len(answers), len(prompts))
    if cut := sum(reason == "length" for _, reason in answers.values()):
        log.warning(
            "%s did not end within --max-tokens %d, or the model's context.",
            counted(cut, "answer"),
            sampling.max_tokens,
        )
    return (Completion(question.row, *answers[index]) for index, question in enumerate(questions))
