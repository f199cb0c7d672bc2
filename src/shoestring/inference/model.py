"""A trained model, ready to generate and to be evaluated within a memory budget."""

import contextlib
import logging
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.questions import MultipleChoice, as_multiple_choice, opens_with_multiple_choice
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.pairs import holds_only_pairs, holds_pairs
from shoestring.data.readers.reading import pieces
from shoestring.data.readers.records import BadRecord, Message
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.batches import Batch, Samples, evaluation_batches, spread_indices
from shoestring.data.sampling.codecs import report_all_cuts
from shoestring.data.sampling.labels import Framing
from shoestring.data.scan import DatasetScan, TextChunk
from shoestring.engine.runner import ModelRunner
from shoestring.errors import InputError
from shoestring.inference.answering import questions_for
from shoestring.inference.evaluate import Evaluation, accuracy, evaluate, evaluate_pairs
from shoestring.inference.generate import Continuation, as_text
from shoestring.inference.likelihood import evaluate_choices
from shoestring.inference.loading import LoadedModel, packed_if_faster
from shoestring.inference.predict import Prediction, predict, texts_of
from shoestring.inference.samples import scan_dataset, tokenized
from shoestring.inference.sampling import Sampling
from shoestring.kernels.buffers import POOL
from shoestring.kernels.library import announce_reference
from shoestring.models.saved import open_saved
from shoestring.planning.execution import computing
from shoestring.settings.recipe import default
from shoestring.settings.schema import Settings, StrPath

_REPLY = 1024  # tokens
_WORTH_PACKING = 50_000_000  # parameters; a smaller model writes faster than anyone reads
log = logging.getLogger(__name__)


def _require_unicode(text: str) -> None:
    if text != text.encode(errors="replace").decode():
        raise InputError("the prompt is not valid Unicode.\nSet the terminal to UTF-8.")


