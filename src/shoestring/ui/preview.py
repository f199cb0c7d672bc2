"""What `workers/preview.py` has found in a dataset, and the job that finds it."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shoestring.randomness import derive_seed
from shoestring.runs.stored import from_json
from shoestring.system.files import read_json
from shoestring.ui.catalog import Kind, kind_of
from shoestring.ui.jobs import Job
from shoestring.ui.workspace import Dataset, Workspace

SUMMARY = "summary.json"
ROWS = "rows.jsonl"
PATIENCE_S = 4


@dataclass(frozen=True)
class Skipped:
    place: str
    reason: str


@dataclass
class Preview:
    objective: str = "causal"
    error: str = ""
    header: list[str] = field(default_factory=list)  # of a table
    columns: dict[str, str] = field(default_factory=dict)  # by role; empty for a role that has none yet
    settings: dict[str, Any] = field(default_factory=dict)  # with which `train` reads it so
    records: int = 0
    shown: int = 0  # of those, in rows.jsonl
    is_prose: bool = False
    is_facts: bool = False
    has_no_test: bool = False  # it is so little that `train` would hold none out
    labels: dict[str, int] = field(default_factory=dict)
    skipped_count: int = 0
    skipped: list[Skipped] = field(default_factory=list)  # the first ones
    remarks: list[str] = field(default_factory=list)

    @property
    def kind(self) -> Kind:
        return kind_of(self.objective)


def reading_choices(query: Mapping[str, str]) -> dict[str, str]:
    """The part of an address that says how the data is read."""
    return {name: value for name, value in query.items() if value and re.fullmatch(r"task|pairs|column-\w+", name)}


def preview_job(workspace: Workspace, dataset: Dataset, source: Path, choices: Mapping[str, str]) -> Job:
    """Start it, unless the same data has been read in the same way. Most is read before this returns."""
    key = derive_seed(str(source), source.stat().st_mtime_ns, sorted(choices.items()))
    job = workspace.job("preview", dataset.name, f"{key:016x}")
    if job.state in ("none", "interrupted", "stopped"):
        job.start([str(source), str(job.folder), json.dumps(choices)], module="shoestring.ui.workers.preview")
    job.wait(PATIENCE_S)
    return job


def read_preview(job: Job) -> Preview | None:
    """None until it is ready."""
    state = job.state
    if state == "failed":
        return Preview(error=job.error)
    return from_json(Preview, read_json(job.folder / SUMMARY)) if state == "done" else None


def preview_rows(job: Job, start: int, stop: int) -> list[dict[str, Any]]:
    with (job.folder / ROWS).open("rb") as file:
        return [*map(json.loads, itertools.islice(file, start, stop))]
