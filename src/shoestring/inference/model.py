"""A trained model, ready to generate and to be evaluated within a memory budget."""

import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from shoestring.data import OnProgress
from shoestring.data.chat.examples import report_cuts
from shoestring.data.chat.template import Chat
from shoestring.data.questions import MultipleChoice, Question, as_multiple_choice, opens_with_multiple_choice
from shoestring.data.readers.options import ReaderOptions, RecordKind
from shoestring.data.readers.pairs import holds_only_pairs, holds_pairs
from shoestring.data.readers.reading import pieces
from shoestring.data.readers.records import BadRecord, Message
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.batches import Batch, Samples, evaluation_batches, spread_indices
from shoestring.data.scan import DatasetScan, TextChunk
from shoestring.engine.runner import ModelRunner
from shoestring.errors import InputError
from shoestring.inference.generator import Request
from shoestring.inference.likelihood import evaluate_choices
from shoestring.inference.loading import LoadedModel
from shoestring.inference.long_context import WindowScorer
from shoestring.inference.predict.answers import Completion, complete, questions_for
from shoestring.inference.predict.labels import classify, texts_of
from shoestring.inference.samples import scan_dataset, tokenized
from shoestring.inference.sampling import Sampling, as_text
from shoestring.kernels.library import announce_reference
from shoestring.settings.declaration import flag
from shoestring.settings.run_config import default
from shoestring.settings.schema import Settings, StrPath
from shoestring.tasks import default_task, task_for_records
from shoestring.tasks.evaluation import Evaluation, Prediction, evaluate_tokens
from shoestring.tasks.scores import scores
from shoestring.tasks.task import Task

