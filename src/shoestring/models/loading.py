"""Matching a model's weights to the tensors in safetensors and GGUF files, whoever wrote them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shoestring.data.tokenizers.saved import SENTENCEPIECE
from shoestring.errors import InputError
from shoestring.kernels.optimizer.fp8 import FLOAT8
from shoestring.models.build import build_model
from shoestring.models.config import ModelConfig
from shoestring.models.gguf.file import is_gguf, read_gguf
from shoestring.models.gguf.weights import gguf_sources
from shoestring.models.layer_factory import HEADS
from shoestring.models.peft.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, read_adapter
from shoestring.models.peft.changes import EMBEDDING, Changes, factor_reader, find_changes, merging
from shoestring.nn.weights import Weight
from shoestring.runs.checkpoints import MANIFEST, WEIGHTS
from shoestring.runs.folder import RunFolder
from shoestring.store.store import Store
from shoestring.store.tensor_files import FLOATS, Reader, Source, Stored, read_header

_BUFFERS = (
    ".attn.bias",
    ".attn.masked_bias",
    ".inv_freq",
    ".weight_scale",
    ".position_ids",
)  # derived, or read with their matrix
_BLOCK = 256  # rows handled at once
_HEAD = "lm_head.weight"
_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")
BESIDE_THE_BASE = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, SENTENCEPIECE)  # among a model's files, with none of its weights


def tensors_in(files: Iterable[Path]) -> dict[str, Stored]:
    return {stored.spec.name: stored for file in files for stored in read_header(file)}


def _spellings(name: str) -> list[str]:
    """GPT-2 and bare encoders were published without the prefix, and BERT with TensorFlow's names for a norm."""
    older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return [name, older, *(re.sub(r"^(transformer|bert|roberta)\.", "", each) for each in (name, older))]


def has_own_head(files: Iterable[Path], config: ModelConfig) -> bool:
    """Whether the files have a head that differs from the embedding to which the config ties it."""
    if not (config.shape.tied and config.generates):
        return False
    found = tensors_in(files)
    embedding = next((found[each] for name in _EMBEDDINGS for each in _spellings(name) if each in found), None)
    head = found.get(_HEAD)
    if not (head and embedding and head.spec.shape == embedding.spec.shape):
        return False
    for start in range(0, head.spec.shape[0], _BLOCK):
        rows = head.spec.rows[start : start + _BLOCK]
        values = torch.empty(2, len(rows), head.spec.shape[1])
        head.read(rows, values[0])
        embedding.read(rows, values[1])
        if not torch.equal(values[0], values[1]):
            return True
    return False


def _codes(packed: Stored, rows: range) -> np.ndarray:
    part = torch.empty(len(rows), packed.spec.shape[1], dtype=torch.uint8)
    packed.read(rows, part)
    return part.numpy()


def _unpacking(packed: Stored, scale: Stored, *, divides: bool) -> Reader:
    """Bit pair k of packed row i is row i + k * height, as a weight plus one.

    The floats are larger than the scale by the share of zeros, so that rounding them finds that scale again.
    """
    height = packed.spec.shape[0]
    value = torch.empty(1)
    used = 0
    scale.read(range(1), value)
    for start in range(0, height, _BLOCK):
        part = _codes(packed, packed.spec.rows[start : start + _BLOCK])
        used += sum(int(np.count_nonzero(part >> 2 * pair & 3 != 1)) for pair in range(4))
    size = np.float32(float(value) ** (-1 if divides else 1) * 4 * math.prod(packed.spec.shape) / max(used, 1))

    def read(rows: range, into: Tensor) -> None:
        row = rows.start
        while row < rows.stop:
            pair, first = divmod(row, height)
            count = min(_BLOCK, height - first, rows.stop - row)
            target = into.numpy()[row - rows.start :][:count]
            np.multiply(
                (_codes(packed, range(first, first + count)) >> 2 * pair & 3).view(np.int8) - 1, size, out=target
            )
            row += count

    return read


