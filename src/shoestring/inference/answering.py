"""A model's answers to the questions in a file, for `predict` and `eval --generate`."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.questions import Question, read_questions
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.records import BadRecord, ReadStats
from shoestring.data.readers.sources import find_sources
from shoestring.errors import InputError
from shoestring.inference.batched import (
    MOST_SLOTS,
    BatchGenerator,
    Generated,
    IsEnough,
    is_worth_replaying,
    shared_length,
)
from shoestring.inference.loading import LoadedModel, packed_if_faster
from shoestring.inference.sampling import Sampling
from shoestring.kernels.buffers import POOL
from shoestring.models.saved import ModelFiles
from shoestring.settings.recipe import default
from shoestring.settings.schema import Settings
from shoestring.settings.units import counted

_MAX_TOKENS = 512
log = logging.getLogger(__name__)


def answer_sampling(max_tokens: int | None, temperature: float | None = None, seed: int | None = None) -> Sampling:
    """Greedy unless a temperature is given."""
    return Sampling.parse(
        {"max_tokens": default(max_tokens, _MAX_TOKENS), "temperature": temperature or 0, "seed": seed}
    )


def questions_for(settings: Settings, saved: ModelFiles | None = None) -> list[Question]:
    """Without --columns, those that the model was trained with are looked for."""
    if not settings.data:
        raise InputError("there is nothing to answer.\nName files or folders.")
    columns = settings.columns or (saved and saved.metadata.get("settings", Settings()).columns)
    stats = ReadStats()
    questions = read_questions(
        find_sources(settings.data, split="test"), ReaderOptions.of(settings.changed(columns=columns)), stats
    )
    for reason, count in stats.skipped.items():
        log.warning("Skipped %d (%s), such as %s", count, reason, stats.examples[reason])
    return questions


def generate_all(
    opened: LoadedModel,
    vocab: int,
    prompts: Mapping[int, list[int]],
    sampling: Sampling,
    stops: Collection[int],
    is_enough: IsEnough = lambda *_: False,
) -> Iterator[Generated]:
    """As many at once as the budget has room for."""
    runner = opened.runner
    shared = shared_length(prompts.values())
    slot_bytes = max(1, runner.model.cache_bytes(runner.seq - shared))
    most = min(MOST_SLOTS if runner.model.has_kv_cache else 1, runner.seq, len(prompts))
    graph_bytes = runner.model.replay_bytes(most)
    replays = is_worth_replaying(runner) and 2 * graph_bytes < opened.spare_bytes
    slots = min(most, 1 + (opened.spare_bytes - (graph_bytes if replays else 0)) // slot_bytes)
    POOL.set_limit(runner.plan.pool_bytes + (slots - 1) * slot_bytes)
    prefix = next(iter(prompts.values()))[:shared]
    return BatchGenerator(runner, vocab, slots, prefix, replays=replays).generate(prompts, sampling, stops, is_enough)


class Answerer:
    def __init__(
        self, saved: ModelFiles, settings: Settings, questions: Sequence[Question], sampling: Sampling
    ) -> None:
        """Checks every question, and loads nothing yet."""
        self._saved = packed_if_faster(saved, settings.base_bits)
        self._settings = settings
        self._sampling = sampling
        self._chat = Chat(saved.tokenizer, settings.system)
        if settings.seq:
            saved.config.for_seq(settings.seq)
        self._max_seq_len = settings.seq or saved.config.max_seq_len
        self.prompts = [self._prompt(question) for question in questions]
        if not saved.tokenizer.config.get("chat_template"):
            log.warning("This model was not trained on conversations, and may not answer like an assistant.")

    def _prompt(self, question: Question) -> list[int]:
        try:
            ids = self._chat.prompt(question.messages, question.tools)
        except BadRecord as bad:
            raise InputError(f"{question.place}: {bad.cause}.\n{bad.fix}") from None
        if len(ids) > self._max_seq_len:
            raise InputError(
                f"{question.place}: the prompt has {len(ids):,} tokens, and the model takes {self._max_seq_len:,}.\n"
                "Shorten it, or raise --seq."
            )
        return ids

    def answers(self, progress: OnProgress, done: Collection[int] = ()) -> Iterator[tuple[int, str]]:
        """Each question's index and answer, as they are finished, but for those that are `done`."""
        prompts = {index: ids for index, ids in enumerate(self.prompts) if index not in done}
        if not prompts:
            return
        seq = min(self._max_seq_len, max(map(len, self.prompts)) + self._sampling.max_tokens)
        tokenizer = self._saved.tokenizer
        cut = 0
        with contextlib.ExitStack() as stack:
            progress("Loading", 0, 0)
            opened = LoadedModel(self._saved, self._settings.changed(seq=seq), None, stack)
            generated = generate_all(opened, tokenizer.size, prompts, self._sampling, self._chat.stop_ids)
            for count, (index, ids, stop) in enumerate(generated, len(done) + 1):
                cut += stop is None
                yield index, tokenizer.decode(ids).removeprefix(" ")
                progress("Answering", count, len(self.prompts))
        if cut:
            log.warning(
                "%s did not end within --max-tokens %d, or the model's context.",
                counted(cut, "answer"),
                self._sampling.max_tokens,
            )
