"""Step 1: a dataset as it was read."""

import flask

from shoestring.ui.catalog import KINDS, ROLE_TITLES
from shoestring.ui.jobs import as_command, as_flags
from shoestring.ui.pages.context import Paging, find_dataset, workspace
from shoestring.ui.preview import preview_job, preview_rows, read_preview, reading_choices

routes = flask.Blueprint("data", __name__)


@routes.get("/data/<name>")
def show(name: str) -> str:
    dataset = find_dataset(name)
    choices = reading_choices(flask.request.args)
    job = preview_job(workspace(), dataset, dataset.source, choices)
    preview = read_preview(job)
    paging = Paging(preview.shown if preview else 0)
    return flask.render_template(
        "data.html",
        dataset=dataset,
        choices=choices,
        preview=preview,
        rows=preview_rows(job, paging.start, paging.stop) if paging.total else [],
        paging=paging,
        kinds=KINDS,
        role_titles=ROLE_TITLES,
        command=as_command(["data", str(dataset.source), *as_flags(preview.settings if preview else {}), "--jsonl"]),
    )