def _narrowing(read: Reader) -> Reader:
    """From float32 to the nearest bfloat16."""

    def read_narrow(rows: range, into: Tensor) -> None:
        height = max(1, 2**18 // into.shape[1])
        for start in range(0, len(rows), height):
            read(part := rows[start : start + height], wide := torch.empty(len(part), into.shape[1]))
            bits = wide.numpy().view(np.uint32)
            into.view(torch.uint16).numpy()[start : start + height] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    return read_narrow


def _reader(weight: Weight, found: dict[str, Stored], config: ModelConfig, where: object) -> Reader:
    name = weight.spec.name
    shape = weight.spec.shape
    spellings = _spellings(name)
    if config.shape.tied and name in _EMBEDDINGS:
        spellings.append(_HEAD)  # either of two tied tensors may be the one that was saved
    stored, *_ = *(found.pop(spelling) for spelling in spellings if spelling in found), None
    is_latent = config.ternary and f"{name}_scale" not in found
    if stored and stored.spec.shape == shape and stored.spec.dtype in ((*FLOATS, FLOAT8) if is_latent else FLOATS):
        return stored.read if weight.spec.dtype in (torch.float32, stored.spec.dtype) else _narrowing(stored.read)
    scale = found.get(f"{name}_scale")
    if stored and scale and config.ternary and (4 * stored.spec.shape[0], *stored.spec.shape[1:]) == shape:
        quantization: Mapping[str, str] = (config.source or {}).get("quantization_config", {})
        read = _unpacking(stored, scale, divides=quantization.get("linear_class") != "autobitlinear")
        return read if weight.spec.dtype == torch.float32 else _narrowing(read)
    raise _lacking(weight, stored, where)


def _lacking(weight: Weight, stored: Stored | None, where: object) -> InputError:
    has = "no such tensor"
    if stored:
        has = f"{str(stored.spec.dtype).removeprefix('torch.')} of shape {stored.spec.shape}"
    return InputError(
        f"{where} should hold {weight.spec.name} as floats of shape {weight.spec.shape}, and has {has}.\n"
        "Give a whole model in 16 or 32 bits, with its own config.json."
    )


def _is_of_a_checkpoint(file: Path) -> bool:
    """A branch keeps those of its parent in origin/, without their manifest."""
    is_origin = file.parent == RunFolder(file.parent.parent).origin
    return file.name.startswith(WEIGHTS) and (is_origin or (file.parent / MANIFEST).exists())


def published_files(files: Iterable[Path]) -> list[Path]:
    """The safetensors files of the base."""
    return [file for file in files if not (file.name in BESIDE_THE_BASE or _is_of_a_checkpoint(file) or is_gguf(file))]


def _hf_sources(
    weights: Iterable[Weight],
    files: list[Path],
    replaced: Mapping[str, Stored],
    config: ModelConfig,
    where: object,
    *,
    may_lack_head: bool,
) -> dict[str, Source]:
    """A checkpoint has our own names and shapes, and wins over the published files."""
    from shoestring.models.hf import checkpoint
    from shoestring.models.hf.build import is_of_head
    from shoestring.models.hf.config import staging_of

    staging = staging_of(config)
    skeleton = staging.skeleton
    published = published_files(files)
    own = tensors_in(file for file in files if file not in published) | dict(replaced)
    found = tensors_in(published)
    runs = checkpoint.whole_weights(skeleton, checkpoint.runs_in(skeleton, found)) if found else {}
    sources = {}
    for weight in weights:
        name = weight.spec.name
        if name in own:
            sources[name] = Source(weight.spec, _reader(weight, own, config, where))
        elif name in runs:
            sources[name] = _in_its_type(weight, checkpoint.reader(skeleton, name, runs[name]))
        elif not (may_lack_head and is_of_head(staging, name)):
            raise _lacking(weight, found.get(name), where)
    return sources


def _tied_head(adapter: Adapter, changes: Changes, base_files: list[Path]) -> dict[str, Stored]:
    """A base has no head of its own where it is tied, and an adapter on either of the two unties them."""
    found = tensors_in(published_files(base_files))
    if any(name.endswith(_HEAD) for name in found):
        return {}
    # PEFT trains a copy of a module to save, and the head stays tied to the original.
    is_copy = any(map(EMBEDDING.search, adapter.options.modules_to_save or ()))
    tensors = [*(() if is_copy else changes.replaced.items()), *found.items()]
    return next(({_HEAD: stored} for name, stored in tensors if EMBEDDING.search(name)), {})


def _in_its_type(weight: Weight, read: Reader) -> Source:
    return Source(weight.spec, read if weight.spec.dtype == torch.float32 else _narrowing(read))


def _adapted_sources(
    weights: list[Weight],
    files: list[Path],
    replaced: Mapping[str, Stored],
    config: ModelConfig,
    where: object,
    *,
    may_lack_head: bool,
) -> dict[str, Source]:
    """The last adapter among the files fills the config's LoRA, where no checkpoint does. Without one, it is merged."""
    file = next(file for file in reversed(files) if file.name == ADAPTER_WEIGHTS)
    others = [each for each in files if each != file]
    adapter = read_adapter(file.parent, where)
    changes = find_changes(adapter, build_model(config.standard).weights, config, where)
    if config.lora:
        trained = tensors_in(filter(_is_of_a_checkpoint, others))
        factors = {weight for weight in weights if ".lora_" in weight.spec.name and weight.spec.name not in trained}
        rest = [weight for weight in weights if weight not in factors]
        sources = _sources(rest, others, replaced, replace(config, lora=None), where, may_lack_head=may_lack_head)
        return sources | {w.spec.name: _in_its_type(w, factor_reader(w, changes, config.lora)) for w in factors}
    head = _tied_head(adapter, changes, others) if config.generates and not config.shape.tied else {}
    floats = [replace(weight, spec=replace(weight.spec, dtype=torch.float32)) for weight in weights]
    sources = _sources(
        floats, others, {**head, **changes.replaced, **replaced}, config, where, may_lack_head=may_lack_head
    )
    for weight in (weight for weight in weights if weight.spec.name in sources):
        name = weight.spec.name
        read = sources[name].read
        is_changed = name in changes.deltas and name not in replaced
        sources[name] = _in_its_type(weight, merging(read, changes.deltas[name], weight) if is_changed else read)
    return sources


def _sources(
    weights: Iterable[Weight],
    files: list[Path],
    replaced: Mapping[str, Stored],
    config: ModelConfig,
    where: object,
    *,
    may_lack_head: bool,
) -> dict[str, Source]:
    """`replaced` has the tensors that an adapter puts in the place of the files' own."""
    weights = list(weights)
    if any(file.name == ADAPTER_WEIGHTS for file in files):
        return _adapted_sources(weights, files, replaced, config, where, may_lack_head=may_lack_head)
    if gguf_files := [file for file in files if is_gguf(file)]:
        sources = gguf_sources([w for w in weights if w.spec.name not in replaced], read_gguf(gguf_files[0]), config)
        others = [weight for weight in weights if weight.spec.name not in sources]  # adapters, or a new head
        other_files = [file for file in files if file not in gguf_files]
        return sources | _sources(others, other_files, replaced, config, where, may_lack_head=may_lack_head)
    if config.uses_transformers:
        return _hf_sources(weights, files, replaced, config, where, may_lack_head=may_lack_head)
    found = tensors_in(files) | dict(replaced)
    if may_lack_head:
        weights = [w for w in weights if not w.spec.name.startswith(HEADS) or found.keys() & _spellings(w.spec.name)]
    sources = {weight.spec.name: Source(weight.spec, _reader(weight, found, config, where)) for weight in weights}
    # A tied head may have been saved as a copy of the embedding, and a model may come with heads for other work.
    unused = HEADS if config.is_encoder or config.labels or may_lack_head else (_HEAD,)
    if strangers := [name for name in found if not name.endswith(_BUFFERS) and not name.startswith(unused)]:
        raise InputError(
            f"{where} holds {strangers[0]}, for which its config.json has no place.\n"
            "Give a whole model with its own config.json."
        )
    return sources


def weight_sources(
    weights: Iterable[Weight], files: Iterable[Path], config: ModelConfig, where: object, *, may_lack_head: bool = False
) -> dict[str, Source]:
    """Each is read in the weight's own type."""
    with_tensors = [file for file in files if file.name not in (ADAPTER_CONFIG, SENTENCEPIECE)]
    return _sources(weights, with_tensors, {}, config, where, may_lack_head=may_lack_head)


def adopt_weights(
    weights: Iterable[Weight], files: Iterable[Path], config: ModelConfig, store: Store, where: object
) -> None:
    """The store never changes those files."""
    for source in weight_sources(weights, files, config, where).values():
        store.adopt(*source)
