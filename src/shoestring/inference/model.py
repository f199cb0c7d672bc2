"""A trained model, ready to generate and to be evaluated within a memory budget."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from shoestring.data import OnProgress
from shoestring.data.batches import Batch, evaluation_batches
from shoestring.data.sources import find_sources
from shoestring.data.survey import Survey
from shoestring.data.token_files import TokenFile, write_token_files
from shoestring.engine import machine
from shoestring.engine.budget import Budget
from shoestring.engine.planner import plan_inference
from shoestring.engine.step import Passes
from shoestring.errors import InputError
from shoestring.inference.evaluate import Evaluation, evaluate
from shoestring.inference.generate import Sampling, as_text, continue_ids
from shoestring.inference.saved import Saved, open_saved
from shoestring.kernels.buffers import POOL
from shoestring.kernels.library import announce_twin
from shoestring.models.llama import build_llama
from shoestring.settings.schema import Settings
from shoestring.store.store import Store

_TOKENIZING_BYTES = 20_000_000
StrPath = str | os.PathLike[str]


def _open_passes(saved: Saved, store: Store, budget: Budget, where: Path) -> Passes:
    model = build_llama(saved.config)
    for file in saved.files:
        store.adopt(file)
    for weight in model.weights:
        if (found := store.specs.get(weight.spec.name)) != weight.spec:
            raise InputError(
                f"{where} should hold {weight.spec.name} as float32 of shape {weight.spec.shape}, "
                f"and has {f'{found.dtype} of shape {found.shape}' if found else 'no such tensor'}.\n"
                "Give a run folder, or the model folder that a run wrote."
            )
    for name in set(store.specs) - {weight.spec.name for weight in model.weights}:
        store.delete(name)
    plan = plan_inference(model, saved.config.seq, budget.limit, machine.floor_bytes(model.width) + _TOKENIZING_BYTES)
    if plan.peak_bytes > budget.limit:
        raise budget.refusal(plan.peak_bytes, "use a smaller model")
    return Passes(model, store, plan)


class LanguageModel:
    """What `shoestring.load` returns. `step` is the checkpoint's, or None for a model folder."""

    def __init__(self, path: Path, checkpoint: str | None, settings: Settings, progress: OnProgress) -> None:
        self._threads, self._progress = settings.threads, progress
        with contextlib.ExitStack() as stack, machine.computing(self._threads):
            announce_twin()
            saved = stack.enter_context(open_saved(path, checkpoint))
            store = stack.enter_context(contextlib.closing(Store()))
            self._passes = _open_passes(saved, store, Budget.of(settings.memory), path)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self._tokenizer, self._seq = saved.tokenizer, saved.config.seq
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
        if prompt != prompt.encode(errors="replace").decode():
            raise InputError("the prompt is not valid Unicode.\nSet the terminal to UTF-8.")
        return self._stream(self._tokenizer.encode(prompt) or [self._tokenizer.end_id], sampling)

    def _stream(self, ids: list[int], sampling: Sampling) -> Iterator[str]:
        with self._computing() as passes:
            yield from as_text(self._tokenizer, ids, continue_ids(passes, self._tokenizer, self._seq, ids, sampling))

    def generate(self, prompt: str = "", **options: float | None) -> str:
        """Return the continuation of `prompt`. Takes the options of `stream`."""
        return "".join(self.stream(prompt, **Sampling.parse(options).model_dump()))

    def evaluate(self, *data: StrPath, eval_tokens: int | str | None = None) -> Evaluation:
        """Score all of the data, or about `eval_tokens` spread evenly over it."""
        settings = Settings.parse({"data": data, "eval_tokens": eval_tokens})
        if not settings.data:
            raise InputError("there is nothing to evaluate.\nName text files, JSONL files or folders.")
        survey = Survey(find_sources(settings.data), hold_out=False, progress=self._progress)
        with tempfile.TemporaryDirectory(prefix="shoestring-") as folder, self._computing() as passes:
            self._progress("Tokenizing", 0, 0)
            write_token_files(Path(folder), ["all"], (("all", piece) for piece in survey.pieces()), self._tokenizer)
            tokens = TokenFile(Path(folder, "all"), self._tokenizer)
            return evaluate(passes, self._batches(tokens, settings.eval_tokens), self._tokenizer)

    def _batches(self, tokens: TokenFile, limit: int | None) -> Iterator[Batch]:
        done = 0
        for batch in evaluation_batches(tokens, self._seq, self._passes.plan.micro_batch, limit):
            self._progress("Evaluating", done, min(tokens.count, limit or tokens.count))
            yield batch
            done += batch.supervised

    def close(self) -> None:
        """Free the weights now rather than when this object goes."""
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
) -> LanguageModel:
    """Open a run folder or its model folder. `checkpoint` is "last" (the default), "best" or a step."""
    settings = Settings.parse({"memory": memory, "threads": threads})
    return LanguageModel(
        Path(model).expanduser(), None if checkpoint is None else str(checkpoint), settings, lambda *_: None
    )
