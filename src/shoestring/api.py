"""`train` and `resume` for Python."""

import contextlib

from shoestring.display.console import showing_log
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.settings.schema import Settings, StrPath, gather
from shoestring.training.entry import TrainResult, run_training, settings_to_resume
from shoestring.training.observer import Observer


def _run(settings: Settings, progress: bool) -> TrainResult:
    with contextlib.ExitStack() as stack:
        if progress:
            stack.enter_context(showing_log())
        return run_training(settings, stack.enter_context(Display()) if progress else Observer())[0]


def train(
    *data: StrPath | list[StrPath], config: StrPath | None = None, progress: bool = False, **settings: object
) -> TrainResult:
    """Train a model, or continue the run in `out`. The settings are the flags of `shoestring train`.

    With `progress` it shows what the command shows, also in a notebook.
    """
    paths = [path for item in data for path in (item if isinstance(item, list | tuple) else [item])]
    if paths and "data" in settings:
        raise InputError("the data was given twice.\nPass it either by position or as data=.")
    return _run(gather({"data": paths or None} | settings, config), progress)


def resume(run: StrPath, *, progress: bool = False, **settings: object) -> TrainResult:
    """Continue a run with its own settings. Those of execution, such as `memory`, may change."""
    return _run(settings_to_resume(run, Settings.parse(settings)), progress)
