"""The flags of the settings. They are made from `Settings`, so they cannot drift from it."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from shoestring.settings.schema import Settings, flag

F = TypeVar("F", bound=Callable[..., Any])

Data = Annotated[str, Parameter(help=Settings.model_fields["data"].description)]

_TYPES = {
    "ternary": bool,
    "skip_bad": bool,
    "keep_template": bool,
    "error_feedback": bool,
    "rollback": bool,
    "compare": bool,
    "dropout": bool,
    "recompute": bool,
    "compile": bool,
    "elastic": bool,
    "fully_ternary": bool,
    "grow": list[str],
    "val": list[str],
    "notify": list[str],
    "probe": list[str],
    "reward": list[str],
}  # all others are parsed by `Settings`
_METAVARS = {
    "PATH": ("val", "out", "scratch", "cache"),
    "NAME": (
        "tokenizer",
        "model",
        "optimizer",
        "schedule",
        "precision",
        "track",
        "device",
        "compression",
        "rank_schedule",
        "objective",
        "teacher",
        "reward",
    ),
    "X": (
        "epochs",
        "hold_out",
        "beta",
        "init_std",
        "lr",
        "min_lr",
        "weight_decay",
        "clip",
        "lora_alpha",
        "compression_share",
        "sparse",
        "teacher_temperature",
        "teacher_weight",
    ),
    "LIST": ("columns", "mix", "lora_targets"),
    "TEXT": ("system", "probe", "grow"),
    "TIME": ("time", "deadline"),
    "URL": ("mirror", "notify"),
    "SIZE": ("memory", "device_memory"),
    "RUN": ("from_",),
}
_COMMON = "Most used"
_COMMON_NAMES = ("out", "model", "lora", "epochs", "val", "memory")
_TITLES = dict.fromkeys([_COMMON, *(str(field.title) for field in Settings.model_fields.values())])
_GROUPS = {title: Group.create_ordered(title) for title in _TITLES}


def _parameter(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    negative = f"--no-{name}" if name in ("ternary", "recompute", "compile", "compare", "dropout") else ()
    metavar = next((word for word, names in _METAVARS.items() if name in names), "N")
    group = _GROUPS[_COMMON if name in _COMMON_NAMES else str(field.title)]
    details = Parameter(name=flag(name), help=field.description, group=group, negative=negative, metavar=metavar)
    annotation = Annotated[_TYPES.get(name, str) | None, details]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def takes_settings(names: Collection[str]) -> Callable[[F], F]:
    """Show a command's `**settings` to the parser as one flag for each of these names."""

    def decorate(command: F) -> F:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [*own, *(_parameter(name) for name in names if name != "data")]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
