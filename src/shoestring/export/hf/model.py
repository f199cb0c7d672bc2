"""Hugging Face folders: a run's `model/`, an export, or a PEFT adapter."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoestring.data.hub import COMPANION_FILES, CONFIG, INDEX, SINGLE
from shoestring.data.tokenizers.encoder_tokens import encoder_roles, framing_json
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.export.hf.published import adapter_of, as_published
from shoestring.export.tensors import Contents, Tensors, rounded
from shoestring.kernels.buffers import empty
from shoestring.models.build import build_model
from shoestring.models.config import HEAD_CLASSES, ModelConfig, TargetScale
from shoestring.models.head import LogitHead
from shoestring.models.hf_config import COMPANIONS, to_hf_config
from shoestring.models.pooling import SENTENCE_FILES
from shoestring.models.saved import ModelFiles
from shoestring.nn.weights import Weight
from shoestring.runs.folder import is_run
from shoestring.store.tensor_files import Spec, TensorWriter, read_header
from shoestring.system.files import sync, write_json, write_text
from shoestring.system.uncached import copy_file

ADAPTER_CONFIG = "adapter_config.json"
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_SENTENCE_CLASSES = {
    "embedding": "sentence_transformers.SentenceTransformer",
    "reranking": "sentence_transformers.CrossEncoder",
}


def special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """By role. A model from scratch has only its end token, for every role."""
    own = {role: name for role, name in tokenizer.config.items() if role.endswith("_token")}
    return (
        ({} if own else {"bos_token": tokenizer.end})
        | {"pad_token": tokenizer.end}
        | own
        | {"eos_token": tokenizer.end}
    )


def _write_tokenizer(folder: Path, saved: ModelFiles) -> dict[str, Any]:
    """Return the ids that belong in a model's config."""
    tokenizer = saved.tokenizer
    names = special_tokens(saved.tokenizer)
    is_framed = saved.config.is_encoder and not saved.config.generates
    if saved.config.is_encoder:
        names = {"pad_token": tokenizer.end, "eos_token": tokenizer.end} | encoder_roles(tokenizer)
    write_text(folder / "tokenizer.json", framing_json(tokenizer) if is_framed else tokenizer.json)
    types = ["token_type_ids"] if saved.config.has_token_types else []
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **names,
        "model_max_length": saved.config.max_input_len if is_framed else saved.config.context,
        "model_input_names": ["input_ids", *types, "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    template = tokenizer.config.get("chat_template")
    companions = dict((saved.config.source or {}).get(COMPANIONS, {}))
    config = companions.pop("tokenizer_config.json", {}) | config
    for name in COMPANION_FILES:
        if name in companions:
            write_json(folder / name, companions[name])
    write_json(folder / "tokenizer_config.json", config | ({"chat_template": template} if template else {}))
    stops = tokenizer.stop_ids
    ids = {
        "bos_token_id": tokenizer.controls.get(names.get("bos_token", "")),
        "eos_token_id": stops if stops[1:] else stops[0],
    }
    pad = tokenizer.controls.get(names["pad_token"], tokenizer.end_id)
    if saved.config.generates:
        write_json(
            folder / "generation_config.json", tokenizer.config.get("sampling", {}) | ids | {"pad_token_id": pad}
        )
    # A decoder's classifier finds the last token by it. RoBERTa counts its positions from its own.
    needs_pad = (saved.config.labels or saved.config.is_encoder) and saved.config.family != "roberta"
    if (
        saved.config.uses_transformers
    ):  # its config has ids of its own, perhaps in a part of it, and the model may use them
        return {"pad_token_id": pad} if needs_pad and (saved.config.source or {}).get("pad_token_id") is None else {}
    return ids | ({"pad_token_id": pad} if needs_pad else {})


def _write_configs(folder: Path, saved: ModelFiles, config: dict[str, Any]) -> None:
    """config.json comes last."""
    for name, values in config.pop(SENTENCE_FILES, {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_text(folder / name, json.dumps(values, indent=2) + "\n")
    write_json(folder / CONFIG, config | _write_tokenizer(folder, saved))


class _Unscaled(Tensors):
    """With a regression's head in the units of its targets, as other programs apply no scale."""

    def __init__(self, saved: ModelFiles) -> None:
        super().__init__(saved)
        head = build_model(saved.config.standard).head
        assert isinstance(head, LogitHead)
        self._of_the_head = {weight.spec.name for weight in head.linear.weights}
        self._target_scale = saved.config.target_scale

    def blocks(self, weight: Weight) -> Iterator[Tensor]:
        mean, std = self._target_scale
        for block in super().blocks(weight):
            yield block * std + mean * (weight.role == "bias") if weight.spec.name in self._of_the_head else block


def _packed(tensors: Tensors, matrix: Weight) -> Iterator[Tensor]:
    """Bit pair k of packed row i is row i + k * height. The scale follows."""
    scale = tensors.scale(matrix)
    (rows, columns) = matrix.spec.shape
    codes = empty(rows, columns, dtype=torch.int8).view(torch.uint8)
    start = 0
    for block in tensors.blocks(matrix):
        codes[start : (start := start + len(block))] = tensors.codes(matrix, block)
    first, *others = codes.chunk(4)
    for pair, quarter in enumerate(others, 1):
        first.bitwise_or_(quarter.bitwise_left_shift_(2 * pair))
    yield first
    yield torch.tensor([scale])


def _own(tensors: Tensors, dtype: torch.dtype, packed: bool) -> Iterator[Contents]:
    for weight in tensors.weights:
        name = weight.spec.name
        shape = weight.spec.shape
        if packed and tensors.is_ternary(weight):
            specs = [Spec(name, (shape[0] // 4, shape[1]), torch.uint8), Spec(f"{name}_scale", (1,))]
            yield specs, _packed(tensors, weight)
        else:
            blocks = map(functools.partial(rounded, dtype=dtype, name=name), tensors.blocks(weight))
            yield [replace(weight.spec, dtype=dtype)], blocks


def write_weights(path: Path, saved: ModelFiles, dtype: torch.dtype = torch.float32, *, packed: bool = False) -> str:
    """Return the file's checksum."""
    is_scaled = saved.config.target_scale != TargetScale()
    with contextlib.closing(_Unscaled(saved) if is_scaled else Tensors(saved)) as tensors:
        found = list(
            as_published(saved, tensors, dtype) if saved.config.uses_transformers else _own(tensors, dtype, packed)
        )
        writer = TensorWriter([spec for specs, _ in found for spec in specs], lambda _: path)
        contents = (blocks for _, blocks in found)
        for block in itertools.chain.from_iterable(contents):
            writer.append(block)
    sync(path)
    return writer.checksum


def _copy_weights(folder: Path, files: list[Path]) -> dict[str, str]:
    """Return their checksums. They are no links, as writing over a link would destroy the checkpoint too."""
    checksums = {}
    count = len(files)
    weight_map = {}
    size = 0
    for number, file in enumerate(files, 1):
        name = SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        checksums[name] = copy_file(file, folder / name)
        for stored in read_header(file):
            weight_map[stored.spec.name] = name
            size = size + stored.spec.nbytes
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return checksums


def write_run_model(folder: Path, saved: ModelFiles) -> dict[str, str]:
    """A copy of the checkpoint's weights, unless adapters must be merged or factors multiplied out.

    8-bit latent weights, which no other tool reads, become packed ternary ones.
    On a GGUF base it is the adapter alone, as a merged model would be several times the base's size.
    The config goes first and comes back last, so no tool opens a folder that is half written.
    Return the checksums that the writing gave, by file name.
    """
    folder.mkdir(exist_ok=True)
    if saved.config.ggml_types:
        (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
        write_adapter(folder, saved, "f32")
        return {}
    for old in (folder / CONFIG, folder / INDEX, folder / SINGLE, *folder.glob("model-*-of-*.safetensors")):
        old.unlink(missing_ok=True)
    if saved.weight_bits == 8:
        write_model(folder, saved, "f32")
        return {}
    if saved.is_as_published:
        checksums = _copy_weights(folder, saved.files)
    else:
        checksums = {SINGLE: write_weights(folder / SINGLE, saved)}
    _write_configs(folder, saved, to_hf_config(saved.config))
    return checksums


def can_pack(config: ModelConfig) -> bool:
    """Four rows of a ternary matrix are packed together."""
    return not any(rows % 4 for rows in (config.shape.ff, *(rows for rows, _ in config.shape.block_matrices)))


def write_model(folder: Path, saved: ModelFiles, quant: str) -> None:
    packed = saved.config.ternary and can_pack(saved.config)
    write_weights(folder / SINGLE, saved, TYPES[quant], packed=packed)
    config = to_hf_config(saved.config, dtype=str(TYPES[quant]).removeprefix("torch."), packed=packed)
    _write_configs(folder, saved, config)


def _is_plain_decoder(config: ModelConfig) -> bool:
    """Whether it is what `AutoModelForCausalLM` opens."""
    if not config.uses_transformers:
        return config.generates
    from shoestring.models.hf.config import is_multimodal

    return config.generates and not is_multimodal(config)


def loader(config: ModelConfig, *, adapter: bool) -> str:
    """The class that opens the export."""
    if adapter:
        return "peft.AutoPeftModelForCausalLM" if _is_plain_decoder(config) else "peft.AutoPeftModel"
    if config.head in _SENTENCE_CLASSES:
        return _SENTENCE_CLASSES[config.head]
    if config.generates and not _is_plain_decoder(config):
        return "transformers.AutoModelForImageTextToText"
    return f"transformers.AutoModel{HEAD_CLASSES[config.head]}"


def opening(config: ModelConfig, folder: str, *, adapter: bool, base: str | None = None) -> str:
    """The Python that opens the export. `base` is the folder of an adapter's base, if the Hub does not have that."""
    if config.head in _SENTENCE_CLASSES and not adapter:
        return f"{_SENTENCE_CLASSES[config.head]}({folder!r})"
    if base is None:
        return f"{loader(config, adapter=adapter)}.from_pretrained({folder!r})"
    return f"peft.PeftModel.from_pretrained({opening(config, base, adapter=False)}, {folder!r})"


def _own_adapter(saved: ModelFiles, tensors: Tensors) -> tuple[list[Contents], dict[str, Any]]:
    """Its tensors, and what its config says of their places."""
    places: dict[str, Any] = {"target_modules": sorted({each.spec.name.split(".")[-3] for each in tensors.adapters})}
    if saved.config.lora and (layers := saved.config.lora.layers):
        places["layers_to_transform"] = list(range(saved.config.shape.layers))[-layers:]
    return [([weight.spec], tensors.blocks(weight)) for weight in tensors.adapters], places


def local_base(saved: ModelFiles) -> Path | None:
    """The folder or file of an adapter's base, unless that is a name on the Hub or in Ollama."""
    base = Path(saved.metadata["base"])
    if not base.is_absolute():
        return None
    return base / "model" if is_run(base) else base


def _base_name(saved: ModelFiles) -> str:
    """An adapter may be published, so it names no folder outside the current one.

    Without the leading "./", transformers would take a missing folder for a name on the Hub, and load another model.
    """
    base = local_base(saved)
    if base is None:
        return str(saved.metadata["base"])
    here = Path.cwd()
    if base.is_relative_to(here) and here not in Path.home().parents:
        return f"./{base.relative_to(here).as_posix()}"
    return f"./{Path(saved.metadata['base']).name}"


def write_adapter(folder: Path, saved: ModelFiles, quant: str) -> None:
    assert saved.config.lora
    with contextlib.closing(Tensors(saved)) as tensors:
        contents, places = (adapter_of if saved.config.uses_transformers else _own_adapter)(saved, tensors)
        specs = [Spec(f"base_model.model.{spec.name}", spec.shape, TYPES[quant]) for (spec,), _ in contents]
        writer = TensorWriter(specs, lambda _: folder / "adapter_model.safetensors")
        for (spec,), blocks in contents:
            for block in blocks:
                writer.append(rounded(block, TYPES[quant], spec.name))
    sync(writer.path)
    _write_tokenizer(folder, saved)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if _is_plain_decoder(saved.config) else None,
        "base_model_name_or_path": _base_name(saved),
        "revision": saved.metadata["commit"],
        "r": saved.config.lora.rank,
        "lora_alpha": saved.config.lora.alpha,
        **places,
        "fan_in_fan_out": saved.config.stores_transposed,
        "lora_dropout": 0.0,
        "bias": "none",
    }
    if not config["task_type"]:  # PEFT has no task for it, and finds the class by its name
        architecture = to_hf_config(saved.config)["architectures"][0]
        config["auto_mapping"] = {"base_model_class": architecture, "parent_library": "transformers"}
    write_json(folder / ADAPTER_CONFIG, config)
