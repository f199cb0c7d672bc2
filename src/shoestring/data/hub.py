"""Models by name, through the Hugging Face Hub's own client and cache."""

import contextlib
import glob
import logging
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from shoestring.errors import InputError
from shoestring.system.files import read_json, without_length_limit

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
COMPANION_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # in llama.cpp's order
_BESIDE_A_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")  # in a GGUF file's name
_PART = re.compile(r"-(\d{5})-of-\d{5}(?=\.gguf$)")
_SMALL_FILES = (
    *(CONFIG, INDEX, "generation_config.json", "adapter_config.json"),
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.txt"),
    *("modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
# The client's switches belong to the process, and a mirror uses it from two threads.
_frugal_lock = threading.Lock()
_frugal_users = list[None]()
_undo_frugal = contextlib.ExitStack()
log = logging.getLogger(__name__)


def looks_like_a_name(name: str) -> bool:
    """OWNER/MODEL or OWNER/MODEL:QUANT, unless OWNER is a folder here: then it is a mistyped path."""
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:\w[\w.-]*)?", name)
    return bool(is_name) and not Path(name).parent.is_dir() and ".json" not in name


@contextlib.contextmanager
def frugal_client(*, progress_bars: bool = False) -> Iterator[None]:
    """Meanwhile the Hub's client does without Xet, whose buffers know no budget."""
    from huggingface_hub import constants, utils

    with _frugal_lock:
        if not _frugal_users:
            _undo_frugal.callback(setattr, constants, "HF_HUB_DISABLE_XET", constants.HF_HUB_DISABLE_XET)
            constants.HF_HUB_DISABLE_XET = True
            if not progress_bars and not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()
                _undo_frugal.callback(utils.enable_progress_bars)
        _frugal_users.append(None)
    try:
        yield
    finally:
        with _frugal_lock:
            _frugal_users.pop()
            if not _frugal_users:
                _undo_frugal.close()


def fetch(name: str, files: Sequence[str], revision: str | None = None) -> Path:
    """The folder in the cache that holds those of the files that the model has. Its name is the commit."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        with frugal_client(progress_bars=files[0].endswith((".safetensors", ".gguf")) and sys.stderr.isatty()):
            return Path(
                huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*files], max_workers=2)
            )
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        # The client reports a refused file as missing from the cache, with the refusal as the cause.
        refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = refusal.response.status_code if isinstance(refusal, errors.HfHubHTTPError) else None
        if isinstance(refusal, errors.GatedRepoError) or status == 403:
            cause = "is gated, or your token may not read it"
            fix = f"Accept its terms at https://huggingface.co/{name}, then run: hf auth login"
        elif refusal is error:
            cause = f"does not exist here, and the Hub does not give it (HTTP {status})"
            fix = "Check the spelling. For a private or gated model, run: hf auth login"
        else:
            cause = "is not in the cache, and the Hub cannot be reached"
            fix = "Go online once, or give its folder."
    except Exception as error:  # the client passes on those of its network library
        cause = f"could not be downloaded ({type(error).__name__}: {error})"
        fix = "Check the network and the disk."
    raise InputError(f"{name} {cause}.\n{fix}")


def commit_of(path: Path) -> str:
    """The commit to which a folder or file in the Hub's cache belongs."""
    return next(each.name for each in (path, *path.parents) if each.parent.name == "snapshots")


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE).exists():  # as in transformers, it wins over an index that an earlier save left
        return [SINGLE]
    shards = (read_json(folder / INDEX) or {}).get("weight_map") or {"": SINGLE}
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise InputError(f"{folder / INDEX} names files outside its folder.\nCopy the model again.")
    return sorted(set(shards.values()))


def _gguf_files(repository: str, commit: str) -> list[str]:
    """From the listing that the client keeps, so it works offline too."""
    import huggingface_hub

    try:
        listed = huggingface_hub.get_cached_repo_tree(repository, revision=commit)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:  # another program filled the cache
        return []
    return sorted(file.path for file in listed if file.path.endswith(".gguf"))


def _choose_gguf(repository: str, files: Sequence[str], quant: str) -> str:
    """As llama.cpp's -hf does. Of a split model, the first part."""
    models = [file for file in files if not _BESIDE_A_MODEL.search(file.rpartition("/")[2])]
    models = [file for file in models if not (part := _PART.search(file)) or int(part[1]) == 1]
    if not models:
        raise InputError(
            f"{repository} has no model in GGUF.\nName a repository of GGUF files, or a model without a type."
        )
    for wanted in [quant] if quant else _DEFAULT_QUANTS:
        as_a_word = re.compile(rf"(^|[-./]){re.escape(wanted)}[.-]", re.IGNORECASE)
        if found := next(filter(as_a_word.search, models), None):
            return found
    if not quant:
        return models[0]
    quants = (re.split(r"[-./]", _PART.sub("", file).removesuffix(".gguf"))[-1] for file in models)
    raise InputError(f"{repository} has no file in {quant}.\nGive one of: {', '.join(dict.fromkeys(quants))}.")


def _fetch_gguf(repository: str, folder: Path, files: Sequence[str], quant: str) -> Path:
    first = _choose_gguf(repository, files, quant)
    parts = [file for file in files if _PART.sub("", file) == _PART.sub("", first)] if _PART.search(first) else [first]
    if missing := [file for file in parts if not (folder / file).exists()]:
        log.info("Downloading %s from %s.", first, repository)
        fetch(repository, [*map(glob.escape, missing)], folder.name)
    return folder / first


def locate(name: str, *, weights: bool, commit: str | None = None) -> Path:
    """The folder or GGUF file that MODEL stands for.

    Without `weights`, a folder on the Hub is fetched only in its small files. A GGUF file is always fetched whole.
    """
    if (path := without_length_limit(Path(name).expanduser())).exists() or not looks_like_a_name(name):
        return path
    repository, _, quant = name.partition(":")
    folder = fetch(repository, (*_SMALL_FILES, *TOKENIZER_FILES, *COMPANION_FILES), commit)
    if quant or not any((folder / file).exists() for file in ("tokenizer.json", "adapter_config.json")):
        files = _gguf_files(repository, folder.name)
        if files or quant:
            return _fetch_gguf(repository, folder, files, quant)
    if weights and (missing := [file for file in weight_files(folder) if not (folder / file).exists()]):
        log.info("Downloading %s.", name)
        fetch(name, missing, folder.name)
    return folder