_REPLY = 1024  # tokens
WORTH_PACKING = 50_000_000  # parameters; a smaller model writes faster than anyone reads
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
        packs_from: float = math.inf,
    ) -> None:
        announce_reference()
        self._loaded = LoadedModel(name, settings, checkpoint=checkpoint, window=window, packs_from=packs_from)
        self._progress = progress
        self._config = self._loaded.saved.config
        self._task = default_task(self._config.head)
        self._tokenizer = self._loaded.saved.tokenizer
        self._trained_columns = self._loaded.saved.metadata.get("settings", Settings()).columns
        self._chats: dict[str | None, Chat] = {}  # by their system prompts
        self.step = self._loaded.saved.step

    def preload(self) -> None:
        """Read the weights now rather than at their first use, and refuse a budget that they do not fit."""
        with self._loaded.running() as runner:
            self._runner = runner

    def _require(self, is_able: object, cannot: str) -> None:
        if not is_able:
            command = self._task.next_command("MODEL", chats=bool(self._tokenizer.config.get("chat_template")))
            raise InputError(f"this model's objective is {self._task.name}, so it {cannot}.\nTry: shoestring {command}")

    def _chat(self, system: str | None = None) -> Chat:
        if not self._chats and not self._tokenizer.config.get("chat_template"):
            log.warning("This model was not trained on conversations, and may not answer like an assistant.")
        if system not in self._chats:
            self._chats[system] = Chat(self._tokenizer, system)
        return self._chats[system]

    def _questions(self, data: Sequence[StrPath], columns: object, skip_bad: bool | None) -> list[Question]:
        given = {"data": data, "columns": columns or self._trained_columns, "skip_bad": skip_bad}
        return questions_for(Settings.parse(given))

    def _stream(self, request: Request) -> Iterator[str]:
        seq = self._loaded.seq
        if len(request.prompt) > seq and not self._loaded.window:
            log.warning(
                "The prompt has %d tokens, and the model takes %d: it sees only the last. --window goes further.",
                len(request.prompt),
                seq,
            )
            request = replace(request, prompt=request.prompt[-seq:])
        return as_text(self._tokenizer, request.prompt, self._loaded.stream(request), request.sampling.stop)

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        **options: object,
    ) -> Iterator[str]:
        """Yield the continuation of `prompt` as it is made. A temperature of 0 is greedy; `stop` takes strings."""
        options.update(max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        sampling = Sampling.of_model(self._tokenizer.sampling, options)
        self._require(self._config.generates, "cannot write text")
        _require_unicode(prompt)
        # In pieces, as tokenizing takes some hundred bytes a character.
        parts = (TextChunk(part, False, number == 0, False) for number, part in enumerate(pieces([prompt])))
        ids = self._tokenizer.start + [index for part in parts for index in self._tokenizer.encode_pieces([part])[0]]
        return self._stream(Request(ids or [self._tokenizer.end_id], sampling, self._tokenizer.stop_ids))

    def generate(self, prompt: str = "", **options: Any) -> str:
        """Return the continuation of `prompt`. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **options))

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
                self._loaded.seq,
                whole - len(messages),
            )
        return ids

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **options: object) -> Iterator[str]:
        """Yield the assistant's reply to `[{"role": ..., "content": ...}, ...]`. Takes the options of `stream`."""
        options["max_tokens"] = default(options.get("max_tokens"), _REPLY)
        sampling = Sampling.of_model(self._tokenizer.sampling, options)
        self._require(self._config.generates, "cannot write text")
        turns = [dict(turn) if isinstance(turn, Mapping) else {} for turn in messages]
        if not turns or not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
            raise InputError('the messages are not a conversation.\nGive [{"role": "user", "content": "..."}].')
        _require_unicode("".join(turn["content"] for turn in turns))
        chat = self._chat()
        seq = self._loaded.seq
        room = sys.maxsize if self._loaded.window else seq - min(sampling.max_tokens, seq // 4)
        return self._stream(Request(self._chat_prompt(chat, turns, room), sampling, chat.stop_ids, cache_prompt=True))

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: object) -> str:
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
        if settings.system and not self._config.generates:
            raise InputError("--system has no effect on this model, which holds no conversations.\nLeave it out.")
        config = self._config
        if config.generates and not settings.system and (questions := self._multiple_choice(settings)):
            with self._loaded.running() as runner:
                return evaluate_choices(runner, self._tokenizer, questions, self._progress)
        if not (config.generates and holds_pairs(settings, "test")) or self._loaded.window:
            return self._evaluate(settings, self._task)
        preferred = self._evaluate(settings, task_for_records("pairs"))
        if holds_only_pairs(settings, "test"):
            return preferred
        plain = self._evaluate(settings, self._task)
        return replace(plain, accuracy=preferred.accuracy, accuracy_normalized=preferred.accuracy_normalized)

    def _evaluate(self, settings: Settings, task: Task) -> Evaluation:
        config = self._config
        scan = self._scan(settings, task.records)
        self._progress("Tokenizing", 0, 0)
        with (
            self._loaded.running() as runner,
            tokenized(scan, task, settings, config, self._tokenizer, self._loaded.seq) as files,
        ):
            report_cuts(files, self._loaded.seq, "evaluation")
            batches = self._batches(runner, files, settings.eval_tokens)
            if self._loaded.window:
                return evaluate_tokens(
                    WindowScorer(runner, self._loaded.window_cache(peeks=False)), batches, self._tokenizer
                )
            return task.evaluate(runner, batches, self._tokenizer)

    def _multiple_choice(self, settings: Settings) -> list[MultipleChoice]:
        """The questions, if that is what the data holds."""
        reading = ReaderOptions.of(settings)
        if self._loaded.window or not opens_with_multiple_choice(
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

    def _scan(self, settings: Settings, kind: RecordKind) -> DatasetScan:
        return scan_dataset(settings, settings.columns or self._trained_columns, self._progress, kind)

    def score_answers(
        self,
        *data: StrPath,
        columns: str | Mapping[str, str] | None = None,
        system: str | None = None,
        skip_bad: bool | None = None,
        **options: object,
    ) -> dict[str, float]:
        """Answer each question in the data, and score the answers against the data's own."""
        self._require(self._config.generates, "cannot write text")
        questions = self._questions(data, columns, skip_bad)
        if unanswered := [question.place for question in questions if question.expected is None]:
            raise InputError(f"{unanswered[0]} has no answer to compare with.\nAdd one, or use `shoestring predict`.")
        answers = complete(self._loaded, self._chat(system), questions, options, self._progress)
        return scores([answer.text for answer in answers], [str(question.expected) for question in questions])

    def _require_labels(self, **for_writing: object) -> None:
        self._require(self._config.labels, "has no labels to give")
        if unused := [name for name, value in for_writing.items() if value is not None]:
            raise InputError(f"{flag(unused[0])} has no effect on a model that writes no text.\nLeave it out.")

    def predict(
        self, texts: Iterable[str], *, system: str | None = None, **options: object
    ) -> list[Prediction] | list[Completion]:
        """A classifier's label for each text, or a language model's answer to it. Takes the options of `stream`."""
        each = list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in each):
            raise InputError('predict takes a list of strings.\nGive ["..."].')
        _require_unicode("".join(each))
        if not self._config.generates:
            self._require_labels(system=system, **options)
            return list(classify(self._loaded, each))
        questions = [
            Question({"prompt": text}, [{"role": "user", "content": text}], None, None, f"text {number}")
            for number, text in enumerate(each, 1)
        ]
        return list(complete(self._loaded, self._chat(system), questions, options, self._progress))

    def predict_files(
        self,
        *data: StrPath,
        columns: str | Mapping[str, str] | None = None,
        system: str | None = None,
        skip_bad: bool | None = None,
        _out: Path | None = None,
        **options: object,
    ) -> Iterator[Prediction] | Iterator[Completion]:
        """The same for each record of a table, or each line of a text file. The files are checked first."""
        if self._config.generates:
            questions = self._questions(data, columns, skip_bad)
            return complete(self._loaded, self._chat(system), questions, options, self._progress, _out)
        self._require_labels(system=system, **options)
        if not (settings := Settings.parse({"data": data, "columns": columns, "skip_bad": skip_bad})).data:
            raise InputError("there is nothing to label.\nName files or folders.")
        return classify(self._loaded, texts_of(self._scan(settings, "examples")))

    def _batches(self, runner: ModelRunner, files: list[Samples], limit: int | None) -> Iterator[Batch]:
        total = sum(file.tokens for file in files)
        done = 0
        room = runner.plan.micro_batch * runner.seq
        for batch in evaluation_batches(files, max(1, room // max(file.longest for file in files)), limit):
            self._progress("Evaluating", done, min(total, limit or total))
            yield batch
            done += batch.tokens

    def close(self) -> None:
        """Free the weights now rather than when this object goes."""
        self._loaded.close()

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
    step = None if checkpoint is None else str(checkpoint)
    loaded = LanguageModel(os.fspath(model), step, settings, lambda *_: None, window)
    loaded.preload()
    return loaded
