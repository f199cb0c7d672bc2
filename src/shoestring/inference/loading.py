"""A saved model in a memory budget. Everything that runs one opens it here."""

import contextlib
import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

from torch import Tensor

from shoestring.data.tokenizers.tokenizer import LEFT_BY_TOKENIZING
from shoestring.engine.runner import ModelRunner
from shoestring.errors import InputError
from shoestring.inference.decode_graph import can_replay, is_worth_replaying
from shoestring.inference.generator import MOST_SLOTS, Answer, Generator, Request
from shoestring.inference.long_context import Window, WindowCache
from shoestring.kernels.buffers import POOL
from shoestring.kernels.library import is_native
from shoestring.models.build import build_model
from shoestring.models.loading import weight_sources
from shoestring.models.packed_base import is_packed_in, packed_sources
from shoestring.models.saved import ModelFiles, open_saved
from shoestring.models.stage import Model
from shoestring.nn.weights import Weight
from shoestring.planning.budget import Budget, baseline_rss_bytes
from shoestring.planning.execution import computing
from shoestring.planning.planner import plan_inference
from shoestring.runs.cache import shared_cache
from shoestring.settings.schema import Settings
from shoestring.store.store import Store
from shoestring.store.tensor_files import Source
from shoestring.system import machine
from shoestring.system.temporary import temporary_folder

T = TypeVar("T")
_LOCK = threading.RLock()  # one for all models, as the buffer pool and the thread count belong to the process
_USUAL_SEQ = 2048  # tokens; the whole context of a published model may take gigabytes
_LEAST_WINDOW = 32
_SCORED_WINDOWS = 8
_ANY_LENGTH = 2**30
log = logging.getLogger(__name__)


def _seq(saved: ModelFiles, seq: int | None) -> int:
    config = saved.config
    trained = getattr(saved.metadata.get("settings"), "seq", 0)
    if seq:
        config.for_seq(seq)
        return seq
    if "transformers_version" not in (config.source or {}):  # trained from scratch here
        return config.max_seq_len
    return max(trained, min(config.max_seq_len, _USUAL_SEQ))


def _window(saved: ModelFiles, size: int) -> Window:
    config = saved.config
    if config.rope.kind == "none" or not config.generates:
        raise InputError(
            f"--window needs rotary positions in a Llama, Mistral or Qwen, and {saved.name} is none.\nLeave it out."
        )
    if isinstance(size, bool) or not isinstance(size, int) or not _LEAST_WINDOW <= size <= config.unwindowed_seq_len:
        raise InputError(
            f"--window cannot be {size!r}.\n"
            f"Give from {_LEAST_WINDOW} tokens to the model's context, {config.unwindowed_seq_len:,}."
        )
    return Window(size)


def _in_bits(saved: ModelFiles, base_bits: int | None, packs_from: float) -> ModelFiles:
    config = saved.config
    can_pack = config.generates and not (config.is_packed or config.ternary or config.factors)
    if base_bits and not can_pack:
        kind = "a GGUF, ternary or low-rank model" if config.generates else "a model that writes no text"
        raise InputError(f"--base-bits has no effect on {kind}.\nLeave it out.")
    is_faster = can_pack and is_native() and config.shape.params >= packs_from
    return replace(saved, config=replace(config, base_bits=base_bits or (8 if is_faster else 32)))


def _sources(saved: ModelFiles, model: Model, stack: contextlib.ExitStack) -> dict[str, Source]:
    """If the config asks for 8 bits, float weights are packed: a run's base where it trained, others temporarily."""
    config = saved.config
    if config.base_bits == 32:
        return weight_sources(model.weights, saved.files, config, saved.name)
    floats = weight_sources(build_model(replace(config, base_bits=32)).weights, saved.files, config, saved.name)
    checksums = saved.base_checksums
    cache = shared_cache(saved.metadata["settings"].cache) if checksums else None
    if cache is None or not is_packed_in(cache, model.weights, checksums):
        cache = stack.enter_context(temporary_folder())
    transposed = config.stores_transposed
    return floats | packed_sources(
        model.weights,
        floats,
        cache,
        model=str(saved.metadata.get("base")),
        checksums=checksums,
        transposed=transposed,
        progress=lambda *_: None,
    )


