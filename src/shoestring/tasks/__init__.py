"""The task seam. A task is one file here, and one line in `TASKS`. No other package imports a task's file."""

import importlib
import logging
from typing import TYPE_CHECKING

from shoestring.errors import InputError
from shoestring.runs.record import HeadKind
from shoestring.settings.schema import Settings

if TYPE_CHECKING:
    from shoestring.data.readers.options import RecordKind
    from shoestring.tasks.task import Task

# By the names that `--objective` takes. The first with a model's head is that model's default.
TASKS = {
    "causal": "causal.CausalLM",
    "masked": "masked.MaskedLM",
    "classify": "classify.Classification",
    "dpo": "preferences.DPOTask",
    "orpo": "preferences.ORPOTask",
    "kto": "preferences.KTOTask",
    "grpo": "rewards.GRPOTask",
}
log = logging.getLogger(__name__)


def task_named(name: str) -> "Task":
    if name not in TASKS:
        raise InputError(f"--objective cannot be {name!r}.\nGive one of {', '.join(TASKS)}.")
    module, kind = TASKS[name].split(".")
    task: Task = getattr(importlib.import_module(f"{__name__}.{module}"), kind)(name)
    return task


def all_tasks() -> "list[Task]":
    return [task_named(name) for name in TASKS]


def default_task(head: HeadKind) -> "Task":
    return next(task for task in all_tasks() if task.head == head)


def task_for_records(kind: "RecordKind") -> "Task":
    return next(task for task in all_tasks() if task.records == kind)


def with_recognised_task(settings: Settings) -> Settings:
    """Name the objective, if it was not given and only one suits the data."""
    task = None if settings.objective else next((task for task in all_tasks() if task.recognises(settings)), None)
    if task is None:
        return settings
    log.info("The data has %s, so the objective is %s.", task.data_description, task.name)
    return settings.changed(objective=task.name)
