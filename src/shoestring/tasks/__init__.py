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
    "tag": "tag.Tagging",
    "embed": "embed.Embedding",
    "rerank": "rerank.Reranking",
    "dpo": "preferences.DPOTask",
    "orpo": "preferences.ORPOTask",
    "kto": "preferences.KTOTask",
    "grpo": "rewards.GRPOTask",
}
_RECOGNISED = ("tag", "dpo", "classify", "embed")  # the later ones could also read the data of the earlier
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
    return next(task for task in all_tasks() if head in task.heads)


def task_for_records(kind: "RecordKind") -> "Task":
    return next(task for task in all_tasks() if task.records == kind)


def recognised_task(settings: Settings, head: HeadKind | None = None) -> "Task | None":
    """The task that the data asks for, if a model with that head has another by default.

    Without a head, only data that is no language model's asks for search.
    """
    from shoestring.data.readers.recognition import holds_examples

    candidates = (task for task in map(task_named, _RECOGNISED) if head is None or head in task.takes_over_from)
    task = next((task for task in candidates if task.recognises(settings, head)), None)
    return None if task and task.records == "queries" and head is None and holds_examples(settings) else task


def with_recognised_task(settings: Settings, head: HeadKind = "causal_lm") -> Settings:
    """Name the objective, if it was not given and the data decides it for a model with that head."""
    if settings.objective or (task := recognised_task(settings, head)) is None:
        return settings
    log.info("The data has %s, so the objective is %s.", task.data_description, task.name)
    return settings.changed(objective=task.name)


def task_for_model(settings: Settings, head: HeadKind) -> "Task":
    """For a new fine-tune of a model with that head."""
    if objective := with_recognised_task(settings, head).objective:
        return task_named(objective)
    task = default_task(head)
    if task.model_description:
        log.info("The model %s, so the objective is %s.", task.model_description, task.name)
    return task
