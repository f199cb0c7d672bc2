"""Finding a model's weights, shape and tokenizer in a run folder or a Hugging Face folder."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shoestring.data.tokenizer import Tokenizer, read_tokenizer
from shoestring.errors import InputError
from shoestring.export.hf import CONFIG, INDEX, SINGLE
from shoestring.models.hf_config import from_hf_config
from shoestring.models.llama import LlamaConfig
from shoestring.runs.checkpoints import WEIGHTS
from shoestring.runs.files import read_json
from shoestring.runs.folder import RunFolder, is_run
from shoestring.settings.recipe import resolve_recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    config: LlamaConfig
    tokenizer: Tokenizer
    files: list[Path]
    step: int | None = None


def run_tokenizer(folder: RunFolder) -> Tokenizer:
    record = folder.record()
    tokenizer = read_tokenizer(folder.tokenizer, record["end_token"])
    if tokenizer.fingerprint != record["tokenizer_fingerprint"]:
        raise InputError(f"{folder.tokenizer} is not the tokenizer that the run began with.\nPut that one back.")
    return tokenizer


def _chosen_step(folder: RunFolder, checkpoint: str) -> int | None:
    if checkpoint == "best":
        if (best := folder.checkpoints.best(folder.metrics.val_losses())) is None:
            raise InputError(f"no checkpoint of {folder.path} has been evaluated.\nUse --checkpoint last.")
        return best
    if checkpoint != "last" and not checkpoint.isdecimal():
        raise InputError(f"--checkpoint cannot be {checkpoint!r}.\nGive best, last or the number of a step.")
    return None if checkpoint == "last" else int(checkpoint)


def _hf_folder(path: Path) -> Saved:
    values = read_json(path / CONFIG)
    if values is None:
        cause = "is neither a run nor a model folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}.\nGive the folder that was `train`'s --out, or the model folder in it.")
    shards = (read_json(path / INDEX) or {}).get("weight_map", {"": SINGLE})
    files = [path / name for name in sorted(set(shards.values()))]
    return Saved(from_hf_config(values, path / CONFIG), read_tokenizer(path / "tokenizer.json"), files)


@contextlib.contextmanager
def open_saved(path: Path, checkpoint: str | None) -> Iterator[Saved]:
    """The files stay in place meanwhile, even if the run is still training."""
    if not is_run(path):
        saved = _hf_folder(path)
        if checkpoint is not None:
            raise InputError(f"--checkpoint has no effect on {path}, which is not a run.\nLeave it out.")
        yield saved
        return
    folder, checkpoint = RunFolder.existing(path), checkpoint or "last"
    with folder.checkpoints.reading(_chosen_step(folder, checkpoint), (WEIGHTS,)) as found:
        which = "" if checkpoint.isdecimal() else checkpoint + " "
        log.info("Using the %scheckpoint of %s: step %d.", which, path, found.progress.step)
        recipe = resolve_recipe(folder.settings(), data_bytes=0, tokenizer_size=None)
        config = LlamaConfig(recipe.shape, recipe.seq, recipe.ternary)
        yield Saved(config, run_tokenizer(folder), found.files(WEIGHTS), found.progress.step)
