"""A run as the page sees it: its folder, and the job that trains it if the page started one."""

import contextlib
import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import psutil

from shoestring.errors import InputError
from shoestring.runs.comparison import Comparison, read_comparison
from shoestring.runs.folder import RunFolder, is_run
from shoestring.runs.record import RunRecord
from shoestring.runs.status import read_status
from shoestring.ui.catalog import Kind, kind_of
from shoestring.ui.jobs import Job, as_command, as_flags
from shoestring.ui.preview import reading_choices
from shoestring.ui.workspace import Workspace, subfolders

Phase = Literal[
    "waiting", "preparing", "training", "scoring", "stopping", "stopped", "interrupted", "failed", "finished"
]
_LIVE = ("waiting", "preparing", "training", "scoring", "stopping")


class Run:
    """It lives for one request, so what it reads is read once."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.name = name
        self.path = workspace.root / name
        self.folder = RunFolder(self.path)
        self.job = workspace.job("train", name)
        self.corrections = self.path / "corrections.jsonl"
        self._workspace = workspace
        self._job_state = self.job.state  # before the folder, which an ended job has left as it stays
        self.damage = ""
        self.status: dict[str, Any] = {}
        self.record: RunRecord | None = None
        try:
            if is_run(self.path):
                self.status = read_status(self.folder)
                self.record = self.folder.record()
        except InputError as error:
            self.damage = str(error)

    @cached_property
    def phase(self) -> Phase:
        state = self.status.get("state")
        if self._job_state in ("waiting", "stopping"):
            return self._job_state
        if state == "finished":
            return "scoring" if self._job_state == "running" else "finished"
        if state == "running" and self.status["step"]:
            return "training"
        if state in ("preparing", "running") or self._job_state == "running":
            return "preparing"
        if self.error:
            return "failed"
        return "stopped" if state == "stopped" or self._last_job_state == "stopped" else "interrupted"

    @property
    def _last_job_state(self) -> str:
        """A command in a terminal may have gone on with the run since."""
        record = self.path / "run.json"
        return "none" if record.exists() and record.stat().st_mtime > self.job.changed_at else self._job_state

    @property
    def error(self) -> str:
        if self._last_job_state == "failed":
            return self.job.error
        if self.status.get("state") == "failed":
            return f"{self.status['reason']}\nIt can go on from the last point that it saved."
        return self.damage

    @property
    def is_live(self) -> bool:
        return self.phase in _LIVE

    @property
    def can_continue(self) -> bool:
        return not (self.is_live or self.damage or self.phase == "finished")

    @property
    def is_branch(self) -> bool:
        return bool(self.record and self.record.origin.run)

    @property
    def takes_corrections(self) -> bool:
        """Whether an answer can be put right by typing another, or by choosing another label."""
        is_tuned = self.record and self.record.base and self.kind.objective in ("causal", "classify")
        return bool(is_tuned and self.record and self.record.head in ("causal_lm", "sequence_classification"))

    @property
    def passages(self) -> list[str]:
        """What it searches, if it is a model for search: its own data."""
        return [*map(str, self.data)] if self.kind.objective in ("embed", "rerank") else []

    @property
    def origin(self) -> dict[str, Any] | None:
        """The dataset and the form from which the page started it, while that dataset is there."""
        origin: dict[str, Any] | None = self.job.request.get("origin")
        if not origin or not (self._workspace.data / origin["name"]).is_dir():
            return None
        query = {key: value for key, value in origin["query"].items() if key != "run" or not self.record}
        return {"name": origin["name"], "query": query, "choices": reading_choices(query)}

    @property
    def share_done(self) -> float:
        steps = self.status.get("steps")
        return float(self.status["step"] / steps) if steps else 0.0

    @property
    def kind(self) -> Kind:
        return kind_of(self.record.recipe.get("objective") if self.record else None)

    @property
    def model(self) -> str:
        """The name of the model that it began with."""
        return os.path.basename(self.record.recipe.get("model", "")) if self.record else ""

    @property
    def data(self) -> list[Path]:
        """Until it has a folder, only its command names the data."""
        return [*map(Path, self.folder.written_settings().data or self.job.arguments[1:2])]

    @property
    def writes_text(self) -> bool:
        return bool(self.record and self.record.head == "causal_lm")

    @property
    def chats(self) -> bool:
        return bool(self.record and self.record.tokenizer_config.get("chat_template"))

    @property
    def limits(self) -> dict[str, object]:
        """What the run was allowed of the machine. Whatever uses its model keeps to the same."""
        settings = self.folder.written_settings()
        return {"memory": settings.memory and f"{settings.memory // 10**6}MB", "threads": settings.threads}

    @cached_property
    def comparison(self) -> Comparison | None:
        return read_comparison(self.path, self.record.model_step) if self.record else None

    @property
    def _arguments_to_continue(self) -> list[str]:
        has_started = self.record and self.record.has_started
        return (not has_started and self.job.arguments) or ["resume", str(self.path)]

    @property
    def command(self) -> str:
        """That which is running; or else that which would go on."""
        is_ours = self._job_state != "none" and (self.is_live or self.phase == "finished")
        return self.job.command if is_ours else as_command(self._arguments_to_continue)

    def predict_arguments(self, file: object, **settings: object) -> list[str]:
        search = [word for path in self.passages for word in ("--passages", path)]
        return ["predict", str(self.path), str(file), *search, *as_flags(self.limits | settings)]

    def resume(self) -> None:
        if self.can_continue:
            origin = self.job.request.get("origin")
            self.job.start(self._arguments_to_continue, queue=self._workspace.root, origin=origin)

    def stop(self) -> None:
        if self.job.is_live:
            self.job.stop()
        elif self.is_live:
            self._trainer().terminate()

    def _trainer(self) -> psutil.Process:
        """Of a run that began in a terminal. Others open its lock too, but only for a moment."""
        lock = str(self.path.resolve() / ".lock")

        def has_lock(process: psutil.Process) -> bool:
            with contextlib.suppress(psutil.Error):
                return process.pid != os.getpid() and any(file.path == lock for file in process.open_files())
            return False

        holders = [process for process in psutil.process_iter() if has_lock(process)]
        holders = [process for process in holders if has_lock(process)]
        if len(holders) != 1:
            raise InputError("the program that trains this run was not found.\nPress Ctrl-C where it was started.")
        return holders[0]

    def delete(self) -> None:
        if self.is_live:
            raise InputError(f"{self.name} is still at work.\nStop it first.")
        for parent in (self.path / "exports", self.path / "answers"):
            for folder in subfolders(parent):
                side_job(folder).remove()
        self._workspace.job("report", self.name).remove()
        if is_run(self.path):
            shutil.rmtree(self.path)
        self.job.remove()


def side_job(folder: Path) -> Job:
    """The job that fills a folder of a run's exports or answers."""
    return Job(folder / ".job")
