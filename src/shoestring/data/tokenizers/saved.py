"""The tokenizer of a run, of a published model, or that `--tokenizer` names."""

import contextlib
from pathlib import Path
from typing import Any

import tokenizers

from shoestring.data import hub
from shoestring.data.tokenizers.tokenizer import TRAINED, Tokenizer, bytes_tokenizer, read_tokenizer
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder, is_run
from shoestring.system.files import read_json

SENTENCEPIECE = "tokenizer.model"
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_WITH_TEMPLATES = ("tokenizer_config.json", "chat_template.json")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_WORDPIECE_FAMILIES = ("bert", "distilbert", "electra")


def given_tokenizer(name: str) -> Tokenizer | None:
    """For a model trained from scratch; None for a tokenizer that is still to be trained."""
    if name in (*TRAINED, "bytes"):
        return bytes_tokenizer() if name == "bytes" else None
    path = Path(name).expanduser()
    if not path.exists():
        if not hub.looks_like_a_name(name):
            raise InputError(
                f"--tokenizer {name} does not exist.\n"
                "Give bpe, code, bytes, the path of a tokenizer.json, or a Hub name such as openai-community/gpt2."
            )
        path = hub.fetch(name, hub.TOKENIZER_FILES)
    return read_tokenizer(path / "tokenizer.json" if path.is_dir() else path)


def run_tokenizer(folder: RunFolder) -> Tokenizer:
    record = folder.record()
    for path in (folder.tokenizer, folder.copy_of(folder.tokenizer), folder.model / folder.tokenizer.name):
        with contextlib.suppress(InputError):
            tokenizer = read_tokenizer(path, record.end_token, record.tokenizer_config)
            if tokenizer.fingerprint == record.tokenizer_fingerprint:
                return tokenizer
    raise InputError(f"{folder.tokenizer} is not the tokenizer that the run began with.\nPut that one back.")


def folder_template(folder: Path) -> str | None:
    """chat_template.json is where transformers used to keep the template of a model that reads images."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    templates = ((read_json(folder / name) or {}).get("chat_template") for name in _WITH_TEMPLATES)
    found = next(filter(None, templates), None)
    if isinstance(found, list):
        return next((entry["template"] for entry in found if entry.get("name") == "default"), None)
    return found if isinstance(found, str) else None


def _named(values: dict[str, Any], role: str) -> Any:
    return values[role]["content"] if isinstance(values.get(role), dict) else values.get(role)


def _wordpiece(folder: Path, values: dict[str, Any]) -> Tokenizer | None:
    """Many published BERT models have only a vocab.txt. None unless that says all."""
    family = (read_json(folder / hub.CONFIG) or {}).get("model_type")
    kind = str(values.get("tokenizer_class") or family).lower().removesuffix("fast").removesuffix("tokenizer")
    path = folder / "vocab.txt"
    if kind not in _WORDPIECE_FAMILIES or not path.is_file() or read_json(folder / "added_tokens.json"):
        return None
    try:
        built = tokenizers.BertWordPieceTokenizer(
            str(path),
            lowercase=values.get("do_lower_case", True),
            strip_accents=values.get("strip_accents"),
            handle_chinese_chars=values.get("tokenize_chinese_chars", True),
        )
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{path} is not BERT's vocabulary ({error}).\nCopy the model again.") from None
    return Tokenizer(tokenizers.Tokenizer.from_str(built.to_str()), "[SEP]")


def model_tokenizer(folder: Path) -> Tokenizer:
    """With its special tokens and chat template."""
    if is_run(folder):
        if not (run := RunFolder(folder)).has_started:
            raise InputError(f"{folder} has no checkpoint yet.\nLet it train until it has saved one.")
        return run_tokenizer(run)
    values = {
        **(read_json(folder / "special_tokens_map.json") or {}),
        **(read_json(folder / "tokenizer_config.json") or {}),
    }
    if not (folder / "tokenizer.json").exists():
        if wordpiece := _wordpiece(folder, values):
            return wordpiece
        cause = "has no tokenizer.json" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}.\nGive a model that was saved with its tokenizer by transformers.")
    names = {role: _named(values, role) for role in _ROLES}
    config = {**names, "chat_template": folder_template(folder)}
    config = {key: value for key, value in config.items() if value}
    end = config.get("eos_token") or _named(values, "sep_token")  # an encoder's vocabulary may have other ends too
    tokenizer = read_tokenizer(folder / "tokenizer.json", end, config)
    generation = read_json(folder / "generation_config.json") or {}
    if sampling := {key: generation[key] for key in _SAMPLING if isinstance(generation.get(key), int | float)}:
        tokenizer.config["sampling"] = sampling
    stops = generation.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops]
    tokenizer.config["stop_tokens"] = [name for name, index in tokenizer.controls.items() if index in stops]
    return tokenizer