class LoadedModel:
    """Any thread may use it. The weights are read on first use, and `close` or a `with` block frees them.

    `seq` is the length of a scored piece of text, and what a chat begins with. Longer prompts and examples may take
    up to `max_seq_len` tokens. Without `settings.base_bits`, a model of at least `packs_from` parameters is packed to
    8 bits, which writes text faster.
    """

    def __init__(
        self,
        model: str | ModelFiles,
        settings: Settings,
        *,
        checkpoint: str | None = None,
        window: int | None = None,
        packs_from: float = math.inf,
        read: Callable[[Weight, range, Tensor], None] | None = None,
        work_bytes: int = 0,
        slots: int = 1,
        has_tokenized: bool = False,
    ) -> None:
        if settings.scratch and window is None:
            raise InputError("--scratch has no effect without --window.\nLeave it out.")
        self.settings = settings
        self._read = read
        self._slots = slots
        self._tokenizing_bytes = 0 if has_tokenized else LEFT_BY_TOKENIZING  # or else the process's size has them
        self._work_bytes = work_bytes
        self._planned_work_bytes = 0
        self._stack = contextlib.ExitStack()
        self._close = weakref.finalize(self, self._stack.close)
        with _LOCK, computing(settings.threads):
            saved = self._stack.enter_context(open_saved(model, checkpoint)) if isinstance(model, str) else model
        self.saved = _in_bits(saved, settings.base_bits, packs_from)
        self.window = None if window is None else _window(saved, window)
        self.seq = (settings.seq or _SCORED_WINDOWS * window) if window else _seq(saved, settings.seq)
        self.max_seq_len = settings.seq or (_ANY_LENGTH if window else saved.config.max_input_len)
        self.seq = min(self.seq, self.max_seq_len) if saved.config.head == "embedding" else self.seq
        self._stream_seq = self.seq
        self._baseline_rss = 0
        self._budget = Budget.of(settings.memory)
        self._runner: ModelRunner | None = None
        self._streamer: Generator | None = None  # all streams share it, and so one KV cache
        self.spare_bytes = 0
        self._batch_bytes = 0  # the part of those that batches have taken for more slots

    def _fit(self, seq: int) -> ModelRunner:
        """Read the weights, or plan again for a longer sequence than before."""
        runner = self._runner
        if runner and seq <= runner.seq and self._work_bytes <= self._planned_work_bytes:
            return runner
        seq = max(seq, runner.seq) if runner else seq
        config = self.saved.config
        model = runner.model if runner else build_model(replace(config, applies_dropout=False))
        if not runner:  # later, the process would be weighed with its weights
            self._baseline_rss = baseline_rss_bytes(model.width, is_packed=model.is_packed) + self._tokenizing_bytes
        baseline_rss = self._baseline_rss + self._work_bytes + (self.window.work_bytes(config) if self.window else 0)
        limit = self._budget.limit - (self._slots - 1) * model.cache_bytes(seq)
        plan = plan_inference(model, seq, limit, baseline_rss, windowed=bool(self.window))
        if plan.peak_bytes > self._budget.limit:
            raise self._budget.refusal(plan.peak_bytes, f"give a smaller {'--window' if self.window else '--seq'}")
        self._planned_work_bytes = self._work_bytes
        self.spare_bytes = int(0.9 * (self._budget.limit - plan.peak_bytes))
        if runner:
            runner.seq = seq
            runner.follow(plan)
            return runner
        store = self._stack.enter_context(contextlib.closing(Store()))
        if self._read:
            for weight in model.weights:
                store.adopt(weight.spec, functools.partial(self._read, weight))
        else:
            for source in _sources(self.saved, model, self._stack).values():
                store.adopt(*source)
        self._runner = ModelRunner(model, seq, store, plan)
        return self._runner

    def reserve(self, work_bytes: int, seq: int | None = None) -> None:
        """Leave that much of the budget to the caller from now on, or refuse it."""
        with _LOCK:
            before = self._work_bytes
            self._work_bytes = max(before, work_bytes)
            try:
                with self.running(seq):
                    pass
            except InputError:
                self._work_bytes = before
                raise

    @contextlib.contextmanager
    def running(self, seq: int | None = None) -> Iterator[ModelRunner]:
        """The runner, fit for sequences of that length. Other threads wait meanwhile, so never yield from within."""
        with _LOCK, computing(self.settings.threads):
            if not self._close.alive:
                raise InputError("this model has been closed.\nLoad it again.")
            runner = self._fit(self.window.size if self.window else seq or self.seq)
            POOL.set_limit(runner.plan.pool_bytes + self._batch_bytes)
            yield runner

    def _in_turns(self, items: Iterator[T], seq: int | None = None) -> Iterator[T]:
        """Hold the model only while the next item is computed, so that a slow or absent reader blocks nobody."""
        while True:
            with self.running(seq):
                item = next(items, None)
            if item is None:
                return
            yield item

    def generate(self, requests: Collection[Request]) -> Iterator[Answer]:
        """Yield answers as they finish, writing as many at once as the budget has room for."""
        if self.window:
            raise InputError("--window writes one text at a time.\nLeave it out, or use chat or generate.")
        if not requests:
            return
        seq = min(self.max_seq_len, max(len(each.prompt) + each.sampling.max_tokens for each in requests))
        with self.running(seq) as runner:
            self._streamer = None
            spare_bytes = max(0, self.spare_bytes - self._batch_bytes)
            most = min(MOST_SLOTS if runner.model.has_kv_cache else 1, seq, len(requests))
            graph_bytes = runner.model.replay_bytes(most)
            replays = is_worth_replaying(runner) and 2 * graph_bytes < spare_bytes
            spare_bytes -= graph_bytes if replays else 0
            tokenizer = self.saved.tokenizer
            generator = Generator(runner, tokenizer, seq, slots=most, spare_bytes=spare_bytes, replays=replays)
            self._batch_bytes += generator.taken_bytes
        try:
            yield from self._in_turns(generator.generate(requests), seq)
        finally:
            self._batch_bytes -= generator.taken_bytes

    def context_for(self, tokens: int) -> int:
        """The context of streams, once it has grown to that many tokens as far as the model and the budget allow."""
        with self.running() as runner:
            while not self.window and self._stream_seq < min(tokens, self.max_seq_len):
                larger = min(2 * self._stream_seq, self.max_seq_len)
                if 2 * runner.model.cache_bytes(larger - self.seq) > self.spare_bytes:  # attention needs room too
                    break
                self._stream_seq = larger
                self._streamer = None
            return _ANY_LENGTH if self.window else self._stream_seq

    def overlong_error(self, subject: str) -> InputError:
        """`subject` ends in its verb, as in "3 records are"."""
        limit = f"--seq {self.settings.seq}" if self.settings.seq else f"the model's {self.max_seq_len:,} tokens"
        can_grow = self.settings.seq and (self.window or self.settings.seq < self.saved.config.max_seq_len)
        fix = "Leave out --seq" if can_grow else "Shorten the text"
        return InputError(f"{subject} longer than {limit}.\n{fix}, or add --overlong cut or --overlong skip.")

    def stream(self, request: Request) -> Iterator[int]:
        """Yield one answer's tokens as they are drawn."""
        with self.running() as runner:
            if self._streamer is None:
                window = self.window_cache(peeks=True) if self.window else None
                replays = not window and can_replay(runner) and runner.model.replay_bytes(1) < self.spare_bytes
                seq = self.window.size if self.window else self._stream_seq
                tokenizer = self.saved.tokenizer
                self._streamer = Generator(runner, tokenizer, seq, replays=replays, streaming=True, window=window)
            return self._in_turns(self._streamer.stream(request))

    def window_cache(self, *, peeks: bool) -> WindowCache:
        """What the budget has no room for goes to a folder that lives as long as the cache."""
        assert self.window
        self._streamer = None
        scratch = self.settings.scratch
        stack = contextlib.ExitStack()
        try:
            path = stack.enter_context(temporary_folder(Path(scratch).expanduser() if scratch else None))
        except OSError as error:
            raise InputError(f"cannot write to {scratch}: {error.strerror}.\nChoose another --scratch.") from None
        if machine.is_in_ram(path):
            log.warning("%s is held in RAM, so a long text may pass the budget. Give --scratch on a disk.", path)
        store = stack.enter_context(contextlib.closing(Store(path)))
        cache = WindowCache(self.window, store, self.spare_bytes, peeks=peeks)
        weakref.finalize(cache, stack.close)
        return cache

    def close(self) -> None:
        with _LOCK:
            self._streamer = None
            self._runner = None
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
