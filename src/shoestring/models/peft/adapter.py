"""An adapter's two files: what its config asks for, where its base is, and what its tensors are."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from shoestring.data import hub
from shoestring.errors import InputError
from shoestring.runs.folder import RunFolder, is_run
from shoestring.store.tensor_files import FLOATS, Stored, read_header
from shoestring.system.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_IT = "Merge it with PEFT's merge_and_unload(), and give the folder that you save that in."
_TASKS = (None, "CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION")
_KEEPING_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")  # PiSSA, OLoRA and LoftQ change its weights
# PEFT turns most variants of LoRA on by a key of these two forms, so one that it gains later is refused too.
_VARIANT = re.compile(r"use_\w+|\w+_config|lora_bias|layer_replication|alora_invocation_tokens|trainable_token_indices")
_KNOWN_VARIANTS = ("use_rslora", "use_dora", "runtime_config", "eva_config", "velora_config")
# What is left of these in a converted adapter is only a record of how it began.
_OF_INITIALISATION = ("loftq_config", "corda_config", "astra_config", "lora_ga_config")
# Tutorials still name these models as the Hub did before each had an owner.
_OWNERS = {
    r"gpt2(-medium|-large|-xl)?": "openai-community",
    r"bert-(base|large)-[a-z-]+": "google-bert",
    r"(xlm-)?roberta-(base|large)": "FacebookAI",
    r"distil(gpt2|(ro)?berta?-base[a-z-]*)": "distilbert",
}
_FACTOR = re.compile(r"(?P<module>.+)\.(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")


class Options(BaseModel):
    """Of adapter_config.json. The tensors themselves tell the ranks, and which modules and layers have adapters."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    lora_alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 8
    alpha_pattern: Annotated[
        dict[re.Pattern[str], Annotated[float, Field(gt=0, allow_inf_nan=False)]], BeforeValidator(lambda x: x or {})
    ] = {}
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] | None = None


@dataclass(frozen=True)
class Adapter:
    options: Options
    factors: dict[str, dict[str, Stored]]  # by module, and then by part, such as "lora_A"
    saved: dict[str, Stored]  # whole tensors that take the place of the base's, by their names there

    def scale(self, module: str, rank: int) -> float:
        patterns = self.options.alpha_pattern
        matching = (patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        alpha = next(matching, self.options.lora_alpha)
        return alpha / (math.sqrt(rank) if self.options.use_rslora else rank)


def is_adapter(folder: Path) -> bool:
    """A folder that also has a whole model is that model."""
    has_model = (folder / hub.CONFIG).is_file() and (folder / hub.weight_files(folder)[0]).is_file()
    return (folder / ADAPTER_CONFIG).is_file() and not has_model


def has_adapter(files: Iterable[Path]) -> bool:
    return any(file.name == ADAPTER_WEIGHTS for file in files)


def _unsupported(values: Mapping[str, Any]) -> str | None:
    """The first key whose value changes what the adapter computes in a way that is not implemented."""
    if values.get("peft_type") != "LORA":
        return "peft_type"
    if values.get("task_type") not in _TASKS:
        return "task_type"
    if isinstance(start := values.get("init_lora_weights"), str) and start.lower() not in _KEEPING_THE_BASE:
        return "init_lora_weights"
    variants = (key for key, value in values.items() if value and _VARIANT.fullmatch(key))
    return next((key for key in variants if key not in (*_KNOWN_VARIANTS, *_OF_INITIALISATION)), None)


def _options(folder: Path, name: object) -> Options:
    if (values := read_json(folder / ADAPTER_CONFIG)) is None:
        raise InputError(f"{folder / ADAPTER_CONFIG} is not a JSON object.\nCopy the adapter again.")
    if key := _unsupported(values):
        raise InputError(f"{name} has {key} = {values.get(key)!r}, which Shoestring cannot compute.\n{MERGE_IT}")
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise InputError(f"{name} has {key} = {values[key]!r}, which makes no sense.\nCopy it again.") from None


def read_adapter(folder: Path, name: object) -> Adapter:
    adapter = Adapter(_options(folder, name), {}, {})
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(
            f"{name} has no {ADAPTER_WEIGHTS}.\n"
            "Give an adapter in safetensors. Pickled weights (.bin) are never read, as they can run code."
        )
    for stored in read_header(folder / ADAPTER_WEIGHTS):
        key = stored.spec.name.removeprefix("base_model.model.")
        if stored.spec.dtype not in FLOATS:
            raise InputError(f"{name} does not hold {key} as floats of 16 or 32 bits.\n{MERGE_IT}")
        if factor := _FACTOR.fullmatch(key):
            adapter.factors.setdefault(factor["module"], {})[factor["part"]] = stored
        elif ".original_module." not in key:  # what a saved module was before it was trained
            adapter.saved[re.sub(r"\.(base_layer|modules_to_save)\.", ".", key)] = stored
    return adapter


def _local_base(named: str, folder: Path) -> Path | None:
    """A relative path is from wherever the adapter was trained or exported, which is often a folder above it."""
    folder = Path(os.path.abspath(folder))
    path = Path(named).expanduser()
    candidates = [path, *(parent / path for parent in folder.parents)]
    if not hub.looks_like_a_name(named):
        candidates.append(folder.parent / path.name)
        candidates.append(folder.with_name(f"{folder.name}-base"))  # where `export` says to put it
    found = next((each for each in candidates if os.path.exists(each) and not each.samefile(folder)), None)
    return RunFolder(found).model if found and is_run(found) else found


def base_name(adapter: Adapter, folder: Path, name: str) -> str:
    """As a MODEL."""
    if is_run(folder.parent) and (run := RunFolder(folder.parent)).model == folder:
        return str(run.base / next(iter(run.base_record().files)))  # its own copy of a GGUF file
    named = adapter.options.base_model_name_or_path
    if not named:
        raise InputError(
            f"{name} is an adapter, and does not name its base.\n"
            f'Write that as "base_model_name_or_path" in its {ADAPTER_CONFIG}.'
        )
    if local := _local_base(named, folder):
        return os.path.abspath(local)
    return next((f"{owner}/{named}" for pattern, owner in _OWNERS.items() if re.fullmatch(pattern, named)), named)
