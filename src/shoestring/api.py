"""`train` and `resume` for Python."""

import contextlib
import time
from collections.abc import Iterable, Mapping

from shoestring.data.in_memory import holds_records, write_records
from shoestring.display.console import showing_log
from shoestring.display.progress import Display, is_in_a_notebook
from shoestring.errors import InputError
from shoestring.runs.config_file import gather
from shoestring.settings.schema import Settings, StrPath
from shoestring.training.entry import TrainResult, run_folder, run_training, settings_to_resume
from shoestring.training.observer import Observer


def _run(settings: Settings, progress: bool | None) -> TrainResult:
    progress = is_in_a_notebook() if progress is None else progress
    with contextlib.ExitStack() as stack:
        if progress:
            stack.enter_context(showing_log())
        observer = stack.enter_context(Display()) if progress else Observer()
        return run_training(settings, observer, time.monotonic())[0]


def _as_paths(items: Iterable[object], others: Mapping[str, object], config: StrPath | None) -> list[object]:
    """Records that are given in memory are written into the run's folder."""
    paths: list[object] = []
    for item in items:
        if holds_records(item):
            folder = run_folder(gather({"out": others.get("out")}, config))
            folder.require_ours()
            paths.append(write_records(item, folder.data))
        elif isinstance(item, list | tuple):
            if not item:
                raise InputError("the list of data is empty.\nGive paths or records.")
            paths += _as_paths(item, others, config)
        else:
            paths.append(item)
    return paths


def train(
    *data: object, config: StrPath | None = None, progress: bool | None = None, **settings: object
) -> TrainResult:
    """Train a model, or continue the run in `out`. The settings are the flags of `shoestring train`.

    The data, and `val`, may be paths, a list of dicts, a DataFrame or a `datasets.Dataset`.
    With `progress`, which is the default in a notebook, it shows what the command shows.
    """
    if data and "data" in settings:
        raise InputError("the data was given twice.\nPass it either by position or as data=.")
    if data:
        settings["data"] = data
    for name in ("data", "val"):
        if settings.get(name) is not None:
            settings[name] = _as_paths([settings[name]], settings, config) or None
    return _run(gather(settings, config), progress)


def resume(run: StrPath, *, progress: bool | None = None, **settings: object) -> TrainResult:
    """Continue a run with its own settings. Those of execution, such as `memory`, may change."""
    return _run(settings_to_resume(run, Settings.parse(settings)), progress)
