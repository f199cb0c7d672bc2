"""Step 4: a run's scores and misses, trying its model, and runs side by side."""

import json
from collections.abc import Iterator

import flask

from shoestring.display.views import run_charts
from shoestring.ui.jobs import as_command, as_flags
from shoestring.ui.pages.context import Paging, Reply, download, find_run, finished_run, go_to, playground, workspace
from shoestring.ui.runs import Run

routes = flask.Blueprint("results", __name__)
_CHAT_OPTIONS = {"temperature": 0, "max_tokens": 256}  # greedy, as the scores were taken
_MOST_COMPARED = 6  # the charts have so many colours
_LONGEST_CHAT = 500_000  # bytes


def _report_arguments(run: Run) -> list[str]:
    return ["report", str(run.path), *as_flags(run.limits)]


@routes.get("/runs/<name>/results")
def scores(name: str) -> str:
    run = finished_run(name)
    answers = sorted(run.comparison.answers if run.comparison else (), key=lambda answer: answer.is_right)
    paging = Paging(len(answers))
    report = run.path / "report.html"
    return flask.render_template(
        "scores.html",
        run=run,
        answers=answers[paging.start : paging.stop],
        paging=paging,
        job=workspace().job("report", name),
        has_report=report.exists() and report.stat().st_mtime > (run.path / "run.json").stat().st_mtime,
        command=as_command(_report_arguments(run)),
    )


@routes.post("/runs/<name>/report")
def write_report(name: str) -> Reply:
    workspace().job("report", name).start(_report_arguments(finished_run(name)))
    return go_to("results.scores", name=name, _anchor="report")


@routes.get("/runs/<name>/report")
def save_report(name: str) -> Reply:
    return download(find_run(name).path / "report.html", f"{name}-report.html")


@routes.get("/runs/<name>/try")
def try_it(name: str) -> str:
    run = finished_run(name)
    assert run.record
    if run.writes_text:
        program = "chat" if run.chats else "generate"
        command = as_command([program, str(run.path), *as_flags(_CHAT_OPTIONS | run.limits)])
        return flask.render_template("chat.html", run=run, command=command)
    typed = {name: flask.request.args.get(name, "").replace("\r\n", "\n").strip() for name in ("text", "second")}
    request = {"is_tuned": True, "passages": run.passages, **typed}
    replies = list(playground().ask(run.path, run.record.model_step, request)) if typed["text"] else []
    command = as_command(run.predict_arguments("FILE"))
    return flask.render_template("try.html", run=run, **typed, reply=replies[0] if replies else {}, command=command)


@routes.post("/runs/<name>/chat")
def chat(name: str) -> Reply:
    """The answer as it is written, in lines of JSON."""
    run = finished_run(name)
    assert run.record
    flask.request.max_content_length = _LONGEST_CHAT
    asked = flask.request.get_json()
    if not (isinstance(asked, dict) and isinstance(asked.get("messages"), list) and asked["messages"]):
        flask.abort(400)
    request = {"is_tuned": asked.get("model") == "tuned", "messages": asked["messages"], "options": _CHAT_OPTIONS}
    replies = playground().ask(run.path, run.record.model_step, request)

    def lines() -> Iterator[str]:
        try:
            for reply in replies:
                yield json.dumps(reply) + "\n"
        finally:
            replies.close()

    return flask.Response(lines(), mimetype="application/x-ndjson")


@routes.get("/compare")
def compare() -> str:
    names = list(dict.fromkeys(flask.request.args.getlist("run")))
    runs = [run for run in map(find_run, names) if run.record] if len(names) <= _MOST_COMPARED else []
    return flask.render_template(
        "compare.html",
        runs=runs,
        most=_MOST_COMPARED,
        differences=_differences(runs),
        has_one_dataset=len({run.record.data_fingerprint for run in runs if run.record}) == 1,
        charts=run_charts([run.folder for run in runs]),
        command=as_command(["plot", *(str(run.path) for run in runs)]),
    )


def _differences(runs: list[Run]) -> dict[str, list[object]]:
    """Each run's value of the settings in which they differ."""
    recipes = [run.record.recipe for run in runs if run.record]
    values = {name: [recipe.get(name) for recipe in recipes] for recipe in recipes for name in recipe}
    return {name: each for name, each in values.items() if any(value != each[0] for value in each)}
