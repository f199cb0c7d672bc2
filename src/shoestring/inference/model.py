"""A trained model, ready to generate and to be evaluated within a memory budget."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from shoestring.data import OnProgress
from shoestring.data.chat.template import Chat
from shoestring.data.questions import MultipleChoice, as_multiple_choice, opens_with_multiple_choice
from shoestring.data.readers.layouts.inputs import Passage
from shoestring.data.readers.options import ReaderOptions
from shoestring.data.readers.passages import read_passages
from shoestring.data.readers.reading import pieces
from shoestring.data.readers.recognition import holds_only_pairs, holds_pairs
from shoestring.data.readers.records import BadRecord, Message
from shoestring.data.readers.sources import find_sources
from shoestring.data.sampling.batches import Batch, Overlong, Samples, evaluation_batches, spread_indices
from shoestring.data.scan import TextChunk
from shoestring.engine.runner import ModelRunner
from shoestring.errors import InputError
from shoestring.inference.generator import Request
from shoestring.inference.likelihood import evaluate_choices
from shoestring.inference.loading import LoadedModel
from shoestring.inference.long_context import WindowScorer
from shoestring.inference.predict import tables
from shoestring.inference.predict.heads import HeadPredictor, SearchIndex, SearchPredictor
from shoestring.inference.predict.job import PredictJob, Predictor, naming_disk_errors
from shoestring.inference.predict.options import SearchOptions
from shoestring.inference.predict.predictors import Answerer, Completion
from shoestring.inference.predict.rows import InputRow, RowReader, input_row, questions_for, text_row
from shoestring.inference.samples import scan_dataset, tokenized
from shoestring.inference.sampling import Sampling, as_text
from shoestring.kernels.library import announce_reference
from shoestring.models.saved import ModelFiles
from shoestring.settings.declaration import flag
from shoestring.settings.run_config import default
from shoestring.settings.schema import Settings, StrPath
from shoestring.settings.units import counted
from shoestring.tasks import default_task, task_for_records
from shoestring.tasks.evaluation import Evaluation, Prediction, evaluate_tokens
from shoestring.tasks.heads.head_task import HeadTask
from shoestring.tasks.heads.search import SearchTask
from shoestring.tasks.scores import scores
from shoestring.tasks.task import Task, Tokenization

_REPLY = 1024  # tokens
_ABOUT_THE_DATA = ("columns", "system", "skip_bad", "overlong")  # the other options are about sampling or search
WORTH_PACKING = 50_000_000  # parameters; a smaller model writes faster than anyone reads
log = logging.getLogger(__name__)


def _require_unicode(text: str) -> None:
    if text != text.encode(errors="replace").decode():
        raise InputError("the prompt is not valid Unicode.\nSet the terminal to UTF-8.")


def _split(data: Sequence[StrPath], options: Mapping[str, object]) -> tuple[Settings, dict[str, object]]:
    """How to read the data, and the sampling options that were given."""
    settings = Settings.parse({"data": data or None} | {name: options.get(name) for name in _ABOUT_THE_DATA})
    return settings, {name: x for name, x in options.items() if name not in _ABOUT_THE_DATA and x is not None}


class LanguageModel:
    """What `shoestring.load` returns. `task` is its objective; `step` is the checkpoint's, or None for a folder."""

    def __init__(
        self,
        name: str | ModelFiles,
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
        self._index: SearchIndex | None = None  # of the passages that were last searched
        self.step = self._loaded.saved.step
        self.task = self._task.name
        if isinstance(self._task, HeadTask):
            self._task.require_usable(self._config)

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

    def _context_limit(self, seq: int) -> str:
        return f"the {'budget has room for' if seq < self._loaded.max_seq_len else 'model takes'} {seq}"

    def _stream(self, request: Request, seq: int) -> Iterator[str]:
        if len(request.prompt) > seq:
            log.warning(
                "The prompt has %d tokens, and %s: it sees only the last.",
                len(request.prompt),
                self._context_limit(seq),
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
        request = Request(ids or [self._tokenizer.end_id], sampling, self._tokenizer.stop_ids)
        return self._stream(request, self._loaded.context_for(len(ids) + sampling.max_tokens))

    def generate(self, prompt: str = "", **options: Any) -> str:
        """Return the continuation of `prompt`. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **options))

    def _chat_prompt(self, chat: Chat, messages: list[Message], max_tokens: int) -> tuple[list[int], int]:
        """With its context. If that cannot grow, the oldest exchanges are forgotten to make room for the reply."""
        first = int(messages[0]["role"] == "system")
        whole = len(messages)
        try:
            ids = chat.prompt(messages)
            seq = self._loaded.context_for(len(ids) + max_tokens)
            while len(ids) > seq - min(max_tokens, seq // 4):
                later = [i for i, message in enumerate(messages) if i > first and message["role"] == "user"]
                if not later:
                    break
                messages = messages[:first] + messages[later[0] :]
                ids = chat.prompt(messages)
        except BadRecord as bad:
            raise InputError(f"{bad.cause}.\n{bad.fix}") from None
        if len(messages) < whole:
            forgotten = counted(whole - len(messages), "turn")
            log.warning("As %s tokens, it no longer sees the first %s.", self._context_limit(seq), forgotten)
        return ids, seq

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
        ids, seq = self._chat_prompt(chat, turns, sampling.max_tokens)
        return self._stream(Request(ids, sampling, chat.stop_ids, cache_prompt=True), seq)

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
        overlong: str | None = None,
        passages: StrPath | Sequence[StrPath] | None = None,
        passage_column: str | None = None,
    ) -> Evaluation:
        """Score all of the data, or about `eval_tokens` spread evenly over it. Of a conversation, only the answers.

        A search model searches the data's own passages, and `passages` too, which are given as for `predict`.
        """
        overlong = overlong or self._task.overlong
        given = {"data": data, "eval_tokens": eval_tokens, "columns": columns, "system": system, "skip_bad": skip_bad}
        if not (settings := Settings.parse(given | {"overlong": overlong})).data:
            raise InputError("there is nothing to evaluate.\nName files or folders.")
        if settings.system and not self._config.generates:
            raise InputError("--system has no effect on this model, which holds no conversations.\nLeave it out.")
        search = SearchOptions.parse({"passages": passages, "passage_column": passage_column})
        search.require_effect(self._task)
        with naming_disk_errors(None):
            result = self._evaluate_by_kind(settings, search)
        if result.overlong:
            done = "skipped" if overlong == "skip" else "cut"
            log.warning(
                "%s did not fit in %d tokens: %s.", counted(result.overlong, "record"), self._loaded.max_seq_len, done
            )
        return result

    def _evaluate_by_kind(self, settings: Settings, search: SearchOptions) -> Evaluation:
        config = self._config
        if isinstance(self._task, HeadTask):
            passages = self._passages(search, settings) if search.passages else []
            return self._evaluate(settings.changed(seq=self._loaded.settings.seq), self._task, passages)
        if config.generates and not settings.system and (questions := self._multiple_choice(settings)):
            return evaluate_choices(self._loaded, questions, settings.overlong, self._progress)
        as_trained = settings.changed(columns=settings.columns or self._trained_columns)
        if not (config.generates and holds_pairs(as_trained, "test")) or self._loaded.window:
            return self._evaluate(settings, self._task)
        preferred = self._evaluate(settings, task_for_records("pairs"))
        if holds_only_pairs(as_trained, "test"):
            return preferred
        plain = self._evaluate(settings, self._task)
        return replace(plain, accuracy=preferred.accuracy, accuracy_normalized=preferred.accuracy_normalized)

    def _evaluate(self, settings: Settings, task: Task, passages: Sequence[Passage] = ()) -> Evaluation:
        """Plain text is scored in pieces, and a record whole."""
        loaded = self._loaded
        scan = scan_dataset(settings, settings.columns or self._trained_columns, self._progress, task.records)
        self._progress("Tokenizing", 0, 0)
        limit = loaded.max_seq_len
        with tokenized(scan, task, settings, self._config, self._tokenizer, loaded.seq, limit) as files:
            cut, lost, wanted = Overlong.of(files)
            too_long = cut + lost
            if too_long and settings.overlong not in ("cut", "skip"):
                raise loaded.overlong_error(f"{counted(too_long, 'record')} {'is' if too_long == 1 else 'are'}")
            if not any(file.tokens for file in files):
                raise InputError("no record fits, so there is nothing to evaluate.\nGive shorter ones.")
            seq = min(limit, max(loaded.seq, wanted))
            if isinstance(task, HeadTask):
                share = min(1.0, (settings.eval_tokens or math.inf) / sum(file.tokens for file in files))
                texts = round(share * scan.stats.texts) + len(passages)
                characters = round(share * scan.characters) + sum(len(passage.text) for passage in passages)
                loaded.reserve(task.scoring_bytes(self._config, texts, characters), seq)
            with loaded.running(seq) as runner:
                batches = self._batches(runner, files, settings.eval_tokens)
                if isinstance(task, HeadTask):
                    tokenization = Tokenization(self._tokenizer, settings, limit, self._config)
                    result = task.score(runner, batches, tokenization, passages)
                elif loaded.window:
                    scorer = WindowScorer(runner, loaded.window_cache(peeks=False))
                    result = evaluate_tokens(scorer, batches, self._tokenizer)
                else:
                    result = task.evaluate(runner, batches, self._tokenizer)
        return replace(result, overlong=too_long)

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
                    f"{question.place} has no choices with a right one, as most records have.\n"
                    "Give multiple choice and other data to separate commands."
                )
            found.append(choice)
        if settings.eval_tokens:
            tokens_each = len(self._tokenizer.encode(" ".join([found[0].prompt, *found[0].choices])))
            return [found[index] for index in spread_indices(len(found), settings.eval_tokens // tokens_each)]
        return found

    def score_answers(self, *data: StrPath, **options: object) -> dict[str, float]:
        """Answer each question in the data, and score the answers against the data's own.

        Takes the options of `predict_files`.
        """
        self._require(self._config.generates, "cannot write text")
        settings, sampling = _split(data, options)
        if not data:
            raise InputError("there is nothing to evaluate.\nName files or folders.")
        questions = questions_for(settings.changed(columns=settings.columns or self._trained_columns))
        if unanswered := [question.place for question in questions if question.expected is None]:
            raise InputError(f"{unanswered[0]} has no answer to compare with.\nAdd one, or use `shoestring predict`.")
        answerer = Answerer(
            self._loaded, self._chat(settings.system), sampling, fits_expected=settings.overlong != "cut"
        )
        rows = (InputRow(question.place, {}, question) for question in questions)
        with naming_disk_errors(None):
            answers = list(PredictJob(self._loaded, answerer, rows, settings, self._progress).records())
        scored = [pair for pair in zip(answers, questions, strict=True) if pair[0].text is not None]
        if not scored:
            raise InputError("every record was skipped, so there is nothing to evaluate.\nGive other data.")
        return scores(
            [answer.text for answer, _ in scored],
            [question.accepted or str(question.expected) for _, question in scored],
        )

    def _passages(self, search: SearchOptions, settings: Settings) -> list[Passage]:
        assert isinstance(self._task, HeadTask)
        if search.texts:
            return [Passage(text, f"passage {number}") for number, text in enumerate(search.texts, 1)]
        sources = find_sources(search.paths)
        self._loaded.reserve(self._task.scoring_bytes(self._config, 0, sum(source.size() for source in sources)))
        self._progress("Reading", 0, 0)
        reading = ReaderOptions.of(settings.changed(columns=settings.columns or self._trained_columns))
        return read_passages(sources, reading, search.passage_column)

    def _predictor(self, settings: Settings, options: dict[str, object]) -> Predictor:
        """`options` are those about sampling and about search."""
        task = self._task
        search = SearchOptions.parse({name: options.pop(name, None) for name in SearchOptions.model_fields})
        search.require_effect(task)
        if self._config.generates:
            return Answerer(self._loaded, self._chat(settings.system), options)
        self._require(isinstance(task, HeadTask), "has no labels to give")
        assert isinstance(task, HeadTask)
        if unused := [*options, *(["system"] if settings.system else [])]:
            raise InputError(f"{flag(unused[0])} has no effect on a model that writes no text.\nLeave it out.")
        if not (search.passages and isinstance(task, SearchTask)):
            return HeadPredictor(self._loaded, task, search.prompt_name)
        passages = self._passages(search, settings)
        if self._index is None or self._index.fingerprint != SearchIndex.fingerprint_of(passages):
            self._index = None  # its memory is needed
            self._index = SearchIndex(self._loaded, task, passages)
        return SearchPredictor(self._loaded, task, self._index, search.top or SearchOptions.TOP)

    def _job(
        self, data: Sequence[StrPath], texts: list[Any] | None, options: Mapping[str, object], out: Path | None = None
    ) -> PredictJob:
        """For the texts, or else for the files."""
        settings, others = _split(data, options)
        settings = settings.with_defaults(overlong=self._task.overlong)
        predictor = self._predictor(settings, others)
        rows: Iterable[InputRow]
        if texts is not None and self._config.generates:
            rows = (text_row(text, predictor.text_column, f"text {number}") for number, text in enumerate(texts, 1))
        elif texts is not None:
            rows = (input_row(text, f"text {number}") for number, text in enumerate(texts, 1))
        elif data:
            rows = RowReader(settings, self._trained_columns, predictor.text_column, self._task.records)
        else:
            raise InputError("there is nothing to answer.\nName files or folders.")
        with naming_disk_errors(out):
            return PredictJob(self._loaded, predictor, rows, settings, self._progress, out)

    def predict(self, texts: Iterable[str | Sequence[str]], **options: object) -> list[Prediction] | list[Completion]:
        """What the model makes of each text: an answer, labels, entities, a vector, or the best of `passages`.

        A reranker, and a classifier of pairs, take pairs of texts. `passages` is a path, a list of `Path`, or a list
        of the texts themselves; `top` says how many to return. Also takes `prompt_name`, `system`, `overlong`, and the
        options of `stream`. Answers are greedy by default.
        """
        each = list(texts)
        takes_pairs = isinstance(self._task, HeadTask) and self._task.takes_pairs
        pairs = [text for text in each if takes_pairs and isinstance(text, tuple | list) and len(text) == 2]
        strings = [*(text for text in each if isinstance(text, str)), *(text for pair in pairs for text in pair)]
        if (
            isinstance(texts, str)
            or len(strings) != len(each) + len(pairs)
            or not all(isinstance(s, str) for s in strings)
        ):
            raise InputError(f'predict takes a list of strings{", or of pairs" if takes_pairs else ""}.\nGive ["..."].')
        _require_unicode("".join(strings))
        return list(self._job((), each, options).records())

    def predict_files(
        self,
        *data: StrPath,
        columns: str | Mapping[str, str] | None = None,
        skip_bad: bool | None = None,
        **options: object,
    ) -> Iterator[Prediction] | Iterator[Completion]:
        """The same for each row of a table, or each line of a text file. The files are checked first."""
        return self._job(data, None, options | {"columns": columns, "skip_bad": skip_bad}).records()

    def write_predictions(
        self, *data: StrPath, out: StrPath | tables.Writable, jsonl: bool = False, **options: object
    ) -> None:
        """Write the data's rows with their predictions to a new .csv, .jsonl or .xlsx file, or to a text stream.

        Takes the options of `predict_files`. After a kill, the same call for a file goes on where it was.
        """
        if not isinstance(out, str | os.PathLike):
            with naming_disk_errors(None):
                self._job(data, None, options).print_to(out, "jsonl" if jsonl else "csv")
            return
        path = Path(out).expanduser()
        kind = tables.kind_of(path, jsonl=jsonl)
        with tables.claiming(path), naming_disk_errors(path):
            self._job(data, None, options, path).save_to(path, kind)

    def _batches(self, runner: ModelRunner, files: list[Samples], limit: int | None) -> Iterator[Batch]:
        total = sum(file.tokens for file in files)
        done = 0
        room = runner.plan.micro_batch * runner.seq
        for batch in evaluation_batches(files, max(1, room // max(1, *(file.longest for file in files))), limit):
            self._progress("Evaluating", done, min(total, limit or total))
            yield batch
            done += batch.tokens

    def close(self) -> None:
        """Free the weights now rather than when this object goes."""
        self._index = None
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
