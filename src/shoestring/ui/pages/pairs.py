"""Step 1 for documents: `synth` writes questions and answers, and the user reads, edits and deletes them."""

from collections.abc import Iterator, Mapping

import flask
from werkzeug.datastructures import MultiDict

from shoestring.errors import InputError
from shoestring.system.files import read_json
from shoestring.ui.budget import budget_choices, memory_setting
from shoestring.ui.catalog import WRITERS, ollama_models
from shoestring.ui.jobs import Job, as_command, as_flags
from shoestring.ui.pages.context import Paging, Reply, download, find_dataset, go_to, playground, workspace
from shoestring.ui.rows import Changes, Row, RowFile, typed_pair
from shoestring.ui.workspace import Dataset

routes = flask.Blueprint("pairs", __name__, url_prefix="/data/<name>/pairs")


def _writer(typed: Mapping[str, str]) -> str:
    chosen = typed.get("writer", WRITERS[0].model)
    return typed.get("other", "").strip() if chosen == "other" else chosen


def _arguments(dataset: Dataset, typed: Mapping[str, str]) -> list[str]:
    url = typed.get("url", "").strip() if typed.get("writer") == "other" else ""
    settings = {"writer": _writer(typed) or "MODEL", "writer_url": url or None, "out": dataset.pairs}
    return ["synth", str(dataset.source), *as_flags(settings | {"memory": None if url else memory_setting(typed)})]


def _matching(dataset: Dataset) -> Iterator[Row]:
    words = flask.request.args.get("find", "").casefold()
    return (row for row in RowFile(dataset.pairs) if words in f"{row.prompt}\n{row.completion}".casefold())


def _edit_page(dataset: Dataset, job: Job, error: str) -> str:
    """Rows that share an answer are shown together. The file may be large, so only this page's rows are held."""
    answers = list(dict.fromkeys(hash(row.completion) for row in _matching(dataset)))
    paging = Paging(len(answers))
    groups: dict[int, list[Row]] = {answer: [] for answer in answers[paging.start : paging.stop]}
    total = 0
    for row in RowFile(dataset.pairs):
        total += 1
        groups.get(hash(row.completion), []).append(row)
    return flask.render_template(
        "pairs.html", dataset=dataset, job=job, groups=groups.values(), total=total, paging=paging, error=error
    )


@routes.get("")
def show(name: str, error: str = "") -> str:
    dataset = find_dataset(name)
    job = workspace().job("synth", name)
    state = job.state
    if state in ("none", "done") and dataset.pairs.exists() and "write" not in flask.request.values:
        return _edit_page(dataset, job, error)
    typed = flask.request.values if "writer" in flask.request.values else job.request.get("typed", {})
    return flask.render_template(
        "writer.html",
        dataset=dataset,
        job=job,
        state=state,
        has_pairs=any(RowFile(dataset.pairs)),
        progress=read_json(dataset.pairs.with_name(f"{dataset.pairs.name}.progress.json")),
        busy_with=workspace().busy_with(job.request["time"]) if state == "waiting" else None,
        writers=[*WRITERS, *ollama_models()],
        budgets=budget_choices(),
        typed=typed,
        command=as_command(_arguments(dataset, typed)),
        error=error or (job.error if state == "failed" else ""),
    )


@routes.post("")
def write(name: str) -> Reply:
    dataset = find_dataset(name)
    typed = flask.request.form
    if not _writer(typed):
        return show(name, "no model is named.\nType its name, or choose one from the list."), 400
    playground().close()
    workspace().job("synth", name).start(_arguments(dataset, typed), queue=workspace().root, typed=typed.to_dict())
    return go_to("pairs.show", name=name)


@routes.post("/stop")
def stop(name: str) -> Reply:
    workspace().job("synth", find_dataset(name).name).stop()
    return go_to("pairs.show", name=name)


@routes.post("/keep")
def keep(name: str) -> Reply:
    """Forget that the writing was cut short."""
    job = workspace().job("synth", find_dataset(name).name)
    if not job.is_live:
        job.remove()
    return go_to("pairs.show", name=name)


def _changes(form: MultiDict[str, str]) -> Changes:
    """A row that has no writer is a person's, and so is always taught."""
    if "delete" in form:
        return dict.fromkeys(form["delete"].split())
    pair = typed_pair(form["prompt"], form["completion"])
    others = {key: {"completion": pair["completion"]} for key in form.get("also", "").split()}
    return {**others, form["key"]: {**pair, "written_by": None}}


@routes.post("/edit")
def edit(name: str) -> Reply:
    form = flask.request.form
    try:
        RowFile(find_dataset(name).pairs).change(_changes(form))
    except InputError as error:
        return show(name, str(error)), 400
    place = {key: flask.request.args.get(key) for key in ("page", "find")}
    return go_to("pairs.show", name=name, **place, _anchor=f"answer-{flask.request.args.get('at', 1, int)}")


@routes.get("/download")
def save(name: str) -> Reply:
    return download(find_dataset(name).pairs, f"{name}.jsonl")
