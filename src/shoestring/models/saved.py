"""Finding a model's config, tokenizer and weights in a run folder, a Hugging Face folder, a GGUF file or on the Hub."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shoestring.data import hub
from shoestring.data.tokenizers.saved import model_tokenizer, run_tokenizer
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.models.config import ModelConfig
from shoestring.models.gguf import ollama
from shoestring.models.gguf.config import model_config
from shoestring.models.gguf.file import damaged, is_gguf, read_gguf
from shoestring.models.gguf.vocabulary import read_vocabulary
from shoestring.models.hf_config import COMPANIONS, encoder_config, from_hf_config
from shoestring.models.loading import has_own_head
from shoestring.runs.checkpoints import WEIGHTS
from shoestring.runs.folder import RunFolder, is_run, lost_record
from shoestring.runs.record import HeadKind
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.presets import PRESETS
from shoestring.settings.run_config import RunConfig, scratch_shape
from shoestring.system.files import read_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    files: list[Path]
    step: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)  # of a run, for its model card
    base_checksums: Mapping[str, str] = field(default_factory=dict)  # of a LoRA run's first files, its base's
    weight_bits: int = 32  # of a run

    @property
    def is_as_published(self) -> bool:
        """Whether its files are those that transformers expects."""
        has_our_names = self.config.uses_transformers and self.step is not None
        return self.config.is_standard and self.weight_bits > 8 and not has_our_names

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
    return replace(
        model,
        applies_dropout=bool(config.dropout),
        ternary=config.ternary,
        lora=config.lora_config,
        head=head,
        labels=tuple(labels),
    )


def run_model_config(folder: RunFolder, step: int | None = None) -> ModelConfig:
    """The model of a run at that checkpoint, or at the newest."""
    record = folder.record()
    config = model_config_of(folder.config(), base_config(folder) if record.base else None, record.head, record.labels)
    shape = folder.checkpoints.form(step)
    return config.with_shape(ModelShape.from_json(shape)) if shape else config


def locate(name: str, commit: str | None = None) -> Path:
    """The folder or GGUF file that MODEL stands for. Of a model on the Hub, only the small files are fetched."""
    if in_ollama := ollama.find(name):
        return in_ollama.path
    return hub.locate(name, weights=False, commit=commit)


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
    if (values := read_json(path / hub.CONFIG)) is None:
        if (path / "adapter_config.json").exists():
            raise InputError(f"{name} is an adapter without its model.\nGive the run, or a merged export.")
        if error := lost_record(path):
            raise error
        if gguf_files := sorted(path.glob("*.gguf")):
            raise InputError(f"{name} is a folder of GGUF files.\nGive one of them, such as {gguf_files[0]}.")
        cause = "is neither a run nor a model folder" if path.exists() else "does not exist"
        raise InputError(
            f"{name} {cause}.\n"
            "Give a run folder, a folder with a config.json, a GGUF file, or a name on the Hub or in Ollama."
        )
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
    if tokenizer.size > config.shape.vocab:
        raise InputError(
            f"the tokenizer of {name} has {tokenizer.size:,} tokens, and its model only {config.shape.vocab:,}.\n"
            "Give the model with its own tokenizer."
        )
    return config, tokenizer


def _chosen_step(folder: RunFolder, checkpoint: str) -> int | None:
    if checkpoint == "best":
        losses = folder.metrics.val_losses()
        if (best := folder.checkpoints.best(losses)) is None:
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


@contextlib.contextmanager
def open_saved(
    name: str, checkpoint: str | None = None, commit: str | None = None, *, quiet: bool = False
) -> Iterator[ModelFiles]:
    """The files stay in place meanwhile, even if the run is still training."""
    path = locate(name, commit)
    if not is_run(path):
        if not is_gguf(path) and not Path(name).expanduser().exists():
            describe(path, name)  # to refuse a model before its weights are fetched
            path = hub.locate(name, weights=True, commit=path.name)
        config, tokenizer = describe(path, name)
        if checkpoint is not None:
            raise InputError(f"--checkpoint has no effect on {name}, which is not a run.\nLeave it out.")
        if is_gguf(path):
            if in_ollama := ollama.find(name):
                for remark in ollama.remarks(name, in_ollama, "chat_template" in tokenizer.config):
                    log.info("%s", remark)
            yield ModelFiles(name, config, tokenizer, list(read_gguf(path).parts))
            return
        files = [path / file for file in hub.weight_files(path)]
        if missing := [file.name for file in files if not file.exists()]:
            raise InputError(
                f"{name} has no {missing[0]}.\n"
                "Give a model in safetensors. Pickled weights (.bin) are never read, as they can run code."
            )
        yield ModelFiles(name, config, tokenizer, files)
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
