"""Fitting a saved model, and the cache of what it reads, into a memory budget."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shoestring.data.tokenizers.tokenizer import LEFT_BY_TOKENIZING
from shoestring.engine.runner import ModelRunner
from shoestring.errors import InputError
from shoestring.inference.decode_graph import can_replay
from shoestring.inference.long_context import Window, WindowCache
from shoestring.kernels.library import is_native
from shoestring.models.build import build_model
from shoestring.models.loading import weight_sources
from shoestring.models.packed_base import is_packed_in, packed_sources, shared_cache
from shoestring.models.saved import ModelFiles
from shoestring.models.stage import Model
from shoestring.planning.budget import Budget, baseline_rss_bytes
from shoestring.planning.planner import plan_inference
from shoestring.settings.schema import Settings
from shoestring.store.store import Store
from shoestring.store.tensor_files import Source
from shoestring.system import machine

_USUAL_SEQ = 2048  # tokens; the whole context of a published model may take gigabytes
_LEAST_WINDOW = 32
_SCORED_WINDOWS = 8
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
    if config.rope.kind == "none" or config.objective != "causal":
        raise InputError(
            f"--window needs rotary positions in a Llama, Mistral or Qwen, and {saved.name} is none.\nLeave it out."
        )
    if isinstance(size, bool) or not isinstance(size, int) or not _LEAST_WINDOW <= size <= config.unwindowed_seq_len:
        raise InputError(
            f"--window cannot be {size!r}.\n"
            f"Give from {_LEAST_WINDOW} tokens to the model's context, {config.unwindowed_seq_len:,}."
        )
    return Window(size)


def packed_if_faster(saved: ModelFiles, base_bits: int | None, *, least_parameters: int = 0) -> ModelFiles:
    """The model as it is to write text: in those bits, or else in 8 where that is faster."""
    config = saved.config
    can_pack = config.generates and not (config.is_packed or config.ternary or config.factors)
    if base_bits and not can_pack:
        raise InputError("--base-bits has no effect on a GGUF, ternary or low-rank model.\nLeave it out.")
    is_faster = can_pack and is_native() and config.shape.params >= least_parameters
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
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoestring-")))
    transposed = config.stores_transposed
    return floats | packed_sources(
        model.weights, floats, cache, checksums=checksums, transposed=transposed, progress=lambda *_: None
    )


class LoadedModel:
    """`seq` is the longest sample that is scored. Without a window, it also bounds what the model sees."""

    def __init__(self, saved: ModelFiles, settings: Settings, window: int | None, stack: contextlib.ExitStack) -> None:
        if settings.scratch and window is None:
            raise InputError("--scratch has no effect without --window.\nLeave it out.")
        self.window = None if window is None else _window(saved, window)
        self._scratch = settings.scratch
        model = build_model(replace(saved.config, applies_dropout=False))
        model = model.sharing_prefixes() if saved.config.generates else model
        budget = Budget.of(settings.memory)
        store = Store()
        stack.callback(store.close)
        for source in _sources(saved, model, stack).values():
            store.adopt(*source)
        seen = window or _seq(saved, settings.seq)
        self.seq = settings.seq or _SCORED_WINDOWS * seen if window else seen
        baseline_rss = baseline_rss_bytes(model.width, is_packed=model.is_packed) + LEFT_BY_TOKENIZING
        plan = plan_inference(
            model,
            seen,
            budget.limit,
            baseline_rss + (self.window.work_bytes(saved.config) if self.window else 0),
            windowed=bool(window),
        )
        if plan.peak_bytes > budget.limit:
            raise budget.refusal(plan.peak_bytes, f"give a smaller {'--window' if window else '--seq'}")
        self.runner = ModelRunner(model, seen, store, plan)
        self.spare_bytes = int(0.9 * (budget.limit - plan.peak_bytes))

    @property
    def can_replay(self) -> bool:
        return not self.window and can_replay(self.runner) and self.runner.model.replay_bytes(1) < self.spare_bytes

    @contextlib.contextmanager
    def cache(self, *, peeks: bool) -> Iterator[WindowCache | None]:
        """For one sequence at a time. What the budget has no room for goes to a folder of its own."""
        if self.window is None:
            yield None
            return
        try:
            folder = tempfile.TemporaryDirectory(
                prefix="shoestring-", dir=self._scratch and Path(self._scratch).expanduser()
            )
        except OSError as error:
            raise InputError(f"cannot write to {self._scratch}: {error.strerror}.\nChoose another --scratch.") from None
        with folder as name, contextlib.closing(Store(Path(name))) as store:
            if machine.is_in_ram(Path(name)):
                log.warning("%s is held in RAM, so a long text may pass the budget. Give --scratch on a disk.", name)
            yield WindowCache(self.window, store, self.spare_bytes, peeks=peeks)
