"""The model that a run fine-tunes. The run keeps links to its files, so that it never needs the original again."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from shoestring.data import hub
from shoestring.data.saved_tokenizers import run_tokenizer
from shoestring.data.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.export.hf import write_weights
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.hf_config import dropouts, from_hf_config, to_hf_config
from shoestring.models.loading import adopt_weights
from shoestring.models.saved import base_config, describe, open_saved
from shoestring.runs.files import link_or_copy
from shoestring.runs.folder import RunFolder, is_run
from shoestring.runs.uncached import checksum
from shoestring.settings.presets import PRESETS
from shoestring.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    name: str
    commit: str | None  # on the Hub
    config: ModelConfig
    tokenizer: Tokenizer


def find_base(name: str, earlier: RunFolder | None) -> Base:
    """Fetches no weights."""
    if earlier:
        record = earlier.record()["base"]
        return Base(record["name"], record["commit"], base_config(earlier), run_tokenizer(earlier))
    is_local = os.path.exists(os.path.expanduser(name))
    if not is_local and not hub.looks_like_a_name(name):
        raise InputError(
            f"--model {name} is no preset, and does not exist.\n"
            f"Give one of {', '.join(PRESETS)}; a model's folder; or a Hub name such as openai-community/gpt2."
        )
    path = hub.locate(name, weights=False)
    config, tokenizer = describe(path, name)
    if is_run(path):
        config = from_hf_config(to_hf_config(config), path)
    return Base(os.path.abspath(path) if is_local else name, None if is_local else path.name, config, tokenizer)


def install_base(base: Base, folder: RunFolder) -> None:
    shutil.rmtree(folder.base, ignore_errors=True)
    folder.base.mkdir()
    with open_saved(base.name, commit=base.commit) as saved:
        if not saved.config.is_standard:
            write_weights(folder.base / hub.SINGLE, saved)
        else:
            for file in saved.files:
                link_or_copy(file.resolve(), folder.base / file.name)
    files = sorted(folder.base.iterdir())
    adopt_weights(build_model(base.config).weights, files, base.config, Store(), base.name)  # only to check them
    if keys := dropouts(base.config):
        log.info("Training applies no dropout, though the model's config sets %s.", ", ".join(keys))
    checksums = {file.name: checksum(file) for file in files}
    folder.note(base={"name": base.name, "commit": base.commit, "config": base.config.source, "files": checksums})


def inherit_base(parent: RunFolder, folder: RunFolder) -> None:
    shutil.rmtree(folder.base, ignore_errors=True)
    folder.base.mkdir()
    record = parent.record()["base"]
    if not parent.settings().lora:  # the checkpoint has every weight
        record["files"] = {}
    for name in record["files"]:
        link_or_copy(Path(parent.base, name), folder.base / name)
    folder.note(base=record)
