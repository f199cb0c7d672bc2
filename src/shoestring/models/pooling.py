"""How an embedding model makes one vector of a text, as the files of sentence-transformers state it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from shoestring.errors import InputError

SENTENCE_FILES = "shoestring_sentence_files"  # in a model's config: the contents of those files, by name
_MODULES = "modules.json"
_POOLING = "1_Pooling/config.json"
_TRANSFORMER = "sentence_bert_config.json"
_GENERAL = "config_sentence_transformers.json"
_TOKENIZER = "tokenizer_config.json"
_MODES = ("mean", "cls", "lasttoken", "max")
# Before version 6, each mode had a flag of its own.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PASSAGE_PROMPTS = ("document", "passage", "corpus")  # the names under which models have it


@dataclass(frozen=True)
class Pooling:
    """The defaults are those that a plain encoder is given."""

    mode: str = "mean"
    normalizes: bool = True
    max_length: int | None = None  # tokens; sentence-transformers cuts a longer text
    prompts: tuple[tuple[str, str], ...] = ()  # texts that go before the user's, by name
    default_prompt_name: str | None = None
    includes_prompt: bool = True  # among the tokens that are pooled
    lowercases: bool = False
    unsupported: str | None = None  # what the model has that is not implemented

    @property
    def query_prompt(self) -> str:
        return dict(self.prompts).get("query", "")

    @property
    def passage_prompt(self) -> str:
        return next(filter(None, map(dict(self.prompts).get, _PASSAGE_PROMPTS)), "")

    @property
    def default_prompt(self) -> str:
        return dict(self.prompts).get(self.default_prompt_name or "", "")

    def for_run(self, seq: int, query_prompt: str | None, passage_prompt: str | None) -> Self:
        prompts = dict(self.prompts)
        if query_prompt:
            prompts["query"] = query_prompt
        if passage_prompt:
            prompts |= {name: passage_prompt for name in _PASSAGE_PROMPTS if name in prompts or name == "document"}
        return replace(self, prompts=tuple(prompts.items()), max_length=self.max_length and max(self.max_length, seq))


def read_sentence_files(folder: Path) -> dict[str, Any]:
    """What to add to the config of the model in that folder. It is empty for a model of transformers alone."""
    if not (folder / _MODULES).is_file():
        return {}
    files = {}
    for name in (_MODULES, _POOLING, _TRANSFORMER, _GENERAL, _TOKENIZER):
        try:
            if (folder / name).is_file():
                files[name] = json.loads((folder / name).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{folder / name} is not JSON ({error}).\nCopy the model again.") from None
    longest = files.pop(_TOKENIZER, {}).get("model_max_length")  # where version 6 keeps it
    files[_TRANSFORMER] = {"max_seq_length": longest} | files.get(_TRANSFORMER, {})
    return {SENTENCE_FILES: files}


def _modes(values: Mapping[str, Any]) -> list[str]:
    modes = values.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if values.get(flag)] or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def pooling_of(source: Mapping[str, Any]) -> Pooling | None:
    """From a config that `read_sentence_files` has added to. None if it is no embedding model's."""
    files = source.get(SENTENCE_FILES, {})
    modules = [module["type"].rpartition(".")[2] for module in files.get(_MODULES, ())]
    if "Pooling" not in modules:
        return None
    own = files.get(_POOLING, {})
    general = files.get(_GENERAL, {})
    modes = _modes(own)
    unsupported = None
    if others := [name for name in modules if name not in ("Transformer", "Pooling", "Normalize")]:
        unsupported = f"a {others[0]} module"
    elif not own:
        unsupported = f"no {_POOLING}"
    elif len(modes) > 1 or modes[0] not in _MODES:
        unsupported = f"{' and '.join(modes)} pooling"
    elif general.get("truncate_dim"):
        unsupported = "a truncate_dim"
    longest = files[_TRANSFORMER].get("max_seq_length")
    return Pooling(
        modes[0],
        "Normalize" in modules,
        int(longest) if longest else None,
        tuple((str(name), str(text or "")) for name, text in (general.get("prompts") or {}).items()),
        general.get("default_prompt_name"),
        bool(own.get("include_prompt", True)),
        bool(files[_TRANSFORMER].get("do_lower_case")),
        unsupported,
    )


def has_sigmoid(source: Mapping[str, Any]) -> bool:
    """Whether `CrossEncoder` gives the sigmoid of a reranker's logit. Each version has said so in another place."""
    named = (
        source.get(SENTENCE_FILES, {}).get(_GENERAL, {}).get("activation_fn")
        or (source.get("sentence_transformers") or {}).get("activation_fn")
        or source.get("sbert_ce_default_activation_function")
    )
    return not named or named.endswith("Sigmoid")


def sentence_files(pooling: Pooling, width: int, max_length: int, *, lacks_pooler: bool) -> dict[str, Any]:
    """Their contents by name, in the form that both old and new versions of sentence-transformers read."""
    kinds = ["Transformer", "Pooling", *(["Normalize"] if pooling.normalizes else [])]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    flags = {flag: mode == pooling.mode for mode, flag in _FLAGS.items()}
    transformer: dict[str, Any] = {"max_seq_length": max_length, "do_lower_case": pooling.lowercases}
    if lacks_pooler:
        transformer["model_args"] = {"add_pooling_layer": False}
    prompts = dict(pooling.prompts) | {"query": pooling.query_prompt, "document": pooling.passage_prompt}
    return {
        _MODULES: modules,
        _POOLING: {"word_embedding_dimension": width, **flags, "include_prompt": pooling.includes_prompt},
        _TRANSFORMER: transformer,
        _GENERAL: {
            "prompts": prompts,
            "default_prompt_name": pooling.default_prompt_name,
            "similarity_fn_name": "cosine",
        },
    }
