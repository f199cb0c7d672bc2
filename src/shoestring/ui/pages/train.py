"""Step 3: a run's progress, and stopping and continuing it."""

import flask

from shoestring.display.views import run_charts
from shoestring.errors import InputError
from shoestring.ui.pages.context import Reply, find_run, go_to, playground, workspace

routes = flask.Blueprint("train", __name__, url_prefix="/runs/<name>")


@routes.get("")
def open_run(name: str) -> Reply:
    return go_to("results.scores" if find_run(name).phase == "finished" else "train.show", name=name)


@routes.get("/train")
def show(name: str, error: str = "") -> str:
    run = find_run(name)
    return flask.render_template(
        "train.html",
        run=run,
        charts=run_charts([run.folder]) if run.record else [],
        busy_with=workspace().busy_with(run.job.request["time"]) if run.phase == "waiting" else None,
        error=error or (run.error if run.phase == "failed" else ""),
    )


@routes.post("/stop")
def stop(name: str) -> Reply:
    try:
        find_run(name).stop()
    except InputError as error:
        return show(name, str(error)), 409
    return go_to("train.show", name=name)


@routes.post("/continue")
def resume(name: str) -> Reply:
    playground().close()
    find_run(name).resume()
    return go_to("train.show", name=name)
