"""Step 4: correcting wrong answers, and training again with them."""

import shutil
import subprocess
from pathlib import Path

import flask

from shoestring.errors import InputError
from shoestring.randomness import derive_seed
from shoestring.ui.jobs import as_command, as_flags, spawn
from shoestring.ui.pages.context import Reply, finished_run, go_to, playground, workspace
from shoestring.ui.rows import RowFile, typed_pair
from shoestring.ui.runs import Run

routes = flask.Blueprint("corrections", __name__, url_prefix="/runs/<name>/corrections")


def _arguments(run: Run, data: Path, new_name: str) -> list[str]:
    settings = {"from_": run.path, **run.limits, "out": workspace().root / new_name}
    validation = data.with_name("validation.jsonl")
    return ["train", str(data), *as_flags(({"val": validation} if validation.exists() else {}) | settings)]


def _data_name(run: Run) -> str:
    """A run on a table of facts remembers its table, and takes the changes alone. Any other needs all its data."""
    return run.corrections.name if run.record and run.record.facts else "train.jsonl"


@routes.get("")
def show(name: str, error: str = "", training_error: str = "") -> str:
    run = finished_run(name)
    new_name = workspace().free_name(name)
    return flask.render_template(
        "corrections.html",
        run=run,
        rows=list(RowFile(run.corrections)),
        typed=flask.request.values,
        draft=derive_seed(flask.request.args.get("prompt", "")),  # each question has a draft of its own
        new_name=new_name,
        command=as_command(_arguments(run, workspace().data / new_name / "files" / _data_name(run), new_name)),
        error=error,
        training_error=training_error,
    )


@routes.post("")
def edit(name: str) -> Reply:
    corrections = RowFile(finished_run(name).corrections)
    form = flask.request.form
    try:
        if "delete" in form:
            corrections.change({form["delete"]: None})
        else:
            corrections.put(typed_pair(form["prompt"], form["completion"]))
    except InputError as error:
        return show(name, str(error)), 400
    return go_to("corrections.show", name=name)


def _write_data(run: Run, data: Path) -> None:
    if data.name == run.corrections.name:
        shutil.copyfile(run.corrections, data)
        return
    process = spawn("revise", run.path, run.corrections, data.parent, stderr=subprocess.PIPE)
    error = process.communicate()[1].decode(errors="replace").strip()
    if process.returncode:
        raise InputError(error)


@routes.post("/train")
def train_again(name: str) -> Reply:
    run = finished_run(name)
    if not list(RowFile(run.corrections)):
        return show(name, training_error="there is no correction yet.\nAdd one above."), 400
    new_name = workspace().free_name(name)
    dataset = workspace().new_dataset(new_name)
    data = dataset.folder / _data_name(run)
    try:
        _write_data(run, data)
    except InputError as error:
        shutil.rmtree(dataset.path)
        return show(name, training_error=str(error)), 400
    playground().close()
    workspace().job("train", new_name).start(_arguments(run, data, new_name), queue=workspace().root)
    return go_to("train.show", name=new_name)
