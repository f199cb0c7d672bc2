"""The model that a run fine-tunes. The run keeps its weights, so that it never needs the original again."""

import functools
import logging
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from shoestring.data import OnProgress, hub
from shoestring.data.tokenizers.saved import SENTENCEPIECE, run_tokenizer
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import DiskError, InputError
from shoestring.export.hf.model import write_weights
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.gguf import ollama
from shoestring.models.head import LogitHead
from shoestring.models.hf_config import from_hf_config, to_hf_config
from shoestring.models.loading import weight_sources
from shoestring.models.packed_base import packed_sources
from shoestring.models.peft.adapter import ADAPTER_WEIGHTS, has_adapter, is_adapter
from shoestring.models.peft.config import merged_config
from shoestring.models.saved import (
    Adapted,
    ModelFiles,
    base_config,
    describe,
    describe_adapter,
    find,
    open_saved,
    run_model_config,
)
from shoestring.models.stage import Model
from shoestring.runs.cache import shared_cache
from shoestring.runs.folder import RunFolder, is_run
from shoestring.runs.record import ModelRecord
from shoestring.settings.presets import PRESETS
from shoestring.store.tensor_files import Source, Spec
from shoestring.system.files import is_forbidden, link_or_copy, remedy
from shoestring.system.uncached import checksum, copy_file

_NAMED_BY_HASH = re.compile(r"(sha256-)?[0-9a-f]{64}")  # in the Hugging Face cache and in Ollama's store
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    name: str
    commit: str | None  # on the Hub
    config: ModelConfig
    tokenizer: Tokenizer
    is_chat_model: bool = False
    adapter: Adapted | None = None  # if the model is a PEFT adapter; `config` is then that of the merged model
    continues_adapter: bool = False  # the run's LoRA begins as that adapter; `config` is then that of its base

    @functools.cached_property
    def has_dropout(self) -> bool:
        return build_model(replace(self.config, applies_dropout=True)).has_dropout


def find_model(name: str, flag: str) -> Base:
    """Fetches no weights."""
    if not (os.path.exists(os.path.expanduser(name)) or hub.looks_like_a_name(name) or ollama.find(name)):
        models = "a model's folder; a GGUF file; a name in `ollama list`; or a Hub name such as openai-community/gpt2"
        if flag == "--model":
            raise InputError(
                f"{flag} {name} is no preset, and does not exist.\nGive one of {', '.join(PRESETS)}; {models}."
            )
        raise InputError(f"{flag} {name} does not exist.\nGive {models}.")
    path, full_name, commit = find(name)
    adapter = describe_adapter(path, name) if is_adapter(path) else None
    if adapter:
        config = merged_config(adapter.config.source or {}, name)
        tokenizer = adapter.tokenizer
    else:
        config, tokenizer = describe(path, name)
    if is_run(path):
        config = from_hf_config(to_hf_config(config), path)
    is_chat_model = config.generates and bool(tokenizer.config.get("chat_template"))
    return Base(full_name, commit, config, tokenizer, is_chat_model, adapter)


def find_base(name: str, earlier: RunFolder | None) -> Base:
    if earlier is None:
        return find_model(name, "--model")
    record = earlier.base_record()
    name = name if ADAPTER_WEIGHTS in record.files else record.name  # the record names the adapter's base
    return Base(name, record.commit, base_config(earlier), run_tokenizer(earlier))


def _keep(file: Path, folder: Path) -> str:
    """Return its checksum. A link would change with the original, so only files named by their hash are linked."""
    original = file.resolve()
    if original.parent.name == "blobs" and _NAMED_BY_HASH.fullmatch(original.name):
        link_or_copy(original, folder / file.name)
        return checksum(folder / file.name)
    return copy_file(original, folder / file.name)


def _keep_weights(saved: ModelFiles, folder: Path) -> dict[str, str]:
    if saved.is_as_published:
        return {file.name: _keep(file, folder) for file in sorted(saved.files)}
    return {hub.SINGLE: write_weights(folder / hub.SINGLE, saved)}


