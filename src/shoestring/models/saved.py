"""Finding a model's config, tokenizer and weights in a run, a folder, an adapter, a GGUF file or on the Hub."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shoestring.data import hub
from shoestring.data.tokenizers.saved import SENTENCEPIECE, model_tokenizer, run_tokenizer
from shoestring.data.tokenizers.tokenizer import Tokenizer, within_vocab
from shoestring.errors import InputError
from shoestring.models.config import ModelConfig
from shoestring.models.gguf import ollama
from shoestring.models.gguf.config import model_config
from shoestring.models.gguf.file import damaged, is_gguf, read_gguf
from shoestring.models.gguf.vocabulary import read_vocabulary
from shoestring.models.hf_config import COMPANIONS, encoder_config, from_hf_config
from shoestring.models.loading import has_own_head
from shoestring.models.peft.adapter import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    base_name,
    has_adapter,
    is_adapter,
    read_adapter,
)
from shoestring.models.peft.changes import Changes
from shoestring.models.peft.config import adapted_config, adapted_tokenizer
from shoestring.models.pooling import read_sentence_files
from shoestring.models.quantized import refuse_if_quantized, without_bitsandbytes
from shoestring.runs.checkpoints import WEIGHTS
from shoestring.runs.folder import RunFolder, is_run, lost_record
from shoestring.runs.record import HeadKind
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.presets import PRESETS
from shoestring.settings.run_config import RunConfig, scratch_shape
from shoestring.system.files import read_json, without_length_limit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    files: list[Path]  # the base's, then those of a PEFT adapter, and then a checkpoint's
    step: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)  # of a run; of an adapter, only its base and commit
    base_checksums: Mapping[str, str] = field(default_factory=dict)  # of a LoRA run's first files, its base's
    weight_bits: int = 32  # of a run

    @property
    def is_as_published(self) -> bool:
        """Whether its files are those that transformers expects."""
        has_our_names = self.config.uses_transformers and self.step is not None
        return self.config.is_standard and self.weight_bits > 8 and not (has_our_names or has_adapter(self.files))

    @property
    def sentencepiece_file(self) -> Path | None:
        """The tokenizer.model that it was published with."""
        path = self.files[0].with_name(SENTENCEPIECE)
        return path if path.is_file() and not is_gguf(self.files[0]) else None

    @property
    def without_adapters(self) -> "ModelFiles":
        return replace(self, config=replace(self.config, lora=None), files=self.files[: len(self.base_checksums)])


def base_config(folder: RunFolder) -> ModelConfig:
    """Of the model that a run fine-tunes."""
    return from_hf_config(folder.base_record().config, folder.path)


def model_config_of(config: RunConfig, base: ModelConfig | None, head: HeadKind, labels: Sequence[str]) -> ModelConfig:
    """The model of a run as it begins, but for its factors."""
    if base:
        model = base.for_seq(config.seq)
    else:
        shape = scratch_shape(config)
        is_encoder = PRESETS[config.model].is_encoder
        model = encoder_config(shape, config.seq) if is_encoder else ModelConfig(shape, config.seq)
        model = replace(model, fully_ternary=bool(config.fully_ternary), hadamard=config.hadamard or 0)
    model = replace(model, applies_dropout=bool(config.dropout), ternary=config.ternary, lora=config.lora_config)
    return model.with_head(head, labels, config)


def run_model_config(folder: RunFolder, step: int | None = None) -> ModelConfig:
    """The model of a run at that checkpoint, or at the newest."""
    record = folder.record()
    config = model_config_of(folder.config(), base_config(folder) if record.base else None, record.head, record.labels)
    shape = folder.checkpoints.form(step)
    return config.with_shape(ModelShape.from_json(shape)) if shape else config


class Location(NamedTuple):
    path: Path  # of a folder or GGUF file
    name: str  # by which it is found again from any folder
    commit: str | None  # on the Hub


def locate(name: str, commit: str | None = None) -> Path:
    """The folder or GGUF file that MODEL stands for. Of a model on the Hub, only the small files are fetched."""
    if in_ollama := ollama.find(name):
        return in_ollama.path
    path = hub.locate(name, weights=False, commit=commit)
    if (path / ADAPTER_CONFIG).is_file() and not Path(name).expanduser().exists():
        if (path / hub.CONFIG).is_file():  # only its weights tell whether it has a whole model too
            hub.locate(name, weights=True, commit=path.name)
        if is_adapter(path) and not (path / ADAPTER_WEIGHTS).exists():
            hub.fetch(name, [ADAPTER_WEIGHTS], path.name)
    return path


def find(name: str, commit: str | None = None) -> Location:
    path = locate(name, commit)
    if Path(name).expanduser().exists():
        return Location(path, os.path.abspath(path), None)
    is_on_hub = hub.looks_like_a_name(name) and not ollama.find(name)
    return Location(path, name, hub.commit_of(path) if is_on_hub else None)


class Adapted(NamedTuple):
    """A model with a PEFT adapter on it."""

    config: ModelConfig
    tokenizer: Tokenizer
    base: Location
    changes: Changes
    named_base: str  # in the adapter's config


def describe_adapter(path: Path, name: str, above: tuple[Path, ...] = ()) -> Adapted:
    """`above` are the adapters of which this one is the base."""
    if path in above:
        raise InputError(f"{name} is among its own bases.\nName its real base in its {ADAPTER_CONFIG}.")
    adapter = read_adapter(path, name)
    named = base_name(adapter, path, name)
    readable = without_bitsandbytes(named)
    try:
        base = find(readable, adapter.options.revision if readable == named else None)
        if not base.path.exists():
            raise InputError(
                f'{named} does not exist.\nWrite where it is as "base_model_name_or_path" in {path / ADAPTER_CONFIG}.'
            )
        if is_adapter(base.path):
            config, tokenizer, *_ = describe_adapter(base.path, readable, (*above, path))
        else:
            config, tokenizer = describe(base.path, readable)
    except InputError as error:
        raise InputError(f"{name} is an adapter, and its base {error}") from None
    config, changes = adapted_config(adapter, config, path, name)
    return Adapted(config, _fitting(adapted_tokenizer(tokenizer, path), config, name), base, changes, named)


def _fitting(tokenizer: Tokenizer, config: ModelConfig, name: str) -> Tokenizer:
    fitted = within_vocab(tokenizer, config.shape.vocab)
    if fitted.size > config.shape.vocab:
        raise InputError(
            f"the tokenizer of {name} has {tokenizer.size:,} tokens, and its model only {config.shape.vocab:,}.\n"
            "Give the model with its own tokenizer."
        )
    return fitted


def _describe_gguf(path: Path) -> tuple[ModelConfig, Tokenizer]:
    file = read_gguf(path)
    config = model_config(file)
    tokenizer = read_vocabulary(file)
    if tokenizer.size > config.shape.vocab:
        raise damaged(path, f"it has {tokenizer.size:,} tokens, and embeddings for {config.shape.vocab:,}")
    return config, tokenizer


def _media_tokens(path: Path) -> dict[str, Any]:
    """What a processor of images or sound needs of tokenizer_config.json."""
    values = read_json(path / "tokenizer_config.json") or {}
    return {
        key: value for key, value in values.items() if key.endswith(("_token", "special_tokens", "processor_class"))
    }


def describe(path: Path, name: str) -> tuple[ModelConfig, Tokenizer]:
    if is_gguf(path):
        return _describe_gguf(path)
    if is_run(path):
        tokenizer = model_tokenizer(path)
        return run_model_config(RunFolder.existing(path)), tokenizer
    if is_adapter(path):
        return describe_adapter(path, name)[:2]
    if (values := read_json(path / hub.CONFIG)) is None:
        if error := lost_record(path):
            raise error
        if gguf_files := sorted(path.glob("*.gguf")):
            raise InputError(f"{name} is a folder of GGUF files.\nGive one of them, such as {gguf_files[0]}.")
        cause = "is neither a run nor a model folder" if path.exists() else "does not exist"
        raise InputError(
            f"{name} {cause}.\n"
            "Give a run folder, a folder with a config.json, a GGUF file, or a name on the Hub or in Ollama."
        )
    refuse_if_quantized(values, path, name)
    values |= read_sentence_files(path)
    if companions := {each: found for each in hub.COMPANION_FILES if (found := read_json(path / each))}:
        values[COMPANIONS] = companions | {"tokenizer_config.json": _media_tokens(path)}
    config = from_hf_config(values, f"{name}'s {hub.CONFIG}")
    tokenizer = model_tokenizer(path)
    files = [path / file for file in hub.weight_files(path)]
    if all(file.is_file() for file in files) and has_own_head(files, config):
        log.info(
            "%s has a head that differs from its embedding, so the two are not tied, whatever its config says.", name
        )
        config = from_hf_config(values | {"tie_word_embeddings": False}, name)
    return config, _fitting(tokenizer, config, name)


def tokenizer_of(name: str) -> Tokenizer:
    """Of any MODEL, even of a folder whose weights cannot be run."""
    path = locate(name)
    return describe(path, name)[1] if is_gguf(path) or is_adapter(path) else model_tokenizer(path)


def _chosen_step(folder: RunFolder, checkpoint: str) -> int | None:
    if checkpoint == "best":
        losses = folder.metrics.val_losses()
        if (best := folder.checkpoints.best(folder.metrics.val_ranking())) is None:
            raise InputError(f"no checkpoint of {folder.path} has been evaluated.\nUse --checkpoint last.")
        warn_if_worse(losses, best)
        return best
    if checkpoint != "last" and not checkpoint.isdecimal():
        raise InputError(f"--checkpoint cannot be {checkpoint!r}.\nGive best, last or the number of a step.")
    return None if checkpoint == "last" else int(checkpoint)


def warn_if_worse(losses: Mapping[int, float], step: int) -> None:
    if step in losses and losses[step] > losses.get(0, float("inf")):
        log.warning(
            "Even at its best (%.4f at step %d), the validation loss is worse than before training (%.4f). "
            "More data, or a lower --lr, may help.",
            *(losses[step], step, losses[0]),
        )


def of_run(folder: RunFolder, step: int, files: list[Path], tokenizer: Tokenizer) -> ModelFiles:
    """`files` are the weights of that step's checkpoint."""
    config = run_model_config(folder, step)
    base = folder.record().base
    settings = folder.settings()
    metadata: dict[str, Any] = {"base": base and base.name, "commit": base and base.commit, "settings": settings}
    metadata["val_loss"] = folder.metrics.val_losses().get(step)
    base_files = folder.base_files() if config.needs_base else []
    checksums = base.files if base and config.lora else {}
    weight_bits = settings.weight_bits or 32
    return ModelFiles(str(folder.path), config, tokenizer, base_files + files, step, metadata, checksums, weight_bits)