class LanguageModel:
    """What `shoestring.load` returns. `step` is the checkpoint's, or None for a model folder."""

    def __init__(
        self,
        name: str,
        checkpoint: str | None,
        settings: Settings,
        progress: OnProgress,
        window: int | None = None,
        *,
        only_writes: bool = False,
    ) -> None:
        self._threads = settings.threads
        self._progress = progress
        with contextlib.ExitStack() as stack, computing(self._threads):
            announce_reference()
            saved = stack.enter_context(open_saved(name, checkpoint))
            if only_writes or settings.base_bits:
                saved = packed_if_faster(saved, settings.base_bits, least_parameters=_WORTH_PACKING)
            self._opened = LoadedModel(saved, settings, window, stack)
            self._runner = self._opened.runner
            self._config = saved.config
            self._caches = stack.enter_context(contextlib.ExitStack())
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._tokenizer = saved.tokenizer
        self._trained_with = saved.metadata.get("settings", Settings())
        self._chat: Chat | None = None
        self._spare: Continuation | None = None  # of the last reply, whose cache the next one can use
        self.step = saved.step

    @contextlib.contextmanager
    def _computing(self) -> Iterator[ModelRunner]:
        if not self._close.alive:
            raise InputError("this model has been closed.\nLoad it again.")
        with computing(self._threads):
            POOL.set_limit(self._runner.plan.pool_bytes)
            yield self._runner

    def _require(self, objective: str) -> None:
        uses = {"causal": "generate or chat", "classify": "predict", "masked": "eval, or train --objective classify"}
        if (own := self._config.objective) != objective:
            cannot = "has no labels to give" if objective == "classify" else "cannot write text"
            raise InputError(f"this model's objective is {own}, so it {cannot}.\nUse it with {uses[own]}.")

    def _forget(self) -> None:
        self._spare = None
        self._caches.close()

    def _new_continuation(self) -> Continuation:
        self._forget()
        cache = self._caches.enter_context(self._opened.cache(peeks=True))
        return Continuation(self._runner, self._tokenizer.size, cache=cache, replays=self._opened.can_replay)

    def _encode(self, text: str) -> list[int]:
        """In pieces, as tokenizing takes some hundred bytes a character."""
        parts = (TextChunk(part, False, number == 0, False) for number, part in enumerate(pieces([text])))
        return [index for part in parts for index in self._tokenizer.encode_pieces([part])[0]]

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yield the continuation of `prompt` as it is made. A temperature of 0 is greedy."""
        options = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
        }
        return self._continued(prompt, options)

    def _continued(self, prompt: str, options: Mapping[str, float | None]) -> Iterator[str]:
        sampling = Sampling.of_model(self._tokenizer.sampling, options)
        self._require("causal")
        _require_unicode(prompt)
        ids = self._tokenizer.start + self._encode(prompt)
        return self._stream(ids or [self._tokenizer.end_id], sampling)

    def _stream(self, ids: list[int], sampling: Sampling) -> Iterator[str]:
        with self._computing():
            tokens = self._new_continuation().tokens(ids, sampling, self._tokenizer.stop_ids)
            yield from as_text(self._tokenizer, ids, tokens)

    def generate(self, prompt: str = "", **options: float | None) -> str:
        """Return the continuation of `prompt`. Takes the options of `stream`."""
        return "".join(self._continued(prompt, options))

    def _chat_prompt(self, chat: Chat, messages: list[Message], room: int) -> list[int]:
        """Whole exchanges are forgotten, oldest first, until there is room for the reply."""
        first = int(messages[0]["role"] == "system")
        whole = len(messages)
        try:
            while len(ids := chat.prompt(messages)) > room:
                later = [i for i, message in enumerate(messages) if i > first and message["role"] == "user"]
                if not later:
                    break
                messages = messages[:first] + messages[later[0] :]
        except BadRecord as bad:
            raise InputError(f"{bad.cause}.\n{bad.fix}") from None
        if len(messages) < whole:
            log.warning(
                "The model takes %d tokens, so it no longer sees the first %d turns.",
                self._runner.seq,
                whole - len(messages),
            )
        return ids

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **options: float | None) -> Iterator[str]:
        """Yield the assistant's reply to `[{"role": ..., "content": ...}, ...]`. Takes the options of `stream`."""
        options["max_tokens"] = default(options.get("max_tokens"), _REPLY)
        sampling = Sampling.of_model(self._tokenizer.sampling, options)
        self._require("causal")
        turns = [dict(turn) if isinstance(turn, Mapping) else {} for turn in messages]
        if not turns or not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
            raise InputError('the messages are not a conversation.\nGive [{"role": "user", "content": "..."}].')
        _require_unicode("".join(turn["content"] for turn in turns))
        if self._chat is None:
            if not self._tokenizer.config.get("chat_template"):
                log.warning("This model was not trained on conversations, and may not answer like an assistant.")
            self._chat = Chat(self._tokenizer)
        room = (
            sys.maxsize if self._opened.window else self._runner.seq - min(sampling.max_tokens, self._runner.seq // 4)
        )
        return self._reply(self._chat_prompt(self._chat, turns, room), sampling, self._chat.stop_ids)

    def _reply(self, ids: list[int], sampling: Sampling, stops: list[int]) -> Iterator[str]:
        with self._computing():
            continuation = self._spare or self._new_continuation()
            self._spare = None
            yield from as_text(self._tokenizer, ids, continuation.tokens(ids, sampling, stops))
            self._spare = continuation

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: float | None) -> str:
        """Return the assistant's reply. Takes the options of `stream`."""
        return "".join(self.stream_chat(messages, **options))

    def evaluate(
        self,
        *data: StrPath,
        eval_tokens: int | str | None = None,
        columns: str | Mapping[str, str] | None = None,
        system: str | None = None,
        skip_bad: bool | None = None,
    ) -> Evaluation:
        """Score all of the data, or about `eval_tokens` spread evenly over it. Of a conversation, only the answers."""
        given = {"data": data, "eval_tokens": eval_tokens, "columns": columns, "system": system, "skip_bad": skip_bad}
        if not (settings := Settings.parse(given)).data:
            raise InputError("there is nothing to evaluate.\nName files or folders.")
        if settings.system and self._config.objective != "causal":
            raise InputError("--system has no effect on this model, which holds no conversations.\nLeave it out.")
        config = self._config
        if config.generates and not settings.system and (questions := self._multiple_choice(settings)):
            with self._computing() as runner:
                self._forget()
                return evaluate_choices(runner, self._tokenizer, questions, self._progress)
        if not (config.generates and holds_pairs(settings, "test")) or self._opened.window:
            return self._evaluate(settings)
        preferred = self._evaluate(settings.changed(objective="dpo"))
        if holds_only_pairs(settings, "test"):
            return preferred
        plain = self._evaluate(settings)
        return replace(plain, accuracy=preferred.accuracy, accuracy_normalized=preferred.accuracy_normalized)

    def _evaluate(self, settings: Settings) -> Evaluation:
        config = self._config
        scan = self._scan(settings, labelled=bool(config.labels))
        self._progress("Tokenizing", 0, 0)
        with (
            self._computing() as runner,
            tokenized(scan, settings, config, self._tokenizer, self._opened.seq) as files,
        ):
            self._forget()
            report_all_cuts(files, self._opened.seq, "evaluation")
            batches = self._batches(files, settings.eval_tokens)
            if config.labels:
                return accuracy(runner, batches)
            if settings.objective:
                return evaluate_pairs(runner, batches, self._tokenizer)
            with self._opened.cache(peeks=False) as cache:
                return evaluate(Continuation(runner, 0, cache=cache) if cache else runner, batches, self._tokenizer)

    def _multiple_choice(self, settings: Settings) -> list[MultipleChoice]:
        """The questions, if that is what the data holds."""
        reading = ReaderOptions.of(settings)
        if self._opened.window or not opens_with_multiple_choice(
            find_sources(settings.data or (), split="test"), reading
        ):
            return []
        found = []
        for question in questions_for(settings):
            if (choice := as_multiple_choice(question, reading)) is None:
                raise InputError(
                    f"{question.place} has no choices with a right one, as the first record has.\n"
                    "Give multiple choice and other data to separate commands."
                )
            found.append(choice)
        if settings.eval_tokens:
            tokens_each = len(self._tokenizer.encode(" ".join([found[0].prompt, *found[0].choices])))
            return [found[index] for index in spread_indices(len(found), settings.eval_tokens // tokens_each)]
        return found

    def _scan(self, settings: Settings, *, labelled: bool) -> DatasetScan:
        return scan_dataset(settings, settings.columns or self._trained_with.columns, self._progress, labelled=labelled)

    def _predictions(self, texts: Iterable[str]) -> Iterator[Prediction]:
        framing = Framing(self._tokenizer, self._opened.seq, add_special_tokens=self._config.add_special_tokens)
        with self._computing() as runner:
            yield from predict(runner, self._tokenizer, framing, self._config.labels, texts)

    def predict(self, texts: Iterable[str]) -> list[Prediction]:
        """A classifier's label for each text."""
        self._require("classify")
        each = list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in each):
            raise InputError('predict takes a list of strings.\nGive ["..."].')
        _require_unicode("".join(each))
        return list(self._predictions(each))

    def predict_files(
        self, *data: StrPath, columns: str | Mapping[str, str] | None = None, skip_bad: bool | None = None
    ) -> Iterator[Prediction]:
        """The same for each record of a table, or each line of a text file. The files are checked first."""
        self._require("classify")
        if not (settings := Settings.parse({"data": data, "columns": columns, "skip_bad": skip_bad})).data:
            raise InputError("there is nothing to label.\nName files or folders.")
        return self._predictions(texts_of(self._scan(settings, labelled=False)))

    def _batches(self, files: list[Samples], limit: int | None) -> Iterator[Batch]:
        total = sum(file.tokens for file in files)
        done = 0
        room = self._runner.plan.micro_batch * self._runner.seq
        for batch in evaluation_batches(files, max(1, room // max(file.longest for file in files)), limit):
            self._progress("Evaluating", done, min(total, limit or total))
            yield batch
            done += batch.tokens

    def close(self) -> None:
        """Free the weights now rather than when this object goes."""
        self._spare = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    model: StrPath,
    *,
    checkpoint: str | int | None = None,
    memory: str | int | None = None,
    threads: int | None = None,
    seq: int | None = None,
    window: int | None = None,
    scratch: StrPath | None = None,
    base_bits: int | None = None,
) -> LanguageModel:
    """Open a run, a Hugging Face folder or a Hub name. For a run, `checkpoint` is "last", "best" or a step."""
    settings = Settings.parse(
        {"memory": memory, "threads": threads, "seq": seq, "scratch": scratch, "base_bits": base_bits}
    )
    return LanguageModel(
        os.fspath(model), None if checkpoint is None else str(checkpoint), settings, lambda *_: None, window
    )
