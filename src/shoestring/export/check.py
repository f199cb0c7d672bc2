"""Comparing an export with its run, and finding the smallest type that keeps the run's answers."""

import contextlib
import functools
import logging
from pathlib import Path
from typing import Literal

import torch

from shoestring.export.fidelity import Fidelity, Reference, Weights
from shoestring.export.gguf.model import write_weights_only
from shoestring.export.gguf.quants import larger_quants
from shoestring.export.gguf.read_back import WrittenWeights
from shoestring.export.hf.model import TYPES
from shoestring.export.tensors import RowReader, Tensors
from shoestring.models.gguf.layout import Layout
from shoestring.models.saved import ModelFiles
from shoestring.nn.weights import Weight
from shoestring.settings.schema import Settings
from shoestring.system.temporary import temporary_folder

Kind = Literal["gguf", "hf", "adapter"]  # a whole model in either format, or an adapter
log = logging.getLogger(__name__)


def _cast(tensors: Tensors, dtype: torch.dtype, weight: Weight) -> RowReader:
    """As a Hugging Face folder holds it. A ternary matrix is packed, and loses nothing."""
    read = tensors.effective_reader(weight)
    return read if tensors.is_ternary(weight) else lambda rows: read(rows).to(dtype).float()


def _weights(run: ModelFiles, tensors: Tensors, kind: Kind, quant: str, path: Path) -> Weights:
    if kind == "gguf":
        return WrittenWeights(path, run.config, tensors)
    if kind == "adapter":
        return functools.partial(tensors.reader, adapter_dtype=TYPES[quant])
    return functools.partial(_cast, tensors, TYPES[quant])


def _larger(run: ModelFiles, tensors: Tensors, kind: Kind, quant: str) -> list[str]:
    if kind != "gguf":
        return ["f16"] if quant == "bf16" else []  # as large, and more exact
    shapes = {placed.name: placed.shape for placed in Layout(run.config).placed(tensors.weights)}
    return larger_quants(quant, shapes, run.config)


def check_export(
    run: ModelFiles, kind: Kind, quant: str, path: Path, settings: Settings, work_bytes: int
) -> dict[str, Fidelity]:
    """By type: that of the export at `path`, and then, if it is not enough, that of the smallest type that is."""
    with contextlib.closing(Tensors(run)) as tensors:
        reference = Reference(run, tensors.effective_reader, settings, work_bytes)
        found = {quant: reference.compare(_weights(run, tensors, kind, quant, path))}
        if found[quant].is_enough:
            return found
        for larger in _larger(run, tensors, kind, quant):
            log.info("Trying %s.", larger)
            with temporary_folder(path.parent) as folder:
                try:
                    if kind == "gguf":
                        write_weights_only(folder / "trial.gguf", run, larger)
                except OSError as error:  # the export itself is whole
                    log.warning("No larger type was tried: %s.", error.strerror or error)
                    return found
                fidelity = reference.compare(_weights(run, tensors, kind, larger, folder / "trial.gguf"))
            if fidelity.is_enough:
                return found | {larger: fidelity}
        return found | {"f32": reference.compare(None)}
