"""Step 4: answering a whole file. Each has a folder in the run's `answers/`, with the file and its answers."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import flask

from shoestring.ui.jobs import Job, as_command
from shoestring.ui.pages.context import Reply, download, finished_run, go_to, playground
from shoestring.ui.runs import Run, side_job
from shoestring.ui.workspace import save_upload, subfolders

routes = flask.Blueprint("answers", __name__, url_prefix="/runs/<name>/answers")
_WRITABLE = (".xlsx", ".jsonl")  # any other file is answered as CSV


@dataclass(frozen=True)
class AnsweredFile:
    folder: Path

    @property
    def job(self) -> Job:
        return side_job(self.folder)

    @property
    def source(self) -> Path:
        return next(self.folder.glob("input/*"))

    @property
    def out(self) -> Path:
        suffix = self.source.suffix.lower()
        return self.folder / f"{self.source.stem}-answered{suffix if suffix in _WRITABLE else '.csv'}"

    def start(self, run: Run, column: str) -> None:
        playground().close()
        columns = f"{'query' if run.passages else 'text'}={column}" if column else None
        self.job.start(run.predict_arguments(self.source, columns=columns, out=self.out), column=column)


def _files(run: Run) -> list[AnsweredFile]:
    folders = sorted(subfolders(run.path / "answers"), reverse=True)
    return [AnsweredFile(folder) for folder in folders if any(folder.glob("input/*"))]


def _find(run: Run, key: str) -> AnsweredFile:
    return next((file for file in _files(run) if file.folder.name == key), None) or flask.abort(404)


@routes.get("")
def show(name: str, error: str = "") -> str:
    run = finished_run(name)
    command = as_command(run.predict_arguments("FILE", out="answers.csv"))
    return flask.render_template("answers.html", run=run, files=_files(run), command=command, error=error)


@routes.post("")
def upload(name: str) -> Reply:
    run = finished_run(name)
    uploads = [each for each in flask.request.files.getlist("files") if each.filename]
    if len(uploads) != 1:
        return show(name, f"{len(uploads) or 'no'} files were chosen.\nDrop one file at a time."), 400
    file = AnsweredFile(run.path / "answers" / str(time.time_ns()))
    save_upload(uploads[0], file.folder / "input")
    file.start(run, "")
    return go_to("answers.show", name=name)


@routes.post("/<key>")
def change(name: str, key: str) -> Reply:
    run = finished_run(name)
    file = _find(run, key)
    form = flask.request.form
    if "delete" in form:
        file.job.remove()
        shutil.rmtree(file.folder)
    elif "stop" in form:
        file.job.stop()
    else:
        file.start(run, form.get("column", "").strip())
    return go_to("answers.show", name=name)


@routes.get("/<key>")
def save(name: str, key: str) -> Reply:
    return download(_find(finished_run(name), key).out)