def _adapter_files(path: Path, name: str) -> ModelFiles:
    adapted = describe_adapter(path, name)
    base = adapted.base
    log.info("%s is an adapter on %s.", name, base.name)
    if base.name != adapted.named_base:
        log.info("It was trained on %s, the same model in fewer bits, so its answers may differ.", adapted.named_base)
    if left_out := adapted.changes.of_media:
        log.warning("What it adds to the parts for images or sound is left out, such as %s.", left_out[0])
    files = [*_published(base.name, base.commit).files, path / ADAPTER_CONFIG, path / ADAPTER_WEIGHTS]
    metadata = {"base": base.name, "commit": base.commit}
    return ModelFiles(name, adapted.config, adapted.tokenizer, files, metadata=metadata)


def _published(name: str, commit: str | None) -> ModelFiles:
    """Any model but a run."""
    path = locate(name, commit)
    if is_adapter(path):
        return _adapter_files(path, name)
    if not is_gguf(path) and not Path(name).expanduser().exists():
        describe(path, name)  # to refuse a model before its weights are fetched
        path = hub.locate(name, weights=True, commit=path.name)
    config, tokenizer = describe(path, name)
    if is_gguf(path):
        if in_ollama := ollama.find(name):
            for remark in ollama.remarks(name, in_ollama, "chat_template" in tokenizer.config):
                log.info("%s", remark)
        return ModelFiles(name, config, tokenizer, list(read_gguf(path).parts))
    files = [path / file for file in hub.weight_files(path)]
    if missing := [file.name for file in files if not file.exists()]:
        raise InputError(
            f"{name} has no {missing[0]}.\n"
            "Give a model in safetensors. Pickled weights (.bin) are never read, as they can run code."
        )
    if (path / ADAPTER_CONFIG).exists():
        log.warning("%s has a whole model, so the adapter beside it is not applied. For that, give it a folder.", name)
    return ModelFiles(name, config, tokenizer, files)


@contextlib.contextmanager
def open_saved(
    name: str, checkpoint: str | None = None, commit: str | None = None, *, quiet: bool = False
) -> Iterator[ModelFiles]:
    """The files stay in place meanwhile, even if the run is still training."""
    path = without_length_limit(Path(name).expanduser())
    if not is_run(path):
        saved = _published(name, commit)
        if checkpoint is not None:
            raise InputError(f"--checkpoint has no effect on {name}, which is not a run.\nLeave it out.")
        yield saved
        return
    folder = RunFolder.existing(path)
    checkpoint = checkpoint or folder.default_checkpoint()
    with folder.checkpoints.reading(_chosen_step(folder, checkpoint), (WEIGHTS,)) as found:
        which = "" if checkpoint.isdecimal() else checkpoint + " "
        log.log(
            logging.DEBUG if quiet else logging.INFO,
            "Using the %scheckpoint of %s: step %d.",
            which,
            name,
            found.progress.step,
        )
        yield of_run(folder, found.progress.step, found.files(WEIGHTS), run_tokenizer(folder))
