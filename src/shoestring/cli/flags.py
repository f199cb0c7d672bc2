"""The flags of the settings. They are made from `Settings`, so they cannot drift from it."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar, get_args, get_origin

from cyclopts import Group, Parameter

from shoestring.settings.declaration import flag
from shoestring.settings.schema import DECLARATIONS, FLAGS, Settings
from shoestring.tasks import TASKS

F = TypeVar("F", bound=Callable[..., Any])

Data = Annotated[str, Parameter(help=DECLARATIONS["data"].help)]

_COMMON = "Most used"
_COMMON_NAMES = ("out", "model", "lora", "epochs", "val", "memory")
_TITLES = dict.fromkeys([_COMMON, *(str(DECLARATIONS[name].group) for name in FLAGS)])
_GROUPS = {title: Group.create_ordered(title) for title in _TITLES}
_NEGATABLE = ("ternary", "recompute", "compile", "compare", "dropout")


def _flag_type(name: str) -> type:
    """Switches and repeated flags are the parser's business. All other values go to `Settings` as text."""
    kind = get_args(Settings.model_fields[name].annotation)[0]
    if kind is bool:
        return bool
    is_repeated = get_origin(kind) is Annotated and get_origin(get_args(kind)[0]) is tuple
    return list[str] if is_repeated else str


def _parameter(name: str) -> inspect.Parameter:
    declared = DECLARATIONS[name]
    text = declared.help.replace("{tasks}", ", ".join(TASKS))
    details = Parameter(
        name=flag(name),
        help=text if declared.default is None else f"{text} Default: {declared.default}.",
        group=_GROUPS[_COMMON if name in _COMMON_NAMES else str(declared.group)],
        negative=f"--no-{name}" if name in _NEGATABLE else (),
        metavar=declared.metavar,
    )
    annotation = Annotated[_flag_type(name) | None, details]  # type: ignore[valid-type]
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
