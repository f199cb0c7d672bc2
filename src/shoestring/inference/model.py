"""A trained model, ready to generate and to be evaluated within a memory budget."""

import contextlib
import logging
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from shoestring.data import OnProgress
from shoestring.data.batches import Batch, Samples, evaluation_batches
from shoestring.data.chat import Chat
from shoestring.data.examples import ChatCodec, report_cuts
from shoestring.data.readers import Reading
from shoestring.data.records import BadRecord, Message
from shoestring.data.sources import find_sources
from shoestring.data.survey import Part, Survey
from shoestring.data.token_files import Codec, TextCodec, write_token_files
from shoestring.engine import machine
from shoestring.engine.budget import Budget
from shoestring.engine.planner import plan_inference
from shoestring.engine.step import Passes
from shoestring.errors import InputError
from shoestring.inference.evaluate import Evaluation, evaluate
from shoestring.inference.generate import Continuation, Sampling, as_text
from shoestring.kernels.buffers import POOL
from shoestring.kernels.library import announce_twin
from shoestring.models.build import build_model
from shoestring.models.loading import adopt_weights
from shoestring.models.saved import Saved, open_saved
from shoestring.settings.recipe import default
from shoestring.settings.schema import Settings, StrPath
from shoestring.store.store import Store

_TOKENIZING_BYTES = 20_000_000
_WINDOW = 2048  # tokens; the whole context of a published model may take gigabytes
_REPLY = 1024  # tokens
log = logging.getLogger(__name__)


def _window(saved: Saved, seq: int | None) -> int:
    config, trained = saved.config, getattr(saved.facts.get("settings"), "seq", 0)
    if seq:
        config.for_seq(seq)
        return seq
    if "transformers_version" not in (config.source or {}):  # trained from scratch here
        return config.reach
    return max(trained, min(config.reach, _WINDOW))


def _open_passes(saved: Saved, store: Store, settings: Settings) -> Passes:
    model, seq, budget = build_model(saved.config), _window(saved, settings.seq), Budget.of(settings.memory)
    adopt_weights(model.weights, saved.files, saved.config, store, saved.name)
    plan = plan_inference(model, seq, budget.limit, machine.floor_bytes(model.width) + _TOKENIZING_BYTES)
    if plan.peak_bytes > budget.limit:
        raise budget.refusal(plan.peak_bytes, "give a smaller --seq")
    return Passes(model, seq, store, plan)


def _require_unicode(text: str) -> None:
    if text != text.encode(errors="replace").decode():
        raise InputError("the prompt is not valid Unicode.\nSet the terminal to UTF-8.")


class LanguageModel:
    """What `shoestring.load` returns. `step` is the checkpoint's, or None for a model folder."""

    def __init__(self, name: str, checkpoint: str | None, settings: Settings, progress: OnProgress) -> None:
        self._threads, self._progress = settings.threads, progress
        with contextlib.ExitStack() as stack, machine.computing(self._threads):
            announce_twin()
            saved = stack.enter_context(open_saved(name, checkpoint))
            self._passes = _open_passes(saved, stack.enter_context(contextlib.closing(Store())), settings)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._tokenizer, self._trained_with = saved.tokenizer, saved.facts.get("settings", Settings())
        self._chat: Chat | None = None
        self._spare: Continuation | None = None  # of the last reply, whose cache the next one can use
        self.step = saved.step

    @contextlib.contextmanager
    def _computing(self) -> Iterator[Passes]:
        if not self._close.alive:
            raise InputError("this model has been closed.\nLoad it again.")
        with machine.computing(self._threads):
            POOL.set_limit(sum(self._passes.plan.pooled.values()))
            yield self._passes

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
        sampling = Sampling.parse(options)
        _require_unicode(prompt)
        ids = self._tokenizer.start + self._tokenizer.encode(prompt)
        return self._stream(ids or [self._tokenizer.end_id], sampling)

    def _stream(self, ids: list[int], sampling: Sampling) -> Iterator[str]:
        with self._computing() as passes:
            self._spare = None
            tokens = Continuation(passes, self._tokenizer.size).tokens(ids, sampling, self._tokenizer.stop_ids)
            yield from as_text(self._tokenizer, ids, tokens)

    def generate(self, prompt: str = "", **options: float | None) -> str:
        """Return the continuation of `prompt`. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **Sampling.parse(options).model_dump()))

    def _chat_prompt(self, chat: Chat, messages: list[Message], room: int) -> list[int]:
        """Whole exchanges are forgotten, oldest first, until there is room for the reply."""
        first, whole = int(messages[0]["role"] == "system"), len(messages)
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
                self._passes.seq,
                whole - len(messages),
            )
        return ids

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **options: float | None) -> Iterator[str]:
        """Yield the assistant's reply to `[{"role": ..., "content": ...}, ...]`. Takes the options of `stream`."""
        sampling = Sampling.parse(options | {"max_tokens": default(options.get("max_tokens"), _REPLY)})
        turns = [dict(turn) if isinstance(turn, Mapping) else {} for turn in messages]
        if not turns or not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
            raise InputError('the messages are not a conversation.\nGive [{"role": "user", "content": "..."}].')
        _require_unicode("".join(turn["content"] for turn in turns))
        if self._chat is None:
            if not self._tokenizer.config.get("chat_template"):
                log.warning("This model was not trained on conversations, and may not answer like an assistant.")
            self._chat = Chat(self._tokenizer)
        room = self._passes.seq - min(sampling.max_tokens, self._passes.seq // 4)
        return self._reply(self._chat_prompt(self._chat, turns, room), sampling, self._chat.stop_ids)

    def _reply(self, ids: list[int], sampling: Sampling, stops: list[int]) -> Iterator[str]:
        with self._computing() as passes:
            continuation, self._spare = self._spare or Continuation(passes, self._tokenizer.size), None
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
        reading = Reading.of(settings.changed(columns=settings.columns or self._trained_with.columns))
        survey = Survey(find_sources(settings.data), reading, hold_out=False, progress=self._progress)
        if settings.columns:
            survey.require_columns_used()
        with tempfile.TemporaryDirectory(prefix="shoestring-") as folder, self._computing() as passes:
            self._progress("Tokenizing", 0, 0)
            self._spare, parts = None, [part for part in (Part(False), Part(True)) if survey.size(part)]
            files = [self._tokenize(survey, part, settings, Path(folder)) for part in parts]
            report_cuts(files, passes.seq, "evaluation")
            return evaluate(passes, self._batches(files, settings.eval_tokens), self._tokenizer)

    def _tokenize(self, survey: Survey, part: Part, settings: Settings, folder: Path) -> Samples:
        seq, name = self._passes.seq, "chat" if part.is_chat else "text"
        codec: Codec = TextCodec(self._tokenizer, seq)
        if part.is_chat:
            codec = ChatCodec(Chat(self._tokenizer, settings.system), seq, skip_bad=bool(settings.skip_bad))
        write_token_files(folder, [name], ((name, piece) for piece in survey.pieces(part)), codec)
        return codec.open(folder / name)

    def _batches(self, files: list[Samples], limit: int | None) -> Iterator[Batch]:
        total, done, room = sum(file.tokens for file in files), 0, self._passes.plan.micro_batch * self._passes.seq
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
) -> LanguageModel:
    """Open a run, a Hugging Face folder or a Hub name. For a run, `checkpoint` is "last", "best" or a step."""
    settings = Settings.parse({"memory": memory, "threads": threads, "seq": seq})
    return LanguageModel(os.fspath(model), None if checkpoint is None else str(checkpoint), settings, lambda *_: None)