def keep_model(model: Base, folder: Path, *, is_exported: bool = False) -> ModelRecord:
    """Put its weights in that folder, and return what run.json records of it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    name = model.name
    commit = model.commit
    with open_saved(name, commit=commit) as saved:
        if saved.config.shape.tied != model.config.shape.tied:
            raise InputError(
                f"{model.name} has a head of its own, though its config ties it to the embedding.\n"
                "Run the same command again: now that the weights are here, the plan allows for that."
            )
        if model.continues_adapter:
            *base_files, adapter_config, adapter_weights = saved.files
            checksums = _keep_weights(replace(saved, config=model.config, files=base_files), folder)
            checksums |= {file.name: _keep(file, folder) for file in (adapter_config, adapter_weights)}
            name = saved.metadata["base"]
            commit = saved.metadata["commit"]
        else:
            checksums = _keep_weights(saved, folder)
        if is_exported and model.adapter and not model.continues_adapter:
            commit = None  # so that no export tells PEFT to fetch it as a base
        # Only where llama.cpp's converter may be needed.
        if is_exported and model.config.uses_transformers and (file := saved.sentencepiece_file):
            checksums[SENTENCEPIECE] = _keep(file, folder)
    return ModelRecord(name, commit, dict(model.config.source or {}), checksums)


def _by_label(old: Source, old_labels: tuple[str, ...], spec: Spec, labels: tuple[str, ...]) -> Source:
    """A label keeps its row of the head. A new one starts as the mean of the rows, so it outvotes none of them."""
    numbers = {label: number for number, label in enumerate(old_labels)}

    def read(rows: range, into: torch.Tensor) -> None:
        old.read(old.spec.rows, values := torch.empty(old.spec.shape))
        choices = np.concatenate([values.numpy(), values.numpy().mean(0, keepdims=True)])
        into.copy_(torch.from_numpy(choices[[numbers.get(labels[row], -1) for row in rows]]))

    return Source(spec, read)


def base_sources(
    base: Base, files: list[Path], config: ModelConfig, weight_bits: int
) -> tuple[dict[str, Source], list[str]]:
    """The weights that a run with this config takes over, and the names of those of its head that it must make."""
    lora = config.lora if has_adapter(files) else None
    for_this_work = replace(base.config, head=config.head, labels=config.labels, lora=lora)
    model = build_model(for_this_work, weight_bits=weight_bits)
    has_other_labels = bool(config.labels) and config.labels != base.config.labels
    unfit = model.head.linear.weights if has_other_labels and isinstance(model.head, LogitHead) else ()
    weights = [w for w in model.weights if w not in unfit]
    is_new_work = config.head != base.config.head
    sources = weight_sources(
        weights, files, for_this_work, base.name, may_lack_head=is_new_work or config.is_encoder or bool(unfit)
    )
    if unfit and set(config.labels) & set(base.config.labels):
        old = base_sources(base, files, replace(config, labels=base.config.labels), 32)[0]
        for weight in unfit:
            sources[weight.spec.name] = _by_label(old[weight.spec.name], base.config.labels, weight.spec, config.labels)
    return sources, [weight.spec.name for weight in model.weights if weight.spec.name not in sources]


def packed_base_sources(
    model: Model, floats: dict[str, Source], base: Base, folder: RunFolder, cache: str | None, progress: OnProgress
) -> dict[str, Source]:
    """The model's packed matrices, from the float ones of its base. `cache` is the setting."""
    pack = functools.partial(
        packed_sources,
        model.weights,
        floats,
        model=base.name,
        checksums=folder.base_record().files,
        transposed=base.config.stores_transposed,
        progress=lambda done, total: progress("Packing the base", done, total),
    )
    where = shared_cache(cache)
    try:
        return pack(where)
    except OSError as error:
        if not is_forbidden(error):
            raise DiskError(
                f"writing the packed base to {where} failed: {error.strerror or error}.\n"
                f"{remedy(error)}, or give another folder with --cache."
            ) from error
    log.info("The packed base is kept in the run, as it cannot be written to %s.", where)
    return pack(folder.cache)


def install_base(base: Base, folder: RunFolder, config: ModelConfig) -> list[Path]:
    """Return its files."""
    record = keep_model(base, folder.base, is_exported=True)
    files = [folder.base / name for name in record.files]
    if new := base_sources(base, files, config, 32)[1]:
        if config.lora and not config.labels:
            raise InputError(f"{base.name} has no {new[0]}, and --lora cannot train one.\nLeave out --lora.")
        log.info("These start from random values: %s.", ", ".join(new))
    folder.note(base=record)
    return files


def inherit_base(parent: RunFolder, folder: RunFolder) -> None:
    shutil.rmtree(folder.base, ignore_errors=True)
    folder.base.mkdir()
    record = parent.base_record()
    if not run_model_config(parent).needs_base:  # the checkpoint has every weight
        record = replace(record, files={})
    for name in record.files:
        link_or_copy(Path(parent.base, name), folder.base / name)
    folder.note(base=record)
