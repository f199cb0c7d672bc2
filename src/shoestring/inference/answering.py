"""A model's answers to the questions in a file, for `predict` and `eval --generate`."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.questions import Question, read_questions
from shoestring.data.readers.options import Reading
from shoestring.data.readers.records import BadRecord, Tally
from shoestring.data.readers.sources import find_sources
from shoestring.errors import InputError
from shoestring.inference.batched import MOST_SLOTS, BatchGenerator, shared_length
from shoestring.inference.generate import Sampling
from shoestring.inference.loading import Opened
from shoestring.kernels.buffers import POOL
from shoestring.kernels.library import is_native
from shoestring.models.config import ModelConfig
from shoestring.models.saved import Saved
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


def questions_for(saved: Saved, settings: Settings) -> list[Question]:
    if not settings.data:
        raise InputError("there is nothing to answer.\nName files or folders.")
    columns = settings.columns or saved.facts.get("settings", Settings()).columns
    tally = Tally()
    questions = read_questions(
        find_sources(settings.data, split="test"), Reading.of(settings.changed(columns=columns)), tally
    )
    for reason, count in tally.skipped.items():
        log.warning("Skipped %d (%s), such as %s", count, reason, tally.examples[reason])
    return questions


def _as_it_runs(config: ModelConfig, base_bits: int | None) -> ModelConfig:
    can_pack = not (config.is_packed or config.ternary or config.factors)
    if base_bits and not can_pack:
        raise InputError("--base-bits has no effect on a GGUF, ternary or low-rank model.\nLeave it out.")
    return replace(config, base_bits=base_bits or (8 if can_pack and is_native() else 32))


class Answerer:
    def __init__(self, saved: Saved, settings: Settings, questions: Sequence[Question], sampling: Sampling) -> None:
        """Checks every question, and loads nothing yet."""
        self._saved = replace(saved, config=_as_it_runs(saved.config, settings.base_bits))
        self._settings = settings
        self._sampling = sampling
        self._chat = Chat(saved.tokenizer, settings.system)
        if settings.seq:
            saved.config.for_seq(settings.seq)
        self._reach = settings.seq or saved.config.reach
        self.prompts = [self._prompt(question) for question in questions]
        if not saved.tokenizer.config.get("chat_template"):
            log.warning("This model was not trained on conversations, and may not answer like an assistant.")

    def _prompt(self, question: Question) -> list[int]:
        try:
            ids = self._chat.prompt(question.messages, question.tools)
        except BadRecord as bad:
            raise InputError(f"{question.place}: {bad.cause}.\n{bad.fix}") from None
        if len(ids) > self._reach:
            raise InputError(
                f"{question.place}: the prompt has {len(ids):,} tokens, and the model takes {self._reach:,}.\n"
                "Shorten it, or raise --seq."
            )
        return ids

    def answers(self, progress: OnProgress, done: Collection[int] = ()) -> Iterator[tuple[int, str]]:
        """Each question's index and answer, as they are finished, but for those that are `done`."""
        prompts = {index: ids for index, ids in enumerate(self.prompts) if index not in done}
        if not prompts:
            return
        seq = min(self._reach, max(map(len, self.prompts)) + self._sampling.max_tokens)
        shared = shared_length(self.prompts)
        tokenizer = self._saved.tokenizer
        cut = 0
        with contextlib.ExitStack() as stack:
            progress("Loading", 0, 0)
            opened = Opened(self._saved, self._settings.changed(seq=seq), None, stack)
            slot_bytes = (seq - shared) * opened.passes.model.cache_bytes_per_token
            slots = min(MOST_SLOTS, seq, len(prompts), 1 + opened.spare_bytes // slot_bytes)
            POOL.set_limit(POOL.limit + (slots - 1) * slot_bytes)
            generator = BatchGenerator(opened.passes, tokenizer.size, slots, self.prompts[0][:shared])
            generated = generator.generate(prompts, self._sampling, self._chat.stop_ids)
            for count, (index, ids, has_ended) in enumerate(generated, len(done) + 1):
                cut += not has_ended
                yield index, tokenizer.decode(ids).removeprefix(" ")
                progress("Answering", count, len(self.prompts))
        if cut:
            log.warning(
                "%s did not end within --max-tokens %d, or the model's context.",
                counted(cut, "answer"),
                self._sampling.max_tokens,
            )
