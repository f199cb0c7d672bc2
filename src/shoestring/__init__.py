"""Train language models on the machine you already have.

The public interface is `__all__`: here, and in `shoestring.loop`, `.optim` and `.nn`. All else may change.
"""

import importlib
from typing import TYPE_CHECKING

from shoestring.errors import DiskError, InputError, Interrupted, MirrorError, ShoestringError

if TYPE_CHECKING:
    from shoestring.api import resume, train
    from shoestring.export.entry import Exported, export_model
    from shoestring.inference.model import LanguageModel, load
    from shoestring.inference.predict.predictors import Completion
    from shoestring.synth.dataset.entry import Synthesized, synthesize
    from shoestring.tasks.evaluation import Entity, Evaluation, Match, Prediction
    from shoestring.training.entry import TrainResult

__all__ = [
    "Completion",
    "DiskError",
    "Entity",
    "Evaluation",
    "Exported",
    "InputError",
    "Interrupted",
    "LanguageModel",
    "Match",
    "MirrorError",
    "Prediction",
    "ShoestringError",
    "Synthesized",
    "TrainResult",
    "export_model",
    "load",
    "resume",
    "synthesize",
    "train",
]

# These need torch, which takes seconds to import.
_HOMES = {
    "Exported": "export.entry",
    "export_model": "export.entry",
    "Entity": "tasks.evaluation",
    "Evaluation": "tasks.evaluation",
    "Match": "tasks.evaluation",
    "LanguageModel": "inference.model",
    "load": "inference.model",
    "Prediction": "tasks.evaluation",
    "Completion": "inference.predict.predictors",
    "TrainResult": "training.entry",
    "resume": "api",
    "train": "api",
    "Synthesized": "synth.dataset.entry",
    "synthesize": "synth.dataset.entry",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("shoestring")
    if name not in _HOMES:
        raise AttributeError(f"module 'shoestring' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shoestring.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
