"""The first page: a place to drop files, and what is there already."""

import shutil
from importlib import resources

import flask

from shoestring.errors import InputError
from shoestring.ui.pages.context import Reply, find_dataset, find_run, go_to, playground, workspace
from shoestring.ui.runs import Run

routes = flask.Blueprint("home", __name__)
_EXAMPLE = "example-faq"


@routes.get("/")
def show(error: str = "") -> str:
    runs = [Run(workspace(), name) for name in workspace().run_names()]
    return flask.render_template("home.html", runs=runs, datasets=workspace().datasets(), error=error)


@routes.post("/")
def upload() -> Reply:
    uploads = [each for each in flask.request.files.getlist("files") if each.filename]
    if not uploads:
        return show("no file was chosen.\nDrop one here, or try the example."), 400
    return go_to("data.show", name=workspace().add_dataset(uploads).name)


@routes.post("/example")
def example() -> Reply:
    if not any(each.name == _EXAMPLE for each in workspace().datasets()):
        table = resources.files("shoestring.ui").joinpath("static", "faq.csv").read_bytes()
        (workspace().new_dataset(_EXAMPLE).folder / "faq.csv").write_bytes(table)
    return go_to("data.show", name=_EXAMPLE)


@routes.route("/runs/<name>/delete", methods=["GET", "POST"])
def delete_run(name: str) -> Reply:
    run = find_run(name)
    error = ""
    if flask.request.method == "POST":
        try:
            playground().close()
            run.delete()
            return go_to("home.show")
        except InputError as refusal:
            error = str(refusal)
    loss = "Its model, its scores, its corrections and its exports are deleted from this computer. Its data stays."
    return flask.render_template("delete.html", name=name, loss=loss, error=error), 409 if error else 200


def _readers(name: str) -> list[Run]:
    """The runs that have yet to read that dataset."""
    path = find_dataset(name).path
    runs = (Run(workspace(), each) for each in workspace().run_names())
    return [run for run in runs if run.is_live and any(file.is_relative_to(path) for file in run.data)]


@routes.route("/data/<name>/delete", methods=["GET", "POST"])
def delete_dataset(name: str) -> Reply:
    dataset = find_dataset(name)
    error = ""
    if flask.request.method == "POST":
        if readers := _readers(name):
            error = f"{readers[0].name} is training on it.\nStop that run first, or wait for it."
        else:
            for job in (workspace().job("synth", name), *workspace().jobs("preview", name)):
                job.remove()
            shutil.rmtree(dataset.path)
            return go_to("home.show")
    loss = (
        "Shoestring's copy of these files is deleted, with any questions that were written from them. "
        "Your own files, and the models that were trained on them, stay."
    )
    return flask.render_template("delete.html", name=name, loss=loss, error=error), 409 if error else 200
